//! A NIC that is short of descriptors, and what a peer can guess.

use std::fs::File;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::process::{Helper, listen, role, say};

use super::*;

/// Leaves itself so many descriptors until it is told to go on, and then says its caller's first message.
fn serve_with(free: usize) {
    let mut nic = listening(attr());
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) }).unwrap();
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    hoard.truncate(hoard.len() - free);
    say(&nic.name().node.to_string());
    say(&nic.name().cdm_id.to_string());
    listen();
    drop(hoard);
    let News::Accepted(inbound) = next_news(&mut nic) else { panic!("no connection") };
    say(&until(|| {
        nic.progress();
        nic.smsg_next(inbound).ok().map(|(_, bytes)| String::from_utf8_lossy(bytes).into_owned())
    }));
}

/// With none the connection cannot be accepted, and with one the mailbox that comes with it.
#[test]
fn a_caller_waits_for_descriptors_and_loses_nothing() {
    if let Some(free) = role() {
        return serve_with(free.parse().unwrap());
    }
    for free in ["0", "1"] {
        let ((mut server, mut lines), mut peer) = (Helper::start_watched(free, &[]), listening(attr()));
        let [node, cdm_id] = [(); 2].map(|()| server.hear().parse::<u32>().unwrap());
        let outbound = peer.connect(Name { node: node as u16, cdm_id }).unwrap();
        peer.smsg_send(outbound, 0, &[b"a peer"]).unwrap();
        let line = lines.next().unwrap().unwrap();
        assert!(line.contains("keeps a new peer waiting") && line.contains(&format!("CDM id {cdm_id}")), "{line}");
        assert!(lines.next().unwrap().unwrap().contains("Too many open files"));
        server.tell("go on");
        assert_eq!(server.hear(), "a peer");
    }
}

#[test]
fn one_memory_handle_does_not_give_the_next_away() {
    let (pair, pages) = (Pair::new(attr()), Pages::filled(8, 0));
    let drawn: Vec<_> = (0..64).map(|_| pair.register(&pages, ALL).handle().0 >> 12).collect();
    let changed = drawn.windows(2).fold(0, |changed, next| changed | next[0] ^ next[1]);
    assert_eq!(changed, (1 << 52) - 1);
}

//! What is not a peer's gets one line and no channel, and disturbs nothing.

use std::fs::File;
use std::io::{BufReader, Lines};
use std::os::fd::OwnedFd;
use std::process::ChildStderr;

use fabric_core::ErrorKind;
use fabric_engine::Key;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::process::{Helper, listen, role, say};

use super::*;

fn keyed(attr: NicAttr, key: &str) -> Nic {
    Nic::attach_with_key(attr, (!key.is_empty()).then(|| Key::new(key.as_bytes()))).unwrap()
}

/// A NIC in a process of its own, whose role is its key.
struct Server {
    helper: Helper,
    lines: Lines<BufReader<ChildStderr>>,
    name: Name,
}

impl Server {
    fn start(key: &str) -> Self {
        if let Some(key) = role() {
            Self::serve(keyed(attr(), &key));
        }
        let (mut helper, lines) = Helper::start_watched(key, &[("FI_RFABRIC_PEER_TIMEOUT", "2")]);
        let [node, cdm_id] = [(); 2].map(|()| helper.hear().parse::<u32>().unwrap());
        Self { helper, lines, name: Name { node: node as u16, cdm_id } }
    }

    /// A number leaves it so many descriptors. Any other order has it say the first message of its next caller.
    fn serve(mut nic: Nic) -> ! {
        [nic.name().node.into(), nic.name().cdm_id].iter().for_each(|number| say(&number.to_string()));
        setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) }).unwrap();
        let mut hoard = Vec::new();
        while let Some(order) = listen() {
            if let Ok(free) = order.parse::<usize>() {
                hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
                hoard.truncate(hoard.len() - free);
                say("");
                continue;
            }
            hoard.clear();
            let News::Connected(inbound, _) = next_news(&mut nic) else { panic!("no connection") };
            say(&until(|| {
                nic.progress();
                nic.smsg_next(inbound).ok().map(|(_, bytes)| String::from_utf8_lossy(bytes).into_owned())
            }));
        }
        std::process::exit(0)
    }

    #[track_caller]
    fn assert_says(&mut self, words: &str) {
        let line = self.lines.next().unwrap().unwrap();
        assert!(line.contains(words) && line.contains(&format!("CDM id {}", self.name.cdm_id)), "{line}");
    }

    fn call(&self, nic: &mut Nic) {
        let outbound = nic.connect(self.name, &[], SHAPE).unwrap();
        nic.smsg_send(outbound, 0, &[b"a peer"]).unwrap();
    }

    /// No stranger has come before it.
    fn assert_next_is_a_peer(&mut self) {
        self.helper.tell("next");
        assert_eq!(self.helper.hear(), "a peer");
    }

    fn bare_socket(&self) -> OwnedFd {
        let (user, Name { node, cdm_id }) = (rustix::process::geteuid().as_raw(), self.name);
        let address = SocketAddrUnix::new_abstract_name(format!("rfabric/gni-sim/{user}/{node}/{cdm_id}").as_bytes());
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &address.unwrap()).unwrap();
        socket
    }
}

#[test]
fn stray_packets_other_versions_and_idle_callers_are_dropped() {
    let (mut server, Credentials { ptag, cookie }) = (Server::start(""), Credentials::default());
    let greeting = |magic: &[u8], credits| {
        [magic, [ptag.into(), cookie, credits, 64].map(u32::to_ne_bytes).as_flattened()].concat()
    };
    for (packet, words) in [
        (b"GET / HTTP/1.1".to_vec(), "is not an rfabric endpoint"),
        (vec![1; 60_000], "is not an rfabric endpoint"),
        (greeting(b"rfabgni\x02", 1), "has another version"),
        (greeting(b"rfabgni\x01", u32::MAX), "has sent a malformed greeting"),
        (greeting(b"rfabgni\x01", 1), "has sent no mailbox"),
        (Vec::new(), "has not greeted in time"),
    ] {
        let socket = server.bare_socket();
        if !packet.is_empty() {
            net::send(&socket, &packet, SendFlags::NOSIGNAL).unwrap();
        }
        server.assert_says(words);
        assert!(!net::recv(&socket, &mut [0; 8], RecvFlags::empty()).is_ok_and(|(len, _)| len > 0));
    }
    let mut peer = Nic::attach(attr()).unwrap();
    server.call(&mut peer);
    server.assert_next_is_a_peer();
}

#[test]
fn a_caller_without_the_key_gets_no_channel() {
    let mut server = Server::start("secret");
    let mut outsider = keyed(attr(), "another");
    let outbound = outsider.connect(server.name, &[], SHAPE).unwrap();
    assert!(next_news(&mut outsider) == News::Ended(outbound) && outsider.has_wrong_key(outbound));
    server.assert_says("does not have the same key");

    let (mut keyless, mut holder) = (keyed(attr(), ""), keyed(attr(), "secret"));
    assert_eq!(keyless.connect(server.name, &[], SHAPE).unwrap_err().kind(), ErrorKind::AccessDenied);
    server.assert_says("does not have the same key");
    assert_eq!(holder.connect(keyless.name(), &[], SHAPE).unwrap_err().kind(), ErrorKind::AccessDenied);
    server.call(&mut holder);
    server.assert_next_is_a_peer();
}

#[test]
fn a_name_is_taken_with_a_key_or_without() {
    for (first, second) in [("secret", None), ("", Some(Key::new(b"secret")))] {
        let attr = NicAttr { cdm_id: Some(7), ..attr() };
        let _first = keyed(attr, first);
        assert_eq!(Nic::attach_with_key(attr, second).err().unwrap().kind(), ErrorKind::AddressInUse);
    }
}

/// With none the call cannot be taken, and with one the mailbox that comes with it.
#[test]
fn a_caller_waits_for_descriptors_and_loses_nothing() {
    for free in ["0", "1"] {
        let (mut server, mut peer) = (Server::start(""), Nic::attach(attr()).unwrap());
        server.helper.tell(free);
        server.helper.hear();
        server.call(&mut peer);
        server.assert_says("keeps a new peer waiting");
        assert!(server.lines.next().unwrap().unwrap().contains("Too many open files"));
        server.assert_next_is_a_peer();
    }
}

#[test]
fn one_memory_handle_does_not_give_the_next_away() {
    let (pair, pages) = (Pair::new(attr()), Pages::filled(8, 0));
    let drawn: Vec<_> = (0..64).map(|_| pair.register(&pages, ALL).handle().0 >> 12).collect();
    let changed = drawn.windows(2).fold(0, |changed, next| changed | next[0] ^ next[1]);
    assert_eq!(changed, (1 << 52) - 1);
}

//! Callers that are not peers: each is reported with what it did, and disturbs nothing.

use std::fs::File;

use fabric_core::ErrorKind;
use fabric_engine::Carrier;
use fabric_engine::carrier::Cause;
use rustix::fs::SealFlags;

use crate::mock::{GREETING, MEMORY_LEN, dial, greet, greet_with, is_hung_up, lane, memory};
use crate::support::process::alone;
use crate::{FIRST, Node, pair};

fn still_talk([sender, receiver]: &mut [Node; 2]) {
    sender.send(FIRST, b"undisturbed", b"");
    assert_eq!(receiver.receive().header, b"undisturbed");
    assert!(receiver.log.ended.is_empty() && receiver.log.frames.is_empty());
}

#[test]
fn each_stranger_is_accepted_and_ended_with_a_sentence_that_says_why() {
    let (good, foreign) = (|| GREETING.to_vec(), "does not speak rfabric's shm protocol");
    let sound = || Some(lane(&[(1, 0, 8, 42)]));
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), None, foreign),
        (b"\n".to_vec(), None, foreign),
        (vec![0], None, foreign),
        (vec![0xff; 100_000], None, foreign),
        (b"rfabshm\x01 and more".to_vec(), sound(), "speaks version 1"),
        (GREETING[..7].to_vec(), sound(), "wrong length"),
        (GREETING.repeat(100), sound(), "wrong length"),
        (good(), None, "sent no shared memory"),
        (good(), Some(File::open("/dev/null").unwrap()), "not sealed"),
        (good(), Some(memory(MEMORY_LEN, SealFlags::GROW)), "not sealed"),
        (good(), Some(memory(4096, SealFlags::SHRINK)), "too small"),
        (good(), Some(memory(MEMORY_LEN, SealFlags::SHRINK | SealFlags::WRITE)), "cannot be written"),
    ];
    let mut nodes = pair();
    for (bytes, file, why) in cases {
        nodes[1].log.accepted.truncate(1);
        let socket = greet(&nodes[1].address(), &bytes, file.as_ref());
        let (id, end, _) = nodes[1].end();
        assert!(nodes[1].log.accepted == [FIRST, id] && is_hung_up(&socket));
        assert_eq!((end.cause, end.fault.kind), (Cause::Fatal, ErrorKind::Protocol));
        let reason = &end.fault.reason;
        assert!(reason.starts_with(&format!("process {} ", std::process::id())) && reason.contains(why), "{reason}");
        still_talk(&mut nodes);
    }
}

#[test]
fn a_crowd_of_strangers_leaves_no_descriptor() {
    alone(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut nodes, file) = (pair(), File::open("/dev/null").unwrap());
        let before = descriptors();
        for count in (0..5).cycle().take(500) {
            let _socket = greet_with(&nodes[1].address(), GREETING, &vec![&file; count]);
            assert_eq!(nodes[1].end().1.cause, Cause::Fatal);
        }
        still_talk(&mut nodes);
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn a_silent_caller_is_reported_so_that_it_can_be_shut_down_and_one_that_has_gone_is_not() {
    alone(|| {
        let mut nodes = pair();
        drop(dial(&nodes[1].address()));
        let idle = dial(&nodes[1].address());
        nodes[1].fall_asleep();
        let [FIRST, id] = nodes[1].log.accepted[..] else { panic!("{:?}", nodes[1].log.accepted) };
        assert!(nodes[1].try_send(id, b"", b"").is_err());
        nodes[1].carrier.shutdown(id);
        assert_eq!(nodes[1].end().1.cause, Cause::Closed);
        assert!(is_hung_up(&idle));
        still_talk(&mut nodes);
    });
}

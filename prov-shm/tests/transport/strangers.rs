//! Callers that are not peers: each gets one line, and disturbs nothing.

use std::fs::File;

use rustix::net::{SendFlags, send};

use crate::mock::{NAME, dial, greet, greet_with, greeting, is_hung_up, lane};
use crate::support::process::{Complaints, alone};
use crate::{Node, PEER, pair};

fn still_talk([sender, receiver]: &mut [Node; 2]) {
    sender.send(PEER, b"undisturbed", b"");
    assert_eq!(receiver.receive().header, b"undisturbed");
    assert!(receiver.log.failed.is_empty() && receiver.log.addresses.len() == 1);
}

#[test]
fn each_stranger_is_dropped_with_one_line_that_says_why() {
    alone(|| {
        let (good, foreign) = (greeting(0, NAME), "does not speak rfabric's shm protocol");
        let (mut nodes, mut complaints) = (pair(), Complaints::capture());
        let cases = [
            (greeting(0, nodes[1].address().as_bytes()), Some(lane(&[])), "this endpoint's address as its own"),
            (b"GET / HTTP/1.1\r\n\r\n".to_vec(), None, foreign),
            (b"\n".to_vec(), None, foreign),
            (vec![0], None, foreign),
            (vec![0xff; 100_000], None, foreign),
            ([b"rfabshm\x02", &good[8..]].concat(), Some(lane(&[])), "speaks version 2"),
            (good[..20].to_vec(), Some(lane(&[])), "wrong length"),
            (good.clone(), None, "sent no shared memory"),
            (good.clone(), Some(File::open("/dev/null").unwrap()), "not sealed"),
        ];
        for (bytes, file, why) in cases {
            let socket = greet(&nodes[1].address(), &bytes, file.as_ref());
            nodes[1].until(|_| is_hung_up(&socket));
            still_talk(&mut nodes);
            complaints.expect(&[why]);
        }
    });
}

#[test]
fn a_crowd_of_strangers_neither_fills_the_log_nor_leaves_a_descriptor() {
    alone(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut nodes, mut complaints, file) = (pair(), Complaints::capture(), File::open("/dev/null").unwrap());
        let (before, start) = (descriptors(), std::time::Instant::now());
        for count in (0..5).cycle().take(500) {
            let socket = greet_with(&nodes[1].address(), &greeting(0, NAME), &vec![&file; count]);
            nodes[1].until(|_| is_hung_up(&socket));
        }
        still_talk(&mut nodes);
        assert_eq!(descriptors(), before);
        assert!((10..=11 + start.elapsed().as_secs() as usize).contains(&complaints.take().len()));
    });
}

#[test]
fn an_idle_connection_is_dropped_and_gets_a_line_unless_its_greeting_is_on_the_way() {
    alone(|| {
        let (mut nodes, mut complaints) = (pair(), Complaints::capture());
        let [excused, idle] = [(); 2].map(|()| dial(&nodes[1].address()));
        send(&excused, &[0xa7], SendFlags::empty()).unwrap();
        nodes[1].spin_until(|_| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            is_hung_up(&idle)
        });
        still_talk(&mut nodes);
        complaints.expect(&["said nothing for 5 s"]);
        assert!(is_hung_up(&excused));
    });
}

//! A NIC among many idle peers.

use std::time::Duration;

use fabric_core::sync::{Deadline, wait_readable};

use super::*;

/// The connections of one NIC to another, at both ends, after a long silence.
fn silent_crowd() -> (Pair, Vec<(Connection, Connection)>) {
    let mut pair = Pair::new(attr());
    let crowd = (0..20).map(|_| connect(&mut pair.sender, &mut pair.receiver)).collect();
    (0..1000).for_each(|_| pair.receiver.progress());
    (pair, crowd)
}

#[test]
fn a_mailbox_that_was_left_alone_wakes_for_each_message() {
    let (Pair { mut sender, mut receiver, .. }, crowd) = silent_crowd();
    for (tag, &(outbound, inbound)) in (0..).zip(crowd.iter().chain(&crowd)) {
        until(|| {
            receiver.progress();
            receiver.arm().then_some(())
        });
        sender.smsg_send(outbound, tag, &[]).unwrap();
        assert!(wait_readable(receiver.descriptor(), Deadline::after(Some(Duration::from_secs(60)))));
        let event = until(|| {
            receiver.progress();
            receiver.rx_event().ok()
        });
        assert_eq!((event, receiver.smsg_next(inbound)), (inbound, Ok((tag, &[][..]))));
        receiver.smsg_release(inbound).unwrap();
        (0..u32::from(tag) * 10).for_each(|_| receiver.progress());
    }
}

#[test]
fn its_last_message_comes_ahead_of_its_end() {
    let (Pair { mut sender, mut receiver, .. }, crowd) = silent_crowd();
    let (outbound, inbound) = crowd[7];
    sender.smsg_send(outbound, 7, &[b"last words"]).unwrap();
    sender.disconnect(outbound);
    assert_eq!(next_news(&mut receiver), News::Ended(inbound, None));
    assert_eq!(receiver.smsg_next(inbound), Ok((7, &b"last words"[..])));
}

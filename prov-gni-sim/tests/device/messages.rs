use std::time::Duration;

use fabric_core::ErrorKind;
use fabric_core::sync::{Deadline, wait_readable};

use super::*;

fn is_readable(nic: &Nic, seconds: u64) -> bool {
    wait_readable(nic.descriptor(), Deadline::after(Some(Duration::from_secs(seconds))))
}

#[test]
fn a_mailbox_holds_a_message_for_each_credit() {
    let Pair { mut sender, outbound, mut receiver, inbound, .. } = Pair::new(attr());
    assert_eq!(sender.smsg_send(outbound, 0, &[&[0; 16384], &[0]]), Err(Return::ErrorResource));
    for tag in 0..64 {
        sender.smsg_send(outbound, tag, &[&[tag; 16000], &[tag; 384]]).unwrap();
    }
    assert_eq!(sender.smsg_send(outbound, 64, &[]), Err(Return::NotDone));
    receiver.progress();
    for tag in 0..64 {
        assert_eq!(receiver.rx_event(), Ok(inbound));
        assert_eq!(receiver.smsg_next(inbound), Ok((tag, &[tag; 16384][..])));
        assert!(!sender.smsg_all_released(outbound));
        receiver.smsg_release(inbound).unwrap();
    }
    assert_eq!((receiver.rx_event(), receiver.smsg_next(inbound)), (Err(Return::NotDone), Err(Return::NotDone)));
    assert!(sender.smsg_all_released(outbound));
    assert_eq!(sender.smsg_send(outbound, 64, &[]), Ok(()));
}

#[test]
fn a_full_queue_loses_events_and_no_message() {
    let Pair { mut sender, outbound, mut receiver, inbound, .. } = Pair::new(NicAttr { rx_queue_len: 2, ..attr() });
    (0..3).for_each(|tag| sender.smsg_send(outbound, tag, &[]).unwrap());
    receiver.progress();
    let events = [(); 4].map(|()| receiver.rx_event());
    assert_eq!(events, [Err(Return::ErrorResource), Ok(inbound), Ok(inbound), Err(Return::NotDone)]);
    assert_eq!((0..4).filter(|_| receiver.smsg_release(inbound).is_ok()).count(), 3);
}

#[test]
fn sleepers_wake_for_a_message_and_for_a_credit() {
    let Pair { mut sender, outbound, mut receiver, inbound, .. } = Pair::new(attr());
    assert!(receiver.arm() && !is_readable(&receiver, 0));
    while sender.smsg_send(outbound, 0, &[]).is_ok() {}
    assert!(is_readable(&receiver, 60) && !receiver.arm());
    assert!(sender.arm() && !is_readable(&sender, 0));
    receiver.progress();
    receiver.smsg_release(inbound).unwrap();
    assert!(is_readable(&sender, 60) && !sender.arm());
}

#[test]
fn messages_outlive_their_sender() {
    let attr = attr();
    let (mut sender, mut receiver) = (Nic::attach(attr).unwrap(), Nic::attach(attr).unwrap());
    let outbound = sender.connect(receiver.name(), &[], SHAPE).unwrap();
    sender.smsg_send(outbound, 7, &[b"last words"]).unwrap();
    drop(sender);
    let News::Connected(inbound, _) = next_news(&mut receiver) else { panic!("no connection") };
    assert_eq!(next_news(&mut receiver), News::Ended(inbound));
    assert_eq!(receiver.smsg_next(inbound), Ok((7, &b"last words"[..])));
}

#[test]
fn datagrams_are_short_and_stay_within_a_job() {
    let attr = attr();
    let mut receiver = Nic::attach(attr).unwrap();
    for credentials in [Credentials { ptag: 1, ..attr.credentials }, Credentials { cookie: 1, ..attr.credentials }] {
        let mut stranger = Nic::attach(NicAttr { credentials, ..attr }).unwrap();
        assert_eq!(stranger.connect(receiver.name(), &[0; 129], SHAPE).unwrap_err().kind(), ErrorKind::TooSmall);
        let outbound = stranger.connect(receiver.name(), &[0; 128], SHAPE).unwrap();
        assert_eq!(next_news(&mut stranger), News::Ended(outbound));
    }
    receiver.progress();
    assert_eq!(receiver.news(), None);
}

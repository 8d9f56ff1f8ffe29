use std::io::ErrorKind;
use std::sync::mpsc;
use std::time::Duration;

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
        assert_eq!(sender.smsg_unreleased(outbound), 64 - u64::from(tag));
        receiver.smsg_release(inbound).unwrap();
    }
    assert_eq!((receiver.rx_event(), receiver.smsg_next(inbound)), (Err(Return::NotDone), Err(Return::NotDone)));
    assert_eq!(sender.smsg_unreleased(outbound), 0);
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
fn the_side_that_accepted_sends_too() {
    let Pair { mut sender, outbound, mut receiver, inbound, .. } = Pair::new(attr());
    receiver.smsg_send(inbound, 7, &[b"answer"]).unwrap();
    sender.progress();
    assert_eq!((sender.rx_event(), sender.smsg_next(outbound)), (Ok(outbound), Ok((7, &b"answer"[..]))));
}

#[test]
fn messages_outlive_their_sender() {
    let attr = attr();
    let (mut sender, mut receiver) = (listening(attr), listening(attr));
    let outbound = sender.connect(receiver.name()).unwrap();
    sender.smsg_send(outbound, 7, &[b"last words"]).unwrap();
    drop(sender);
    let News::Accepted(inbound) = next_news(&mut receiver) else { panic!("no connection") };
    assert_eq!(next_news(&mut receiver), News::Ended(inbound, None));
    assert_eq!(receiver.smsg_next(inbound), Ok((7, &b"last words"[..])));
}

#[test]
fn a_shutdown_ends_at_once_and_the_peer_can_tell() {
    let Pair { mut sender, outbound, mut receiver, inbound, .. } = Pair::new(attr());
    sender.smsg_send(outbound, 7, &[b"in time"]).unwrap();
    receiver.shutdown(inbound);
    assert!(sender.has_ended(outbound));
    receiver.progress();
    assert_eq!(receiver.news(), Some(News::Ended(inbound, None)));
    assert_eq!(receiver.smsg_next(inbound), Ok((7, &b"in time"[..])));
    assert_eq!(next_news(&mut sender), News::Ended(outbound, None));
    assert_eq!(sender.smsg_send(outbound, 8, &[]), Err(Return::InvalidState));
}

#[test]
fn a_nic_that_stops_listening_keeps_its_callers_and_frees_its_name() {
    let attr = NicAttr { cdm_id: Some(7), ..attr() };
    let (mut sender, mut receiver) = (listening(NicAttr { cdm_id: None, ..attr }), listening(attr));
    let outbound = sender.connect(receiver.name()).unwrap();
    sender.smsg_send(outbound, 7, &[b"in time"]).unwrap();
    receiver.stop_listening();
    assert_eq!(sender.connect(receiver.name()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    receiver.progress();
    let Some(News::Accepted(inbound)) = receiver.news() else { panic!("no connection") };
    assert_eq!(receiver.smsg_next(inbound), Ok((7, &b"in time"[..])));
    assert_eq!(listening(attr).name(), receiver.name());
}

#[test]
fn only_a_caller_and_an_end_are_changes() {
    let (attr, (notice, changes)) = (attr(), mpsc::channel());
    let (mut sender, mut receiver) = (listening(attr), Nic::attach(attr, move || _ = notice.send(())).unwrap());
    receiver.listen().unwrap();
    let (outbound, _) = connect(&mut sender, &mut receiver);
    changes.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(receiver.arm());
    sender.smsg_send(outbound, 0, &[]).unwrap();
    assert!(is_readable(&receiver, 60) && changes.recv_timeout(Duration::from_millis(50)).is_err());
    drop(sender);
    changes.recv_timeout(Duration::from_secs(60)).unwrap();
}

#[test]
fn connections_stay_within_a_job() {
    let attr = attr();
    let mut receiver = listening(attr);
    for credentials in [Credentials { ptag: 1, ..attr.credentials }, Credentials { cookie: 1, ..attr.credentials }] {
        let mut stranger = listening(NicAttr { credentials, ..attr });
        let outbound = stranger.connect(receiver.name()).unwrap();
        stranger.smsg_send(outbound, 0, &[]).unwrap();
        assert_eq!(next_news(&mut stranger), News::Ended(outbound, Some(Objection::OtherJob)));
        let News::Accepted(inbound) = next_news(&mut receiver) else { panic!("no connection") };
        assert_eq!(next_news(&mut receiver), News::Ended(inbound, Some(Objection::OtherJob)));
        assert_eq!((receiver.peer(inbound), receiver.smsg_next(inbound)), (None, Err(Return::InvalidParam)));
    }
}

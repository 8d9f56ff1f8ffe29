use fabric_core::{AvAttr, BindFlags, Caps, CqAttr, EndpointOption, Entries, ErrorKind, OpFlags};

use crate::Group;
use crate::case::{Topic, needs};
use crate::rig::{Must, refusal};

const BOTH: BindFlags = BindFlags::TRANSMIT.union(BindFlags::RECV);

pub(super) fn add(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG);
    topic.solo("distinct_names", "Two endpoints of a domain have different names.", msg, |side| {
        assert_ne!(side.endpoint.address().must(), side.sibling().endpoint.address().must());
    });
    topic.solo("reopen", "Endpoints can be opened and closed again and again.", msg, |side| {
        for seed in 0..20 {
            let other = side.sibling();
            let room = other.empty(8);
            other.all_done([
                other.receive(room).post(),
                other.send(other.filled(8, seed)).peer(other.own_addr()).post(),
            ]);
            room.holds_pattern(seed);
        }
    });
    topic.solo("close_discards", "Closing discards outstanding operations, with no completion.", msg, |side| {
        let other = side.sibling();
        other.receive(side.empty(8)).post();
        let queue = other.queue.clone();
        drop(other);
        assert_eq!(refusal(queue.read(&mut Entries::new(&mut [Default::default()]))).kind(), ErrorKind::Again);
    });
    topic.solo("shared_queue", "Endpoints can share a completion queue and an address vector.", msg, |side| {
        let mut other = side.sibling();
        other.endpoint = side.domain.open_endpoint(&side.info).must();
        other.endpoint.bind_completion_queue(&side.queue, BOTH).must();
        other.endpoint.bind_address_vector(&side.vector, BindFlags::empty()).must();
        other.endpoint.enable().must();
        let (room, peer) = (other.empty(100), side.vector.insert(&other.endpoint.address().must()).must());
        side.all_done([other.receive(room).post(), side.send(side.filled(100, 1)).peer(peer).post()]);
        room.holds_pattern(1);
    });
    topic.solo("split_queues", "Each direction reports to the queue that is bound for it.", msg, |side| {
        let mut other = side.sibling();
        other.endpoint = side.domain.open_endpoint(&side.info).must();
        other.endpoint.bind_completion_queue(&side.queue, BindFlags::TRANSMIT).must();
        other.endpoint.bind_completion_queue(&other.queue, BindFlags::RECV).must();
        other.endpoint.bind_address_vector(&other.vector, BindFlags::empty()).must();
        other.endpoint.enable().must();
        let (received, sent) =
            (other.receive(other.empty(8)).post(), other.send(other.filled(8, 0)).peer(other.own_addr()).post());
        side.done(sent);
        other.done(received);
        other.stays_quiet();
    });
    let with_option = crate::case::Needs { min_multi_receive: Some(321), ..msg.and(Caps::MULTI_RECV) };
    topic.solo("option", "An option reads back as it was set.", with_option, |side| {
        assert_eq!(side.endpoint.option(EndpointOption::MIN_MULTI_RECV).must(), 321);
    });
    topic.solo("cancel_unknown", "Cancelling what is not outstanding gives no completion.", msg, |side| {
        let finished = side.receive(side.empty(8)).post();
        side.all_done([side.send(side.filled(8, 0)).peer(side.own_addr()).post(), finished]);
        let _ = side.endpoint.cancel(finished);
        side.stays_quiet();
    });

    topic.group = Group::Core;
    topic.solo("needs_queue", "Enabling without a completion queue gives FI_ENOCQ.", msg, |side| {
        let endpoint = side.domain.open_endpoint(&side.info).must();
        endpoint.bind_address_vector(&side.vector, BindFlags::empty()).must();
        assert_eq!(refusal(endpoint.enable()).kind(), ErrorKind::NoCompletionQueue);
    });
    topic.solo("needs_vector", "Enabling without an address vector gives FI_ENOAV.", msg, |side| {
        let endpoint = side.domain.open_endpoint(&side.info).must();
        endpoint.bind_completion_queue(&side.queue, BOTH).must();
        assert_eq!(refusal(endpoint.enable()).kind(), ErrorKind::NoAddressVector);
    });
    topic.solo("disabled", "A transfer before enabling gives FI_EOPBADSTATE.", msg, |side| {
        let mut other = side.sibling();
        other.endpoint = side.domain.open_endpoint(&side.info).must();
        assert_eq!(other.receive(side.empty(8)).refused().kind(), ErrorKind::BadState);
    });
    topic.solo("bind_late", "Binding after enabling gives FI_EOPBADSTATE.", msg, |side| {
        let queue = side.domain.open_completion_queue(&CqAttr::default()).must();
        assert_eq!(refusal(side.endpoint.bind_completion_queue(&queue, BindFlags::RECV)).kind(), ErrorKind::BadState);
    });
    topic.solo("bind_foreign", "Binding an object of another domain gives FI_EDOMAIN.", msg, |side| {
        let vector = side.target.open(&side.info).open_address_vector(&AvAttr::default()).must();
        let endpoint = side.domain.open_endpoint(&side.info).must();
        assert_eq!(refusal(endpoint.bind_address_vector(&vector, BindFlags::empty())).kind(), ErrorKind::WrongDomain);
    });
    topic.solo("close_busy", "Closing an object that is in use gives FI_EBUSY.", msg, |side| {
        for busy in [
            side.queue.check_close(),
            side.vector.check_close(),
            side.domain.check_close(),
            side.domain.fabric().check_close(),
        ] {
            assert_eq!(refusal(busy).kind(), ErrorKind::Busy);
        }
    });
    topic.solo("bad_flag", "A flag that does not belong to a call gives FI_EBADFLAGS.", msg, |side| {
        assert_eq!(
            side.send(side.empty(8)).peer(side.own_addr()).flags(OpFlags::PEEK).refused().kind(),
            ErrorKind::BadFlags
        );
    });
    topic.solo("inject_limit", "No more than the inject size can be injected.", msg, |side| {
        let too_long = side.send(side.empty(side.info.tx.inject_size + 1)).peer(side.own_addr());
        assert_eq!(too_long.flags(OpFlags::INJECT).refused().kind(), ErrorKind::MessageSize);
    });
}

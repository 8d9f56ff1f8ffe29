//! What completions call a sender, and the ways of making one known.

use fabric_core::{Addr, AvAttr, AvFlags, BindFlags, Caps, Context, EqAttr, ErrorKind, Event};

use crate::Group;
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, optional, refusal};
use crate::worker::skip;

/// Sends `to` a message from `side`'s own endpoint, and gives the source of its completion.
fn source_at(to: &Side, side: &Side) -> Addr {
    let received = to.receive(to.empty(8)).post();
    let send = side.send(side.filled(8, 1)).peer(side.vector.insert(&to.endpoint.address().must()).must());
    let sent = to.until("room to post", || (side.progress(), send.post_once().ok()).1);
    let (_, source) = to.until("the message", || (side.progress(), to.take(received)).1).unwrap();
    side.until("the send", || (to.progress(), side.take(sent)).1).unwrap();
    source
}

fn named(name: &str, flags: AvFlags) -> AvAttr {
    AvAttr { name: Some(name.to_owned()), count: 8, flags, ..AvAttr::default() }
}

pub(super) fn add(topic: &mut Topic<'_>) {
    let (msg, source) = (needs(Caps::MSG), needs(Caps::MSG | Caps::SOURCE));
    topic.solo("by_name", "A node and a service name the endpoint that is bound to them.", msg, |side| {
        let address = side.endpoint.address().must();
        let Some(socket) = address.as_socket() else { skip("not offered: IP addresses") };
        let found = side.vector.resolve(Some(&socket.ip().to_string()), Some(&socket.port().to_string())).must();
        assert_eq!(found.as_socket(), Some(socket));
    });
    topic.solo(
        "inserted_id",
        "Completions name a peer by the id that it was inserted with.",
        source.and(Caps::AV_USER_ID),
        |side| {
            let other = side.sibling();
            other.vector.insert_with_id(&side.endpoint.address().must(), Addr(0xfeed)).must();
            assert_eq!(source_at(&other, side), Addr(0xfeed));
        },
    );
    topic.solo(
        "set_id",
        "With FI_AV_USER_ID, completions name a peer by its id, and by nothing before it has one.",
        source.and(Caps::AV_USER_ID),
        |side| {
            let mut other = side.sibling();
            let vector = side.domain.open_address_vector(&AvAttr { flags: AvFlags::AV_USER_ID, ..AvAttr::default() });
            let vector = optional("a vector with FI_AV_USER_ID", vector);
            other.endpoint = side.domain.open_endpoint(&side.info).must();
            other.endpoint.bind_completion_queue(&other.queue, BindFlags::TRANSMIT | BindFlags::RECV).must();
            other
                .endpoint
                .bind_address_vector(&vector, BindFlags::empty())
                .and_then(|()| other.endpoint.enable())
                .must();
            let addr = vector.insert(&side.endpoint.address().must()).must();
            assert_eq!(source_at(&other, side), Addr::UNSPEC);
            vector.set_user_id(addr, Addr(77)).must();
            assert_eq!(source_at(&other, side), Addr(77));
        },
    );
    topic.both("shared", "A named vector gives another process the same numbers.", msg.and(Caps::SHARED_AV), |side| {
        let address = side.endpoint.address().must();
        if side.is_initiator {
            let name = format!("conformance-{}", std::process::id());
            let vector = side.domain.open_address_vector(&named(&name, AvFlags::empty())).must();
            let numbers = [side.vector.lookup(side.peer).must(), address].map(|address| vector.insert(&address).must());
            side.tell(&[&numbers[0].0.to_ne_bytes(), name.as_bytes()].concat());
            return side.meet();
        }
        let told = side.hear();
        let (number, name) = told.split_first_chunk().expect("it starts with a number");
        let vector = side.domain.open_address_vector(&named(&String::from_utf8_lossy(name), AvFlags::READ)).must();
        assert_eq!(vector.lookup(Addr(u64::from_ne_bytes(*number))).must().to_string(), address.to_string());
        refusal(vector.insert(&address));
        side.meet();
    });
    topic.page = "fi_cq(3)";
    topic.solo(
        "source_error",
        "With FI_SOURCE_ERR, an unknown sender's message arrives with FI_EADDRNOTAVAIL and its address.",
        source.and(Caps::SOURCE_ERR),
        |side| {
            let (other, room) = (side.sibling(), side.empty(8));
            let received = side.receive(room).post();
            let sent =
                other.send(other.filled(8, 5)).peer(other.vector.insert(&side.endpoint.address().must()).must()).post();
            let failure = side.until("the message", || (other.progress(), side.take(received)).1).unwrap_err();
            assert_eq!((failure.error.kind(), failure.completion.len), (ErrorKind::AddressUnavailable, 8));
            room.holds_pattern(5);
            other.done(sent);
            let known = side.vector.insert(&failure.stranger.expect("err_data holds the address")).must();
            assert_eq!(source_at(side, &other), known);
        },
    );
    (topic.page, topic.group) = ("fi_av(3)", Group::Core);
    topic.solo("events", "With FI_EVENT, an insertion reports each failure and then its count.", msg, |side| {
        let events = side.domain.fabric().open_event_queue(&EqAttr::default()).must();
        let vector = side.domain.open_address_vector(&AvAttr { flags: AvFlags::EVENT, ..AvAttr::default() }).must();
        vector.bind_event_queue(&events, Context(1)).must();
        let good = side.endpoint.address().must();
        let insertions = [fabric_core::Address::new(good.format(), &[0]), good].map(|address| vector.insert(&address));
        vector.insert_with_events(insertions.into_iter(), Context(2)).must();
        assert_eq!(side.event(&events).unwrap_err().insertion, Some((Context(2), 0)));
        assert!(matches!(side.event(&events), Ok(Event::Inserted { context: Context(2), count: 1, .. })));
    });
}

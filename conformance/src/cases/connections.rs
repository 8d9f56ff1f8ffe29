use fabric_core::{
    Access, BindFlags, Caps, Completion, Context, CqAttr, EndpointOption, EndpointType, Entries, ErrorKind, Event,
    OpFlags,
};

use crate::case::{Topic, needs};
use crate::rig::{Must, Side, optional, pattern, refusal};
use crate::{Case, Group};

/// The cases for reliable endpoints that are also run over a connection.
const REPEATED: [&str; 26] = [
    "msg.sizes_expected",
    "msg.empty",
    "msg.inject",
    "msg.gather",
    "msg.exchange",
    "msg.order_unexpected",
    "msg.cancel",
    "msg.data",
    "msg.delivery_complete",
    "msg.selective",
    "msg.truncated_small",
    "tagged.sizes_unexpected",
    "tagged.by_tag_expected",
    "tagged.claim_small",
    "multi_recv.packs_small",
    "rma.write_sizes",
    "rma.read_sizes",
    "rma.data_small",
    "rma.wrong_key_write",
    "atomic.op_sum",
    "atomic.op_cswap",
    "counter.sends",
    "counter.remote_writes",
    "counter.region",
    "cq.woken_small",
    "cq.descriptor",
];

pub(super) fn over_connections(cases: &[Case]) -> Vec<Case> {
    let repeat = |name| {
        let case = cases.iter().find(|case| case.name == name).expect("the list names a case");
        Case { name: format!("connected.{name}"), needs: case.needs.kind(EndpointType::MSG), ..case.clone() }
    };
    REPEATED.map(repeat).into()
}

/// One message from `from` arrives at `to`.
#[track_caller]
pub(super) fn exchange(from: &Side, to: &Side, seed: usize) {
    let room = to.empty(100);
    let (received, sent) = (to.receive(room).post(), from.send(from.filled(100, seed)).post());
    to.until("the message", || (from.progress(), to.take(received)).1).unwrap();
    from.done(sent);
    room.holds_pattern(seed);
}

#[track_caller]
fn hears_of_shutdown(side: &Side) {
    let event = side.event(side.events());
    assert!(matches!(event, Ok(Event::Shutdown { .. })), "{event:?} came in place of FI_SHUTDOWN");
}

pub(super) fn add(topic: &mut Topic<'_>) {
    making(topic);
    ending(topic);
}

fn making(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG).kind(EndpointType::MSG);
    topic.solo("data", "A request and its acceptance carry FI_OPT_CM_DATA_SIZE bytes each.", msg, |side| {
        let ((listener, events), mut caller) = (side.listener(), side.sibling());
        let len = optional("FI_OPT_CM_DATA_SIZE", listener.data_limit());
        caller.endpoint.connect(Some(&listener.address().must()), &pattern(len, 1)).must();
        let (request, data) = side.request(&events);
        assert!(data.starts_with(&pattern(len, 1)), "the request has other data");
        let mut acceptor = side.accepting(&request);
        acceptor.endpoint.accept(&pattern(len, 2)).must();
        assert!(caller.connected().starts_with(&pattern(len, 2)), "the acceptance has other data");
        acceptor.connected();
    });
    topic.solo("reject", "A rejected caller gets FI_ECONNREFUSED and the rejection's data.", msg, |side| {
        let (listener, events) = side.listener();
        side.endpoint.connect(Some(&listener.address().must()), &[]).must();
        side.request(&events).0.reject(b"no room").must();
        let failure = side.event(side.events()).expect_err("the call must fail");
        assert_eq!(
            (failure.error.kind(), failure.data.get(..7)),
            (ErrorKind::ConnectionRefused, Some(&b"no room"[..]))
        );
    });
    topic.solo("nobody", "A call to an address at which nobody listens fails.", msg, |side| {
        let address = side.listener().0.address().must();
        if side.endpoint.connect(Some(&address), &[]).is_ok() {
            side.event(side.events()).expect_err("the call must fail");
        }
    });
    topic.solo("peers", "Each end's peer is the other end.", msg, |side| {
        let listening = side.listener();
        let [caller, acceptor] = side.connection_to(&listening);
        assert_eq!(acceptor.endpoint.peer().must(), caller.endpoint.address().must());
        assert_eq!(caller.endpoint.peer().must(), acceptor.endpoint.address().must());
    });
    topic.solo("many", "A listener's connections keep their messages apart, and outlive it.", msg, |side| {
        let listening = side.listener();
        let connections: Vec<_> = (0..8).map(|_| side.connection_to(&listening)).collect();
        drop(listening);
        for (seed, [caller, acceptor]) in connections.iter().enumerate() {
            exchange(caller, acceptor, seed);
            exchange(acceptor, caller, seed + 100);
        }
        connections.iter().for_each(|[_, acceptor]| acceptor.stays_quiet());
    });
    topic.solo("early_receive", "A receive can be posted before the connection is accepted.", msg, |side| {
        let ((listener, events), mut caller) = (side.listener(), side.sibling());
        caller.endpoint.connect(Some(&listener.address().must()), &[]).must();
        let mut acceptor = side.accepting(&side.request(&events).0);
        let room = acceptor.empty(8);
        let received = acceptor.receive(room).post();
        acceptor.endpoint.accept(&[]).must();
        _ = (acceptor.connected(), caller.connected());
        let sent = caller.send(caller.filled(8, 1)).post();
        acceptor.until("the message", || (caller.progress(), acceptor.take(received)).1).unwrap();
        caller.done(sent);
        room.holds_pattern(1);
    });
    topic.solo("setname", "A passive endpoint listens at the name that it is given.", msg, |side| {
        let (address, listening) = (side.listener().0.address().must(), side.passive());
        optional("fi_setname", listening.0.rename(&address));
        listening.0.listen().must();
        assert_eq!(listening.0.address().must(), address);
        let [caller, acceptor] = side.connection_to(&listening);
        exchange(&caller, &acceptor, 1);
    });
    topic.group = Group::Core;
    topic.solo("too_much_data", "More connection data than the limit is refused.", msg, |side| {
        let too_much = vec![0; side.endpoint.option(EndpointOption::CM_DATA_SIZE).must() + 1];
        let refused = refusal(side.endpoint.connect(Some(&side.listener().0.address().must()), &too_much));
        assert_eq!(refused.kind(), ErrorKind::Invalid);
    });
    topic.solo("needs_events", "Enabling without an event queue gives FI_ENOEQ.", msg, |side| {
        let endpoint = side.domain.open_endpoint(&side.info).must();
        endpoint.bind_completion_queue(&side.queue, BindFlags::TRANSMIT | BindFlags::RECV).must();
        assert_eq!(refusal(endpoint.enable()).kind(), ErrorKind::NoEventQueue);
    });
}

fn ending(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG).kind(EndpointType::MSG);
    topic.group = Group::Manual;
    let rule = "The peer of an endpoint that shuts down gets FI_SHUTDOWN.";
    topic.pair("shutdown", rule, msg, |side| side.endpoint.shutdown().must(), hears_of_shutdown);
    topic.solo("close", "The peer of an endpoint that closes gets FI_SHUTDOWN.", msg, |side| {
        let listening = side.listener();
        for closing in [0, 1] {
            let mut ends = Vec::from(side.connection_to(&listening));
            drop(ends.remove(closing));
            hears_of_shutdown(&ends[0]);
        }
    });
    topic.group = Group::Promise;
    topic.solo("unconnected", "A send before the connection and after it gives FI_ENOTCONN.", msg, |side| {
        assert_eq!(side.send(side.empty(8)).refused().kind(), ErrorKind::NotConnected);
        let [caller, _acceptor] = side.connection_to(&side.listener());
        caller.endpoint.shutdown().must();
        assert_eq!(caller.send(caller.empty(8)).refused().kind(), ErrorKind::NotConnected);
    });
    topic.pair(
        "last_words",
        "What was sent before a shutdown can be received after it, and a further receive is cancelled.",
        msg,
        |side| {
            side.all_done((0..50).map(|seed| side.send(side.filled(1000, seed)).post()));
            side.endpoint.shutdown().must();
        },
        |side| {
            hears_of_shutdown(side);
            for seed in 0..50 {
                let room = side.empty(1000);
                side.receive(room).run();
                room.holds_pattern(seed);
            }
            assert_eq!(side.receive(side.empty(8)).fail().error.kind(), ErrorKind::Canceled);
        },
    );
    let rule = "What a peer sent on its other connections is read before the receives that its closing cancels.";
    topic.solo("last_words_elsewhere", rule, msg, |side| {
        let (listener, events) = side.listener();
        let queue = side.domain.open_completion_queue(&CqAttr::default()).must();
        let connect = |_| {
            let caller = side.domain.open_endpoint(&side.info).must();
            caller.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).must();
            caller.bind_event_queue(side.events(), BindFlags::empty(), Context(1)).must();
            caller.connect(Some(&listener.address().must()), &[]).must();
            let mut acceptor = side.accepting(&side.request(&events).0);
            acceptor.endpoint.accept(&[]).must();
            acceptor.connected();
            assert!(matches!(side.event(side.events()), Ok(Event::Connected { .. })));
            side.receive(side.empty(8)).on(&caller).post();
            (caller, acceptor)
        };
        let (_callers, acceptors): (Vec<_>, Vec<_>) = (0..4).map(connect).unzip();
        acceptors[1..]
            .iter()
            .for_each(|acceptor| _ = acceptor.send(acceptor.empty(8)).flags(OpFlags::TRANSMIT_COMPLETE).run());
        drop(acceptors);
        (0..4).for_each(|_| hears_of_shutdown(side));
        let read = || queue.read(&mut Entries::new(&mut [Completion::default()])).map_err(|error| error.kind());
        assert_eq!([(); 4].map(|()| read()), [Ok(()), Ok(()), Ok(()), Err(ErrorKind::FailureAvailable)]);
    });
    topic.pair(
        "shutdown_under_way",
        "Each operation that a shutdown meets ends exactly once.",
        msg.and(Caps::RMA),
        |side| {
            let (remote, len) = (side.remote(), side.large());
            let posted = [side.receive(side.empty(8)), side.send(side.empty(len)), side.read(side.empty(len), remote)];
            let posted = posted.map(|op| op.post());
            side.endpoint.shutdown().must();
            assert!(side.entry(posted[0]).is_err() && side.entry(posted[1]).is_err(), "nothing could have matched");
            let _either = side.entry(posted[2]);
        },
        |side| _ = (side.share(side.empty(side.large()), Access::REMOTE_READ), hears_of_shutdown(side)),
    );
    topic.solo("unreceived", "A send that needs a receive fails if its peer closes without one.", msg, |side| {
        let listening = side.listener();
        let [caller, acceptor] = side.connection_to(&listening);
        let sends =
            [caller.send(caller.empty(caller.large())), caller.send(caller.empty(8)).flags(OpFlags::MATCH_COMPLETE)];
        let posted = sends.map(|send| send.post());
        drop((acceptor.linger(), acceptor));
        posted.into_iter().for_each(|context| _ = caller.failed(context));
    });
    topic.solo("dropped_request", "A request that is dropped refuses its caller.", msg, |side| {
        let (listener, events) = side.listener();
        side.endpoint.connect(Some(&listener.address().must()), &[]).must();
        drop(side.request(&events));
        assert_eq!(side.event(side.events()).unwrap_err().error.kind(), ErrorKind::ConnectionRefused);
    });
    topic.solo("backlog", "A caller beyond the backlog is refused.", msg, |side| {
        let ((listener, events), second) = (side.passive(), side.sibling());
        listener.set_backlog(1).and_then(|()| listener.listen()).must();
        side.endpoint.connect(Some(&listener.address().must()), &[]).must();
        let _waiting = side.request(&events);
        second.endpoint.connect(Some(&listener.address().must()), &[]).must();
        assert_eq!(second.event(second.events()).unwrap_err().error.kind(), ErrorKind::ConnectionRefused);
    });
    topic.solo(
        "no_buffer",
        "A receive with a length and no memory takes an empty message, and no other.",
        msg,
        |side| {
            let [caller, acceptor] = side.connection_to(&side.listener());
            let mut nothing = acceptor.empty(1024);
            nothing.span.base = std::ptr::null_mut();
            caller.all_done([0, 8].map(|len| caller.send(caller.empty(len)).post()));
            assert_eq!(acceptor.receive(nothing).run().len, 0);
            assert_eq!(acceptor.receive(nothing).fail().error.kind(), ErrorKind::Truncated);
        },
    );
}

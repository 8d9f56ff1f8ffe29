//! What has to work between any two ports that are on one network.

use std::os::fd::BorrowedFd;

use fabric_core::*;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::*;

/// Around the limits of inline data, a buffer, an eager message and one request of the stand-in.
pub fn messages_of_every_size(near: &Place, far: &Place) {
    let (mut one, mut other) = pair(near, far);
    for len in [0, 1, 196, 197, 8192, 8193, 16384, 16385, (1 << 20) + 1] {
        assert_carries(&mut one, &mut other, &pattern(len));
        assert_carries(&mut other, &mut one, &pattern(len));
    }
}

/// The kernel will not pin it for writing.
pub fn constant_data(near: &Place, far: &Place) {
    static CONSTANT: [u8; 50_000] = [7; 50_000];
    let (mut one, mut other) = linked(near, far);
    for access in [Access::SEND, Access::REMOTE_READ] {
        let attr = RegionAttr { segments: &[CONSTANT[..].into()], access, ..Default::default() };
        // SAFETY: the memory outlives the region.
        let _region = unsafe { one.domain.register(&attr) }.unwrap();
        assert_carries(&mut one, &mut other, &CONSTANT);
    }
}

/// Its buffer is still open to the peer when the endpoints close.
pub fn a_large_send_that_nobody_takes(near: &Place, far: &Place) {
    let ((mut sender, receiver), message) = (linked(near, far), pattern(50_000));
    sender.send(&message);
    drop(receiver);
    assert_says(sender.finish_alone().unwrap_err(), &["has closed its endpoint"]);
}

/// Both call at once, and each sends more than the other has buffers for before it polls.
pub fn crossing_floods(near: &Place, far: &Place) {
    let messages: Vec<_> =
        (0..400u32).map(|number| number.to_le_bytes().repeat(1 + number as usize % 3 * 500)).collect();
    let (mut one, mut other) = pair(near, far);
    let mut rooms = [(); 2].map(|()| messages.iter().map(|message| vec![0; message.len()]).collect::<Vec<_>>());
    messages.iter().for_each(|message| [&one, &other].into_iter().for_each(|side| side.send(message)));
    for (side, rooms) in [&one, &other].into_iter().zip(&mut rooms) {
        rooms.iter_mut().for_each(|room| side.receive(room));
    }
    for _ in 0..2 * messages.len() {
        one.finish(&mut other).and(other.finish(&mut one)).unwrap();
    }
    assert!(rooms.iter().all(|rooms| *rooms == messages));
}

/// The target makes no call, so only its device can have served them.
pub fn accesses_by_the_device(near: &Place, far: &Place) {
    let (mut initiator, mut target) = pair(near, far);
    let mut memory = vec![0; 100_000];
    let region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    for len in [8, 100_000] {
        let (written, mut read) = (pattern(len), vec![0; len]);
        initiator.write(&written, 1);
        initiator.read(&mut read, 1);
        initiator.finish_alone().and(initiator.finish_alone()).unwrap();
        assert!(read == written && memory[..len] == written);
    }

    // The initiator has not heard of this, so its access kills a queue pair.
    drop(region);
    initiator.write(b"too late", 1);
    assert_says(initiator.finish(&mut target).unwrap_err(), &["key"]);
    assert_eq!(memory[..8], pattern(8));
    assert_carries(&mut initiator, &mut target, b"the connection has survived");
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    initiator.write(b"new pair", 1);
    initiator.finish_alone().unwrap();
    assert_eq!(memory[..8], *b"new pair");
}

fn is_readable(queue: &CompletionQueue, seconds: i64) -> bool {
    // SAFETY: the descriptor is open while the queue is.
    let descriptor = unsafe { BorrowedFd::borrow_raw(queue.descriptor().unwrap()) };
    let timeout = Timespec { tv_sec: seconds, tv_nsec: 20_000_000 };
    rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)).unwrap() > 0
}

/// The descriptor is quiet until a message comes, the one that makes the connection included.
pub fn a_sleeper_wakes(near: &Place, far: &Place) {
    let (mut sender, mut sleeper) = pair(near, far);
    for message in [b"first", b"later"] {
        let mut room = [0; 5];
        sleeper.receive(&mut room);
        let mut stays_quiet = || {
            until(|| {
                sleeper.poll();
                sleeper.queue.try_wait().ok()
            });
            !is_readable(&sleeper.queue, 0)
        };
        // Its own acknowledgement of the last message leaves a little later, and may have a completion.
        assert!(stays_quiet() || message == b"later" && stays_quiet());
        sender.send(message);
        assert!(is_readable(&sleeper.queue, 60));
        sleeper.finish_alone().and(sender.finish_alone()).unwrap();
        assert_eq!(room, *message);
    }
}

pub fn connected_endpoints(near: &Place, far: &Place) {
    connected_endpoints_with(near, far, || {});
}

/// Runs `once_unlistened` when the listener has closed, before the connection is used.
pub fn connected_endpoints_with(near: &Place, far: &Place, once_unlistened: impl FnOnce()) {
    let [near, far] = [near, far].map(|place| place.with(|hints| hints.endpoint.kind = EndpointType::MSG));
    let [(caller_domain, caller_events), (domain, events)] = [&near, &far].map(|place| {
        let fabric = place.registry.open_fabric(&place.best().fabric).unwrap();
        let events = fabric.open_event_queue(&EqAttr { wait: WaitObject::UNSPEC, ..EqAttr::default() });
        (fabric.open_domain(&place.best()).unwrap(), events.unwrap())
    });
    let ready = |endpoint: Result<Endpoint>, events| {
        let side = Side::around(endpoint.unwrap());
        side.endpoint.bind_event_queue(events, BindFlags::empty(), Context(0)).unwrap();
        side.endpoint.enable().unwrap();
        side
    };
    let next = |events: &EventQueue| events.read_blocking(Some(PATIENCE)).unwrap();
    let listener = domain.fabric().open_listener(domain.info()).unwrap();
    listener.bind_event_queue(&events, Context(0)).and_then(|()| listener.listen()).unwrap();

    let mut caller = ready(caller_domain.open_endpoint(caller_domain.info()), &caller_events);
    caller.endpoint.connect(Some(&listener.address().unwrap()), b"may I?").unwrap();
    let Event::Requested { request, data, .. } = next(&events) else { panic!("no request") };
    assert_eq!((&data[..], request.info().destination.clone()), (&b"may I?"[..], Some(caller.address())));
    let mut called = ready(domain.open_from_request(request.info(), &request), &events);
    called.endpoint.accept(b"yes").unwrap();
    assert!(matches!(next(&caller_events), Event::Connected { data, .. } if data == b"yes"));
    assert!(matches!(next(&events), Event::Connected { .. }));
    drop((listener, request));
    once_unlistened();
    for len in [1, 100_000] {
        assert_carries(&mut caller, &mut called, &pattern(len));
        assert_carries(&mut called, &mut caller, &pattern(len));
    }
    drop(caller);
    assert!(matches!(next(&events), Event::Shutdown { .. }));
}

/// Up to the MTU, more often than there are buffers, and with the sender known.
pub fn datagrams(near: &Place, far: &Place) {
    let wanted = |hints: &mut Info| (hints.endpoint.kind, hints.caps) = (EndpointType::DGRAM, Caps::MSG | Caps::SOURCE);
    let (near, far) = (near.with(wanted), far.with(wanted));
    let EndpointAttr { protocol, max_msg_size, .. } = near.best().endpoint;
    assert_eq!(protocol, Protocol::IB_UD);
    let (mut one, mut other) = pair(&near, &far);
    for len in (0..300).chain([max_msg_size]) {
        assert_carries(&mut one, &mut other, &pattern(len));
        assert_eq!(other.source, other.peer);
    }
    assert_says(one.try_send(&pattern(max_msg_size + 1), OpFlags::empty()).unwrap_err(), &[&max_msg_size.to_string()]);
    a_sleeper_wakes(&near, &far);
}

/// Sends to a receiver that does not poll until no more complete, and closes. All that completed arrive.
pub fn completed_sends_outlast_their_sender(near: &Place, far: &Place) {
    let (mut sender, mut receiver) = linked(near, far);
    let messages: Vec<_> = (0..600u32).map(|number| number.to_le_bytes().repeat(16)).collect();
    let mut unsent = messages.iter().peekable();
    let (mut completed, mut last_news) = (0, Instant::now());
    while completed == 0 || last_news.elapsed() < Duration::from_millis(300) {
        unsent.next_if(|message| sender.try_send(message, OpFlags::empty()).is_ok());
        if let Some(outcome) = sender.try_finish() {
            outcome.unwrap();
            (completed, last_news) = (completed + 1, Instant::now());
        }
    }
    drop(sender);
    for message in &messages[..completed] {
        let mut room = [0; 64];
        receiver.receive(&mut room);
        receiver.finish_alone().unwrap();
        assert_eq!(room[..], *message);
    }
}

/// Those with another key or none are refused in both directions, and the holders do not notice.
pub fn only_holders_of_the_key(near: &Place, far: &Place) {
    let (mut holder, mut server) = linked(&near.with_key("secret"), &far.with_key("secret"));
    let (message, mut room) = (pattern(50_000), vec![0; 50_000]);
    holder.send(&message);
    for key in ["another", ""] {
        let mut outsider = Side::at(&near.with_key(key));
        outsider.meet(&server.address());
        server.meet(&outsider.address());
        for error in [outsider.failure_of_a_send(), server.failure_of_a_send()] {
            assert_says(error, &["does not have the same key", "FI_EACCES"]);
        }
    }
    server.receive(&mut room);
    server.finish(&mut holder).and(holder.finish(&mut server)).unwrap();
    assert!(room == message);
}

/// Beyond a region or its rights, before its key is resolved and after.
pub fn refused_accesses(near: &Place, far: &Place) {
    let (mut initiator, mut target) = pair(near, far);
    let (mut memory, mut room) = (pattern(64), [0; 17]);
    let segments = [IoVec::from(&mut memory[..16])];
    let attr = RegionAttr { segments: &segments, access: Access::REMOTE_READ, requested_key: 1, ..Default::default() };
    // SAFETY: the memory outlives the region.
    let _region = unsafe { target.domain.register(&attr) }.unwrap();
    for _ in 0..2 {
        initiator.read(&mut room, 1);
        assert_says(initiator.finish(&mut target).unwrap_err(), &["does not hold 17 bytes"]);
        initiator.write(b"no", 1);
        assert_says(initiator.finish(&mut target).unwrap_err(), &["lacks FI_REMOTE_WRITE"]);
        initiator.read(&mut room[..1], 2);
        assert_eq!(initiator.finish(&mut target).unwrap_err().kind(), ErrorKind::KeyRejected);
        assert!(room == [0; 17] && memory == pattern(64));
        initiator.resolve(&mut target, 1);
    }
}

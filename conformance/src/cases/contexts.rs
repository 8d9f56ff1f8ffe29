use fabric_core::{
    Addr, AddressVector, AvAttr, BindFlags, Caps, CompletionFlags, CompletionQueue, Endpoint, EndpointType, ErrorKind,
    Event, Info, OpFlags,
};

use crate::Group;
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, optional, refusal};

const BOTH: BindFlags = BindFlags::TRANSMIT.union(BindFlags::RECV);
const SHARED: usize = usize::MAX;
const CONTEXTS: usize = 3;
const BITS: u32 = 2;

/// The fields close in this order.
struct Scalable {
    transmit: Vec<Endpoint>,
    receive: Vec<Endpoint>,
    endpoint: Endpoint,
    vector: AddressVector,
}

fn with_contexts(side: &Side, transmit: usize, receive: usize) -> Info {
    side.target.offered(|hints| {
        (hints.caps, hints.endpoint.kind) = (side.info.caps, side.info.endpoint.kind);
        (hints.endpoint.tx_ctx_cnt, hints.endpoint.rx_ctx_cnt) = (transmit, receive);
        (hints.domain.name, hints.fabric) = (side.info.domain.name.clone(), side.info.fabric.clone());
        hints.addr_format = side.info.addr_format;
    })
}

fn enabled(endpoint: Endpoint, queue: &CompletionQueue, directions: BindFlags) -> Endpoint {
    endpoint.bind_completion_queue(queue, directions).and_then(|()| endpoint.enable()).must();
    endpoint
}

impl Scalable {
    /// All of its contexts report to the side's queue.
    fn open(side: &Side) -> Self {
        let endpoint = side.domain.open_scalable_endpoint(&with_contexts(side, CONTEXTS, CONTEXTS));
        let endpoint = optional("scalable endpoints", endpoint);
        let vector = side.domain.open_address_vector(&AvAttr { rx_ctx_bits: BITS, ..AvAttr::default() }).must();
        endpoint.bind_address_vector(&vector, BindFlags::empty()).must();
        let transmit =
            |index| enabled(endpoint.open_transmit_context(index, None).must(), &side.queue, BindFlags::TRANSMIT);
        let receive = |index| enabled(endpoint.open_receive_context(index, None).must(), &side.queue, BindFlags::RECV);
        let (transmit, receive) = ((0..CONTEXTS).map(transmit).collect(), (0..CONTEXTS).map(receive).collect());
        endpoint.enable().must();
        Self { transmit, receive, endpoint, vector }
    }

    /// The other process's scalable endpoint.
    fn meet(&self, side: &Side) -> Addr {
        let address = self.endpoint.address().must();
        side.tell(address.as_bytes());
        self.vector.insert(&fabric_core::Address::new(address.format(), &side.hear())).must()
    }
}

/// Endpoints that share `context`, and the side's queue and peers.
fn members(side: &Side, context: &Endpoint, info: &Info) -> [Endpoint; 2] {
    [(); 2].map(|()| {
        let endpoint = side.domain.open_endpoint(info).must();
        endpoint.bind_shared_context(context, BindFlags::empty()).must();
        endpoint.bind_address_vector(&side.vector, BindFlags::empty()).must();
        enabled(endpoint, &side.queue, BOTH)
    })
}

/// A shared receive context, and the addresses of its members.
fn sharing_receives(side: &Side) -> ([Endpoint; 2], Endpoint, [Addr; 2]) {
    let info = with_contexts(side, 1, SHARED);
    let context = optional("shared receive contexts", side.domain.open_shared_receive_context(Some(&info.rx)));
    let members = members(side, &context, &info);
    let peers = members.each_ref().map(|member| side.vector.insert(&member.address().must()).must());
    (members, context, peers)
}

pub(super) fn add(topic: &mut Topic<'_>) {
    shared(topic);
    scalable(topic);
}

fn scalable(topic: &mut Topic<'_>) {
    let named = needs(Caps::MSG | Caps::NAMED_RX_CTX);
    topic.both(
        "scalable",
        "Each transmit context reaches the receive context that it names, and no other.",
        named,
        |side| {
            let scalable = Scalable::open(side);
            let peer = scalable.meet(side);
            for (shift, len) in [(0, 8), (1, 5000), (2, side.large())] {
                let rooms: Vec<_> = (0..CONTEXTS).map(|_| side.empty(len)).collect();
                let receives =
                    rooms.iter().zip(&scalable.receive).map(|(&room, context)| side.receive(room).on(context).post());
                let sends = (0..CONTEXTS).rev().map(|to| {
                    let send = side.send(side.filled(len, to)).peer(peer.at_context(to, BITS));
                    send.on(&scalable.transmit[(to + shift) % CONTEXTS]).post()
                });
                side.all_done(receives.chain(sends));
                rooms.iter().enumerate().for_each(|(seed, room)| room.holds_pattern(seed));
            }
            side.meet();
        },
    );
    topic.both("scalable_rma", "A transmit context reads a peer's memory.", named.and(Caps::RMA), |side| {
        let scalable = Scalable::open(side);
        let (peer, room) = (scalable.meet(side), side.empty(20_000));
        side.share(side.filled(20_000, 4), fabric_core::Access::REMOTE_READ);
        side.read(room, side.remote()).peer(peer.at_context(1, BITS)).on(&scalable.transmit[2]).run();
        room.holds_pattern(4);
        side.meet();
    });
    topic.both("one_closes", "The other contexts go on when one closes.", named, |side| {
        let mut scalable = Scalable::open(side);
        let (peer, room) = (scalable.meet(side), side.empty(64));
        drop((scalable.transmit.remove(0), scalable.receive.remove(0)));
        let received = side.receive(room).on(&scalable.receive[0]).post();
        side.all_done([
            side.send(side.filled(64, 1)).peer(peer.at_context(1, BITS)).on(&scalable.transmit[0]).post(),
            received,
        ]);
        room.holds_pattern(1);
        side.meet();
    });
    topic.both(
        "siblings_go_on",
        "Closing a context leaves the others' sends to the same peer under way.",
        named.and(Caps::TAGGED),
        |side| {
            let mut scalable = Scalable::open(side);
            let (peer, room) = (scalable.meet(side), side.empty(side.large()));
            let send = |tag: usize| {
                side.send(side.filled(side.large(), tag)).tag(tag as u64).peer(peer).on(&scalable.transmit[tag]).post()
            };
            let [_, kept] = [0, 1].map(send);
            drop((side.linger(), scalable.transmit.remove(0)));
            side.meet();
            side.all_done([side.receive(room).tag(1).on(&scalable.receive[0]).post(), kept]);
            room.holds_pattern(1);
            side.meet();
        },
    );
    topic.group = Group::Core;
    topic.solo(
        "wrong_half",
        "A context takes only the transfers of its direction, and holds its endpoint open.",
        named,
        |side| {
            let scalable = Scalable::open(side);
            assert_eq!(side.receive(side.empty(8)).on(&scalable.transmit[0]).refused().kind(), ErrorKind::Unsupported);
            assert_eq!(refusal(scalable.endpoint.open_receive_context(CONTEXTS, None)).kind(), ErrorKind::Invalid);
            assert_eq!(refusal(scalable.endpoint.check_close()).kind(), ErrorKind::Busy);
        },
    );
}

fn shared(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG);
    topic.solo("shared_transmit", "Endpoints that share a transmit context each send.", msg, |side| {
        let info = with_contexts(side, SHARED, 1);
        let context = optional("shared transmit contexts", side.domain.open_shared_transmit_context(Some(&info.tx)));
        for (seed, member) in members(side, &context, &info).iter().enumerate() {
            let room = side.empty(64);
            side.all_done([
                side.receive(room).post(),
                side.send(side.filled(64, seed)).peer(side.own_addr()).on(member).post(),
            ]);
            room.holds_pattern(seed);
        }
    });
    topic.solo(
        "shared_receive",
        "A shared context's receives are taken in order, by messages for any of its endpoints.",
        msg,
        |side| {
            let (_members, context, peers) = &sharing_receives(side);
            let rooms = [(); 6].map(|()| side.empty(side.large()));
            let posted = rooms.map(|room| side.receive(room).on(context).post());
            for (seed, len) in [8, 8, 9000, side.large(), side.large(), 0].into_iter().enumerate() {
                side.all_done([side.send(side.filled(len, seed)).peer(peers[seed % 2]).post(), posted[seed]]);
                rooms[seed].holds(&crate::rig::pattern(len, seed));
            }
        },
    );
    topic.solo(
        "shared_unexpected",
        "A later receive on a shared context takes a message that waits at any of its endpoints.",
        needs(Caps::TAGGED),
        |side| {
            let (_members, context, peers) = &sharing_receives(side);
            let sent = [0, 1].map(|seed| side.send(side.filled(64, seed)).tag(seed as u64).peer(peers[seed]).post());
            side.linger();
            for seed in [1, 0] {
                let room = side.empty(64);
                side.receive(room).tag(seed as u64).on(context).run();
                room.holds_pattern(seed);
            }
            side.all_done(sent);
        },
    );
    topic.solo(
        "shared_multi_recv",
        "A shared buffer is released by the last of its completions.",
        msg.and(Caps::MULTI_RECV),
        |side| {
            let (_members, context, peers) = &sharing_receives(side);
            for order in [[0, 1], [1, 0], [0, 1]] {
                let posted = side.receive(side.empty(256)).flags(OpFlags::MULTI_RECV).on(context).post();
                let sent = order.map(|to| side.send(side.filled(128, to)).peer(peers[to]).post());
                let releases = [(); 2].map(|()| side.done(posted).flags.contains(CompletionFlags::MULTI_RECV));
                assert_eq!(releases, [false, true]);
                side.all_done(sent);
            }
        },
    );
    topic.solo("shared_connections", "Connections can share a receive context.", msg.kind(EndpointType::MSG), |side| {
        let info = with_contexts(side, 1, SHARED);
        let context = optional("shared receive contexts", side.domain.open_shared_receive_context(Some(&info.rx)));
        let (listener, events) = side.listener();
        let connect = |()| {
            let mut caller = side.sibling();
            caller.endpoint.connect(Some(&listener.address().must()), &[]).must();
            let (request, _) = side.request(&events);
            let mut wanted = Info { domain: info.domain.clone(), ..request.info().clone() };
            wanted.endpoint.rx_ctx_cnt = SHARED;
            let acceptor = side.domain.open_from_request(&wanted, &request).must();
            acceptor.bind_shared_context(&context, BindFlags::empty()).must();
            acceptor.bind_event_queue(side.events(), BindFlags::empty(), Default::default()).must();
            let acceptor = enabled(acceptor, &side.queue, BOTH);
            acceptor.accept(&[]).must();
            assert!(matches!(side.event(side.events()), Ok(Event::Connected { .. })));
            (caller.connected(), acceptor, caller)
        };
        for (seed, (.., caller)) in [(); 2].map(connect).iter().enumerate() {
            let room = side.empty(64);
            let received = side.receive(room).on(&context).post();
            caller.send(caller.filled(64, seed)).run();
            side.done(received);
            room.holds_pattern(seed);
        }
    });
}

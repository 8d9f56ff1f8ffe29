use test_support::heap::Counting;

use super::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_peer_that_has_gone_quiet_costs_less_than_two_kibibytes() {
    const PEERS: usize = 100;
    let (mut hub, mut peers) = (Node::new(), [(); PEERS].map(|()| Node::new()));
    for peer in &mut peers {
        hub.send(peer.name(), 30_000);
        peer.send(hub.name(), 30_000);
    }
    let start = Instant::now();
    while hub.sink.frames.len() < PEERS
        || hub.transport.links.len() > PEERS
        || hub.transport.peers.iter().any(|(_, session)| session.outbound.is_bulky() || session.inbound.is_bulky())
    {
        assert!(start.elapsed() < PATIENCE);
        peers.iter_mut().chain([&mut hub]).for_each(Node::poll);
    }
    // These belong to the endpoint, however many peers it has.
    (hub.transport.pool, hub.transport.buffer) = Default::default();
    let before = Counting::held_here().bytes;
    drop(hub.transport);
    let per_peer = (before - Counting::held_here().bytes) / PEERS as isize;
    assert!((200..2048).contains(&per_peer), "{per_peer} bytes");
}

#[test]
fn sending_allocates_nothing_once_it_is_warm() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    let bytes = vec![7; 200_000];
    let mut allocations = Vec::new();
    for round in 1..=20 {
        let before = Counting::allocations_here();
        let payload = |len: usize| [IoVec::from(&bytes[..len])];
        // SAFETY: the bytes are kept until the last loan has been released.
        unsafe {
            for len in [8, 5000, 70_000] {
                a.transport.send(PeerId(0), &[1; 24], Payload { segments: &payload(len), len }).unwrap();
            }
            let whole = Payload { segments: &payload(bytes.len()), len: bytes.len() };
            a.transport.lend(PeerId(0), &[1; 24], whole, Token(0)).unwrap();
        }
        allocations.push(Counting::allocations_here() - before);
        both_until(&mut a, &mut b, |a, _| a.sink.released.len() == round);
    }
    // A pause of the test lets the transport give its buffers back.
    assert!(allocations.iter().filter(|&&count| count == 0).count() > 10, "{allocations:?}");
}

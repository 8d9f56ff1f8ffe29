use test_support::heap::Counting;

use super::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_connection_that_has_gone_quiet_costs_less_than_600_bytes() {
    const PEERS: usize = 65;
    let (mut hub, mut peers) = (Node::new(), [(); PEERS].map(|()| Node::new()));
    for peer in &mut peers {
        let connection = hub.dial(peer.name());
        peer.until(|peer| !peer.sink.accepted.is_empty());
        for size in [5000, 200_000, 30_000] {
            hub.try_send(connection, 24, size).unwrap();
            peer.send(size);
        }
    }
    let start = Instant::now();
    while hub.sink.frames.len() < 3 * PEERS
        || peers.iter().chain([&hub]).any(|node| node.carrier.chores.due().is_some())
    {
        assert!(start.elapsed() < PATIENCE);
        peers.iter_mut().chain([&mut hub]).for_each(Node::poll);
    }
    assert!(hub.is_quiet());
    // These belong to the endpoint, however many peers it has.
    (hub.carrier.pool, hub.carrier.buffer) = Default::default();
    let before = Counting::held_here().bytes;
    drop(hub.carrier);
    let each = (before - Counting::held_here().bytes) / PEERS as isize;
    assert!((200..600).contains(&each), "{each} bytes");
}

#[test]
fn sending_allocates_nothing_once_it_is_warm() {
    let (mut a, mut b) = pair();
    let bytes = vec![7; 200_000];
    let mut allocations = Vec::new();
    for round in 1..=20 {
        let before = Counting::allocations_here();
        let payload = |len: usize| [IoVec::from(&bytes[..len])];
        // SAFETY: the bytes are kept until the last loan has been released.
        unsafe {
            for len in [8, 5000, 70_000] {
                a.carrier.send(ONLY, &[1; 24], Payload { segments: &payload(len), len }).unwrap();
            }
            let whole = Payload { segments: &payload(bytes.len()), len: bytes.len() };
            a.carrier.lend(ONLY, &[1; 24], whole, Token(0)).unwrap();
        }
        allocations.push(Counting::allocations_here() - before);
        both_until(&mut a, &mut b, |a, _| a.sink.released.len() == round);
    }
    // A pause of the test lets the carrier give its buffers back.
    assert!(allocations.iter().filter(|&&count| count == 0).count() > 10, "{allocations:?}");
}

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::*;

thread_local! {
    /// This thread's allocations, and the bytes that it has allocated less those that it has freed.
    static HEAP: Cell<(usize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set((HEAP.get().0 + 1, HEAP.get().1 + layout.size() as isize));
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP.set((HEAP.get().0, HEAP.get().1 - layout.size() as isize));
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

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
    let before = HEAP.get().1;
    drop(hub.transport);
    let per_peer = (before - HEAP.get().1) / PEERS as isize;
    assert!((200..2048).contains(&per_peer), "{per_peer} bytes");
}

#[test]
fn sending_allocates_nothing_once_it_is_warm() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    let bytes = vec![7; 200_000];
    let mut allocations = Vec::new();
    for round in 1..=20 {
        let before = HEAP.get().0;
        let payload = |len: usize| [IoVec::from(&bytes[..len])];
        // SAFETY: the bytes are kept until the last loan has been released.
        unsafe {
            for len in [8, 5000, 70_000] {
                a.transport.send(PeerId(0), &[1; 24], Payload { segments: &payload(len), len }).unwrap();
            }
            let whole = Payload { segments: &payload(bytes.len()), len: bytes.len() };
            a.transport.lend(PeerId(0), &[1; 24], whole, Token(0)).unwrap();
        }
        allocations.push(HEAP.get().0 - before);
        both_until(&mut a, &mut b, |a, _| a.sink.released.len() == round);
    }
    // A pause of the test lets the transport give its buffers back.
    assert!(allocations.iter().filter(|&&count| count == 0).count() > 10, "{allocations:?}");
}

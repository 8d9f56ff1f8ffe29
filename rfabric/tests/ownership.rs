//! Memory in flight is freed exactly when its operation is over, in whatever order things are dropped.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rfabric::{Domain, Hints, Rights};

/// Only the buffers of this test have this size, and the page that aligns them.
const MARKED: usize = 777_776;

fn is_marked(layout: Layout) -> bool {
    layout.size() == MARKED + rustix::param::page_size()
}

static LIVE: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it only counts what the system's allocator does.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE.fetch_add(usize::from(is_marked(layout)), SeqCst);
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(usize::from(is_marked(layout)), SeqCst);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The buffers, and the regions, which on shm are files that peers can map.
fn live() -> usize {
    LIVE.load(SeqCst) + std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:rfabric-region").count()
}

/// The `index`th way to order `items`.
fn permutation<T>(mut items: Vec<T>, mut index: usize) -> Vec<T> {
    let mut take = |count: usize| {
        let item = items.remove(index % count);
        index /= count;
        item
    };
    (1..=5).rev().map(&mut take).collect()
}

#[test]
fn every_order_of_drops_frees_everything_and_nothing_early() {
    for order in 0..120 {
        let domain = Domain::open(&Hints::new().provider("shm").rma()).unwrap();
        let endpoint = domain.endpoint().unwrap().enable().unwrap();
        let to_self = endpoint.add_peer(endpoint.address()).unwrap();
        let buffer = || domain.buffer(MARKED).unwrap();

        // Neither of these can finish, so only the endpoint's end frees their buffers.
        endpoint.receive(buffer()).tag(1).post(0).unwrap();
        drop(endpoint.send(to_self, buffer()).tag(2).start().unwrap());
        let receiving = endpoint.receive(buffer()).tag(3).start().unwrap();
        let (region, spare) = (endpoint.expose(MARKED, Rights::Write).unwrap(), buffer());
        assert_eq!(live(), 5);

        let objects: Vec<(Box<dyn Send>, bool)> = vec![
            (Box::new(domain), false),
            (Box::new(spare), false),
            (Box::new(endpoint), true),
            (Box::new(receiving), true),
            (Box::new(region), true),
        ];
        let mut holders = 3;
        for (object, holds_the_endpoint) in permutation(objects, order) {
            drop(object);
            holders -= usize::from(holds_the_endpoint);
            assert!(holders == 0 || live() >= 2, "order {order} freed a buffer in flight");
        }
        assert_eq!(live(), 0, "order {order} leaked");
    }

    let endpoint = rfabric::Endpoint::open(&Hints::new().provider("shm")).unwrap();
    std::mem::forget(endpoint.receive(endpoint.buffer(MARKED).unwrap()).start().unwrap());
    drop(endpoint);
    assert_eq!(live(), 1, "a forgotten operation keeps its buffer");
}

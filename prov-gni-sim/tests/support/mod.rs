//! What the tests of the device and of the provider share.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod pages;
pub mod process;
pub mod side;

use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use prov_gni_sim::ugni::Node;

/// A node that no other test of this program uses, nor, very probably, of another that runs now.
pub fn fresh_node() -> Node {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    Node { id: (1 + std::process::id() % 500) as u16 * 128 + NEXT.fetch_add(1, Ordering::Relaxed), ..Node::default() }
}

/// Repeats `step` until it gives something. The limit only turns a hang into a failure.
pub fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "nothing happens");
        std::thread::yield_now();
    }
}

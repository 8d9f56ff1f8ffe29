//! What this process holds: heap, mappings and descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use test_support::heap::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that are allocated, spare capacity included.
pub fn heap() -> usize {
    Counting::held().bytes as usize
}

pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn shared_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches(" rw-s ").count()
}

pub fn allow_all_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

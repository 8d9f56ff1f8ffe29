//! What the tests of shm and auto share: a carrier with a sink that records, an endpoint, and other processes.

#![allow(dead_code, reason = "each test program uses a part")]

pub mod node;
pub mod process;
pub mod seccomp;
pub mod side;

/// Bytes that differ with `seed` and do not repeat within any ring.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..len.min(1021)).map(|index| (index * 7 + index / 256 + seed * 13) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(1021));
    bytes.truncate(len);
    bytes
}

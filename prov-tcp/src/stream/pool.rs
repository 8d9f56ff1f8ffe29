//! Buffers that pass from connections that have gone quiet to those that are busy.

use std::collections::VecDeque;

/// The most that a quiet connection keeps for itself.
pub(super) const OWN_LEN: usize = 128;

/// Smaller buffers are left to the allocator.
const LEAST_POOLED_LEN: usize = 2048;

/// The most that waits for a busy connection.
const POOLED_LEN: usize = 4 << 20;
const POOLED_BUFFERS: usize = 64;

#[derive(Default)]
pub(crate) struct Pool {
    /// Empty, and the smallest first.
    spare: Vec<VecDeque<u8>>,
}

impl Pool {
    /// Makes room in `buffer` for `more` bytes.
    #[cold]
    pub(super) fn grow(&mut self, buffer: &mut VecDeque<u8>, more: usize) {
        let capacity = (buffer.len() + more).next_power_of_two();
        let fitting = self.spare.iter().position(|spare| capacity >= LEAST_POOLED_LEN && spare.capacity() >= capacity);
        let larger = fitting.map_or_else(|| VecDeque::with_capacity(capacity), |index| self.spare.remove(index));
        move_into(buffer, larger);
    }

    /// Takes a large buffer that holds little, in exchange for one that fits.
    pub(super) fn shrink(&mut self, buffer: &mut VecDeque<u8>) {
        if buffer.capacity() <= OWN_LEN || buffer.len() > buffer.capacity() / 2 {
            return;
        }
        let large = move_into(buffer, VecDeque::with_capacity(buffer.len()));
        let pooled: usize = self.spare.iter().map(VecDeque::capacity).sum();
        let fits = self.spare.len() < POOLED_BUFFERS && pooled + large.capacity() <= POOLED_LEN;
        if fits && large.capacity() >= LEAST_POOLED_LEN {
            self.spare.insert(self.spare.partition_point(|spare| spare.capacity() < large.capacity()), large);
        }
    }
}

/// Returns the former storage, empty.
fn move_into(buffer: &mut VecDeque<u8>, mut storage: VecDeque<u8>) -> VecDeque<u8> {
    storage.append(buffer);
    std::mem::replace(buffer, storage)
}

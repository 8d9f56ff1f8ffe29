//! A batch is one frame of the inner carrier. It holds records, each after its length.

/// Large enough that the inner carrier borrows it and makes few system calls, and small enough to stay in a core's cache.
pub(super) const MAX_BATCH_LEN: usize = 256 << 10;
pub(super) const LENGTH_LEN: usize = 2;

/// Smaller buffers are left to the allocator.
const LEAST_POOLED_LEN: usize = 16 << 10;
const POOLED_BUFFERS: usize = 24;

/// The records of a batch. `None` stands for a rest that is no record.
pub(super) fn records(mut batch: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || {
        let bytes = Some(std::mem::take(&mut batch)).filter(|bytes| !bytes.is_empty())?;
        let split =
            bytes.split_first_chunk().and_then(|(len, rest)| rest.split_at_checked(u16::from_be_bytes(*len).into()));
        batch = split.map_or(&[], |(_, rest)| rest);
        Some(split.map(|(record, _)| record))
    })
}

/// Buffers for batches. The one that was used last is taken first, since it is in the cache.
#[derive(Default)]
pub(super) struct Pool(Vec<Vec<u8>>);

impl Pool {
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        let mut buffer = self.0.pop_if(|_| len >= LEAST_POOLED_LEN).unwrap_or_default();
        buffer.reserve_exact(len.saturating_sub(buffer.len()));
        buffer.resize(len, 0);
        buffer
    }

    pub(super) fn give_back(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() >= LEAST_POOLED_LEN && self.0.len() < POOLED_BUFFERS {
            self.0.push(buffer);
        }
    }
}

//! Memory that peers can reach.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use fabric_core::{self as raw, Access, BindFlags, IoVec, MrMode, RegionAttr, Result};

use crate::{Endpoint, RemoteKey};

const WORD: usize = size_of::<u64>();

/// What peers may do with a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Read it.
    Read,
    /// Write it, and update it atomically.
    Write,
    /// Both, and use the atomic operations that fetch.
    ReadWrite,
}

/// Memory that peers can read or write at any moment, and that is therefore never a slice: it is
/// copied in and out, or used as atomic words.
///
/// Dropping it revokes its key at once. An access that this cuts short fails at the peer.
pub struct Region {
    /// Before the memory, so that it closes first.
    raw: raw::Region,
    words: Vec<AtomicU64>,
    len: usize,
    _endpoint: Endpoint,
}

impl Endpoint {
    /// Makes `len` bytes of zeros that peers can reach through this endpoint, given its
    /// [`key`](Region::key). The hints must have asked for RMA or atomics.
    ///
    /// Peers are served while the endpoint is polled or waited on, and under
    /// [`automatic_progress`](crate::Hints::automatic_progress) always.
    pub fn expose(&self, len: usize, rights: Rights) -> Result<Region> {
        let words = crate::buffer::zeroed::<AtomicU64>(len.div_ceil(WORD))?;
        let domain = &self.domain().pool.domain;
        let access = match rights {
            Rights::Read => Access::REMOTE_READ,
            Rights::Write => Access::REMOTE_WRITE,
            Rights::ReadWrite => Access::REMOTE_READ | Access::REMOTE_WRITE,
        };
        let segments = &[IoVec { base: words.as_ptr().cast_mut().cast(), len }];
        let requested_key = random_key(domain.info().domain.mr_key_size)?;
        // SAFETY: the words outlive the region. The application has them only as atomics, for which any value
        // will do, and the provider copies to and from them as a device would.
        let raw = unsafe { domain.register(&RegionAttr { segments, access, requested_key, ..RegionAttr::default() }) }?;
        if domain.info().domain.mr_mode.contains(MrMode::ENDPOINT) {
            raw.bind_endpoint(&self.raw, BindFlags::empty())?;
            raw.enable()?;
        }
        Ok(Region { raw, words, len, _endpoint: self.clone() })
    }
}

/// A key of `size` bytes that cannot be guessed, and is not `FI_KEY_NOTAVAIL`.
fn random_key(size: usize) -> Result<u64> {
    Ok((raw::system::random()? >> (8 * (WORD - size.clamp(1, WORD)))).min(u64::MAX - 1))
}

impl Region {
    /// What peers need in order to reach it.
    pub fn key(&self) -> RemoteKey {
        RemoteKey::new(self.raw.key(), self.raw.base(), self.len as u64)
    }

    /// Has `counter` count the peers' writes to it. The hints must have asked for
    /// [`Caps::RMA_EVENT`](crate::Caps).
    pub fn count_writes(&self, counter: &raw::Counter) -> Result<()> {
        self.raw.bind_counter(counter, BindFlags::REMOTE_WRITE)
    }

    /// Its number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its memory as words. With rfabric's own providers these are atomic also against peers'
    /// atomic operations on `u64` and `i64`.
    pub fn words(&self) -> &[AtomicU64] {
        &self.words
    }

    /// Copies the bytes from `offset` on into `bytes`. A peer's write may be seen in part.
    ///
    /// # Panics
    ///
    /// If they reach beyond the region.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        for (word, within, done) in self.pieces(offset, bytes.len()) {
            bytes[done..][..within.len()].copy_from_slice(&word.load(Acquire).to_ne_bytes()[within]);
        }
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    ///
    /// If they reach beyond the region.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (word, within, done) in self.pieces(offset, bytes.len()) {
            let merge = |old: u64| {
                let mut new = old.to_ne_bytes();
                new[within.clone()].copy_from_slice(&bytes[done..][..within.len()]);
                u64::from_ne_bytes(new)
            };
            if within.len() == WORD {
                word.store(merge(0), Release);
            } else {
                // The rest of the word may be changing under a peer's hands.
                let _ = word.fetch_update(AcqRel, Acquire, |old| Some(merge(old)));
            }
        }
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes);
        bytes
    }

    /// Each word of a range: the bytes of it that count, and how many came before them.
    fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = (&AtomicU64, std::ops::Range<usize>, usize)> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len);
        let end = end.unwrap_or_else(|| panic!("{len} bytes at {offset} reach beyond a region of {}", self.len));
        (offset / WORD..end.div_ceil(WORD)).map(move |index| {
            let (first, last) = ((index * WORD).max(offset), (index * WORD + WORD).min(end));
            (&self.words[index], first - index * WORD..last - index * WORD, first - offset)
        })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len).finish_non_exhaustive()
    }
}

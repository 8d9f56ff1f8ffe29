//! Memory that peers can reach.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use fabric_core::{self as raw, Access, BindFlags, MrMode, RegionAttr, Result};

use crate::memory::{Allocation, Memory};
use crate::shareable::Shareable;
use crate::wording::Called;
use crate::{Endpoint, RemoteKey, View};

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

/// Memory that peers and transfers can read or write at any moment, and that is therefore never a slice: it is
/// copied in and out, used as atomic words, or given to transfers as a [`view`](Self::view).
///
/// Dropping it revokes its key at once. An access that this cuts short fails at the peer.
pub struct Region(pub(crate) Exposure);

/// A view that peers can reach until this is dropped.
pub(crate) struct Exposure {
    /// Before the view, so that it closes before the memory goes.
    raw: raw::Region,
    pub(crate) view: View,
    _endpoint: Endpoint,
}

/// The part of a copy that is less than a word.
enum Edge<'a> {
    Bytes(&'a [AtomicU8]),
    Within(&'a AtomicU64, Range<usize>),
}

/// An edge, and its place within the copy.
type Placed<'a> = (Edge<'a>, Range<usize>);

impl Endpoint {
    /// Makes `len` bytes of zeros, from a page boundary on, that peers can reach through this endpoint, given its
    /// [`key`](Region::key). The hints must have asked for RMA or atomics.
    ///
    /// Peers are served while the endpoint is polled or waited on, and under
    /// [`automatic_progress`](crate::Hints::automatic_progress) always.
    pub fn expose(&self, len: usize, rights: Rights) -> Result<Region> {
        let expose = || {
            let (pool, whole) = (&self.domain().pool, len.checked_next_multiple_of(WORD).unwrap_or(len));
            let has_shm = matches!(pool.domain.info().fabric.prov_name.as_deref(), Some("shm" | "auto"));
            let (bytes, owner): (_, Box<dyn Send>) = match has_shm.then(|| Shareable::zeroed(whole)).flatten() {
                Some(pages) => (pages.bytes, Box::new(pages)),
                None => Allocation::zeroed(whole).map(|pages| (pages.bytes, Box::new(pages) as _))?,
            };
            // SAFETY: the allocation has zeros that nothing else refers to.
            let memory = unsafe { Memory::new(pool, bytes, true, owner) }?;
            Exposure::new(self, View::new(memory).slice(..len), rights).map(Region)
        };
        expose().called("expose")
    }
}

impl Exposure {
    pub(crate) fn new(endpoint: &Endpoint, view: View, rights: Rights) -> Result<Self> {
        view.check(endpoint.domain(), rights != Rights::Read)?;
        let domain = &endpoint.domain().pool.domain;
        let access = match rights {
            Rights::Read => Access::REMOTE_READ,
            Rights::Write => Access::REMOTE_WRITE,
            Rights::ReadWrite => Access::REMOTE_READ | Access::REMOTE_WRITE,
        };
        let (segments, requested_key) = (&[view.bytes], random_key(domain.info().domain.mr_key_size)?);
        let attr = RegionAttr { segments, access, requested_key, keeps_pages: true, ..RegionAttr::default() };
        // SAFETY: the view outlives the region. Peers may write it only if it is writable, and the application then
        // has it only as atomics, for which any value will do. The provider copies to and from it as a device would.
        let raw = unsafe { domain.register(&attr) }?;
        if domain.info().domain.mr_mode.contains(MrMode::ENDPOINT) {
            raw.bind_endpoint(&endpoint.0.raw, BindFlags::empty())?;
            raw.enable()?;
        }
        Ok(Self { raw, view, _endpoint: endpoint.clone() })
    }

    pub(crate) fn key(&self) -> RemoteKey {
        RemoteKey::new(self.raw.key(), self.raw.base(), self.view.len() as u64)
    }
}

/// A key of `size` bytes that cannot be guessed, and is not `FI_KEY_NOTAVAIL`.
fn random_key(size: usize) -> Result<u64> {
    Ok((raw::system::random()? >> (8 * (WORD - size.clamp(1, WORD)))).min(u64::MAX - 1))
}

impl Region {
    /// What peers need in order to reach it.
    pub fn key(&self) -> RemoteKey {
        self.0.key()
    }

    /// A part of it, as the source or the target of this side's own transfers, whatever peers may do with it.
    ///
    /// # Panics
    ///
    /// If `range` reaches beyond the region.
    pub fn view(&self, range: impl RangeBounds<usize>) -> View {
        self.0.view.slice(range)
    }

    /// Has `counter` count the peers' writes to it. The hints must have asked for
    /// [`Caps::RMA_EVENT`](crate::Caps).
    pub fn count_writes(&self, counter: &raw::Counter) -> Result<()> {
        self.0.raw.bind_counter(counter, BindFlags::REMOTE_WRITE).called("count_writes")
    }

    /// Its number of bytes.
    pub fn len(&self) -> usize {
        self.0.view.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its memory as words. With rfabric's own providers these are atomic also against peers'
    /// atomic operations on `u64` and `i64`.
    ///
    /// # Panics
    ///
    /// If it is [memory of the program's](Endpoint::expose_owned) that does not start at a multiple of 8 bytes.
    pub fn words(&self) -> &[AtomicU64] {
        let (head, words, _) = self.cells();
        assert!(head.is_empty(), "the region's memory is not aligned for words");
        words
    }

    /// Copies the bytes from `offset` on into `bytes`. A peer's write may be seen in part.
    ///
    /// # Panics
    ///
    /// If they reach beyond the region.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        match self.whole_words(offset, bytes.len()) {
            Some(words) => load(words, bytes),
            None => self.read_pieces(offset, bytes),
        }
    }

    fn read_pieces(&self, offset: usize, bytes: &mut [u8]) {
        let (edges, words, middle) = self.pieces(offset, bytes.len());
        for (edge, place) in edges {
            match edge {
                Edge::Bytes(cells) => bytes[place].iter_mut().zip(cells).for_each(|(to, it)| *to = it.load(Acquire)),
                Edge::Within(word, part) => bytes[place].copy_from_slice(&word.load(Acquire).to_ne_bytes()[part]),
            }
        }
        load(words, &mut bytes[middle]);
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    ///
    /// If they reach beyond the region.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        match self.whole_words(offset, bytes.len()) {
            Some(words) => store(words, bytes),
            None => self.write_pieces(offset, bytes),
        }
    }

    fn write_pieces(&self, offset: usize, bytes: &[u8]) {
        let store_edge = |(edge, place): Placed<'_>| match edge {
            Edge::Bytes(cells) => bytes[place].iter().zip(cells).for_each(|(&byte, it)| it.store(byte, Release)),
            // The rest of the word may be changing under a peer's hands.
            Edge::Within(word, part) => {
                let _ = word.fetch_update(AcqRel, Acquire, |old| {
                    let mut new = old.to_ne_bytes();
                    new[part.clone()].copy_from_slice(&bytes[place.clone()]);
                    Some(u64::from_ne_bytes(new))
                });
            }
        };
        let ([first, last], words, middle) = self.pieces(offset, bytes.len());
        store_edge(first);
        store(words, &bytes[middle]);
        store_edge(last);
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }

    /// Its whole memory. Each byte belongs to one atomic, because accesses of different sizes must not race.
    #[inline]
    fn cells(&self) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
        let raw::IoVec { base, len } = self.0.view.memory.bytes;
        let head = (base.addr().wrapping_neg() % WORD).min(len);
        let (count, tail) = ((len - head) / WORD, (len - head) % WORD);
        let words = if count == 0 { std::ptr::dangling() } else { base.wrapping_add(head).cast_const().cast() };
        // SAFETY: a region's memory is initialized and writable, and has no plain reference. The three parts lie
        // within it, and the words are aligned.
        unsafe {
            (
                std::slice::from_raw_parts(base.cast(), head),
                std::slice::from_raw_parts(words, count),
                std::slice::from_raw_parts(base.add(len - tail).cast(), tail),
            )
        }
    }

    /// The words of a range that has no edges. With so few instructions, the cache misses of many copies overlap.
    #[inline]
    fn whole_words(&self, offset: usize, len: usize) -> Option<&[AtomicU64]> {
        let is_whole = (self.0.view.bytes.base.addr() | offset | len).is_multiple_of(WORD);
        let end = offset.checked_add(len).filter(|&end| is_whole && end <= self.len())?;
        self.cells().1.get(offset / WORD..end / WORD)
    }

    /// The two edges and the whole words of a range, each with its place within the range.
    fn pieces(&self, offset: usize, len: usize) -> ([Placed<'_>; 2], &[AtomicU64], Range<usize>) {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.len());
        assert!(is_inside, "{len} bytes at {offset} reach beyond a region of {}", self.len());
        let (head, words, tail) = self.cells();
        let edge = |place: Range<usize>| {
            let (at, count) = (offset + place.start, place.len());
            let edge = match at.checked_sub(head.len()).map(|at| (words.get(at / WORD), at % WORD)) {
                _ if count == 0 => Edge::Bytes(&[]),
                None => Edge::Bytes(&head[at..][..count]),
                Some((Some(word), within)) => Edge::Within(word, within..within + count),
                Some((None, within)) => Edge::Bytes(&tail[within..][..count]),
            };
            (edge, place)
        };
        let start = ((self.0.view.bytes.base.addr() + offset).wrapping_neg() % WORD).min(len);
        let (count, end) = ((len - start) / WORD, len - (len - start) % WORD);
        let whole = if count == 0 { &[] } else { &words[(offset + start - head.len()) / WORD..][..count] };
        ([edge(0..start), edge(end..len)], whole, start..end)
    }
}

#[inline]
fn load(words: &[AtomicU64], bytes: &mut [u8]) {
    for (to, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *to = word.load(Acquire).to_ne_bytes();
    }
}

#[inline]
fn store(words: &[AtomicU64], bytes: &[u8]) {
    for (&from, word) in bytes.as_chunks().0.iter().zip(words) {
        word.store(u64::from_ne_bytes(from), Release);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}

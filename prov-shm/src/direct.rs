//! Reading a large message straight from its sender, for when the sender is not there to copy it.
//!
//! An rkey names the message and a *seal*: a word in the sender that holds a random number for as
//! long as the message is exposed. Every read ends with the seal. That proves that the process id
//! still meant the sender, and that the sender had not taken its memory back.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use fabric_engine::carrier::{ConnectionId, MAX_RKEY_LEN, MAX_SEGMENTS, Payload, Rkey, Token};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most that one step reads.
const STEP: usize = 1 << 20;

/// A stretch of some process's memory. In the first of an rkey, `len` is the seal's value.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct Span {
    address: u64,
    len: u64,
}

type Spans = SmallVec<[Span; MAX_SEGMENTS]>;

fn spans(payload: Payload<'_>) -> Spans {
    let filled = payload.segments.iter().filter(|segment| segment.len > 0);
    filled.map(|segment| Span { address: segment.base.expose_provenance() as u64, len: segment.len as u64 }).collect()
}

/// Vouches for an rkey until it is dropped.
pub(crate) struct Seal(Box<AtomicU64>);

impl Seal {
    /// `value` is not 0, and no other seal anywhere has it. Declines a payload in too many parts.
    pub fn issue(payload: Payload<'_>, value: u64) -> Option<(Self, Rkey)> {
        let seal = Self(Box::new(value.into()));
        let first = Span { address: seal.0.as_ptr().expose_provenance() as u64, len: value };
        let mut rkey = Rkey::from_slice(first.as_bytes());
        rkey.extend_from_slice(spans(payload).as_bytes());
        (rkey.len() <= MAX_RKEY_LEN).then_some((seal, rkey))
    }
}

impl Drop for Seal {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The write is volatile because only another process reads it.
        unsafe { self.0.as_ptr().write_volatile(0) };
        fence(SeqCst);
    }
}

/// How a step of a pull went.
pub(crate) enum Step {
    Partway,
    Finished,
    Failed(io::Error),
}

/// A message that is to be read, unless its sender turns out to be polling.
pub(crate) struct Pull {
    pub connection: ConnectionId,
    pub token: Token,
    /// The sender's pulse when the pull was asked for.
    pub pulse: u64,
    /// When to stop waiting for the pulse to change.
    pub patience: Instant,
    seal: Span,
    source: Spans,
    room: Spans,
    len: usize,
    done: usize,
}

impl Pull {
    /// Declines an rkey that is malformed or covers less than `room`.
    ///
    /// # Safety
    ///
    /// `room` can be written for as long as the pull is stepped.
    pub unsafe fn new(
        connection: ConnectionId,
        token: Token,
        pulse: u64,
        rkey: &[u8],
        room: Payload<'_>,
    ) -> Option<Self> {
        let (&seal, source) =
            <[Span]>::ref_from_bytes(rkey).ok().filter(|_| rkey.len() <= MAX_RKEY_LEN)?.split_first()?;
        let exposed = source
            .iter()
            .try_fold(0u64, |sum, span| span.address.checked_add(span.len).and(sum.checked_add(span.len)))?;
        // Waiting is worth about as long as two cores would save by sharing the copy.
        let patience = Instant::now() + Duration::from_nanos((room.len as u64 / 32).clamp(5_000, 100_000));
        let (source, len) = (source.into(), room.len);
        (exposed >= len as u64).then(|| Self {
            connection,
            token,
            pulse,
            patience,
            seal,
            source,
            room: spans(room),
            len,
            done: 0,
        })
    }

    pub fn has_begun(&self) -> bool {
        self.done > 0
    }

    /// Reads the next part from `process`.
    pub fn step(&mut self, process: libc::pid_t) -> Step {
        let len = (self.len - self.done).min(STEP);
        let mut seal = 0u64;
        let (mut from, mut to) = (cut(&self.source, self.done, len), cut(&self.room, self.done, len));
        from.push(vector(self.seal.address, size_of_val(&seal)));
        to.push(libc::iovec { iov_base: (&raw mut seal).cast(), iov_len: size_of_val(&seal) });
        // SAFETY: it writes only to `seal` and to the room, for which the caller of `new` vouched.
        let read =
            unsafe { libc::process_vm_readv(process, to.as_ptr(), to.len() as _, from.as_ptr(), from.len() as _, 0) };
        if read < 0 {
            return Step::Failed(io::Error::last_os_error());
        }
        if read as usize != len + size_of_val(&seal) || seal != { self.seal.len } {
            return Step::Failed(io::Error::other("the message is no longer there"));
        }
        self.done += len;
        if self.done == self.len { Step::Finished } else { Step::Partway }
    }
}

/// The `len` bytes that start `skip` bytes into `spans`.
fn cut(spans: &[Span], mut skip: usize, mut len: usize) -> SmallVec<[libc::iovec; MAX_SEGMENTS + 1]> {
    let part = |span: &Span| {
        let skipped = skip.min(span.len as usize);
        let taken = len.min(span.len as usize - skipped);
        (skip, len) = (skip - skipped, len - taken);
        (taken > 0).then(|| vector(span.address + skipped as u64, taken))
    };
    spans.iter().filter_map(part).collect()
}

fn vector(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address as usize), iov_len: len }
}

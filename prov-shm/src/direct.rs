//! Reading a large message straight from its sender, where that is faster or the sender is not there to copy it.
//!
//! An rkey names the message and a *seal*: a word in the sender that holds a random number for as
//! long as the message is exposed. Every read ends with the seal. That proves that the process id
//! still meant the sender, and that the sender had not taken its memory back.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use fabric_core::IoVec;
use fabric_core::log::{self, Level, Subsystem};
use fabric_engine::carrier::{ConnectionId, MAX_RKEY_LEN, MAX_SEGMENTS, Payload, Rkey, Token};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most that one step reads.
const STEP: usize = 1 << 20;

/// In a seal's value: the sender has found a single copy faster, so the receiver should not wait for its help.
pub(crate) const READ_AT_ONCE: u64 = 1 << 63;

/// A stretch of some process's memory. In the first of an rkey, `len` is the seal's value.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct Span {
    address: u64,
    len: u64,
}

type Spans = SmallVec<[Span; MAX_SEGMENTS]>;
type Vectors = SmallVec<[libc::iovec; MAX_SEGMENTS + 1]>;

fn spans(payload: Payload<'_>) -> Spans {
    let filled = payload.segments.iter().filter(|segment| segment.len > 0);
    filled.map(|segment| Span { address: segment.base.expose_provenance() as u64, len: segment.len as u64 }).collect()
}

/// Vouches for an rkey until it is broken or dropped.
#[derive(Default)]
pub(crate) struct Seal(Box<AtomicU64>);

impl Seal {
    /// Whether an rkey has room for the parts of `payload`.
    pub fn covers(payload: Payload<'_>) -> bool {
        payload.segments.iter().filter(|segment| segment.len > 0).count() < MAX_RKEY_LEN / size_of::<Span>()
    }

    /// `value` is not 0, and no other seal anywhere has it. Declines a payload that it does not [cover](Self::covers).
    pub fn issue(&mut self, payload: Payload<'_>, value: u64) -> Option<Rkey> {
        self.set(value);
        let first = Span { address: self.0.as_ptr().expose_provenance() as u64, len: value };
        let mut rkey = Rkey::from_slice(first.as_bytes());
        rkey.extend_from_slice(spans(payload).as_bytes());
        Self::covers(payload).then_some(rkey)
    }

    /// Fails every read that has not ended.
    pub fn revoke(&mut self) {
        self.set(0);
        fence(SeqCst);
    }

    fn set(&mut self, value: u64) {
        // SAFETY: the word is ours. The write is volatile because only another process reads it.
        unsafe { self.0.as_ptr().write_volatile(value) };
    }
}

impl Drop for Seal {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// What an rkey names.
pub(crate) struct Source {
    seal: Span,
    spans: Spans,
}

impl Source {
    /// Declines an rkey that is malformed or covers less than `len`.
    pub fn new(rkey: &[u8], len: usize) -> Option<Self> {
        let (&seal, spans) =
            <[Span]>::ref_from_bytes(rkey).ok().filter(|_| rkey.len() <= MAX_RKEY_LEN)?.split_first()?;
        let exposed = spans
            .iter()
            .try_fold(0u64, |sum, span| span.address.checked_add(span.len).and(sum.checked_add(span.len)))?;
        (exposed >= len as u64).then(|| Self { seal, spans: spans.into() })
    }

    pub fn seal_value(&self) -> u64 {
        self.seal.len
    }

    /// Fills `room` with what lies `skip` bytes in.
    ///
    /// # Safety
    ///
    /// `room` can be written.
    pub unsafe fn read_into(&self, process: libc::pid_t, skip: usize, room: IoVec) -> io::Result<()> {
        let to = [libc::iovec { iov_base: room.base.cast(), iov_len: room.len }];
        // SAFETY: the caller vouches for the room.
        unsafe { self.read(process, skip, to.into_iter().collect(), room.len) }
    }

    /// # Safety
    ///
    /// `to` has `len` bytes, and can be written.
    unsafe fn read(&self, process: libc::pid_t, skip: usize, mut to: Vectors, len: usize) -> io::Result<()> {
        let (mut seal, mut from) = (0u64, cut(&self.spans, skip, len));
        from.push(vector(self.seal.address, size_of_val(&seal)));
        to.push(libc::iovec { iov_base: (&raw mut seal).cast(), iov_len: size_of_val(&seal) });
        // SAFETY: it writes only to `seal` and to what the caller vouches for.
        let read =
            unsafe { libc::process_vm_readv(process, to.as_ptr(), to.len() as _, from.as_ptr(), from.len() as _, 0) };
        if read < 0 {
            return Err(io::Error::last_os_error());
        }
        if read as usize != len + size_of_val(&seal) || seal != self.seal_value() {
            return Err(io::Error::other("the message is no longer there"));
        }
        Ok(())
    }
}

/// Logs a read that has failed, and forgets the process unless the fault was that message's.
pub(crate) fn note_failure(process: &mut Option<libc::pid_t>, error: &io::Error) {
    let Some(id) = *process else { return };
    // A bad address is the fault of one message, such as one in a device's memory.
    if error.raw_os_error().is_some_and(|code| code != libc::EFAULT) {
        *process = None;
    }
    let message = format_args!("cannot read from process {id}, which will copy instead: {error}");
    log::write(crate::NAME, Level::Info, Subsystem::EndpointData, message);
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
    source: Source,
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
        let source = Source::new(rkey, room.len)?;
        // Waiting is worth about as long as two cores would save by sharing the copy.
        let patience = Instant::now() + Duration::from_nanos((room.len as u64 / 32).clamp(5_000, 100_000));
        Some(Self { connection, token, pulse, patience, source, room: spans(room), len: room.len, done: 0 })
    }

    /// Whether it goes on even if the sender is polling.
    pub fn is_decided(&self) -> bool {
        self.done > 0 || self.source.seal_value() & READ_AT_ONCE != 0
    }

    /// Reads the next part from `process`.
    pub fn step(&mut self, process: libc::pid_t) -> Step {
        let len = (self.len - self.done).min(STEP);
        // SAFETY: the caller of `new` vouched for the room.
        if let Err(error) = unsafe { self.source.read(process, self.done, cut(&self.room, self.done, len), len) } {
            return Step::Failed(error);
        }
        self.done += len;
        if self.done == self.len { Step::Finished } else { Step::Partway }
    }
}

/// The `len` bytes that start `skip` bytes into `spans`.
fn cut(spans: &[Span], mut skip: usize, mut len: usize) -> Vectors {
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

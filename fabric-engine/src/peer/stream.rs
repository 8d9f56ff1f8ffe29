//! The count of a session's frames in each direction, and those that the peer may still lack.
//!
//! A position in a stream counts [`HEADER_UNITS`] for each header and 1 for each byte of payload, so a
//! new connection can go on in the middle of a frame.

mod salvage;

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use fabric_core::IoVec;
use smallvec::SmallVec;

use self::salvage::Salvaged;
use crate::carrier::{
    Carrier, ConnectionId, Full, INLINE_HEADER_LEN, INLINE_PAYLOAD_LEN, Inline, MAX_EAGER_LEN, Payload, Properties,
    SMALL_PAYLOAD_LEN, Token,
};
use crate::memory::{self, Segments};

/// About what keeping a frame costs beyond its payload.
pub(crate) const HEADER_UNITS: u64 = 128;
/// The header of a frame whose payload is the rest of one that an earlier connection began.
pub(crate) const TAIL: [u8; 1] = [0xfe];
/// The most that is kept in copies for one peer. Then sends wait for an acknowledgement.
const MAX_COPIED: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct Stream {
    /// The end of the last frame that was accepted for the peer.
    pub(crate) sent: u64,
    /// How much has come from the peer, and how much of that it has been told of.
    pub(crate) received: u64,
    pub(crate) told: u64,
    /// How much of `sent` is known to be with the peer.
    pub(crate) delivered: u64,
    /// How many acknowledgements the connection has been given since the stream stood at this position.
    acks: (u32, u64),
    backlog: Option<Box<Backlog>>,
}

/// The frames that the engine holds: those that are lent, and those that no carrier retains.
#[derive(Default)]
struct Backlog {
    entries: VecDeque<Entry>,
    /// How many at the end the present connection has not been given.
    unsent: usize,
    copied: u64,
    /// Payloads for a carrier that does not retain them, in one piece so that no frame allocates.
    ring: VecDeque<u8>,
    /// How many bytes have left the ring.
    ring_start: usize,
}

/// Enough for an RTS and its rkey.
const HEADER_ROOM: usize = 64;
type Header = SmallVec<[u8; HEADER_ROOM]>;

struct Entry {
    end: u64,
    header: Header,
    len: usize,
    body: Body,
    /// How many bytes had entered the ring before it.
    ring_at: usize,
    /// Whether the ring has its payload.
    is_kept: bool,
    /// What its lender is told, once the frame has left.
    token: Option<Token>,
    /// Whether the carrier may read the body.
    is_on_loan: bool,
}

enum Body {
    Copy(Vec<u8>),
    Lent(Segments),
    /// It is read only when its connection closes, and then becomes a copy.
    InRing,
    /// The same, for an inline frame's, which follows its header in the same buffer.
    AfterHeader,
}

/// Why a stream cannot go on from where the peer says that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rewind {
    Beyond,
    Lacks,
}

/// A connection, for sending on.
pub(crate) struct Outlet<'a> {
    pub(crate) carrier: &'a mut dyn Carrier,
    pub(crate) id: ConnectionId,
    pub(crate) properties: &'a Properties,
}

impl Entry {
    fn units(&self) -> u64 {
        self.len as u64 + if self.header[..] == TAIL { 0 } else { HEADER_UNITS }
    }

    fn start(&self) -> u64 {
        self.end.saturating_sub(self.units())
    }

    fn cost(&self) -> u64 {
        if matches!(self.body, Body::Lent(_)) { 0 } else { self.len as u64 + HEADER_UNITS }
    }

    /// Gives an inline payload an address that lasts.
    fn move_to_heap(&mut self) {
        if matches!(self.body, Body::AfterHeader) {
            self.body = Body::Copy(self.header.drain(INLINE_HEADER_LEN..).collect());
        }
    }

    fn header(&self) -> &[u8] {
        if matches!(self.body, Body::AfterHeader) { &self.header[..INLINE_HEADER_LEN] } else { &self.header }
    }

    fn segments(&self) -> Segments {
        match &self.body {
            Body::Copy(bytes) => memory::keep(&[IoVec::from(&bytes[bytes.len() - self.len..])]),
            Body::Lent(segments) => segments.clone(),
            Body::InRing | Body::AfterHeader => unreachable!("it has been sent on this connection"),
        }
    }
}

impl Backlog {
    /// Behind a short path's many branches the compiler takes this for cold, and would copy the entry in by a call.
    ///
    /// # Safety
    ///
    /// `bytes` start with an inline frame whose payload has `len` bytes.
    #[inline(never)]
    unsafe fn keep_inline(
        &mut self,
        end: u64,
        bytes: &MaybeUninit<[u8; HEADER_ROOM]>,
        len: usize,
        token: Option<Token>,
    ) {
        // With room for it, the entry is built in its place.
        while self.entries.len() >= self.entries.capacity() {
            self.entries.reserve(1);
        }
        self.entries.push_back(Entry {
            end,
            // SAFETY: the caller vouches for them.
            header: unsafe { Header::from_buf_and_len_unchecked(*bytes, INLINE_HEADER_LEN + len) },
            len,
            body: Body::AfterHeader,
            ring_at: self.ring_start + self.ring.len(),
            is_kept: false,
            token,
            is_on_loan: token.is_some(),
        });
    }

    fn push(&mut self, entry: Entry) {
        self.copied += entry.cost();
        // Most peers of a crowd never have more.
        if self.entries.capacity() == 0 {
            self.entries.reserve_exact(1);
        }
        self.entries.push_back(entry);
    }

    fn remove(&mut self, index: usize) -> Option<Token> {
        let entry = self.entries.remove(index)?;
        self.copied -= entry.cost();
        let unused =
            self.entries.front().map_or(self.ring.len(), |first| first.ring_at.saturating_sub(self.ring_start));
        self.ring.drain(..unused);
        self.ring_start += unused;
        entry.token
    }

    /// Copies the next entry's payload, and gives its `ring_at`.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    unsafe fn keep(&mut self, payload: Payload<'_>) -> usize {
        let at = self.ring_start + self.ring.len();
        for segment in payload.segments.iter().filter(|segment| segment.len > 0) {
            // SAFETY: the caller vouches for it, and it is not null because it is not empty.
            self.ring.extend(unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
        }
        at
    }

    /// The place of the entry that the carrier knows by `token`.
    fn find(&self, token: Token) -> Option<usize> {
        self.entries.binary_search_by_key(&token.0, |entry| entry.end).ok().filter(|&it| self.entries[it].is_on_loan)
    }
}

impl Stream {
    /// Whether frames wait to be sent again. Nothing new may pass them.
    #[inline(always)]
    pub(crate) fn has_unsent(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.unsent > 0)
    }

    /// How far the present connection has been given the stream.
    pub(crate) fn given(&self) -> u64 {
        let unsent =
            self.backlog.as_ref().and_then(|backlog| backlog.entries.get(backlog.entries.len() - backlog.unsent));
        unsent.map_or(self.sent, Entry::start)
    }

    /// Whether a lender still waits, or a carrier still reads.
    pub(crate) fn has_loans(&self) -> bool {
        self.entries().any(|entry| entry.token.is_some() || entry.is_on_loan)
    }

    /// The headers of the frames that are held and were reported as sent, and the positions at which they end.
    pub(crate) fn unacknowledged(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.entries().filter(|entry| entry.token.is_none()).map(|entry| (entry.header(), entry.end))
    }

    /// Sends a frame by copying it.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        outlet: Outlet<'_>,
        header: &[u8],
        payload: Payload<'_>,
        is_lazy: bool,
    ) -> Result<(), Full> {
        if !outlet.properties.retains && self.backlog.as_ref().is_some_and(|backlog| backlog.copied >= MAX_COPIED) {
            return Err(Full);
        }
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            if is_lazy {
                outlet.carrier.send_lazily(outlet.id, header, payload)
            } else {
                outlet.carrier.send(outlet.id, header, payload)
            }
        }?;
        self.sent += HEADER_UNITS + payload.len as u64;
        if !outlet.properties.retains {
            // SAFETY: as above.
            unsafe { self.keep_copy(header, payload) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(never)]
    unsafe fn keep_copy(&mut self, header: &[u8], payload: Payload<'_>) {
        let backlog = self.backlog.get_or_insert_default();
        // SAFETY: the caller vouches for the payload.
        let (ring_at, end, len, body) = (unsafe { backlog.keep(payload) }, self.sent, payload.len, Body::InRing);
        backlog.push(Entry {
            end,
            header: Header::from_slice(header),
            len,
            body,
            ring_at,
            is_kept: true,
            token: None,
            is_on_loan: false,
        });
    }

    /// The short way to [`send`](Self::send) on a carrier that does not retain, or with a `token` to
    /// [`lend`](Self::lend). `false` declines with no effect.
    #[inline(always)]
    pub(crate) fn post_inline(
        &mut self,
        carrier: &mut impl Carrier,
        id: ConnectionId,
        frame: Inline<'_>,
        token: Option<Token>,
    ) -> bool {
        if !carrier.posts_inline() {
            return false;
        }
        let Some(backlog) = self.backlog.as_deref_mut().filter(|it| it.copied < MAX_COPIED) else { return false };
        let (len, units) = (frame.payload_len(), HEADER_UNITS + frame.payload_len() as u64);
        let (end, mut bytes) = (self.sent + units, MaybeUninit::<[u8; HEADER_ROOM]>::uninit());
        const { assert!(INLINE_HEADER_LEN + INLINE_PAYLOAD_LEN <= HEADER_ROOM) };
        // SAFETY: any inline frame fits the bytes, and fills so many.
        let joined = unsafe {
            frame.copy_to(bytes.as_mut_ptr().cast());
            std::slice::from_raw_parts(bytes.as_ptr().cast(), INLINE_HEADER_LEN + len)
        };
        if !carrier.post_inline(id, joined, token.map(|_| Token(end))) {
            return false;
        }
        // SAFETY: the frame has been copied there.
        unsafe { backlog.keep_inline(end, &bytes, len, token) };
        (backlog.copied, self.sent) = (backlog.copied + units, end);
        true
    }

    /// Sends a frame from the lender's memory.
    ///
    /// # Safety
    ///
    /// The payload can be read until `token` is released or reclaimed, or the stream is dropped after its connection.
    pub(crate) unsafe fn lend(
        &mut self,
        outlet: Outlet<'_>,
        (header, payload): (&[u8], Payload<'_>),
        token: Token,
        is_lazy: bool,
    ) -> Result<(), Full> {
        let (end, backlog) = (self.sent + HEADER_UNITS + payload.len as u64, self.backlog.get_or_insert_default());
        if backlog.copied >= MAX_COPIED {
            return Err(Full);
        }
        // SAFETY: the caller's promise covers the carrier's use, which ends before the token is released.
        unsafe {
            if is_lazy {
                outlet.carrier.lend_lazily(outlet.id, header, payload, Token(end))
            } else {
                outlet.carrier.lend(outlet.id, header, payload, Token(end))
            }
        }?;
        let body = Body::Lent(memory::keep(payload.segments));
        // Waiting for the acknowledgement is cheaper than a copy of a larger one.
        let is_kept = !outlet.properties.retains && payload.len <= MAX_EAGER_LEN;
        // SAFETY: the caller vouches for the payload.
        let ring_at = unsafe { backlog.keep(if is_kept { payload } else { Payload::default() }) };
        backlog.push(Entry {
            end,
            ring_at,
            is_kept,
            header: Header::from_slice(header),
            len: payload.len,
            body,
            token: Some(token),
            is_on_loan: true,
        });
        self.sent = end;
        Ok(())
    }

    /// The carrier has finished with a loan. Gives the lender's token, if that is released too.
    pub(crate) fn released(&mut self, token: Token, retains: bool) -> Option<Token> {
        let backlog = self.backlog.as_mut()?;
        let index = backlog.find(token)?;
        let entry = &mut backlog.entries[index];
        entry.is_on_loan = false;
        if retains || entry.end <= self.delivered {
            return backlog.remove(index);
        }
        if entry.is_kept && matches!(entry.body, Body::Lent(_)) {
            entry.body = Body::InRing;
            backlog.copied += entry.cost();
        }
        (entry.len <= MAX_EAGER_LEN && Self::copy_entry(backlog, index)).then(|| backlog.entries[index].token.take())?
    }

    /// Stops using a lender's memory now, by copying it. The token is not released later. After `false`
    /// there was no memory for that, and the stream must not be sent again.
    pub(crate) fn reclaim(&mut self, token: Token, outlet: Option<Outlet<'_>>) -> bool {
        let Some(backlog) = &mut self.backlog else { return true };
        let Some(index) = backlog.entries.iter().position(|entry| entry.token == Some(token)) else { return true };
        if !Self::copy_entry(backlog, index) {
            return false;
        }
        let entry = &mut backlog.entries[index];
        entry.token = Some(Token::UNCLAIMED);
        entry.move_to_heap();
        if let Some(Outlet { carrier, id, .. }) = outlet.filter(|_| entry.is_on_loan) {
            carrier.reclaim(id, Token(entry.end), Payload { segments: &entry.segments(), len: entry.len });
        }
        true
    }

    fn copy_entry(backlog: &mut Backlog, index: usize) -> bool {
        let (entry, mut bytes) = (&mut backlog.entries[index], Vec::new());
        if let Body::Lent(segments) = &entry.body {
            if bytes.try_reserve_exact(entry.len).is_err() {
                return false;
            }
            // SAFETY: a lent body can be read while its entry has the token.
            unsafe { memory::gather(segments, &mut bytes) };
            entry.body = Body::Copy(bytes);
            backlog.copied += entry.cost();
        }
        true
    }

    /// Forgets the frames that end at `position` or before it. `false` if nothing was ever sent there.
    pub(crate) fn acknowledge(&mut self, position: u64, mut release: impl FnMut(Token)) -> bool {
        let is_sent = position <= self.sent;
        self.delivered = if is_sent { self.delivered.max(position) } else { self.delivered };
        let Some(backlog) = &mut self.backlog else { return is_sent };
        let mut index = 0;
        while let Some(entry) = backlog.entries.get(index).filter(|entry| is_sent && entry.end <= position) {
            if entry.is_on_loan {
                index += 1;
            } else if let Some(token) = backlog.remove(index) {
                release(token);
            }
        }
        backlog.unsent = backlog.unsent.min(backlog.entries.len() - index);
        is_sent
    }

    /// Frees the buffers that hold nothing.
    pub(crate) fn shrink(&mut self) {
        self.backlog.take_if(|backlog| backlog.entries.is_empty());
    }

    /// The peer has been told how much has come, by a frame that is not of the stream.
    pub(crate) fn note_ack(&mut self) {
        (self.told, self.acks) = (self.received, (self.trailing_acks() as u32 + 1, self.given()));
    }

    /// How many such frames follow the last of the stream.
    pub(crate) fn trailing_acks(&self) -> usize {
        if self.acks.1 == self.given() { self.acks.0 as usize } else { 0 }
    }

    /// The position before the last `count` frames that the connection was given, if those are held.
    pub(crate) fn before_last(&self, count: usize) -> Option<u64> {
        let backlog = self.backlog.as_ref()?;
        Some(backlog.entries.get((backlog.entries.len() - backlog.unsent).checked_sub(count + 1)?)?.end)
    }

    /// Closes the connection, and takes back what the peer may lack. Gives the length and the CQ data of each write by
    /// the peer's device that no poll has reported.
    pub(crate) fn close(&mut self, outlet: Outlet<'_>, mut release: impl FnMut(Token)) -> Vec<(usize, u64)> {
        let mut salvaged = Salvaged::default();
        self.acks.0 = 0;
        outlet.carrier.close(outlet.id, &mut salvaged);
        let writes = std::mem::take(&mut salvaged.writes);
        let mut former = self.backlog.take().unwrap_or_default();
        for entry in &mut former.entries {
            entry.move_to_heap();
            if matches!(entry.body, Body::InRing) {
                let at = entry.ring_at - former.ring_start;
                entry.body = Body::Copy(former.ring.range(at..at + entry.len).copied().collect());
            }
        }
        let unsent = former.entries.split_off(former.entries.len() - former.unsent);
        let mut entries = former.entries;
        if outlet.properties.retains {
            let end = unsent.front().map_or(self.sent, Entry::start);
            let mut loans = std::mem::take(&mut entries);
            entries = salvaged.into_entries(end, &mut loans);
            loans.into_iter().filter_map(|entry| entry.token).for_each(&mut release);
        }
        let mut backlog = Backlog { unsent: entries.len() + unsent.len(), ..Backlog::default() };
        for entry in entries.into_iter().chain(unsent) {
            backlog.push(Entry { is_on_loan: false, ring_at: 0, is_kept: false, ..entry });
        }
        self.backlog = (backlog.unsent > 0).then(|| Box::new(backlog));
        writes
    }

    /// Prepares to go on from `position` on a new connection.
    pub(crate) fn rewind(&mut self, position: u64, release: impl FnMut(Token)) -> Result<(), Rewind> {
        let first = self.entries().next().map_or(self.sent, Entry::start);
        if position < first {
            return Err(Rewind::Lacks);
        }
        if !self.acknowledge(position, release) {
            return Err(Rewind::Beyond);
        }
        self.delivered = position;
        self.shrink();
        let Some(backlog) = &mut self.backlog else { return Ok(()) };
        if let Some(entry) = backlog.entries.front_mut().filter(|entry| entry.start() < position) {
            let rest =
                usize::try_from(entry.end - position).ok().filter(|&rest| rest <= entry.len).ok_or(Rewind::Beyond)?;
            backlog.copied -= entry.cost();
            if let Body::Lent(segments) = &mut entry.body {
                *segments = memory::suffix(segments, entry.len - rest);
            }
            (entry.header, entry.len) = (TAIL[..].into(), rest);
            backlog.copied += entry.cost();
        }
        Ok(())
    }

    /// Sends again what the peer lacks. Succeeds if that was everything.
    pub(crate) fn resend(&mut self, outlet: Outlet<'_>, mut release: impl FnMut(Token)) -> Result<(), Full> {
        let (Some(backlog), Outlet { carrier, id, properties }) = (&mut self.backlog, outlet) else { return Ok(()) };
        while backlog.unsent > 0 {
            let index = backlog.entries.len() - backlog.unsent;
            let entry = &mut backlog.entries[index];
            let payload = Payload { segments: &entry.segments(), len: entry.len };
            let must_lend = entry.len > properties.copy_max || properties.needs_confirmation && entry.token.is_some();
            // SAFETY: the entry has its own copy or its lender's promise, and lasts while it is on loan.
            unsafe {
                if must_lend || carrier.send(id, &entry.header, payload).is_err() {
                    if !must_lend && entry.len <= SMALL_PAYLOAD_LEN {
                        return Err(Full);
                    }
                    carrier.lend(id, &entry.header, payload, Token(entry.end))?;
                    entry.is_on_loan = true;
                }
            }
            backlog.unsent -= 1;
            if properties.retains
                && !entry.is_on_loan
                && let Some(token) = backlog.remove(index)
            {
                release(token);
            }
        }
        Ok(())
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.backlog.iter().flat_map(|backlog| &backlog.entries)
    }
}

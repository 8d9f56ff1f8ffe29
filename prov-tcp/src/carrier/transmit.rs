//! Accepting frames, and writing them now, at the end of a burst, or when there is room.

use std::time::{Duration, Instant};

use fabric_core::IoVec;
use fabric_core::system::tick;
use fabric_engine::carrier::{Full, Payload, Token};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::connection::{Connection, State};
use super::{COPY_MAX, TcpCarrier};
use crate::socket;
use crate::stream::{MAX_STASH_LEN, Pool, Segments};
use crate::wire::{Kind, PREFIX_LEN, Prefix, SPACER};

/// The longest that a frame waits for the rest of its burst, and the most that waits.
const HOLD: Duration = Duration::from_micros(150);
const GATHER_LEN: u64 = 256 << 10;

/// From this size on, a payload is written from the caller's memory before it is copied.
const WRITE_FIRST_LEN: usize = 8 << 10;

/// About the most that the kernel hands to a card, or to loopback, as one packet.
const PACKET_LEN: usize = 65_400;

/// From this size on, a payload whose sender waits for an answer is not copied at all.
const LAZY_LOAN_LEN: usize = 16 << 10;

/// More than the kernel charges to the send buffer for a write, beyond its bytes.
const WRITE_OVERHEAD: usize = 1536;

/// If a process ends with input unread, its host drops what it has not sent yet. This many writes fit the congestion
/// window that an acknowledgement leaves, so none waits behind one that is unread.
const WRITES_PER_CHECK: u8 = 8;

const WRITES_PER_TURN: usize = 16;

impl TcpCarrier {
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    pub(super) unsafe fn send_copy(
        &mut self,
        key: usize,
        header: &[u8],
        payload: Payload<'_>,
        is_lazy: bool,
    ) -> Result<(), Full> {
        let len = PREFIX_LEN + header.len() + payload.len;
        let mut connection = self.connections.get_mut(key).filter(|it| it.outbound.has_room()).ok_or(Full)?;
        if connection.room < len || !connection.is_held && connection.is_unchecked(self.swept_tick) {
            self.make_room(key, len)?;
            connection = &mut self.connections[key];
        }
        connection.room -= len;
        let holds = connection.holds(self.round, is_lazy, payload.len);
        // SAFETY: the caller vouches for the payload.
        unsafe { connection.append(header, payload, holds, &mut self.pool) };
        connection.outbound.promise();
        if !(holds && (connection.is_held || self.hold(key))) {
            self.write_now(key);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the connection is closed.
    pub(super) unsafe fn send_loan(
        &mut self,
        key: usize,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        self.connections.get(key).filter(|it| it.is_open() && it.outbound.has_room()).ok_or(Full)?;
        self.check_for_hang_up(key)?;
        let connection = &mut self.connections[key];
        connection.room = connection.room.saturating_sub(PREFIX_LEN + header.len() + payload.len);
        if payload.len <= COPY_MAX {
            // SAFETY: the caller vouches for the payload.
            unsafe { connection.append(header, payload, false, &mut self.pool) };
            connection.outbound.release_when_written(token);
        } else {
            // SAFETY: the caller vouches for the payload, and closing drops the stream.
            unsafe { connection.append_loan(Kind::Lent, (header, payload), token, &mut self.pool) };
        }
        if connection.state == State::Open {
            self.write_now(key);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`send_loan`](Self::send_loan).
    pub(super) unsafe fn send_lazy_loan(
        &mut self,
        key: usize,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        let takes_it = |it: &&Connection| payload.len >= LAZY_LOAN_LEN && it.is_open() && it.outbound.has_room();
        self.connections.get(key).map(Box::as_ref).filter(takes_it).ok_or(Full)?;
        self.check_for_hang_up(key)?;
        let connection = &mut self.connections[key];
        connection.room = connection.room.saturating_sub(PREFIX_LEN + header.len() + payload.len);
        let holds = connection.holds(self.round, true, payload.len);
        // SAFETY: the caller vouches for the payload, and closing drops the stream.
        unsafe { connection.append_loan(Kind::Answered, (header, payload), token, &mut self.pool) };
        if connection.state == State::Open && !(holds && (connection.is_held || self.hold(key))) {
            self.write_now(key);
        }
        Ok(())
    }

    /// Sends a bare acknowledgement, whether or not there is room.
    pub(super) fn send_ack(&mut self, key: usize) {
        let Some(connection) = self.connections.get_mut(key).filter(|it| it.is_open()) else { return };
        let prefix = Prefix { kind: Kind::Ack, header_len: 0, payload_len: 0, ack: connection.inbound.tell() };
        connection.outbound.open_frame(&prefix.encode(), &[], &mut self.pool);
        if connection.state == State::Open {
            self.write_now(key);
        }
    }

    /// Refuses unless the socket will take `len` more bytes, which its `room` then covers.
    #[cold]
    fn make_room(&mut self, key: usize, len: usize) -> Result<(), Full> {
        if self.connections[key].state != State::Open {
            return Err(Full);
        }
        self.check_for_hang_up(key)?;
        let connection = &mut self.connections[key];
        if connection.room >= len {
            return Ok(());
        }
        // Where the kernel does not say, only a write that falls short tells.
        let (size, taken) = socket::send_buffer(&connection.socket).unwrap_or((GATHER_LEN as usize, 0));
        let (free, waiting) = (size.saturating_sub(taken), connection.outbound.unwritten() as usize);
        // The kernel charges for each packet that it cuts the bytes into.
        connection.room = (free - free / 4).saturating_sub(waiting + WRITE_OVERHEAD);
        if connection.room >= len {
            return Ok(());
        }
        if waiting > 0 {
            self.write_now(key);
            return self.make_room(key, len);
        }
        // By this rule the kernel reports room, so watching for it does not spin.
        if free < taken / 2 {
            self.watch_for_room(key);
            return Err(Full);
        }
        // The engine lends a larger payload. A small one must pass even a send buffer that is too small for it.
        if len > MAX_STASH_LEN {
            return Err(Full);
        }
        connection.room = len;
        Ok(())
    }

    /// A peer whose end the kernel knows of is not written to, although no poll has seen that yet. Bare
    /// acknowledgements are read on the way.
    fn check_for_hang_up(&mut self, key: usize) -> Result<(), Full> {
        let connection = &mut self.connections[key];
        if !connection.is_unchecked(self.swept_tick) {
            return Ok(());
        }
        (connection.checked_tick, connection.unchecked_writes) = (tick(), 0);
        let events = socket::events(&connection.socket);
        if events.intersects(PollFlags::RDHUP | PollFlags::HUP) {
            let errno = rustix::net::sockopt::socket_error(&connection.socket).ok().and_then(Result::err);
            self.stop(key, self.end_of(key, errno));
            return Err(Full);
        }
        if events.contains(PollFlags::IN) {
            let mut bytes = [0; 16 * PREFIX_LEN];
            let len =
                connection.inbound.take_acks(socket::peek(&connection.socket, &mut bytes), &mut connection.outbound);
            if len > 0 {
                let _ = socket::read(&connection.socket, &mut bytes[..len]);
            }
        }
        Ok(())
    }

    /// Nothing is held back unless a timer stands behind it.
    fn hold(&mut self, key: usize) -> bool {
        let is_covered = self.hold_timer.is_set() || self.hold_timer.set(HOLD);
        if is_covered {
            self.connections[key].is_held = true;
            self.held.push(key);
        }
        is_covered
    }

    fn write_now(&mut self, key: usize) {
        if self.held == [key] {
            self.write_held();
        } else {
            self.push(key);
        }
    }

    #[inline(always)]
    pub(super) fn end_bursts(&mut self) {
        self.round += 1;
        if !self.held.is_empty() {
            self.write_held();
        }
    }

    fn write_held(&mut self) {
        self.hold_timer.cancel();
        for index in 0..self.held.len() {
            let key = self.held[index];
            if let Some(connection) = self.connections.get_mut(key) {
                connection.is_held = false;
                self.push(key);
            }
        }
        self.held.clear();
    }

    /// Writes what the socket will take, and sees to it that the rest follows.
    pub(super) fn push(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if !connection.is_open() {
            return;
        }
        connection.unchecked_writes = connection.unchecked_writes.saturating_add(1);
        let before = connection.outbound.written();
        let outcome = connection.write_out();
        if connection.outbound.written() != before {
            self.chores.note_progress();
        }
        self.chores.note_use(key, &mut connection.upkeep);
        let (state, has_written_loan) = (connection.state, connection.outbound.has_written_loan());
        match outcome {
            Ok(()) if state == State::Open => {}
            Ok(()) => self.set_state(key, State::Open),
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => self.set_state(key, State::Blocked),
            Err(errno) => self.stop(key, self.end_of(key, Some(errno))),
        }
        if has_written_loan {
            self.note_news(key);
        }
    }

    pub(super) fn set_state(&mut self, key: usize, state: State) {
        let connection = &mut self.connections[key];
        connection.room = 0;
        match (std::mem::replace(&mut connection.state, state), state) {
            (State::Blocked, State::Blocked) => {}
            (State::Blocked, _) => self.chores.note_unblocked(key),
            (_, State::Blocked) => {
                self.watch_for_room(key);
                self.chores.note_blocked(key);
            }
            _ => {}
        }
    }

    pub(super) fn watch_for_room(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if !std::mem::replace(&mut connection.watches_for_room, true) {
            self.poller.change(&connection.socket, key, true);
            self.watch_all();
            self.attention.sweep_next();
        }
    }

    /// The socket has room. Only a poll stops watching for that, so that a sleeper learns of what
    /// the progress thread did meanwhile.
    pub(super) fn use_room(&mut self, key: usize) {
        if self.connections[key].state == State::Blocked {
            self.push(key);
        }
        let connection = &mut self.connections[key];
        if connection.state == State::Open {
            connection.watches_for_room = false;
            self.poller.change(&connection.socket, key, false);
        }
    }
}

impl Connection {
    /// Whether milliseconds or many writes may have passed since anybody looked at the socket.
    #[inline(always)]
    fn is_unchecked(&self, swept_tick: i64) -> bool {
        let now = tick();
        now != swept_tick && now != self.checked_tick || self.unchecked_writes >= WRITES_PER_CHECK
    }

    /// Counts a frame into its burst. Holding it pays only if another of this size would fit too.
    #[inline(always)]
    fn holds(&mut self, round: u64, is_lazy: bool, len: usize) -> bool {
        self.burst.continues(round, is_lazy, Instant::now) && self.outbound.unwritten() + 2 * (len as u64) < GATHER_LEN
    }

    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the stream is dropped.
    unsafe fn append_loan(
        &mut self,
        kind: Kind,
        (header, payload): (&[u8], Payload<'_>),
        token: Token,
        pool: &mut Pool,
    ) {
        let prefix = Prefix { kind, header_len: header.len(), payload_len: payload.len, ack: self.inbound.tell() };
        self.append_spacer(pool);
        self.outbound.open_frame(&prefix.encode(), header, pool);
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.outbound.lend(payload, token) };
    }

    fn append_spacer(&mut self, pool: &mut Pool) {
        self.room = self.room.saturating_sub(size_of_val(&SPACER));
        for ack in &SPACER {
            self.outbound.open_frame(ack, &[], pool);
        }
    }

    /// Copies a frame into the stream.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    unsafe fn append(&mut self, header: &[u8], payload: Payload<'_>, holds: bool, pool: &mut Pool) {
        let ack = self.inbound.tell();
        let prefix = Prefix { kind: Kind::Copied, header_len: header.len(), payload_len: payload.len, ack }.encode();
        let mut written = 0;
        if payload.len >= WRITE_FIRST_LEN && !holds && self.outbound.unwritten() == 0 {
            self.append_spacer(pool);
            let mut segments = Segments::from_slice(&[SPACER.as_flattened(), &prefix, header].map(IoVec::from));
            segments.extend_from_slice(payload.segments);
            // SAFETY: the caller vouches for the payload.
            written = unsafe { self.write_in_place(segments) };
        }
        // SAFETY: the caller vouches for the payload.
        unsafe { self.outbound.copy(&prefix, header, payload, pool) };
        self.outbound.advance(written);
    }

    /// Writes what the socket takes of a frame, and returns its length. The write that follows an error fails too.
    ///
    /// # Safety
    ///
    /// The segments can be read.
    unsafe fn write_in_place(&mut self, mut rest: Segments) -> usize {
        let len: usize = rest.iter().map(|segment| segment.len).sum();
        // The receiver starts sooner on two halves than on a full packet and a scrap.
        let packet = if (PACKET_LEN..PACKET_LEN + PACKET_LEN / 4).contains(&len) { len / 2 } else { len };
        let mut left = packet;
        let split_off = |segment: &mut IoVec| {
            let front = IoVec { base: segment.base, len: segment.len.min(left) };
            (left, segment.base, segment.len) =
                (left - front.len, segment.base.wrapping_add(front.len), segment.len - front.len);
            front
        };
        let first: Segments = rest.iter_mut().map(split_off).collect();
        let mut write = |segments: &Segments| {
            self.room = self.room.saturating_sub(WRITE_OVERHEAD);
            // SAFETY: these are parts of what the caller vouches for.
            unsafe { socket::write_from(&self.socket, segments) }.unwrap_or(0)
        };
        let written = write(&first);
        if written == packet && packet < len { written + write(&rest) } else { written }
    }

    fn write_out(&mut self) -> Result<(), Errno> {
        for _ in 0..WRITES_PER_TURN {
            if self.outbound.unwritten() == 0 {
                return Ok(());
            }
            let mut segments = Segments::new();
            self.outbound.gather(&mut segments);
            // SAFETY: the stream has not changed since it listed its memory, and lenders vouch for theirs.
            let written = unsafe { socket::write_from(&self.socket, &segments) }?;
            self.outbound.advance(written);
            self.room = self.room.saturating_sub(WRITE_OVERHEAD);
            if written < segments.iter().map(|segment| segment.len).sum() {
                break;
            }
        }
        Err(Errno::AGAIN)
    }
}

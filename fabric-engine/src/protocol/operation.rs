//! An operation that this side has initiated, from its call to its completion.

use fabric_core::{Completion, CompletionFlags, Context, Descriptor, Error, ErrorKind, OpFlags};

use super::{Origin, State};
use crate::carrier::Token;
use crate::memory::{self, Segments};
use crate::peer::PeerId;
use crate::wire::{Header, Spans};

bitflags::bitflags! {
    /// What an operation is waiting for. It is finished when that is nothing.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Awaits: u16 {
        /// Its turn to start.
        const START = 1;
        /// The device's word that an exposure has ended.
        const INVALIDATION = 2;
        /// The release of the lent source.
        const RELEASE = 4;
        /// The receiver's answer to an RTS.
        const CTS = 8;
        /// Room for the data that the receiver has asked for.
        const DATA = 16;
        /// The end of the source's exposure.
        const CONCEAL = 32;
        const ACK = 64;
        const REPLY = 128;
        /// The end of an access that the device does.
        const DEVICE = 256;
        /// The parts of a striped reply.
        const PARTS = 512;
    }
}

pub(super) struct Operation {
    pub(super) origin: Origin,
    pub(super) peer: PeerId,
    pub(super) awaits: Awaits,
    pub(super) flags: OpFlags,
    pub(super) header: Header,
    pub(super) spans: Spans,
    pub(super) source: Segments,
    pub(super) source_len: usize,
    /// What `source` points to, where it had to be gathered.
    pub(super) gathered: Vec<u8>,
    /// The application's, for the first segment of its buffers.
    pub(super) descriptor: Descriptor,
    /// Where a reply goes.
    pub(super) result: Segments,
    /// The bytes that it moves, and that a reply must have.
    pub(super) len: usize,
    pub(super) context: Context,
    pub(super) kind: CompletionFlags,
    pub(super) error: Option<Error>,
    /// Its context has closed, and it needs none of the application's memory.
    pub(super) is_orphan: bool,
    /// Its failure has been reported, but its peer may still answer it.
    pub(super) is_reported: bool,
    /// It is an inject that waits for the first contact, and has a copy of its source.
    pub(super) is_first_inject: bool,
    /// The device has found its registration gone, or its connection has ended, so it goes as frames.
    pub(super) was_revoked: bool,
    /// It was the latter, and the next handshake may show that it has landed.
    pub(super) was_cut_off: bool,
    /// The nonce and the number under which it has gone ahead of the handshake.
    pub(super) early: Option<(u64, u32)>,
    /// The receiver's number for a rendezvous that it has accepted.
    pub(super) rndv: u32,
    /// For an access that a device has: its place among its peer's operations. Once its connection has ended: the count
    /// of the target's writes with CQ data which shows that it has landed.
    pub(super) turn: u32,
}

/// What the engine has lent, or is pulling into.
#[derive(Clone, Copy)]
pub(super) enum Lender {
    Operation(u32),
    Region(u32),
    /// Of a peer's stripes. Their numbers have at most 24 bits.
    Piece(PeerId, u32),
    Part(PeerId, u32),
}

impl From<Lender> for Token {
    #[inline(always)]
    fn from(lender: Lender) -> Self {
        let (kind, number): (u64, u64) = match lender {
            Lender::Operation(id) => (0, id.into()),
            Lender::Region(id) => (1, id.into()),
            Lender::Piece(peer, number) => (2, u64::from(peer.0) << 24 | u64::from(number)),
            Lender::Part(peer, number) => (3, u64::from(peer.0) << 24 | u64::from(number)),
        };
        Self(kind << 56 | number)
    }
}

impl From<Token> for Lender {
    #[inline(always)]
    fn from(Token(token): Token) -> Self {
        let (peer, number) = (PeerId((token >> 24) as u32), token as u32 & 0xff_ffff);
        match token >> 56 {
            0 => Self::Operation(token as u32),
            1 => Self::Region(token as u32),
            2 => Self::Piece(peer, number),
            _ => Self::Part(peer, number),
        }
    }
}

impl Operation {
    #[inline(always)]
    pub(super) fn new(
        origin: Origin,
        peer: PeerId,
        header: Header,
        kind: CompletionFlags,
        context: Context,
        flags: OpFlags,
    ) -> Self {
        Self {
            origin,
            peer,
            awaits: Awaits::START,
            flags,
            header,
            spans: Spans::new(),
            source: Segments::new(),
            source_len: 0,
            gathered: Vec::new(),
            descriptor: Descriptor::default(),
            result: Segments::new(),
            len: 0,
            context,
            kind,
            error: None,
            is_orphan: false,
            is_first_inject: false,
            is_reported: false,
            was_revoked: false,
            was_cut_off: false,
            early: None,
            rndv: u32::MAX,
            turn: 0,
        }
    }

    /// Whether it waits in a queue although its call has reported it as sent.
    pub(super) fn is_held_inject(&self) -> bool {
        self.is_first_inject || self.flags.contains(OpFlags::INJECT)
    }

    /// Replaces the source with a copy of its own.
    ///
    /// # Safety
    ///
    /// The source can be read.
    pub(super) unsafe fn take_copy(&mut self) {
        let mut copy = Vec::new();
        // SAFETY: the caller vouches for it.
        unsafe { memory::gather(&self.source, &mut copy) };
        (self.source, self.gathered) = (memory::keep(&[copy[..].into()]), copy);
    }

    #[inline(always)]
    fn completion(&self) -> Completion {
        Completion { context: self.context, flags: self.kind, ..Completion::default() }
    }

    /// The call that its failure is reported under.
    fn call(&self) -> &'static str {
        match self.kind {
            kind if kind.contains(CompletionFlags::TAGGED) => "fi_tsend",
            kind if kind.contains(CompletionFlags::MSG) => "fi_send",
            kind if kind.contains(CompletionFlags::ATOMIC) => "fi_atomic",
            kind if kind.contains(CompletionFlags::READ) => "fi_read",
            _ => "fi_write",
        }
    }
}

impl State {
    /// The operation that `peer` names by `id`, if it is waiting for any of `awaited`.
    pub(super) fn awaiting(&mut self, peer: PeerId, id: u32, awaited: Awaits) -> Option<&mut Operation> {
        self.operations
            .get_mut(id as usize)
            .filter(|operation| operation.peer == peer && operation.awaits.intersects(awaited))
    }

    /// Notes that `happened` has, and finishes the operation if that was all.
    #[inline]
    pub(super) fn advance(&mut self, id: u32, happened: Awaits) {
        let operation = &mut self.operations[id as usize];
        operation.awaits -= happened;
        if operation.awaits.is_empty() {
            let peer = operation.peer;
            self.peers[peer].under_way -= 1;
            self.finish(id);
        }
    }

    /// Cancels an operation that has not started.
    pub(super) fn cancel_operation(&mut self, id: u32) {
        let requests = &mut self.peers[self.operations[id as usize].peer].requests;
        // Programs cancel from either end.
        let is_newest = requests.back() == Some(&id);
        if let Some(index) = if is_newest { Some(requests.len() - 1) } else { requests.iter().position(|&it| it == id) }
        {
            requests.remove(index);
        }
        self.fail_unstarted(id, ErrorKind::Canceled.into());
    }

    /// Fails those of a peer's operations that have not started and are `unwanted`.
    pub(super) fn fail_requests(&mut self, peer: PeerId, error: &Error, unwanted: impl Fn(&Operation) -> bool) {
        for id in std::mem::take(&mut self.peers[peer].requests) {
            if unwanted(&self.operations[id as usize]) {
                self.fail_unstarted(id, error.clone());
            } else {
                self.peers[peer].requests.push_back(id);
            }
        }
    }

    /// Fails an operation that is in no queue.
    pub(super) fn fail_unstarted(&mut self, id: u32, error: Error) {
        self.operations[id as usize].error = Some(error);
        self.finish(id);
    }

    /// Reports an operation and forgets it.
    pub(super) fn finish(&mut self, id: u32) {
        self.report_operation(id);
        self.operations.remove(id as usize);
    }

    /// Reports an operation, unless that has been done.
    #[inline(always)]
    pub(super) fn report_operation(&mut self, id: u32) {
        let operation = &mut self.operations[id as usize];
        if std::mem::replace(&mut operation.is_reported, true) {
            return;
        }
        let (origin, len, wanted) = (operation.origin, operation.len, operation.flags.contains(OpFlags::COMPLETION));
        let completion = operation.completion();
        self.contexts[origin.ctx].room += 1;
        match operation.error.take() {
            None => self.succeed(origin, completion, None, wanted, len),
            Some(error) => self.report_failure(id, error),
        }
    }

    #[cold]
    fn report_failure(&mut self, id: u32, error: Error) {
        let operation = &self.operations[id as usize];
        let error = error.during(operation.call(), format_args!("to {}", self.peers.address(operation.peer)));
        self.fail(operation.origin, operation.completion(), None, error.into());
    }
}

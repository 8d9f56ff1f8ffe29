//! The outbound half of a connection: it sends short messages and posts transactions.

use std::collections::VecDeque;
use std::sync::Arc;

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::mailbox::Mailbox;
use super::memory::{Place, Side};
use super::packet::{self, PIECE_LEN, Reply, Request, WINDOW};
use super::socket::Socket;
use super::timing::{Wire, has_come};
use super::{Injector, Local, Path, Post, Return, Timing, Transfer};

/// How often the NIC sends a lost short message again.
const SMSG_RETRANSMITS: u32 = 10;

pub(super) struct Channel {
    pub socket: Arc<Socket>,
    ptag: u8,
    wire: Wire,
    mailbox: Mailbox,
    sent: u64,
    /// The last message was refused, and the sender waits for a credit.
    pub starved: bool,
    /// The next message is spared from hidden credits.
    spared: bool,
    transactions: VecDeque<Transaction>,
    /// The outcomes that nobody has fetched.
    pub finished: VecDeque<Result<(), Return>>,
    /// The cost of the unanswered requests.
    in_flight: usize,
}

struct Transaction {
    post: Post,
    outcome: Result<(), Return>,
    due: u64,
    /// Counts of pieces.
    pieces: usize,
    asked: usize,
    answered: usize,
}

impl Transaction {
    /// The offset and the length of a piece.
    fn piece(&self, number: usize) -> (usize, usize) {
        (number * PIECE_LEN, (self.post.len() - number * PIECE_LEN).min(PIECE_LEN))
    }

    fn fail(&mut self, error: Return) {
        (self.outcome, self.pieces) = (self.outcome.and(Err(error)), self.asked);
    }
}

fn place(ptag: u8, local: Local, offset: usize) -> Option<Place> {
    Some(Place { ptag, handle: local.handle?, address: local.address.wrapping_add(offset) as u64 })
}

impl Channel {
    pub fn new(socket: Arc<Socket>, mailbox: Mailbox, ptag: u8, timing: Timing) -> Self {
        Self {
            socket,
            ptag,
            wire: Wire::new(timing),
            mailbox,
            sent: 0,
            starved: false,
            spared: true,
            transactions: VecDeque::new(),
            finished: VecDeque::new(),
            in_flight: 0,
        }
    }

    pub fn unreleased(&self) -> u64 {
        self.sent.wrapping_sub(self.mailbox.released().get())
    }

    fn has_credit(&self) -> bool {
        self.unreleased() < self.mailbox.shape.credits.into()
    }

    pub fn send(&mut self, tag: u8, parts: &[&[u8]], injector: &Injector) -> Result<(), Return> {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > self.mailbox.shape.message_len as usize {
            return Err(Return::ErrorResource);
        } else if self.socket.is_shut_down() {
            return Err(Return::InvalidState);
        }
        self.starved = !self.has_credit() || !self.spared && injector.hides_credits();
        self.spared = self.starved;
        if self.starved {
            return Err(Return::NotDone);
        }
        let mut due = self.wire.book(Path::Fma, len);
        for retransmits in 0.. {
            if !injector.loses_short_message() {
                break;
            } else if retransmits == SMSG_RETRANSMITS {
                return Err(Return::TransactionError);
            }
            due = self.wire.book(Path::Fma, len);
        }
        self.mailbox.fill(self.sent, tag, parts, due);
        self.sent += 1;
        if self.mailbox.sent().set(self.sent) {
            self.socket.interrupt();
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Nic::post`](super::Nic::post).
    pub unsafe fn post(&mut self, post: Post, lost: bool, scratch: &mut [u8]) {
        let (due, pieces) = (self.wire.book(post.path(), post.len()), post.len().div_ceil(PIECE_LEN).max(1));
        let mut transaction = Transaction { post, outcome: Ok(()), due, pieces, asked: 0, answered: 0 };
        let local = if let Transfer::Put(_, source, _) = post.transfer { Some(source) } else { post.destination() };
        let local = local.and_then(|local| place(self.ptag, local, 0));
        let allowed = local.map_or(Ok(()), |local| local.check(Side::Local, post.destination().is_some(), post.len()));
        if let Err(error) = if lost { Err(Return::TransactionError) } else { allowed } {
            transaction.fail(error);
        }
        self.transactions.push_back(transaction);
        self.ask(scratch);
    }

    /// Sends the next pieces, as far as the window goes.
    fn ask(&mut self, scratch: &mut [u8]) {
        for transaction in &mut self.transactions {
            while transaction.asked < transaction.pieces {
                let (offset, len) = transaction.piece(transaction.asked);
                if self.in_flight + packet::cost(len) > WINDOW {
                    return;
                }
                let bytes = &mut scratch[..len];
                match request(self.ptag, &transaction.post, offset, bytes) {
                    Err(error) => transaction.fail(error),
                    Ok(request) => {
                        let body = if request.kind == packet::PUT { &*bytes } else { &[] };
                        match self.socket.send(request.as_bytes(), body, None) {
                            Ok(()) => {}
                            Err(Errno::AGAIN) => return,
                            Err(_) => return self.socket.shutdown(),
                        }
                        transaction.asked += 1;
                        self.in_flight += packet::cost(len);
                    }
                }
            }
        }
    }

    /// Fails the oldest transaction, whose replies then write nothing.
    pub fn cancel(&mut self) {
        if let Some(transaction) = self.transactions.front_mut() {
            transaction.fail(Return::InvalidState);
        }
    }

    /// No reply will come: finishes the transactions that have all theirs, and drops the rest.
    /// Returns how many have finished.
    pub fn end(&mut self) -> usize {
        let before = self.finished.len();
        let answered = self.transactions.drain(..).take_while(|it| it.answered == it.pieces);
        self.finished.extend(answered.map(|transaction| transaction.outcome));
        self.starved = false;
        self.finished.len() - before
    }

    /// `None` if the reply makes no sense.
    pub fn take_reply(&mut self, reply: &[u8]) -> Option<()> {
        let (&[_, code, ..], bytes): (&Reply, _) = reply.split_first_chunk()?;
        let transaction = self.transactions.iter_mut().find(|transaction| transaction.answered < transaction.asked)?;
        let (offset, len) = transaction.piece(transaction.answered);
        let destination = transaction.post.destination().and_then(|local| place(self.ptag, local, offset));
        let outcome = match (code, destination.filter(|_| transaction.outcome.is_ok())) {
            (0, None) => Ok(()),
            (0, Some(destination)) => destination.write(Side::Local, Some(bytes).filter(|bytes| bytes.len() == len)?),
            (code, _) => Err(Return::from_code(code)?),
        };
        if let Err(error) = outcome {
            transaction.fail(error);
        }
        transaction.answered += 1;
        self.in_flight -= packet::cost(len);
        Some(())
    }

    /// Moves the transactions along, and returns how many have finished.
    pub fn step(&mut self, scratch: &mut [u8]) -> usize {
        self.starved = self.starved && !self.has_credit();
        self.ask(scratch);
        let before = self.finished.len();
        while let Some(first) = self.transactions.front()
            && first.answered == first.pieces
            && has_come(first.due)
        {
            self.finished.push_back(first.outcome);
            self.transactions.pop_front();
        }
        self.finished.len() - before
    }

    /// Whether steps have nothing to do until the next message or transaction. If so, it gives memory back.
    pub fn rests(&mut self) -> bool {
        let rests = !self.starved && self.transactions.is_empty();
        if rests {
            self.transactions.shrink_to_fit();
        }
        rests
    }

    /// Prepares for a sleep. `false` if a step has work, or will have with no word from the peer.
    pub fn arm(&self) -> bool {
        if self.starved {
            self.mailbox.released().watch();
        }
        let waits_for_peer = |first: &Transaction| first.answered < first.asked;
        !(self.starved && self.has_credit()) && self.transactions.front().is_none_or(waits_for_peer)
    }
}

/// The request for the piece of `post` at `offset`. A put's data is left in `bytes`.
fn request(ptag: u8, post: &Post, offset: usize, bytes: &mut [u8]) -> Result<Request, Return> {
    let common = Request {
        len: bytes.len() as u16,
        remaining: (post.len() - offset) as u32,
        handle: post.remote_handle.0,
        address: post.remote_address + offset as u64,
        ..Request::default()
    };
    Ok(match post.transfer {
        Transfer::Put(_, source, _) => {
            match place(ptag, source, offset) {
                Some(source) => source.read(Side::Local, bytes)?,
                None if bytes.is_empty() => {}
                // SAFETY: whoever posted it vouched for a source that has no registration.
                None => bytes.copy_from_slice(unsafe {
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance(source.address + offset), bytes.len())
                }),
            }
            Request { kind: packet::PUT, ..common }
        }
        Transfer::Get(..) => Request { kind: packet::GET, ..common },
        Transfer::Amo(amo, result) => {
            let kind = if result.is_some() { packet::FETCHING_AMO } else { packet::AMO };
            Request { kind, command: amo.command as u8, operands: amo.operands, ..common }
        }
    })
}

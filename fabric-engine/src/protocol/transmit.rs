//! Turning queued operations and answers into frames, as the transport has room.

use fabric_core::{AtomicClass, IoVec, OpFlags, Result};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::link::Link;
use super::operation::{Awaits, Lender};
use super::peers::{Peer, SELF};
use super::{Chore, Engine, State};
use crate::memory;
use crate::transport::{Full, MAX_TICKET_LEN, Payload, PeerId, Route, Token, Transport};
use crate::wire::{AtomicRequest, Frame, Header, flag, kind};

/// A small reply's bytes, copied when it was asked for so that later writes cannot change them.
pub(super) type Snapshot = SmallVec<[u8; 32]>;

/// Something that a peer is waiting for.
pub(super) enum Answer {
    Plain(Header),
    Credit,
    /// A frame that makes or ends a connection, and the application's data.
    Greeting(Header, Box<[u8]>),
    /// The bytes of an inject that was offered, and whose station is closing.
    Legacy(Header, Box<[u8]>),
    /// An inject that has not started, and whose station is closing.
    Inject(u32),
    Reply {
        op: u32,
        bytes: Snapshot,
    },
    /// What a key stands for to the device.
    Grant(u64),
    /// A large read, by its number among the loans.
    Region(u32),
    /// An offer that was matched, by its number among the fetches.
    Fetch(u32),
    /// The first `len` bytes of an offer, which the receiver has asked for under `their_id`.
    Data {
        op: u32,
        len: usize,
        their_id: u32,
    },
}

impl State {
    /// Notes that `peer` has something to send.
    #[inline]
    pub(super) fn list(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.peers[peer].listed, true) {
            self.ready.push(peer);
        }
    }

    pub(super) fn answer(&mut self, peer: PeerId, answer: Answer) {
        self.peers[peer].answers.push_back(answer);
        self.list(peer);
    }
}

/// Sends a frame with the credit that is owed, and says whether its payload was lent.
///
/// # Safety
///
/// The payload can be read during the call and, with a `lender`, until it is released.
#[inline]
pub(super) unsafe fn put<T: Transport>(
    link: &mut Link<T>,
    (id, peer): (PeerId, &mut Peer),
    mut header: Header,
    extend: impl FnOnce(&mut Frame),
    payload: Payload<'_>,
    lender: Option<Lender>,
) -> Result<bool, Full> {
    header.credit = peer.credit.returnable_kib().into();
    let mut frame = Frame::new(&header);
    extend(&mut frame);
    let loan = lender.filter(|_| peer.route.is_some_and(|route| payload.len > route.copy_max)).map(Token::from);
    // SAFETY: the caller's promise is the one that is needed.
    unsafe { link.put(id, frame.as_bytes(), payload, loan) }?;
    peer.credit.returned(header.credit.get());
    Ok(loan.is_some())
}

pub(super) fn put_bytes<T: Transport>(
    link: &mut Link<T>,
    peer: (PeerId, &mut Peer),
    header: Header,
    bytes: &[u8],
) -> Result<(), Full> {
    let payload = Payload { segments: &[IoVec::from(bytes)], len: bytes.len() };
    // SAFETY: the bytes are borrowed for the call, and are not lent.
    unsafe { put(link, peer, header, |_| {}, payload, None) }.map(drop)
}

impl<T: Transport> Engine<T> {
    /// How `id` is reached; the transport meets the peer on first use.
    #[inline]
    pub(super) fn route(&mut self, id: PeerId) -> Result<Route> {
        self.state.peers[id].route.map_or_else(|| self.meet(id), Ok)
    }

    #[cold]
    fn meet(&mut self, id: PeerId) -> Result<Route> {
        self.approach(id)?;
        let peer = &mut self.state.peers[id];
        let route = self
            .link
            .introduce(id, &peer.address)
            .inspect_err(|_| peer.trial.take_if(|trial| trial.is_unbegun()).map_or((), drop))?;
        (peer.route, peer.traffic.route) = (Some(route), route.name);
        if self.continue_trial(id).is_err() {
            self.state.list(id);
        }
        if route.connected {
            self.state.open_direct_path(id);
        }
        Ok(route)
    }

    /// Does the chores and sends what is queued, until nothing more can go.
    pub(super) fn pump(&mut self) {
        loop {
            self.do_chores();
            let mut index = 0;
            while let Some(&id) = self.state.ready.get(index) {
                if self.serve(id).is_ok() {
                    self.state.peers[id].listed = false;
                    self.state.ready.swap_remove(index);
                } else {
                    index += 1;
                }
            }
            if !self.link.has_loopback() {
                return;
            }
            self.link.deliver_loopback(&mut self.state);
        }
    }

    pub(super) fn do_chores(&mut self) {
        while let Some(chore) = self.state.chores.pop() {
            self.do_chore(chore);
        }
    }

    fn do_chore(&mut self, chore: Chore) {
        match chore {
            Chore::Conceal(peer, id) => {
                self.link.transport.conceal(peer, Lender::Operation(id).into());
                self.state.advance(id, Awaits::CONCEAL);
            }
            Chore::Disconnect(peer, fault) => {
                if peer != SELF {
                    self.link.transport.disconnect(peer);
                }
                self.state.fail_peer(peer, *fault);
            }
            Chore::Sweep => self.sweep(),
        }
    }

    /// Sends what is queued for one peer. Succeeds if that was everything.
    fn serve(&mut self, id: PeerId) -> Result<(), Full> {
        let peer = &self.state.peers[id];
        if peer.answers.is_empty() && peer.requests.is_empty() && peer.trial.is_none() {
            return Ok(());
        }
        if let Err(error) = self.route(id) {
            self.link.transport.disconnect(id);
            self.state.fail_peer(id, error.into_fault());
            return Ok(());
        }
        if self.state.peers[id].trial.is_some() {
            self.continue_trial(id)?;
            if self.state.peers[id].trial.is_some() {
                // Its next frame lists the peer again.
                return Ok(());
            }
        }
        while let Some(answer) = self.state.peers[id].answers.pop_front() {
            if let Err(full) = self.send_answer(id, &answer) {
                self.state.peers[id].answers.push_front(answer);
                return Err(full);
            }
        }
        while let Some(&request) = self.state.peers[id].requests.front() {
            self.start(request)?;
            self.state.peers[id].requests.pop_front();
        }
        Ok(())
    }

    fn send_answer(&mut self, id: PeerId, answer: &Answer) -> Result<(), Full> {
        let Self { link, state } = self;
        let peer = &mut state.peers[id];
        match *answer {
            Answer::Plain(header) => put_bytes(link, (id, peer), header, &[])?,
            Answer::Greeting(header, ref data) | Answer::Legacy(header, ref data) => {
                put_bytes(link, (id, peer), header, data)?
            }
            Answer::Inject(op) => {
                self.start(op)?;
                // It has counted as under way since it left the requests.
                self.state.peers[id].under_way -= 1;
            }
            Answer::Reply { op, ref bytes } => {
                put_bytes(link, (id, peer), Header::new(kind::REPLY, 0, op, 0, 0), bytes)?
            }
            Answer::Credit => {
                let header = Header::new(kind::CREDIT, 0, 0, peer.credit.is_withholding().into(), 0);
                put_bytes(link, (id, peer), header, &[])?;
                peer.credit.frame_sent();
            }
            Answer::Grant(key) => self.send_grant(id, key)?,
            Answer::Region(number) => {
                let loan = &mut state.loans[number as usize];
                let header = Header::new(kind::REPLY, 0, loan.op, 0, 0);
                let payload = Payload { segments: &loan.segments, len: loan.len };
                // SAFETY: a region that closes takes its loans back first.
                loan.lent = unsafe { put(link, (id, peer), header, |_| {}, payload, Some(Lender::Region(number))) }?;
                if !loan.lent {
                    state.end_loan(number);
                }
            }
            Answer::Fetch(number) => {
                let fetch = &mut state.fetches[number as usize];
                let ticket = std::mem::take(&mut fetch.ticket);
                let room = Payload { segments: &fetch.claim.room, len: fetch.len };
                // SAFETY: the receive's buffer is the engine's until the fetch ends.
                let is_pulled = !ticket.is_empty()
                    && unsafe { link.transport.pull(id, &ticket, room, fetch.claim.descriptor, Token(number.into())) };
                if !is_pulled {
                    put_bytes(
                        link,
                        (id, peer),
                        Header::new(kind::ACCEPT, 0, fetch.op, fetch.len as u64, number.into()),
                        &[],
                    )?;
                    fetch.accepted = true;
                }
            }
            Answer::Data { op, len, their_id } => {
                let operation = &mut state.operations[op as usize];
                let wants_ack = operation.header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH);
                let header = Header::new(kind::DATA, if wants_ack { flag::ACK_ON_ARRIVAL } else { 0 }, their_id, 0, 0);
                let payload = Payload { segments: &memory::prefix(&operation.source, len), len };
                // SAFETY: the source is the engine's until the operation finishes, which a loan delays.
                let lent = unsafe { put(link, (id, peer), header, |_| {}, payload, Some(Lender::Operation(op))) }?;
                operation.awaits.set(Awaits::RELEASE, lent);
                operation.awaits.set(Awaits::ACK, wants_ack);
                state.advance(op, Awaits::DATA);
            }
        }
        Ok(())
    }

    /// Sends the first frame of an operation whose peer has a route, unless it must wait.
    pub(super) fn start(&mut self, id: u32) -> Result<(), Full> {
        if self.state.peers[self.state.operations[id as usize].peer].trial.is_some() {
            return Err(Full);
        }
        if T::NATIVE && self.start_natively(id)? {
            return Ok(());
        }
        let Self { link, state } = self;
        let operation = &mut state.operations[id as usize];
        let peer = &mut state.peers[operation.peer];
        let route = peer.route.ok_or(Full)?;
        let is_urgent = operation.is_bequeathed;
        if operation.flags.contains(OpFlags::FENCE) && peer.under_way > 0 && !is_urgent {
            return Err(Full);
        }
        let mut header = Header { op: (operation.header.op.get() | id).into(), ..operation.header };
        let payload = Payload { segments: &operation.source, len: operation.source_len };
        let inject = operation.flags.contains(OpFlags::INJECT);
        let is_message = header.kind == kind::MESSAGE;
        let lender = Lender::Operation(id);

        let mut awaits = Awaits::empty();
        if is_message && !is_urgent && !(payload.len <= route.eager_max && peer.credit.covers(payload.len, inject)) {
            // Credit that is merely on its way is waited for: an offer would wait for a receive.
            if inject || payload.len <= route.eager_max && !peer.credit.starved {
                return Err(Full);
            }
            header.kind = kind::OFFER;
            let worth_pulling = operation.peer != SELF && payload.len > route.eager_max;
            // SAFETY: the source is the engine's until the operation finishes, which an exposure delays.
            let ticket = worth_pulling
                .then(|| unsafe { link.transport.expose(operation.peer, payload, operation.descriptor, lender.into()) })
                .flatten();
            let extend = |frame: &mut Frame| {
                frame.append((payload.len as u64).to_le().as_bytes());
                frame.append(ticket.as_deref().filter(|ticket| ticket.len() <= MAX_TICKET_LEN).unwrap_or_default());
            };
            // SAFETY: there is no payload.
            let offered = unsafe { put(link, (operation.peer, peer), header, extend, Payload::default(), None) };
            if offered.is_err() && ticket.is_some() {
                link.transport.conceal(operation.peer, lender.into());
            }
            offered?;
            awaits = if ticket.is_some() { Awaits::ACCEPT | Awaits::CONCEAL } else { Awaits::ACCEPT };
        } else {
            let extend = |frame: &mut Frame| frame.append_spans(&operation.spans);
            // SAFETY: the source is the engine's until the operation finishes, which a loan delays.
            // An inject starts during its call, and is too small to be lent.
            let lent = unsafe { put(link, (operation.peer, peer), header, extend, payload, Some(lender)) }?;
            awaits.set(Awaits::RELEASE, lent);
            if is_message {
                peer.credit.overspend(payload.len);
            }
            awaits |= answer_to(&header);
        }
        if !route.connected && awaits.is_empty() {
            awaits = Awaits::CONNECTION;
        }
        operation.awaits = awaits;
        peer.under_way += 1;
        peer.traffic.count(operation.len);
        state.advance(id, Awaits::empty());
        Ok(())
    }
}

/// What the peer sends back for a frame that is not an offer.
fn answer_to(header: &Header) -> Awaits {
    let fetches = || AtomicRequest::unpack(header.a.get()).is_some_and(|request| request.class != AtomicClass::Update);
    match header.kind {
        kind::MESSAGE if !header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) => Awaits::empty(),
        kind::READ => Awaits::REPLY,
        kind::ATOMIC if fetches() => Awaits::REPLY,
        _ => Awaits::ACK,
    }
}

//! Turning queued operations and answers into frames, as carriers have room.

use fabric_core::{AtomicClass, Descriptor, IoVec, OpFlags};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::operation::{Awaits, Lender};
use super::peers::{Path, Peer};
use super::stripes::{Outgoing, put_large};
use super::transport::{Transport, Vouching};
use super::{Chore, Engine, State};
use crate::carrier::{Full, MAX_RKEY_LEN, Payload, Properties, Token};
use crate::host;
use crate::memory;
use crate::peer::PeerId;
use crate::wire::{ASK_FOR_ADVANCE, ASK_FOR_CREDIT, AtomicRequest, Frame, Header, flag, kind};

/// A small reply's bytes, copied when it was asked for so that later writes cannot change them.
pub(super) type Snapshot = SmallVec<[u8; 32]>;

/// Something that a peer is waiting for.
pub(super) enum Answer {
    Bare(Header),
    /// Accesses that are done: `op`, and then those that `bytes` number.
    Acks {
        op: u32,
        bytes: Snapshot,
    },
    Credit,
    /// A frame that makes or ends a connection, and the application's data.
    Greeting(Header, Box<[u8]>),
    Reply {
        op: u32,
        bytes: Snapshot,
    },
    /// What a key stands for to the device.
    Grant(u64),
    /// A large read, by its number among the loans.
    Region(u32),
    /// An RTS that was matched, by its number among the rendezvous reads.
    Rendezvous(u32),
    /// The first `len` bytes of an RTS, which the receiver has asked for.
    Data {
        op: u32,
        len: usize,
    },
    Stripe(Outgoing),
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
pub(super) unsafe fn put(
    transport: &mut Transport,
    (id, peer): (PeerId, &mut Peer),
    mut header: Header,
    extend: impl FnOnce(&mut Frame),
    payload: Payload<'_>,
    lender: Option<Lender>,
) -> Result<bool, Full> {
    header.credit = peer.credit.returnable_kib().into();
    let mut frame = Frame::new(&header);
    extend(&mut frame);
    let vouching = match header.kind {
        kind::MESSAGE | kind::DATA if !header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) => Vouching::Completion,
        kind::MESSAGE | kind::WRITE | kind::ATOMIC if lender.is_none() => Vouching::Call,
        kind::MESSAGE | kind::DATA if header.has(flag::ACK_ON_ARRIVAL) => Vouching::Ack,
        kind::WRITE => Vouching::Ack,
        _ => Vouching::Answer,
    };
    // SAFETY: the caller's promise is the one that is needed.
    let is_lent = unsafe { transport.put((id, peer), (frame.as_bytes(), payload), lender.map(Token::from), vouching) }?;
    peer.credit.returned(header.credit.get());
    Ok(is_lent)
}

pub(super) fn put_bytes(
    transport: &mut Transport,
    peer: (PeerId, &mut Peer),
    header: Header,
    bytes: &[u8],
) -> Result<(), Full> {
    let payload = Payload { segments: &[IoVec::from(bytes)], len: bytes.len() };
    // SAFETY: the bytes are borrowed for the call, and are not lent.
    unsafe { put(transport, peer, header, |_| {}, payload, None) }.map(drop)
}

impl Engine {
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
            if self.transport.has_loopback() {
                self.transport.deliver_loopback(&mut self.state);
            } else if !self.state.peers.sessions.has_actions() {
                return;
            }
        }
    }

    pub(super) fn do_chores(&mut self) {
        loop {
            // First, because the end of a session makes its chores void.
            if self.state.needs_driving {
                self.drive();
            }
            match self.state.chores.pop() {
                None => return,
                Some(Chore::Conceal(peer, id)) => self.conceal(peer, id),
                Some(Chore::Disconnect(peer, fault)) => self.state.sessions().disconnect(peer, *fault),
                Some(Chore::Sweep) => self.sweep(),
            }
        }
    }

    fn conceal(&mut self, peer: PeerId, id: u32) {
        if self
            .state
            .awaiting(peer, id, Awaits::CONCEAL)
            .is_some_and(|operation| !operation.awaits.contains(Awaits::CTS))
        {
            if let Some((memory, connection)) = self.transport.remote_memory(self.state.peers[peer].path)
                && memory.conceal_later(connection, Lender::Operation(id).into())
            {
                self.state.operations[id as usize].awaits |= Awaits::INVALIDATION;
            }
            self.state.advance(id, Awaits::CONCEAL);
        }
    }

    /// Returns whether the endpoint sends bare datagrams, which need no session.
    pub(super) fn open_datagram_path(&mut self, id: PeerId) -> bool {
        let Some(datagrams) = &mut self.transport.datagrams else { return false };
        datagrams.add_receiver(id, self.state.peers.address(id));
        let peer = &mut self.state.peers[id];
        (peer.path, peer.traffic.route) = (Path::Datagram, datagrams.properties.name);
        true
    }

    /// Sends what is queued for one peer. Succeeds if that was everything, or if the rest waits for a connection.
    fn serve(&mut self, id: PeerId) -> Result<(), Full> {
        let beside = if self.state.peers[id].stripes.is_some() { self.serve_stripes(id) } else { Ok(()) };
        if self.state.peers[id].short_below == 0 && !self.catch_up(id)? {
            return beside;
        }
        while let Some(answer) = self.state.peers[id].answers.pop_front() {
            if let Err(full) = self.send_answer(id, &answer) {
                self.state.peers[id].answers.push_front(answer);
                return Err(full);
            }
            if let Answer::Reply { bytes, .. } | Answer::Acks { bytes, .. } = answer {
                self.state.spare_snapshots.put(bytes);
            }
        }
        while let Some(&request) = self.state.peers[id].requests.front() {
            self.start(request)?;
            self.state.peers[id].requests.pop_front();
        }
        if self.state.peers[id].short_below == 0 {
            self.open_short_path(id);
        }
        beside
    }

    /// Sends what must go before anything new. Returns whether the peer has a way that takes more.
    fn catch_up(&mut self, id: PeerId) -> Result<bool, Full> {
        let peer = &mut self.state.peers[id];
        match peer.path {
            Path::Open(connection) if self.transport.has_unsent(connection) => Err(Full),
            Path::Open(connection) => {
                let mut released = Vec::new();
                let outcome =
                    peer.stream.resend(self.transport.routes.outlet(connection), |token| released.push(token));
                self.state.release_all(released);
                // What was under way on an earlier connection waits for its answer on this one.
                if self.state.peers[id].under_way > 0
                    && !self.transport.routes.list[connection.route()].properties.has_accesses
                    && let Some((memory, connection)) = self.transport.remote_memory(Path::Open(connection))
                {
                    memory.expect_answer(connection);
                }
                outcome.map(|()| true)
            }
            Path::Loopback | Path::Datagram => Ok(true),
            Path::None | Path::Draining(_) if peer.answers.is_empty() && peer.requests.is_empty() => Ok(false),
            Path::None | Path::Draining(_) => {
                // Only what the application waits for keeps a stalled peer's timers running.
                let is_awaited = |answer: &Answer| matches!(*answer, Answer::Rendezvous(it) if !self.state.rndvs[it as usize].is_abandoned);
                let is_new_work = !peer.requests.is_empty()
                    || peer.answers.iter().any(is_awaited)
                    || !self.state.peers.sessions.directory.has_session(id);
                if self.open_datagram_path(id) {
                    return Ok(true);
                }
                if is_new_work {
                    self.state.sessions().want(id, host::now());
                }
                self.send_early(id).map(|()| false)
            }
        }
    }

    fn open_short_path(&mut self, id: PeerId) {
        let peer = &mut self.state.peers[id];
        let is_open = self.state.outdated.is_none() && !peer.has_device_work() && !peer.has_striped_write();
        peer.first_injects = None;
        if let (Path::Open(_), Some(properties), None, true) =
            (peer.path, self.transport.properties(peer.path), &peer.refusal, is_open)
        {
            peer.short_below = properties.copy_max.min(properties.eager_max) + 1;
        }
    }

    fn send_answer(&mut self, id: PeerId, answer: &Answer) -> Result<(), Full> {
        let Self { transport, state, .. } = self;
        let is_striped = match *answer {
            Answer::Region(number) => state.is_striped(id, state.loans[number as usize].len),
            Answer::Data { len, .. } => state.is_striped(id, len),
            _ => false,
        };
        let peer = &mut state.peers[id];
        match *answer {
            Answer::Stripe(frame) => self.send_stripe(id, None, frame)?,
            Answer::Bare(header) => put_bytes(transport, (id, peer), header, &[])?,
            Answer::Acks { op, ref bytes } => put_bytes(transport, (id, peer), Header::ack(op), bytes)?,
            Answer::Greeting(header, ref data) => put_bytes(transport, (id, peer), header, data)?,
            Answer::Reply { op, ref bytes } => {
                put_bytes(transport, (id, peer), Header::new(kind::REPLY, 0, op, 0, 0), bytes)?
            }
            Answer::Credit => {
                let header = Header::new(kind::CREDIT, 0, 0, peer.credit.is_withholding().into(), 0);
                put_bytes(transport, (id, peer), header, &[])?;
                peer.credit.frame_sent();
            }
            Answer::Grant(key) => self.send_grant(id, key)?,
            Answer::Region(number) => {
                let loan = &mut state.loans[number as usize];
                let header = Header::new(kind::REPLY, 0, loan.op, 0, 0);
                let payload = Payload { segments: &loan.segments, len: loan.len };
                let lending = (Some(Lender::Region(number)), is_striped);
                // SAFETY: a region that closes takes its loans back first.
                loan.lent = unsafe {
                    put_large(transport, (id, peer), (header, &[]), (payload, Descriptor::default()), lending)
                }?;
                if !loan.lent {
                    state.end_loan(number);
                }
            }
            Answer::Rendezvous(number) => {
                let rndv = &mut state.rndvs[number as usize];
                let rkey = std::mem::take(&mut rndv.rkey);
                let room = Payload { segments: &rndv.claim.room, len: rndv.len };
                // An rkey is good only on the connection that it was made for.
                let (rkey, memory) = (rkey.strip_suffix(&peer.term.to_le_bytes()), transport.remote_memory(peer.path));
                rndv.is_pulling = rkey.zip(memory).is_some_and(|(rkey, (memory, connection))| {
                    // SAFETY: the receive's buffer is the engine's until the rendezvous read ends.
                    unsafe { memory.pull(connection, rkey, room, rndv.claim.descriptor, Token(number.into())) }
                });
                if !rndv.is_pulling {
                    put_bytes(
                        transport,
                        (id, peer),
                        Header::new(kind::CTS, 0, rndv.op, rndv.len as u64, number.into()),
                        &[],
                    )?;
                    rndv.accepted = true;
                }
            }
            Answer::Data { op, len } => {
                let operation = &mut state.operations[op as usize];
                let wants_ack = operation.header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH);
                let header =
                    Header::new(kind::DATA, if wants_ack { flag::ACK_ON_ARRIVAL } else { 0 }, operation.rndv, 0, 0);
                let payload = Payload { segments: &memory::prefix(&operation.source, len), len };
                let lending = (Some(Lender::Operation(op)), is_striped);
                // SAFETY: the source is the engine's until the operation finishes, which a loan delays.
                let lent = unsafe {
                    put_large(transport, (id, peer), (header, &[]), (payload, operation.descriptor), lending)
                }?;
                operation.awaits.set(Awaits::RELEASE, lent);
                operation.awaits.set(Awaits::ACK, wants_ack);
                state.advance(op, Awaits::DATA);
            }
        }
        if is_striped {
            self.note_offer(id);
        }
        Ok(())
    }

    #[cold]
    fn note_offer(&mut self, id: PeerId) {
        self.state.note_striping(id);
        self.call_thread();
    }

    /// Tells the carrier if the operation is an access, whose target may never make a call.
    pub(super) fn expect_answer(&mut self, id: u32) {
        let operation = &self.state.operations[id as usize];
        if operation.header.kind != kind::MESSAGE
            && let Some((memory, connection)) = self.transport.remote_memory(self.state.peers[operation.peer].path)
        {
            memory.expect_answer(connection);
        }
    }

    /// Sends the first frame of an operation, unless it must wait.
    pub(super) fn start(&mut self, id: u32) -> Result<(), Full> {
        let operation = &self.state.operations[id as usize];
        let peer = &self.state.peers[operation.peer];
        let &Properties { eager_max, has_accesses, .. } = self.transport.properties(peer.path).ok_or(Full)?;
        if peer.has_taken(operation.early) {
            let (peer, len) = (operation.peer, operation.len);
            self.state.peers[peer].traffic.count(len);
            self.state.finish(id);
            return Ok(());
        }
        let (to, is_striped) = (operation.peer, self.state.is_striped(operation.peer, operation.source_len));
        let is_striped_write = is_striped && operation.header.kind == kind::WRITE;
        if peer.stripes.is_some()
            && peer.has_striped_write()
            && !(is_striped_write && !has_accesses && peer.may_write_beside(operation))
        {
            return Err(Full);
        }
        let needs_no_frame = if has_accesses { self.start_natively(id)? } else { self.access_mapped(id) };
        if needs_no_frame {
            return Ok(());
        }
        if !has_accesses {
            self.expect_answer(id);
        }
        let Self { transport, state, .. } = self;
        let operation = &mut state.operations[id as usize];
        let peer = &mut state.peers[operation.peer];
        // It was reported as sent, so it waits for neither credit nor a receive, and at the close for nothing.
        let is_urgent = operation.is_first_inject;
        if operation.flags.contains(OpFlags::FENCE) && peer.under_way > 0 && !(is_urgent && state.is_closing) {
            return Err(Full);
        }
        let mut header = Header { op: (operation.header.op.get() | id).into(), ..operation.header };
        let payload = Payload { segments: &operation.source, len: operation.source_len };
        let inject = operation.flags.contains(OpFlags::INJECT);
        let is_message = header.kind == kind::MESSAGE;
        let lender = Lender::Operation(id);

        let mut awaits = Awaits::empty();
        let is_eager = payload.len <= eager_max && !is_striped;
        if is_message && !is_urgent && !(is_eager && peer.credit.covers(payload.len, inject)) {
            // Credit that is merely on its way is waited for: an RTS would wait for a receive.
            if inject || is_eager && !peer.credit.starved {
                if !peer.credit.has_asked {
                    let request =
                        Header::new(kind::CREDIT, 0, 0, 0, if inject { ASK_FOR_ADVANCE } else { ASK_FOR_CREDIT });
                    put_bytes(transport, (operation.peer, peer), request, &[])?;
                    peer.credit.has_asked = true;
                }
                return Err(Full);
            }
            header.kind = kind::RTS;
            let (path, term) = (peer.path, peer.term);
            let memory = transport.remote_memory(path).filter(|_| payload.len > eager_max && !is_striped);
            // SAFETY: the source is the engine's until the operation finishes, which an exposure delays.
            let rkey = memory.and_then(|(memory, connection)| unsafe {
                memory.expose(connection, payload, operation.descriptor, lender.into())
            });
            let extend = |frame: &mut Frame| {
                frame.append((payload.len as u64).to_le().as_bytes());
                if let Some(rkey) = rkey.as_deref().filter(|rkey| rkey.len() <= MAX_RKEY_LEN) {
                    frame.append(rkey);
                    frame.append(&term.to_le_bytes());
                }
            };
            // SAFETY: there is no payload.
            let sent = unsafe { put(transport, (operation.peer, peer), header, extend, Payload::default(), None) };
            if sent.is_err()
                && rkey.is_some()
                && let Some((memory, connection)) = transport.remote_memory(path)
            {
                memory.conceal(connection, lender.into());
            }
            sent?;
            awaits = if rkey.is_some() { Awaits::CTS | Awaits::CONCEAL } else { Awaits::CTS };
        } else {
            let lending = ((!inject || !operation.gathered.is_empty()).then_some(lender), is_striped_write);
            let (frame, source) = ((header, &operation.spans[..]), (payload, operation.descriptor));
            // SAFETY: the source is the engine's until the operation finishes, which a loan delays.
            // An inject starts during its call, and is lent only from a copy.
            let lent = unsafe { put_large(transport, (to, peer), frame, source, lending) }?;
            awaits.set(Awaits::RELEASE, lent);
            if is_message {
                peer.credit.overspend(payload.len);
            }
            awaits |= answer_to(&header);
        }

        operation.awaits = awaits;
        peer.under_way += 1;
        peer.traffic.count(operation.len);
        state.advance(id, Awaits::empty());
        if is_striped_write {
            self.note_offer(to);
        }
        Ok(())
    }
}

/// What the peer sends back for a frame that is not an RTS.
fn answer_to(header: &Header) -> Awaits {
    let is_fetching =
        || AtomicRequest::unpack(header.a.get()).is_some_and(|request| request.class != AtomicClass::Update);
    match header.kind {
        kind::MESSAGE if !header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) => Awaits::empty(),
        kind::READ => Awaits::REPLY,
        kind::ATOMIC if is_fetching() => Awaits::REPLY,
        _ => Awaits::ACK,
    }
}

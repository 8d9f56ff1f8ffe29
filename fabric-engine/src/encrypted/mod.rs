//! A carrier that encrypts and authenticates the frames of another.
//!
//! Each connection starts with a Noise handshake, whose keys are new. That does not say who is at the other end: the
//! engine's hellos do, whose seals cover the handshake's hash, as "Channel binding" in Noise's specification describes.

mod batch;
mod inbound;
mod outbound;
mod salvage;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use fabric_core::sync::Unshared;
use fabric_core::{Address, ErrorKind, Fault, Result};
use snow::{Builder, HandshakeState, StatelessTransportState};

use self::batch::{LENGTH_LEN, Pool};
use self::inbound::Opener;
use self::outbound::{Loan, Sealed};
use self::salvage::Batches;
use crate::carrier::{
    Blockers, Calls, Carrier, Cause, ConnectionId, Dispatcher, End, Full, MAX_HEADER_LEN, Payload, Properties,
    SMALL_PAYLOAD_LEN, Salvage, Sink, Token,
};
use crate::progress::Timer;

const PROTOCOL: &str = "Noise_NN_25519_AESGCM_SHA256";
const PROLOGUE: &[u8] = b"rfabric";

/// The first byte of a batch's header says whether it starts a frame. Any more of it is the start of the batch.
const FIRST: u8 = 0;
const MORE: u8 = 1;
/// Noise's limit.
const MAX_RECORD_LEN: usize = 65_535;
const TAG_LEN: usize = 16;
/// A frame's first record starts with the length of its header in one byte, and that of its payload in eight.
const PREFIX_LEN: usize = 9;

/// Encrypts what `C` carries. It has no [`RemoteMemory`](crate::carrier::RemoteMemory), whose accesses would bypass it.
pub struct Encrypted<C> {
    inner: C,
    /// By connection.
    channels: Vec<Channel>,
    /// The connections that have something to do in the next poll, or as soon as there is room.
    busy: Vec<ConnectionId>,
    /// Those with a loan that has ended outside a poll.
    releasing: Vec<ConnectionId>,
    /// A record in the clear, and a batch of one after a byte that is [`FIRST`].
    plain: Vec<u8>,
    sealed: Vec<u8>,
    pool: Pool,
    inner_copy_max: usize,
}

#[derive(Default)]
struct Channel {
    stage: Stage,
    ending: Option<Ending>,
    /// This side's handshake message, until it has found room.
    greeting: Option<Vec<u8>>,
    /// How many records have gone each way, which is the next one's nonce.
    sent: u64,
    received: u64,
    /// The lent frames whose release has not been reported. Only the last may have bytes to seal.
    loans: VecDeque<Loan>,
    /// The batch that the inner carrier has refused, and those that it has on loan.
    waiting: Option<Sealed>,
    lent: VecDeque<Sealed>,
    /// A batch that is arriving in pieces, and how much of it has.
    partial: Vec<u8>,
    filled: usize,
    /// What later records have yet to bring of a frame's payload.
    due: usize,
}

#[derive(Default)]
enum Stage {
    #[default]
    Accepted,
    Dialled(Box<HandshakeState>),
    Open(Box<Keys>),
    /// The other side does not encrypt. Nothing of its passes, and the engine's refusal goes as it is.
    Refused,
}

/// How far a connection on which something has failed its check has come to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Due,
    Begun,
}

struct Keys {
    cipher: StatelessTransportState,
    /// The one that this side seals with.
    own: [u8; 32],
}

impl Keys {
    fn new(mut handshake: HandshakeState) -> Result<Self, snow::Error> {
        let (initiators, responders) = handshake.dangerously_get_raw_split();
        let own = if handshake.is_initiator() { initiators } else { responders };
        Ok(Self { cipher: handshake.into_stateless_transport_mode()?, own })
    }

    /// For a connection that has closed. So no copy in the clear has to be kept of what may have to be repeated.
    fn read_own_records(&mut self) {
        self.cipher.rekey_manually(Some(&self.own), Some(&self.own));
    }
}

/// The header, the length of the payload, and the payload if it is all here.
fn split_first_record(plain: &[u8]) -> Option<(&[u8], usize, &[u8])> {
    let (&[header_len, total @ ..], rest) = plain.split_first_chunk::<PREFIX_LEN>()?;
    let (header, bytes) = rest.split_at_checked(header_len.into()).filter(|(it, _)| it.len() <= MAX_HEADER_LEN)?;
    Some((header, usize::try_from(u64::from_le_bytes(total)).ok()?, bytes))
}

fn builder() -> Result<Builder<'static>, snow::Error> {
    Builder::new(PROTOCOL.parse()?).prologue(PROLOGUE)
}

/// The next message of a handshake.
fn greeting(handshake: &mut HandshakeState) -> Result<Vec<u8>, snow::Error> {
    let mut message = [0; 64];
    handshake.write_message(&[], &mut message).map(|len| message[..len].to_vec())
}

/// The fuzz target's answer to a handshake's first message.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn oblige(message: &[u8]) -> Option<Vec<u8>> {
    let mut handshake = builder().and_then(Builder::build_responder).ok()?;
    handshake.read_message(message, &mut []).and_then(|_| greeting(&mut handshake)).ok()
}

fn channel(channels: &mut Vec<Channel>, id: ConnectionId) -> &mut Channel {
    if channels.len() <= id.index() {
        channels.resize_with(id.index() + 1, Channel::default);
    }
    &mut channels[id.index()]
}

impl<C: Carrier> Encrypted<C> {
    /// Wraps a carrier that has no connection yet.
    pub fn new(inner: C) -> Self {
        let (channels, busy, releasing, pool) = Default::default();
        let (plain, sealed) = (vec![0; MAX_RECORD_LEN], vec![FIRST; 1 + LENGTH_LEN + MAX_RECORD_LEN]);
        Self { inner_copy_max: inner.properties().copy_max, inner, channels, busy, releasing, plain, sealed, pool }
    }

    fn serve_busy(&mut self) {
        for id in std::mem::take(&mut self.busy) {
            self.serve(id);
        }
    }
}

// SAFETY: a payload is read during its call or through its loan, which goes before it is released and when its
// connection closes. The inner carrier gets only this one's own buffers, which outlive it, and a sink gets copies.
unsafe impl<C: Carrier> Carrier for Encrypted<C> {
    fn address(&self) -> Address {
        self.inner.address()
    }

    fn properties(&self) -> Properties {
        const { assert!(PREFIX_LEN + MAX_HEADER_LEN + SMALL_PAYLOAD_LEN + TAG_LEN <= MAX_RECORD_LEN) };
        let Properties { name, eager_max, retains, needs_confirmation, resets_on_input, survives_fork, .. } =
            self.inner.properties();
        assert!(!needs_confirmation, "{name} would have to confirm each record");
        let copy_max = SMALL_PAYLOAD_LEN;
        Properties {
            copy_max,
            eager_max,
            retains,
            resets_on_input,
            survives_fork,
            is_confidential: true,
            ..Properties::new(name)
        }
    }

    fn enable(&mut self) -> Result<()> {
        self.inner.enable().map(|()| self.inner_copy_max = self.inner.properties().copy_max)
    }

    fn branches(&self) -> bool {
        self.inner.branches()
    }

    fn dispatch_with(&mut self, dispatcher: Dispatcher) {
        self.inner.dispatch_with(dispatcher);
    }

    fn branch(&self, timer: Timer) -> Result<Option<Self>> {
        Ok(self.inner.branch(timer)?.map(Self::new))
    }

    fn adopt(&mut self, socket: Unshared) {
        self.inner.adopt(socket);
    }

    fn dial(&mut self, to: &Address, from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        self.dial_worker(to, from, 0)
    }

    fn dial_worker(&mut self, to: &Address, from: Option<&Address>, worker: u8) -> Result<ConnectionId, Box<End>> {
        let started = builder().and_then(Builder::build_initiator).and_then(|mut it| Ok((greeting(&mut it)?, it)));
        let fault = |error| Fault::new(ErrorKind::Io, "cannot make the keys of a connection").cause(error);
        let (greeting, handshake) = started.map_err(|error| End::new(Cause::Shortage, fault(error.to_string())))?;
        let id = self.inner.dial_worker(to, from, worker)?;
        *channel(&mut self.channels, id) =
            Channel { stage: Stage::Dialled(Box::new(handshake)), greeting: Some(greeting), ..Channel::default() };
        self.serve(id);
        Ok(id)
    }

    unsafe fn send(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_whole(id, header, payload, false) }
    }

    unsafe fn send_lazily(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_whole(id, header, payload, true) }
    }

    unsafe fn lend(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.start_loan(id, header, payload, token)
    }

    fn reclaim(&mut self, id: ConnectionId, token: Token, copy: Payload<'_>) {
        if let Some(loan) = channel(&mut self.channels, id).loans.back_mut() {
            loan.reclaim(token, copy);
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let Self { inner, channels, busy, plain, pool, .. } = self;
        inner.poll(&mut Opener { channels, busy, plain, pool, sink });
        if !self.busy.is_empty() {
            self.serve_busy();
        }
        for id in self.releasing.drain(..) {
            self.channels[id.index()].release_loans(id, sink);
        }
    }

    fn rouse(&mut self) {
        self.inner.rouse();
    }

    fn flush(&mut self) {
        self.inner.flush();
    }

    fn undelivered(&mut self, id: ConnectionId) -> usize {
        self.inner.undelivered(id)
    }

    fn set_patience(&mut self, id: ConnectionId, patience: Duration) {
        self.inner.set_patience(id, patience);
    }

    fn expect_goodbye(&mut self, id: ConnectionId) {
        self.inner.expect_goodbye(id);
    }

    fn shutdown(&mut self, id: ConnectionId) {
        self.inner.shutdown(id);
    }

    fn close(&mut self, id: ConnectionId, salvage: &mut dyn Salvage) {
        let mut batches = Batches::default();
        self.inner.close(id, &mut batches);
        let channel = std::mem::take(channel(&mut self.channels, id));
        if self.inner.properties().retains {
            channel.salvage(batches, &mut self.plain, salvage);
        }
        self.busy.retain(|&other| other != id);
        self.releasing.retain(|&other| other != id);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.inner.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.serve_busy();
        self.inner.arm() && self.releasing.is_empty()
    }

    fn admit(&mut self, calls: Calls) -> Result<()> {
        self.inner.admit(calls)
    }

    fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        self.inner.reserve(source)
    }

    fn unreserve(&mut self, name: &Address) {
        self.inner.unreserve(name);
    }

    fn check_suspension(&self) -> Result<()> {
        self.inner.check_suspension()
    }

    fn suspend(&mut self) -> Result<()> {
        self.inner.suspend()
    }

    fn resume(&mut self) -> Result<()> {
        self.inner.resume()
    }

    fn describe(&self, blockers: &mut Blockers) {
        self.inner.describe(blockers);
    }
}

//! Closing: a goodbye to each peer, and a wait until their hosts have all that came before it.

use std::collections::HashMap;
use std::time::Duration;

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{Address, Fault, IoVec};
use fabric_engine::transport::{PeerId, Sink, Token};
use fabric_engine::{LINGER, Transport};

use super::TcpTransport;
use super::session::{Belief, Session};
use crate::socket;
use crate::wire::Kind;

/// The kernel signals nothing when a peer's host acknowledges.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

const SCRATCH_LEN: usize = 64 << 10;

impl TcpTransport {
    pub(super) fn take_leave(&mut self, mut deadline: Deadline) {
        let mut owed: Vec<_> = self.peers.iter().map(|(peer, it)| (peer, it.nonce, it.outbound.end())).collect();
        let mut sink = Discard {
            numbers: self.peers.iter().map(|(peer, session)| (session.address.into(), peer)).collect(),
            unused: self.peers.unused(),
            due: self.peers.iter().map(|(peer, session)| (peer, session.inbound.due())).collect(),
            scratch: Vec::new(),
        };
        owed.iter().for_each(|&(peer, ..)| self.send_bare(peer, Kind::Goodbye));
        loop {
            // Polling lets a peer that is closing too get on, and replaces a connection that breaks.
            self.poll(&mut sink);
            owed.retain(|&(peer, nonce, end)| self.is_on_the_way(peer, nonce, end));
            if owed
                .iter()
                .any(|&(peer, _, end)| self.peers.get(peer).is_some_and(|it| it.may_be_absent() && it.lacks(end)))
            {
                // Its host takes nothing meanwhile, as it would for a peer that is merely slow.
                deadline = Deadline::after(Some(LINGER));
            }
            let left = deadline.remaining().unwrap_or(CHECK_INTERVAL).min(CHECK_INTERVAL);
            if owed.is_empty() || left.is_zero() {
                break;
            }
            if self.arm() {
                wait_readable(self.descriptor(), Deadline::after(Some(left)));
            }
        }
        for (peer, _, end) in owed {
            if let Some(address) =
                self.peers.get(peer).filter(|session| session.lacks(end)).map(|session| session.address)
            {
                self.announce(format_args!("closed before the peer at {address} had taken all that was sent to it"));
            }
        }
        self.hold_alarm.cancel();
        self.retry_alarm.cancel();
    }

    /// Whether the peer's host still lacks some of the stream before `end`. Once it has that, even
    /// the reset that closing a socket with unread input causes takes nothing away.
    fn is_on_the_way(&mut self, peer: PeerId, nonce: u64, end: u64) -> bool {
        self.note_delivered(peer);
        // One that takes this side for suspended would wait for it in vain.
        let is_misled = |it: &Session| it.belief == Belief::Suspended && it.writer.is_some() && !it.is_absent();
        self.peers.get(peer).is_some_and(|it| it.nonce == nonce && (it.lacks(end) || is_misled(it)))
    }

    /// Asks the kernel how far the link that is written has come.
    pub(super) fn note_delivered(&mut self, peer: PeerId) {
        if let Some(session) = self.peers.get(peer)
            && let Some(Ok(in_kernel)) = session.writer.map(|key| socket::undelivered(&self.links[key].socket))
        {
            let written = session.outbound.end() - session.outbound.unwritten();
            session.delivered = session.delivered.max(written.saturating_sub(in_kernel as u64));
        }
    }
}

/// Takes the engine's place once the endpoint is closing.
struct Discard {
    numbers: HashMap<Address, PeerId>,
    unused: PeerId,
    due: HashMap<PeerId, usize>,
    scratch: Vec<u8>,
}

// SAFETY: a landing is its own scratch.
unsafe impl Sink for Discard {
    fn identify(&mut self, address: &Address) -> PeerId {
        let number = *self.numbers.entry(address.clone()).or_insert(self.unused);
        self.unused.0 += u32::from(number == self.unused);
        number
    }

    fn deliver(&mut self, _peer: PeerId, _header: &[u8], _payload: &[u8]) {}

    fn begin(&mut self, peer: PeerId, _header: &[u8], len: usize) {
        self.due.insert(peer, len);
    }

    fn absorb(&mut self, peer: PeerId, bytes: &[u8]) {
        self.landed(peer, bytes.len());
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        self.scratch.resize(SCRATCH_LEN, 0);
        IoVec::from(&mut self.scratch[..self.due[&peer].min(SCRATCH_LEN)])
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        self.due.entry(peer).and_modify(|due| *due -= len);
    }

    fn released(&mut self, _token: Token) {}

    fn pulled(&mut self, _token: Token, _succeeded: bool) {}

    fn connected(&mut self, _peer: PeerId) {}

    fn failed(&mut self, _peer: PeerId, _fault: Fault) {}
}

//! The end of a session. All that the peer did send is delivered first.

use fabric_core::{ErrorKind, Fault};
use fabric_engine::transport::{PeerId, Sink};
use rustix::net::{Shutdown, shutdown};

use super::TcpTransport;
use super::calling::CALL_PERIOD;
use super::receive::Turn;
use super::session::Doom;

/// More than the kernel can have queued, so only a peer that is still sending uses them up.
const LAST_TURNS: usize = 4096;

impl TcpTransport {
    /// The peer cannot be called. The next poll fails it, unless it has called us meanwhile.
    pub(super) fn doubt(&mut self, peer: PeerId, fault: Fault) {
        self.doom(peer, Doom { fault, is_final: false, may_be_absence: true });
    }

    /// As [`doubt`](Self::doubt), for a peer that has answered, and so is not suspended.
    pub(super) fn distrust(&mut self, peer: PeerId, fault: Fault) {
        self.doom(peer, Doom { fault, is_final: false, may_be_absence: false });
    }

    /// Nothing more may be written, and the next poll fails the peer.
    pub(super) fn condemn(&mut self, peer: PeerId, fault: Fault) {
        if let Some(key) = self.peers.get(peer).and_then(|session| session.writer.take()) {
            // This also wakes a thread that sleeps on the descriptor.
            let _ = shutdown(&self.links[key].socket, Shutdown::Both);
        }
        self.doom(peer, Doom { fault, is_final: true, may_be_absence: false });
    }

    fn doom(&mut self, peer: PeerId, doom: Doom) {
        self.unblock(peer);
        if let Some(session) = self.peers.get(peer).filter(|session| !session.is_beyond_saving()) {
            (session.doom, session.call_again_at) = (Some(Box::new(doom)), None);
            self.news.push(peer);
        }
    }

    #[cold]
    pub(super) fn report_news(&mut self, sink: &mut impl Sink) {
        while let Some(peer) = self.news.pop() {
            let Some(session) = self.peers.get(peer) else { continue };
            if session.doom.is_some() {
                self.hear_all_callers(sink);
                self.read_remains(peer, sink);
            }
            let Some(session) = self.peers.get(peer) else { continue };
            if let Some(doom) = session.doom.take() {
                let absence = session.absence.as_ref().map(|absence| absence.0).filter(|_| doom.may_be_absence);
                if absence.is_some_and(|absence| absence.excuses(doom.fault.kind)) {
                    self.call_later(peer, CALL_PERIOD);
                } else {
                    let expiry = absence.and_then(|absence| absence.expiry(session.address));
                    self.fail(peer, expiry.unwrap_or(doom.fault), sink);
                }
            } else if session.writer.is_some_and(|key| self.links[key].is_established)
                && std::mem::take(&mut session.is_awaited)
            {
                sink.connected(peer);
            }
        }
    }

    /// A peer's last words may be on a connection that has not been accepted yet.
    pub(super) fn hear_all_callers(&mut self, sink: &mut impl Sink) {
        for key in self.newcomers.clone() {
            self.take_turn(key, sink);
        }
        (0..LAST_TURNS).find(|_| self.listen_again_at.is_some() || !self.accept_callers(sink));
    }

    pub(super) fn read_remains(&mut self, peer: PeerId, sink: &mut impl Sink) {
        for key in self.peers.get(peer).map(|session| session.links.clone()).unwrap_or_default() {
            (0..LAST_TURNS).find(|_| {
                self.links.get(key).is_none_or(|link| link.peer != Some(peer))
                    || self.take_turn(key, sink) != Turn::More
            });
        }
    }

    /// The peer has said goodbye.
    #[cold]
    pub(super) fn see_off(&mut self, peer: PeerId, sink: &mut impl Sink) {
        if let Some(address) = self.peers.get(peer).map(|session| session.address) {
            let reason = format!("the peer at {address} has closed its endpoint");
            self.fail(peer, Fault::new(ErrorKind::NotConnected, reason), sink);
        }
    }

    pub(super) fn fail(&mut self, peer: PeerId, fault: Fault, sink: &mut impl Sink) {
        if self.forget(peer) {
            sink.failed(peer, fault);
        }
    }

    /// Returns whether there was a session.
    pub(super) fn forget(&mut self, peer: PeerId) -> bool {
        self.unblock(peer);
        let Some(session) = self.peers.remove(peer) else { return false };
        session.links.iter().for_each(|&key| self.close_link(key));
        session.heard_at.inspect(|_| self.silence.forget(peer));
        true
    }
}

//! The inner transport's sink: it takes the signals, and hides the end of a connection that has parted.

use std::time::Instant;

use fabric_core::log::Throttle;
use fabric_core::{Address, Error, ErrorKind, Fault, IoVec};
use zerocopy::FromBytes;

use super::berth::{CALL_PERIOD, Harbour, Phase, Use};
use super::signal::{Kinds, Signal, is_signal};
use crate::checkpoint::{Absence, Lineage};
use crate::native::DeviceOutcome;
use crate::transport::{PeerId, Route, Sink, Token};

const WASTE_LEN: usize = 64 << 10;

pub(super) struct Lookout<'a, S> {
    pub harbour: &'a mut Harbour,
    /// `None` once the endpoint is closing.
    pub sink: Option<&'a mut S>,
}

impl<S: Sink> Lookout<'_, S> {
    #[inline(always)]
    fn tell(&mut self, news: impl FnOnce(&mut S)) {
        if let Some(sink) = &mut self.sink {
            news(sink);
        }
    }

    /// The sink, unless the peer's frames are dropped.
    #[inline(always)]
    fn sink_for(&mut self, peer: PeerId) -> Option<&mut S> {
        let is_shunned = matches!(self.harbour.berth(peer).phase, Phase::Shunned { .. });
        self.sink.as_deref_mut().filter(|_| !is_shunned)
    }

    /// One of the engine's frames has come.
    #[cold]
    fn notice(&mut self, peer: PeerId) {
        if matches!(self.harbour.berth(peer).phase, Phase::Parted { .. }) {
            self.lose_predecessor(peer);
        }
        self.harbour.meet(peer);
    }

    /// Whoever has the address of a peer that parted does not know of that.
    fn lose_predecessor(&mut self, peer: PeerId) {
        let name = self.harbour.berth(peer).name();
        let reason = format!("the peer at {name} has restarted, or has given this endpoint up");
        self.harbour.estrange(peer);
        self.tell(|sink| sink.failed(peer, Fault::new(ErrorKind::ConnectionReset, reason)));
    }

    #[cold]
    fn take_signal(&mut self, peer: PeerId, header: &[u8]) {
        static LINES: Throttle = Throttle::new();
        if matches!(self.harbour.berth(peer).phase, Phase::Shunned { .. }) {
            return;
        }
        if Signal::read_from_bytes(header).ok().and_then(|signal| self.heed(peer, &signal)).is_none() {
            let reason = format!(
                "the peer at {} sent a signal that is malformed or out of turn, and was dropped",
                self.harbour.berth(peer).name()
            );
            let fault = Fault::new(ErrorKind::Protocol, reason);
            LINES.announce(Error::from(fault.clone()));
            self.harbour.condemn(peer, fault);
        }
    }

    fn heed(&mut self, peer: PeerId, signal: &Signal) -> Option<()> {
        let (own_life, has_resumed) = (self.harbour.history.life(), self.harbour.history.has_resumed());
        let limit = self.harbour.history.limit;
        let berth = self.harbour.berth(peer);
        if berth.acquaintance.finds_outdated(&signal.lineage) {
            berth.owed = Kinds::OUTDATED;
            self.harbour.enter(peer, Phase::Shunned { is_outdated: true });
            return Some(());
        }
        berth.acquaintance.note(&signal.lineage);
        let is_our_parting = signal.term == berth.term && signal.to_life == own_life;
        match (signal.kind(), &mut berth.phase) {
            // It ends the whole endpoint, so only one that has met this very endpoint may say it.
            (Kinds::OUTDATED, _) if has_resumed && signal.to_life == own_life => self.tell(|sink| sink.outdated(peer)),
            (Kinds::HELLO, _) => self.notice(peer),
            (Kinds::UNKNOWN, Phase::Parted { .. }) => self.lose_predecessor(peer),
            (Kinds::UNKNOWN, _) => {}
            (Kinds::RESUME, Phase::Parted { absence, said, heard, .. }) if is_our_parting => {
                (*absence, *heard) = (Absence::after_resuming(None, limit), true);
                let answer = if *said { Kinds::empty() } else { Kinds::RESUME };
                self.harbour.owe(peer, answer);
                self.harbour.try_to_meet_again(peer);
                self.tell(|sink| sink.parted(peer));
            }
            (Kinds::RESUME, _) => {
                self.notice(peer);
                self.harbour.owe(peer, Kinds::UNKNOWN);
            }
            (Kinds::PAUSE, Phase::Pausing { they_leave, heard_pause: heard_pause @ false, .. }) => {
                (*they_leave, *heard_pause) = (signal.is_leaving(), true);
                self.harbour.owe(peer, Kinds::HEARD);
            }
            (Kinds::PAUSE, Phase::Stranger | Phase::Open | Phase::Parted { .. }) => {
                self.notice(peer);
                self.harbour.enter(
                    peer,
                    Phase::Pausing { we_leave: false, they_leave: true, heard_pause: true, were_heard: false },
                );
                self.harbour.owe(peer, Kinds::HEARD | Kinds::PAUSE);
            }
            (Kinds::HEARD, Phase::Pausing { were_heard, .. }) => {
                *were_heard = true;
                self.harbour.try_to_part(peer, false);
            }
            _ => return None,
        }
        Some(())
    }
}

// SAFETY: a landing is the inner sink's, or the harbour's waste.
#[warn(clippy::missing_trait_methods)]
unsafe impl<S: Sink> Sink for Lookout<'_, S> {
    fn identify(&mut self, address: &Address) -> PeerId {
        let peer = match &mut self.sink {
            Some(sink) => sink.identify(address),
            None => {
                let known = self.harbour.peers().find(|(_, berth)| berth.address.as_ref() == Some(address));
                known.map_or(PeerId(self.harbour.berths.len() as u32), |(peer, _)| peer)
            }
        };
        self.harbour.name(peer, address);
        // Its frames may be on their way, so a suspension must part from it.
        self.harbour.meet(peer);
        peer
    }

    #[inline(always)]
    fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        if is_signal(header) {
            return self.take_signal(peer, header);
        }
        if !matches!(self.harbour.berth(peer).phase, Phase::Open) {
            self.notice(peer);
        }
        if let Some(sink) = self.sink_for(peer) {
            sink.deliver(peer, header, payload);
        }
    }

    fn begin(&mut self, peer: PeerId, header: &[u8], len: usize) {
        self.notice(peer);
        self.harbour.berth(peer).due = len;
        self.sink_for(peer).into_iter().for_each(|sink| sink.begin(peer, header, len));
    }

    fn absorb(&mut self, peer: PeerId, bytes: &[u8]) {
        let due = &mut self.harbour.berth(peer).due;
        *due = due.saturating_sub(bytes.len());
        self.sink_for(peer).into_iter().for_each(|sink| sink.absorb(peer, bytes));
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        if let Some(sink) = self.sink_for(peer) {
            return sink.landing(peer);
        }
        let len = self.harbour.berth(peer).due.clamp(1, WASTE_LEN);
        self.harbour.waste.resize(WASTE_LEN, 0);
        IoVec::from(&mut self.harbour.waste[..len])
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        let due = &mut self.harbour.berth(peer).due;
        *due = due.saturating_sub(len);
        self.sink_for(peer).into_iter().for_each(|sink| sink.landed(peer, len));
    }

    fn released(&mut self, token: Token) {
        self.harbour.end_use(Use::Loan, token);
        self.tell(|sink| sink.released(token));
    }

    fn pulled(&mut self, token: Token, succeeded: bool) {
        self.harbour.end_use(Use::Pull, token);
        self.tell(|sink| sink.pulled(token, succeeded));
    }

    fn transacted(&mut self, token: Token, outcome: DeviceOutcome) {
        self.harbour.end_use(Use::Access, token);
        self.tell(|sink| sink.transacted(token, outcome));
    }

    fn rerouted(&mut self, peer: PeerId, route: Route) {
        self.harbour.berth(peer).route = Some(route);
        self.tell(|sink| sink.rerouted(peer, route));
    }

    fn connected(&mut self, peer: PeerId) {
        self.harbour.berth(peer).route.iter_mut().for_each(|route| route.connected = true);
        self.tell(|sink| sink.connected(peer));
    }

    fn parted(&mut self, peer: PeerId) {
        self.tell(|sink| sink.parted(peer));
    }

    fn outdated(&mut self, peer: PeerId) {
        self.tell(|sink| sink.outdated(peer));
    }

    fn failed(&mut self, peer: PeerId, mut fault: Fault) {
        let was_calling = matches!(self.harbour.berth(peer).phase, Phase::Parted { said: true, .. });
        let is_leaving = self.harbour.is_leaving;
        self.harbour.try_to_part(peer, true);
        self.harbour.void.retain(|(of, _)| *of != peer);
        let berth = self.harbour.berth(peer);
        berth.lose_connection();
        let name = berth.name();
        match &mut berth.phase {
            Phase::Parted { absence, call_at, .. } if is_leaving || !was_calling || absence.excuses(fault.kind) => {
                *call_at = if was_calling { Instant::now() + CALL_PERIOD } else { *call_at };
                return;
            }
            Phase::Parted { absence, .. } => fault = absence.expiry(name).unwrap_or(fault),
            Phase::Shunned { is_outdated: true } => fault = Lineage::refusal(name),
            _ => {}
        }
        self.harbour.estrange(peer);
        self.tell(|sink| sink.failed(peer, fault));
    }
}

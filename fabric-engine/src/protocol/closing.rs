//! Getting everything that was reported as sent to its peers' hosts, before an endpoint closes.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use fabric_core::{ErrorKind, Fault, log};

use super::inbound::Purpose;
use super::patience::{Look, Patience};
use super::transmit::Answer;
use super::{Engine, State};
use crate::host;
use crate::peer::{Hello, PeerId};

/// How long closing waits for what was never reported as sent, such as a transfer whose completion nobody awaited.
pub(crate) const COURTESY: Duration = Duration::from_secs(2);
/// How long a peer may take nothing before its progress thread is woken.
const KNOCK_PERIOD: Duration = Duration::from_millis(20);

/// The wait of an endpoint that closes.
pub(crate) struct Linger {
    peers: Vec<Awaited>,
    courtesy_ends: Instant,
}

struct Awaited {
    peer: PeerId,
    epoch: u32,
    patience: Patience,
    knock_at: Instant,
    has_called: bool,
}

impl State {
    /// From now on no frame touches the application's memory, which a process that exits may have freed.
    fn stop_receiving(&mut self) {
        self.is_closing = true;
        for (_, ctx) in self.contexts.iter_mut() {
            ctx.inbox.forget_receives();
        }
        self.stop_fetching();
        for peer in self.peers.iter_mut() {
            if let Some(inflow) = &mut peer.inflow {
                inflow.room.clear();
                inflow.purpose = Purpose::Nothing;
            }
        }
        for (_, rndv) in &mut self.rndvs {
            rndv.claim.room.clear();
            rndv.rkey.clear();
        }
    }
}

impl Engine {
    /// Starts to close the whole endpoint.
    pub(crate) fn begin_closing(&mut self) -> Linger {
        if self.state.is_suspended && self.resume().is_err() {
            return self.linger_for(Vec::new());
        }
        self.pump();
        for peer in self.state.peers.sessions.directory.ids() {
            // They would arrive after injects that were called later.
            self.state.fail_requests(peer, &ErrorKind::Canceled.into(), |operation| !operation.is_held_inject());
        }
        self.state.stop_receiving();
        for route in &mut self.transport.routes.list {
            if let Some(memory) = route.carrier.remote_memory() {
                memory.abandon_pulls();
                memory.revoke_mappings(None);
            }
        }
        self.pump();
        self.flush();
        self.linger_for(self.state.peers.sessions.directory.ids())
    }

    pub(super) fn linger_for(&self, peers: Vec<PeerId>) -> Linger {
        let now = host::now();
        let epoch = |peer| self.state.peers[peer].epoch;
        let awaited = |peer| Awaited {
            peer,
            epoch: epoch(peer),
            patience: Patience::new(self.term(peer), now),
            knock_at: now + KNOCK_PERIOD,
            has_called: false,
        };
        Linger { peers: peers.into_iter().map(awaited).collect(), courtesy_ends: now + COURTESY }
    }

    /// Takes a step of the wait, and says whether it goes on. A peer is waited for while it takes
    /// something, and then for the peer timeout.
    pub(crate) fn linger(&mut self, linger: &mut Linger) -> bool {
        let now = host::now();
        let anew = std::mem::take(&mut self.state.peers.awaited_anew);
        for new in self.linger_for(anew).peers {
            if linger.peers.iter().all(|it| it.peer != new.peer) {
                linger.peers.push(new);
            }
        }
        linger.peers.retain_mut(|awaited| self.awaits(awaited, now, now < linger.courtesy_ends));
        if !linger.peers.is_empty() {
            self.serve_peers();
        }
        !linger.peers.is_empty()
    }

    /// Polls an endpoint that closes.
    pub(crate) fn serve_peers(&mut self) {
        if !self.state.is_suspended {
            self.tend();
            self.progress();
            self.flush();
        }
    }

    /// What a closing endpoint can sleep on, unless it has more to do at once.
    pub(crate) fn prepare_nap(&mut self) -> Option<Option<BorrowedFd<'_>>> {
        (self.state.is_suspended || host::is_simulated() || self.transport.arm()).then(|| self.descriptor())
    }

    /// Says goodbye to every peer, and lets go of their memory.
    pub(crate) fn finish_closing(&mut self) {
        self.announce_untold_losses();
        for id in self.state.peers.sessions.directory.ids() {
            if let Some(connection) = self.state.peers[id].path.connection() {
                self.transport.routes.outlet(connection).carrier.expect_goodbye(connection.id());
                self.send_hello(connection, Hello::goodbye(), Some(id));
                self.transport.unsent.remove(&connection);
                self.state.peers[id].stream.close(self.transport.routes.outlet(connection), drop);
            }
            self.abandon_sides(id);
        }
    }

    fn awaits(&mut self, awaited: &mut Awaited, now: Instant, is_courteous: bool) -> bool {
        let (id, was_holding) = (awaited.peer, awaited.patience.last.lacks[0] > 0);
        let Some(peer) = self.state.peers.get(id) else { return false };
        if peer.epoch != awaited.epoch {
            if let Some(refusal) = self.state.peers[id].refusal.take_if(|refusal| refusal.is_loss && was_holding) {
                self.announce_loss(id, &refusal.fault);
            }
            return false;
        }
        if !awaited.has_called && self.may_lack_receipt(id) {
            awaited.has_called = true;
            self.state.sessions().call_with_receipt(id, now);
        }
        let lacks = self.lacks(id);
        let (stream, term) = (&self.state.peers[id].stream, self.term(id));
        // Otherwise a late acknowledgement of what its host took long ago would pass for progress.
        let with_host = term.map_or(0, |_| stream.given().saturating_sub(lacks[2] as u64));
        let look = Look { lacks, delivered: stream.delivered.max(with_host), term };
        let (sessions, patience) = (&self.state.peers.sessions, &mut awaited.patience);
        if patience.has_moved(look, now) || sessions.may_resume(id) {
            patience.renew(now);
            awaited.knock_at = now + KNOCK_PERIOD;
        }
        if lacks == [0; 3] {
            return is_courteous && self.owes_courtesy(id, now);
        }
        let timeout = sessions.config().peer_timeout;
        if sessions.is_presumed_dead(id) || patience.has_run_out(timeout, now) {
            let reason = format!("it has taken nothing for {} s", (now - patience.since).as_secs());
            self.announce_loss(id, &Fault::new(ErrorKind::TimedOut, reason));
            return false;
        }
        if now >= awaited.knock_at {
            awaited.knock_at = now + KNOCK_PERIOD.max((now - patience.since) / 2);
            self.state.sessions().knock(id);
        }
        true
    }

    fn term(&self, id: PeerId) -> Option<u32> {
        let peer = &self.state.peers[id];
        peer.path.connection().map(|_| peer.term)
    }

    /// Whether the peer waits for something that nobody was told had been sent.
    fn owes_courtesy(&self, id: PeerId, now: Instant) -> bool {
        let (sessions, peer) = (&self.state.peers.sessions, &self.state.peers[id]);
        let has_loans = peer.stream.has_loans() || peer.stripes.as_ref().is_some_and(|it| it.has_offers());
        let is_sending = peer.path.connection().is_some() && (has_loans || !peer.answers.is_empty());
        let is_calling = sessions.is_announcing_return(id, now) || sessions.is_giving_receipt(id, now);
        is_sending || is_calling || sessions.is_misled(id)
    }

    fn may_lack_receipt(&self, id: PeerId) -> bool {
        !self.state.is_lossy && self.state.peers.sessions.may_lack_receipt(id, self.state.peers[id].stream.received)
    }

    /// Whether closing now would wait for no peer.
    pub(super) fn owes_nothing(&mut self) -> bool {
        let (peers, now) = (self.state.peers.sessions.directory.ids(), host::now());
        peers
            .into_iter()
            .all(|peer| self.lacks(peer) == [0; 3] && !self.owes_courtesy(peer, now) && !self.may_lack_receipt(peer))
    }

    /// Whether something that was reported as sent has yet to leave the process.
    pub(crate) fn holds_messages(&mut self) -> bool {
        self.state.peers.sessions.directory.ids().into_iter().any(|peer| self.lacks(peer)[..2] != [0; 2])
    }

    /// What would be lost now: messages and answers in this process, and what a carrier has not delivered.
    fn lacks(&mut self, id: PeerId) -> [usize; 3] {
        let peer = &self.state.peers[id];
        let Some(connection) = peer.path.connection() else {
            return [self.state.unacknowledged(id, peer.stream.delivered), 0, self.state.injects_with_device(id)];
        };
        let is_awaited = |answer: &&Answer| {
            matches!(answer, Answer::Bare(_) | Answer::Acks { .. } | Answer::Reply { .. } | Answer::Greeting(..))
        };
        let undelivered = self.transport.routes.list[connection.route()].carrier.undelivered(connection.id());
        [
            self.state.unacknowledged(id, peer.stream.given()),
            peer.answers.iter().filter(is_awaited).count(),
            undelivered + self.state.injects_with_device(id),
        ]
    }

    /// No operation is left to report them. A server may have outlived thousands of clients, so they share a line.
    fn announce_untold_losses(&self) {
        let peers = &self.state.peers;
        let untold = peers.sessions.directory.ids().into_iter().filter_map(|id| peers.untold_loss(id));
        let mut losses = untold.filter(|loss| !loss.was_declined);
        let Some(first) = losses.next() else { return };
        let others = match losses.count() {
            0 => String::new(),
            count => format!(" (one of {} such peers)", count + 1),
        };
        let (own, reason) = (self.address(), &first.fault.reason);
        log::announce(format_args!("{own} closed with an error that no operation had reported: {reason}{others}"));
    }

    fn announce_loss(&self, id: PeerId, why: &Fault) {
        let (own, peer) = (self.address(), self.state.peers.address(id));
        log::announce(format_args!("{own} closed before {peer} had taken all that was sent to it: {}", why.reason));
    }
}

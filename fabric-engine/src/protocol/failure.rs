//! A peer that cannot be reached, and the end of a session. Everything under way fails, once.

use fabric_core::log::{self, Level, Subsystem, Throttle};
use fabric_core::{Error, ErrorKind, Fault, OpFlags};

use super::inbound::Purpose;
use super::operation::Awaits;
use super::peers::Refusal;
use super::{Chore, Engine, State};
use crate::carrier::MAX_EAGER_LEN;
use crate::peer::{Goodbye, PeerId, TAIL};
use crate::wire::{Header, kind};

impl State {
    /// Gives up a peer that broke the protocol and says why, once no carrier is calling. Its further frames are dropped.
    #[cold]
    pub(super) fn violation(&mut self, peer: PeerId, what: &str) {
        static LINES: Throttle = Throttle::new();
        if !std::mem::replace(&mut self.peers[peer].is_muted, true) {
            self.peers[peer].diversions += 1;
            let fault =
                Fault::new(ErrorKind::Protocol, format!("{} {what}, and was dropped", self.peers.address(peer)));
            LINES.announce(Error::from(fault.clone()));
            self.chores.push(Chore::Disconnect(peer, Box::new(fault)));
        }
    }

    /// The unfinished operations to `peer`.
    pub(super) fn operations_of(&self, id: PeerId) -> Vec<u32> {
        let count = self.peers[id].under_way + self.peers[id].requests.len();
        let of_peer = self.operations.iter().filter(|(_, operation)| operation.peer == id);
        of_peer.take(count).map(|(id, _)| id as u32).collect()
    }

    /// How many messages were reported as sent to `id`, and are not known to have reached it.
    pub(super) fn unacknowledged(&self, id: PeerId, beyond: u64) -> usize {
        let frames = self.peers[id].stream.unacknowledged();
        let is_message = |header: &[u8]| {
            header == TAIL || Header::is_unanswered_message(header) || Header::is_unanswered_data(header)
        };
        frames.filter(|&(header, end)| end > beyond && is_message(header)).count() + self.held_injects(id)
    }

    #[cold]
    pub(super) fn fail_peer(&mut self, id: PeerId, fault: Fault, goodbye: Option<Goodbye>) {
        // A peer that was about to be dropped may end first, which says less of why.
        let verdict = self.chores.iter().find_map(|chore| match chore {
            Chore::Disconnect(peer, verdict) if *peer == id => Some(&**verdict),
            _ => None,
        });
        let fault = self.outdated.as_deref().or(verdict).cloned().unwrap_or(fault);
        if let Some(goodbye) = goodbye {
            let mut released = Vec::new();
            self.peers[id].stream.acknowledge(goodbye.received, |token| released.push(token));
            self.release_all(released);
        }
        let discarded = goodbye.map_or(0, |goodbye| goodbye.discarded as usize);
        let lost = if self.is_lossy { 0 } else { self.unacknowledged(id, 0).saturating_add(discarded) };
        let fault = with_count(fault, lost);
        let error = Error::from(fault.clone());
        log::write(
            "core",
            Level::Info,
            Subsystem::EndpointControl,
            format_args!("lost {}: {error}", self.peers.address(id)),
        );

        self.note_lost(id, &error);
        let mut is_told = false;
        for operation in self.operations_of(id) {
            let failing = &mut self.operations[operation as usize];
            // A receiver may pull a message, say so and close before the exposure has been ended.
            if failing.awaits != Awaits::CONCEAL && !self.peers[id].has_taken(failing.early) {
                failing.error.get_or_insert_with(|| error.clone());
                is_told |= !(failing.is_reported || failing.is_first_inject || failing.is_orphan);
            }
            self.finish(operation);
        }
        if let Some(Purpose::Receive(label, claim)) = self.peers[id].inflow.take().map(|inflow| inflow.purpose) {
            self.report(&label, claim, Some(error.clone()));
        }
        // The end of one may let others start that were held back behind it.
        while let numbers @ [_, ..] = &self.rndvs_from(id)[..] {
            for &number in numbers {
                let rndv = self.rndvs.remove(number as usize);
                if !rndv.is_abandoned {
                    self.report(&rndv.label, rndv.claim, Some(error.clone()));
                }
            }
        }
        self.holders.forget(id);
        self.loans.retain(|_, loan| loan.peer != id);
        self.chores.retain(|chore| chore.peer() != Some(id));
        self.peers[id].refuse_next(&fault, lost > 0 && !is_told, lost == discarded);
        self.peers.end_life(id, fault.clone());
        self.note_striping(id);
        self.lose_connection(id, &fault);
        self.consider_sweep();
        // An address that was only silent, or has a new holder, may yet be that of a sender whose messages wait.
        if self.has_strangers || matches!(fault.kind, ErrorKind::TimedOut | ErrorKind::ConnectionReset) {
            self.renew_probes(false);
        } else {
            for (_, ctx) in self.contexts.iter_mut().filter(|_| self.has_aliases) {
                ctx.inbox.probed = [0; 2];
            }
        }
    }

    pub(super) fn rndvs_from(&self, id: PeerId) -> Vec<u32> {
        self.rndvs.iter().filter(|(_, rndv)| rndv.label.peer == id).map(|(number, _)| number as u32).collect()
    }
}

impl Engine {
    /// Fails the sends whose receives the peer may have given up in an outage, before they can seem to succeed.
    pub(super) fn abandon_large_sends(&mut self, id: PeerId) {
        let reason = format!("the peer at {} has given up waiting for this endpoint", self.state.peers.address(id));
        let (fault, mut copied) = (Fault::new(ErrorKind::TimedOut, reason), 0);
        for number in self.state.operations_of(id) {
            let operation = &self.state.operations[number as usize];
            let is_at_risk = operation.header.kind == kind::MESSAGE
                && operation.source_len > MAX_EAGER_LEN
                && !operation.awaits.contains(Awaits::START);
            if is_at_risk && !self.abandon_operation(number, &fault.clone().into(), &mut copied) {
                return self.state.sessions().disconnect(id, fault);
            }
        }
    }

    /// Fails what has not completed towards a peer that cannot be reached. The rest is kept for it.
    #[cold]
    pub(super) fn stall(&mut self, id: PeerId, fault: Fault) {
        let directory = &self.state.peers.sessions.directory;
        if directory.has_session(id) && !directory.is_committed(id) && self.state.held_injects(id) == 0 {
            return self.state.sessions().disconnect(id, fault);
        }
        let fault = with_count(fault, self.state.unacknowledged(id, 0));
        let (error, mut copied) = (Error::from(fault.clone()), 0);
        self.state.note_lost(id, &error);
        for operation in self.state.operations_of(id) {
            let it = &self.state.operations[operation as usize];
            // A first inject stays queued, but nobody is left waiting for it.
            let is_awaited = it.flags.contains(OpFlags::COMPLETION)
                || !it.result.is_empty()
                || self.state.contexts[it.origin.ctx].reports.counts(it.kind);
            let is_failed = !it.awaits.contains(Awaits::START) || it.is_first_inject && is_awaited && !it.is_orphan;
            if is_failed && !self.abandon_operation(operation, &error, &mut copied) {
                return self.state.sessions().disconnect(id, fault);
            }
        }
        self.state.fail_requests(id, &error, |operation| !operation.is_first_inject);
        for number in self.state.rndvs_from(id) {
            self.state.postpone_rndv(number, &error);
        }
        self.state.abandon_inflow(id, &error);
        let peer = &mut self.state.peers[id];
        peer.refuse_next(&fault, false, false);
        peer.last_fault = Some(Box::new(fault));
    }
}

impl super::peers::Peer {
    /// Keeps `fault` for the next operation if it tells of a loss, or for the next inject if one is being retried.
    fn refuse_next(&mut self, fault: &Fault, is_loss: bool, was_declined: bool) {
        let is_awaited = std::mem::take(&mut self.has_refused_inject);
        if (is_loss || is_awaited) && !self.refusal.as_ref().is_some_and(|refusal| refusal.is_loss) {
            self.refusal = Some(Box::new(Refusal { fault: fault.clone(), is_loss, was_declined }));
        }
    }
}

fn with_count(mut fault: Fault, unacknowledged: usize) -> Fault {
    match unacknowledged {
        0 => {}
        1 => fault.reason += "; 1 message was unacknowledged",
        count => fault.reason += &format!("; {count} messages were unacknowledged"),
    }
    fault
}

//! The handshake of the side that is called.

use std::time::Instant;

use fabric_core::Address;
use fabric_core::log::{self, Level, Subsystem};

use super::dialling::CLAIM_PATIENCE;
use super::handshake::{Greeting, Handshake, PATIENCE, Stage};
use super::hello::{EarlyCount, Hello, Kind};
use super::lineage::Lineage;
use super::session::{Reach, restarted};
use super::suspension::Belief;
use super::{Action, Connection, HEADER_UNITS, Name, PeerId, Sessions};
use crate::carrier::SocketPair;

/// The most that a caller may send ahead of its handshake. An honest one sends less.
const MAX_EARLY_LEN: usize = 512 << 10;

/// More wrong secrets in a row are guesses, and not those of a predecessor's peers.
const MAX_QUIET_REFUSALS: u32 = 64;

impl Sessions {
    pub(crate) fn accepted(&mut self, connection: Connection, sockets: Option<SocketPair>, now: Instant) {
        self.begin_handshake(connection, Stage::Accepted).sockets = sockets;
        self.advance(connection, Stage::Accepted, Some(now + PATIENCE));
        if self.is_leaving {
            self.reject(connection, Kind::Suspended, now);
        }
    }

    pub(super) fn has_caller_named(&self, address: &Address, worker: u8) -> bool {
        let is_named = |call: &Greeting| {
            call.name.as_ref() == Some(address) && call.rank.worker == worker && call.identity != self.identity
        };
        self.handshakes.values().any(|it| it.stage == Stage::Answered && it.greeting.as_ref().is_some_and(is_named))
    }

    pub(super) fn is_calling(&self, identity: u64) -> bool {
        self.handshakes.values().any(|it| it.stage == Stage::Answered && it.identity() == Some(identity))
    }

    /// After a poll: keeps silent callers from taking the descriptors that peers need. A peer that is
    /// dropped so calls again.
    pub(crate) fn thin_out_newcomers(&mut self) {
        if self.handshakes.len() <= self.config.max_newcomers {
            return;
        }
        let is_silent = |connection: &Connection| self.stage_of(*connection) == Some(Stage::Accepted);
        let oldest_first = self.timers.iter().filter_map(|(_, timed)| match timed {
            super::Timed::Handshake(connection) => Some(*connection).filter(is_silent),
            super::Timed::Outage(_) | super::Timed::Rails(_) => None,
        });
        let silent: Vec<_> = oldest_first.collect();
        for &connection in &silent[..silent.len().saturating_sub(self.config.max_newcomers)] {
            let (caller, count) = (self.handshakes[&connection].caller(), silent.len());
            let line = format!("dropped {caller}, which is the oldest of {count} that have sent no hello");
            self.actions.push_back(Action::Announce(line));
            self.shut_down(connection);
        }
    }

    /// `None` is a hello with a wrong seal.
    pub(super) fn hear_caller(&mut self, connection: Connection, hello: Option<Hello>, now: Instant) {
        let Some(handshake) = self.handshakes.get(&connection) else { return };
        let is_over = matches!(handshake.stage, Stage::Parting | Stage::ShutDown);
        let Some(hello) = hello else {
            let line = format!("dropped {}, which does not have the same key as this endpoint", handshake.caller());
            // One that has the secret of an earlier endpoint at this address calls again, under the shared key.
            if handshake.secret.is_some() && handshake.greeting.is_none() && self.wrong_secrets < MAX_QUIET_REFUSALS {
                self.wrong_secrets += 1;
                log::write("core", Level::Info, Subsystem::EndpointControl, format_args!("{line}"));
            } else if !is_over {
                self.actions.push_back(Action::Announce(line));
            }
            return self.reject(connection, Kind::WrongKey, now);
        };
        match (hello.kind, handshake.greeting.is_some()) {
            (Kind::WrongCipher, false) if !is_over => {
                let what =
                    if self.config.keys.policy.protection.encrypts { "does not encrypt" } else { "demands encryption" };
                let line = format!("dropped {}, which {what} (FI_RFABRIC_ENCRYPT)", handshake.caller());
                self.actions.push_back(Action::Announce(line));
                self.reject(connection, Kind::WrongCipher, now);
            }
            // Its worker has gone or is suspended, and it finds that out by calling again.
            (Kind::Call | Kind::Pause, false) if !self.rank.serves(hello.fields.called) => {
                if !is_over {
                    self.drop_handshake(connection);
                }
            }
            (Kind::Call, false) => self.take_call(connection, hello, now),
            (Kind::Pause, _) => {
                let identity = hello.fields.identity.get();
                if let Some(peer) = self.directory.with_identity(identity) {
                    self.take_pause(peer, &hello, now);
                }
                self.drop_handshake(connection);
                self.turn_back(identity, now);
            }
            _ if is_over => {}
            (Kind::Join, true) => self.take_join(connection, &hello, now),
            (Kind::Resume, true) => self.take_proposal(connection, &hello, now),
            _ => self.drop_offender(connection, "sent a hello out of turn", now),
        }
    }

    /// A pause may overtake its sender's first proposal. Agreeing to that would start a session that knows of no pause.
    fn turn_back(&mut self, identity: u64, now: Instant) {
        let is_known = self.directory.with_identity(identity).is_some_and(|peer| self.directory.has_session(peer));
        let is_its_call = |it: &Handshake| !is_known && it.stage == Stage::Answered && it.identity() == Some(identity);
        let mut calls: Vec<_> = self.handshakes.iter().filter(|(_, it)| is_its_call(it)).map(|(it, _)| *it).collect();
        calls.sort();
        for call in calls {
            self.advance(call, Stage::Parting, Some(now + PATIENCE));
            self.actions.push_back(Action::AwaitDelivery(call));
        }
    }

    fn take_call(&mut self, connection: Connection, mut call: Hello, now: Instant) {
        let (rank, Some(handshake)) = (self.told_rank(), self.handshakes.get_mut(&connection)) else { return };
        call.name = call.name.and_then(|name| (self.config.canonical)(&name).ok());
        if call.name.is_none() || call.fields.identity == 0 {
            return self.drop_offender(connection, "gave a bad address as its own", now);
        }
        handshake.greeting = Some(call.into());
        let mut answer = Hello::new(Kind::Answer, handshake.seal(Kind::Answer));
        (answer.fields.identity, answer.fields.nonce) = (self.identity.into(), handshake.nonce.into());
        answer.set_rank(rank);
        answer.name = Some(self.directory.address(PeerId::SELF).clone());
        if handshake.stage == Stage::Accepted {
            self.actions.push_back(Action::Send(connection, answer, None));
            self.advance(connection, Stage::Answered, Some(now + PATIENCE));
        }
    }

    /// A first inject. One that is not taken comes again in the stream, if its sender lives.
    pub(super) fn take_early(&mut self, connection: Connection, header: &[u8], payload: &[u8], now: Instant) {
        let Some(handshake) = self.handshakes.get_mut(&connection) else { return };
        let (index, len) = handshake.early;
        handshake.early = (index + 1, len + HEADER_UNITS as usize + payload.len());
        if handshake.early.1 > MAX_EARLY_LEN {
            return self.drop_offender(connection, "sent too much ahead of its handshake", now);
        }
        let Some(Greeting { identity, early_nonce, .. }) = handshake.greeting else { return };
        let Some(header) = self.admit_early(connection, index, header, payload) else { return };
        let is_open = !self.config.is_for_connections && !self.is_outdated;
        let peer = (is_open && identity != self.identity).then(|| self.place(connection, false, now));
        let Some((peer, _)) = peer.flatten() else { return };
        // Each resume tells the count, which must not change after that. And a session may have carried the same inject.
        let entry = &mut self.directory[peer];
        let has_met = entry.past.heard != (0, 0) || entry.past.was_met;
        let is_told = has_met || entry.session.as_ref().is_some_and(|it| it.belief != Belief::None);
        let early = &mut entry.past.early;
        let is_next = if early.nonce == early_nonce { early.count == index } else { index == 0 && early.count == 0 };
        if is_next && !is_told {
            *early = EarlyCount { nonce: early_nonce.into(), count: (index + 1).into() };
            self.actions.push_back(Action::DeliverEarly(peer, header.to_vec(), payload.to_vec()));
        }
    }

    /// The peer that a caller is, and what a call back would tell. Without `insists`, there is none while
    /// another identity seems to hold the caller's name.
    fn place(&mut self, connection: Connection, insists: bool, now: Instant) -> Option<(PeerId, Reach)> {
        let handshake = self.handshakes.get(&connection)?;
        let call = handshake.greeting.as_ref()?;
        let (identity, rank, began) = (call.identity, call.rank, handshake.began);
        let name = Name { address: call.name.clone()?, worker: rank.worker };
        let sockets = handshake.sockets.zip(name.address.as_socket());
        let seen_as = sockets.map(|(sockets, _)| Name { address: sockets.remote.into(), ..name });
        let is_as_named = sockets.is_none_or(|(sockets, name)| sockets.remote.ip() == name.ip());
        let is_on_this_host =
            sockets.is_some_and(|(it, _)| it.remote.ip().is_loopback() || it.remote.ip() == it.local.ip());
        let reach = if sockets.is_some() { Reach::Claimed } else { Reach::Direct };
        if let Some(peer) = self.directory.with_identity(identity) {
            let is_callable = !self.config.is_for_connections && *self.directory.address(peer) == name.address;
            self.note_rank(peer, rank, now);
            return Some((peer, if is_callable && (is_as_named || is_on_this_host) { reach } else { Reach::None }));
        }
        // A call that is older than the holder's last connection may be its dead predecessor's, until a resume comes.
        let is_later = |holder| self.directory[holder].session.as_ref().is_some_and(|it| it.connected_at > began);
        let holds = |&holder: &PeerId| {
            holder == PeerId::SELF
                || self.is_present(holder)
                || self.may_yet_agree(holder)
                || !insists && is_later(holder)
        };
        let first = Name::from(name.address.clone());
        let identity_of = |peer| if peer == PeerId::SELF { self.identity } else { self.directory.identity(peer) };
        let rival =
            self.directory.find(&first).filter(|&it| rank.worker > 0 && identity_of(it) != rank.first(identity));
        let holder = rival.filter(holds).or(self.directory.find(&name));
        let is_held = holder.as_ref().is_some_and(holds);
        let (peer, reach) = if self.config.is_for_connections {
            (self.directory.add(seen_as.filter(|_| !is_as_named).unwrap_or(name).address.into()), Reach::None)
        } else if (is_as_named || is_on_this_host) && !is_held {
            let peer = self.directory.at(name.clone());
            if self.directory.is_met(peer) {
                self.end(peer, restarted(&name.address), None);
            }
            self.directory.prefer_name(peer, name);
            (peer, reach)
        } else if is_held && (is_as_named || is_on_this_host) && !insists {
            return None;
        } else {
            self.challenge_holder(holder, now);
            (self.place_claimant(name, seen_as, rank.first(identity)), Reach::None)
        };
        self.directory.identify(peer, identity);
        self.note_rank(peer, rank, now);
        Some((peer, reach))
    }

    /// A new peer for a caller whose name may lead elsewhere. `first` is the identity of its endpoint's first worker.
    fn place_claimant(&mut self, name: Name, seen_as: Option<Name>, first: u64) -> PeerId {
        if name.worker > 0 {
            let principal = self.directory.with_identity(first).unwrap_or_else(|| {
                let principal = self.place_claimant(name.address.into(), seen_as.map(|it| it.address.into()), first);
                self.directory.identify(principal, first);
                principal
            });
            let peer = self.directory.add(Name { worker: name.worker, ..self.directory.name(principal) });
            self.directory.set_principal(peer, self.directory.principal(principal));
            return peer;
        }
        let is_vacant = |it: &Name| self.directory.find(it).is_none_or(|it| !self.directory.has_session(it));
        let peer = match seen_as {
            Some(seen_as) if is_vacant(&seen_as) => self.directory.at(seen_as),
            seen_as => self.directory.add(seen_as.unwrap_or_else(|| name.clone())),
        };
        self.directory.note_claim(peer, name);
        peer
    }

    /// Whether the identity that `peer` stands for is connected, or about to be.
    fn is_present(&self, peer: PeerId) -> bool {
        let is_proposed = |call| self.stage_of(call) == Some(Stage::Proposed);
        self.connection_of(peer).is_some() || self.outages.get(&peer).and_then(|it| it.call).is_some_and(is_proposed)
    }

    /// Whether a proposal to `peer` was shut down, and its agreement may be yet to be read.
    fn may_yet_agree(&self, peer: PeerId) -> bool {
        let call = self.outages.get(&peer).and_then(|outage| self.handshakes.get(&outage.call?));
        call.is_some_and(|call| call.stage == Stage::ShutDown && call.greeting.is_some())
    }

    /// A caller has claimed the name of `holder`, which may have gone, or may never answer for itself.
    fn challenge_holder(&mut self, holder: Option<PeerId>, now: Instant) {
        let Some(holder) = holder.filter(|&holder| holder != PeerId::SELF) else { return };
        let call = self.outages.get(&holder).and_then(|outage| outage.call);
        match call.filter(|&call| self.stage_of(call) == Some(Stage::Dialling)) {
            Some(call) => self.advance(call, Stage::Dialling, Some(now + CLAIM_PATIENCE)),
            None => self.actions.push_back(Action::Nudge(holder)),
        }
    }

    fn take_proposal(&mut self, connection: Connection, resume: &Hello, now: Instant) {
        let (fields, handshake) = (&resume.fields, &self.handshakes[&connection]);
        let (identity, seal) = (fields.identity.get(), handshake.seal(Kind::Resume));
        if handshake.identity() != Some(identity) || identity == self.identity || fields.stream == 0 {
            return self.drop_offender(connection, "sent a malformed hello", now);
        }
        if self.is_outdated {
            return self.reject(connection, Kind::Retired, now);
        }
        let known = self.directory.with_identity(identity);
        if known.is_none() && fields.expects != 0 {
            return self.reject(connection, Kind::Unknown, now);
        }
        let Some((peer, reach)) = self.place(connection, true, now) else { return };
        let (past, address) = (self.directory[peer].past, self.directory.address(peer).clone());
        if past.acquaintance.finds_outdated(&fields.lineage) {
            // A proposal from before a suspension looks the same, but nobody is left to read this.
            self.reject(connection, Kind::Outdated, now);
            if !past.acquaintance.has_seen_beyond(&fields.lineage) && self.connection_of(peer).is_none() {
                self.end(peer, Lineage::refusal(address), None);
            }
            return;
        }
        let (ours, theirs) = self.directory[peer].session.as_ref().map_or((0, 0), |it| (it.ours, it.theirs));
        let is_renewed = theirs != 0 && theirs != fields.stream.get();
        let is_stale = (fields.lineage.era(), fields.serial.get()) <= past.heard;
        // Of two proposals that cross, that of the lower identity stands.
        let is_beaten = self.connection_of(peer).is_none() && self.is_present(peer) && self.identity < identity;
        // Anyone can name an identity, so only the session's secrets displace a connection that stands.
        let is_unproved = is_renewed && self.connection_of(peer).is_some();
        if is_stale || is_beaten || is_unproved {
            self.actions.extend((is_unproved && !is_stale).then_some(Action::Nudge(peer)));
            self.drop_handshake(connection);
            return;
        }
        if is_renewed {
            self.end(peer, restarted(&address), None);
        }
        if fields.expects != 0 && (is_renewed || fields.expects != ours) {
            return self.reject(connection, Kind::Unknown, now);
        }
        let is_new = !self.directory.is_met(peer);
        let session = self.session(peer, reach);
        if is_new && session.belief == Belief::None {
            session.reach = reach;
        }
        self.establish(peer, connection, resume, now);
        self.send_resume(peer, connection, seal);
        let claim = self.directory[peer].other_names.as_ref().and_then(|names| names.claim.clone());
        if let Some((holder, claim)) = claim.and_then(|claim| Some((self.directory.find(&claim)?, claim)))
            && self.is_stalled(holder)
            && self.is_replaced(holder)
        {
            self.end(holder, restarted(&claim.address), None);
        }
        // Only a principal that has been met can stand in for the address that it has claimed.
        if reach == Reach::None {
            self.meet_principal(peer, now);
        }
    }
}

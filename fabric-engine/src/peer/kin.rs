//! Peers that are workers of one scalable endpoint.
//!
//! Each has its own session, and an identity that is the first's plus its number. The first is the *principal*, by which
//! receives and completions name them all.

use std::time::{Duration, Instant};

use super::dialling::CLAIM_PATIENCE;
use super::handshake::PATIENCE;
use super::hello::{Hello, Kind, Seal};
use super::lineage::History;
use super::session::Reach;
use super::{Action, Connection, Directory, Name, PeerId, Sessions};
use crate::carrier::MAX_WORKERS;

/// Which of its endpoint's workers a peer has said that it is, and how many those are.
#[derive(Clone, Copy, Default)]
pub(super) struct Rank {
    pub(super) worker: u8,
    pub(super) workers: u8,
}

impl Rank {
    /// The worker that takes the calls for `called`.
    fn serving(self, called: u8) -> u8 {
        called % self.workers.max(1)
    }

    pub(super) fn serves(self, called: u8) -> bool {
        self.serving(called) == self.worker
    }

    /// The identity of the first worker, where this one has `identity`.
    pub(super) fn first(self, identity: u64) -> u64 {
        identity.wrapping_sub(self.worker.into())
    }
}

impl Sessions {
    pub(crate) fn set_workers(&mut self, workers: u8) {
        self.rank.workers = workers;
    }

    /// Makes an endpoint that has met nobody a further worker at the address of `first`.
    pub(crate) fn become_sibling(&mut self, first: &Self, worker: u8) {
        self.rank = Rank { worker, ..first.rank };
        // Connections have nothing in common but the address.
        if !self.config.is_for_connections {
            self.identity = first.identity.wrapping_add(worker.into());
            self.history = History::new(self.identity);
            self.directory = Directory::new(Name { address: self.directory.address(PeerId::SELF).clone(), worker });
            self.directory.identify(self.directory.principal(PeerId::SELF), first.identity);
        }
    }

    /// What hellos say of this worker.
    pub(super) fn told_rank(&self) -> Rank {
        if self.config.is_for_connections { Rank::default() } else { self.rank }
    }

    /// The secret that a peer has told is that of its endpoint's other workers too.
    pub(super) fn share_secret(&mut self, peer: PeerId) {
        let (past, principal) = (self.directory[peer].past, self.directory.principal(peer));
        let first = &mut self.directory[principal].past;
        if first.identity == past.rank.first(past.identity) {
            first.secret = first.secret.or(past.secret);
        }
    }

    /// Which of its endpoint's workers `peer` is, if a session with it stands.
    pub(crate) fn worker_of(&self, peer: PeerId) -> Option<u8> {
        let rank = if peer == PeerId::SELF { self.rank } else { self.directory[peer].past.rank };
        (peer == PeerId::SELF || self.directory.is_met(peer)).then_some(rank.worker)
    }

    /// The principal of a peer that is one of the workers whose first has this identity.
    pub(super) fn principal_for(&mut self, peer: PeerId, first: u64) -> PeerId {
        if let Some(known) = self.directory.with_identity(first) {
            return self.directory.principal(known);
        }
        let principal = self.directory.principal(peer);
        if principal != PeerId::SELF && !self.directory.is_committed(principal) {
            self.directory.identify(principal, first);
        }
        principal
    }

    /// A peer has told its identity and its rank.
    pub(super) fn note_rank(&mut self, peer: PeerId, rank: Rank, now: Instant) {
        self.directory[peer].past.rank = rank;
        let presumed = self.directory.principal(peer);
        if rank.worker > 0 && presumed != peer {
            let principal = self.principal_for(peer, rank.first(self.directory.identity(peer)));
            if principal != presumed {
                self.directory.set_principal(peer, principal);
                // It may be another address of the principal, and the one that the application knows.
                self.probe(presumed, now, Duration::ZERO);
            }
        }
    }

    /// Has a session begun with the principal of a peer that has been met.
    pub(crate) fn meet_principal(&mut self, peer: PeerId, now: Instant) {
        let principal = self.directory.principal(peer);
        if principal != PeerId::SELF && !self.directory.is_met(principal) {
            let is_callable = self.directory[peer].session.as_ref().is_some_and(|it| it.reach != Reach::None);
            if is_callable { self.probe(principal, now, Duration::ZERO) } else { _ = self.ask_for_call(principal) }
        }
    }

    /// The other workers of the endpoint that `peer` stands for, as far as they are connected.
    fn connected_kin(&self, peer: PeerId) -> impl Iterator<Item = PeerId> {
        let principal = self.directory.principal(peer);
        let claimant = (principal != peer).then(|| self.directory.claimant(&self.directory.name(principal))).flatten();
        let kin = [principal].into_iter().chain(claimant).flat_map(|principal| self.directory.family(principal));
        kin.filter(move |&other| other != peer && self.connection_of(other).is_some())
    }

    /// Merges a peer that has not been met into the connected worker that would take its call, if there is one.
    pub(super) fn join_kin(&mut self, peer: PeerId, now: Instant) -> bool {
        let called = self.directory[peer].worker;
        let serves = |&other: &PeerId| self.directory[other].past.rank.serves(called);
        let Some(other) = self.connected_kin(peer).find(serves).filter(|_| !self.directory.is_committed(peer)) else {
            return false;
        };
        self.merge(peer, other, Reach::None, now);
        true
    }

    /// Whether `peer` has called from where calls may not get through to.
    fn has_called(&self, peer: PeerId) -> bool {
        self.directory[peer].session.as_ref().is_some_and(|it| matches!(it.reach, Reach::Claimed | Reach::None))
    }

    /// Another worker of `peer`'s endpoint that has called.
    pub(super) fn go_between(&self, peer: PeerId) -> Option<PeerId> {
        self.connected_kin(peer).find(|&other| self.has_called(other)).filter(|_| !self.directory.is_committed(peer))
    }

    /// Asks for a call from `peer`, if another worker of its endpoint can pass that on.
    pub(super) fn ask_for_call(&mut self, peer: PeerId) -> bool {
        let Some(connection) = self.go_between(peer).and_then(|other| self.connection_of(other)) else { return false };
        self.send_call_back(connection, self.directory[peer].worker, self.rank.worker);
        true
    }

    fn send_call_back(&mut self, connection: Connection, called: u8, asker: u8) {
        let mut hello = Hello::new(Kind::CallBack, Seal::default());
        hello.fields.called = called;
        hello.set_rank(Rank { worker: asker, ..self.rank });
        self.actions.push_back(Action::Send(connection, hello, None));
    }

    /// Asks this endpoint's other workers whether `peer`, which cannot be called, has called one of them. Returns
    /// whether a call from it may yet come.
    pub(super) fn ask_siblings(&mut self, peer: PeerId, now: Instant) -> bool {
        if self.told_rank().workers < 2 || self.directory.is_committed(peer) {
            return false;
        }
        let name = self.directory.name(peer);
        let Some(outage) = self.outages.get_mut(&peer).filter(|_| name.address.as_socket().is_some()) else {
            return false;
        };
        self.actions.push_back(Action::Enquire(Box::new(name)));
        now < *outage.expects_call_until.get_or_insert(now + CLAIM_PATIENCE)
    }

    /// The sibling `asker` cannot get through to `name`. If its endpoint has called here, asks it to call the sibling,
    /// and returns the identity of its first worker.
    pub(crate) fn mediate(&mut self, name: &Name, asker: u8) -> Option<u64> {
        let first = Name::from(name.address.clone());
        let holders = [self.directory.find(&first), self.directory.claimant(&first)].into_iter().flatten();
        let (caller, connection) = holders
            .flat_map(|holder| self.directory.family(self.directory.principal(holder)))
            .filter(|&peer| self.has_called(peer))
            .find_map(|peer| Some((peer, self.connection_of(peer)?)))?;
        self.send_call_back(connection, name.worker, asker);
        let past = &self.directory[caller].past;
        Some(past.rank.first(past.identity))
    }

    /// A sibling has asked `name` to call. That will come from an address which only the identity `first` ties to it.
    pub(crate) fn expect_call(&mut self, name: &Name, first: u64, now: Instant) {
        let Some(peer) = self.directory.find(name).filter(|&it| !self.directory.is_committed(it)) else { return };
        let Some(outage) = self.outages.get_mut(&peer) else { return };
        outage.expects_call_until = Some(now + PATIENCE);
        let (presumed, principal) = (self.directory.principal(peer), self.principal_for(peer, first));
        let is_free = presumed != PeerId::SELF && !self.directory.is_committed(presumed);
        if principal != presumed && is_free && self.connection_of(principal).is_some() {
            self.merge(presumed, principal, Reach::None, now);
        }
    }

    /// The worker `asker` of `peer`'s endpoint wants a call from the worker `called`.
    pub(super) fn take_call_back(&mut self, peer: PeerId, (called, asker): (u8, u8), now: Instant) {
        if self.config.is_for_connections || asker >= MAX_WORKERS {
            return;
        }
        let entry = &self.directory[peer];
        let address = self.directory.address(peer).clone().with_secret(entry.past.secret.or(entry.given_secret));
        let name = Name { address, worker: asker };
        if !self.rank.serves(called) {
            self.actions.push_back(Action::CallBack(self.rank.serving(called), Box::new(name)));
        } else if asker != entry.past.rank.worker {
            self.call_back(name, now);
        }
    }

    pub(crate) fn call_back(&mut self, name: Name, now: Instant) {
        let peer = self.directory.at(name);
        self.probe(peer, now, Duration::ZERO);
    }
}

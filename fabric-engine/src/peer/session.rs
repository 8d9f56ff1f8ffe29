//! A session from its start to its end, and what is said on the connection that carries it.

use std::time::Instant;

use crate::host::nonce;
use fabric_core::{Address, ErrorKind, Fault, Secret};

use super::hello::{Control, Hello, Kind, Seal};
use super::lineage::Lineage;
use super::suspension::Belief;
use super::{Action, Connection, Established, Goodbye, Name, PeerId, Rewind, Sessions};

pub(super) struct Session {
    /// The random names of the two streams. Knowing both is what lets a connection replace another.
    pub(super) ours: u64,
    /// 0 until a resume has come.
    pub(super) theirs: u64,
    pub(super) connection: Option<Connection>,
    /// This side's serial when it last got a connection.
    pub(super) connected_at: u64,
    /// The route that last carried it.
    pub(super) route: u8,
    pub(super) reach: Reach,
    pub(super) belief: Belief,
}

/// What a call to a peer's address can tell.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// The address is the peer's own and takes calls, so a refusal means its end.
    Direct,
    /// The address has led to the peer, which has another name. What lies between may refuse for a moment.
    Forwarded,
    /// The peer has called from there. A firewall may refuse calls to it.
    Claimed,
    /// It cannot be called.
    None,
}

impl Sessions {
    /// A peer for a connected endpoint that calls `to` under the name `own`.
    pub(crate) fn open(&mut self, to: Address, own: Address) -> PeerId {
        let peer = self.directory.add(to.into());
        self.directory[peer].names().own = Some(own);
        peer
    }

    /// The peer that may take the place of `former`, which has referred its caller to `worker`.
    pub(crate) fn open_referred(&mut self, former: PeerId, worker: u8, ticket: u64) -> PeerId {
        let (own, entry) = (self.own_name(former).cloned(), &self.directory[former]);
        let address = entry.address.clone().with_secret(entry.given_secret.filter(|_| !entry.is_secret_refused));
        let peer = self.directory.add(Name { address, worker });
        self.directory[peer].names().own = own;
        self.session(peer, Reach::Direct).ours = ticket;
        peer
    }

    /// The peer that a caller is going to be, which has been referred here.
    pub(crate) fn expect(&mut self, address: Address, ticket: u64) -> PeerId {
        let peer = self.directory.add(address.into());
        self.directory.identify(peer, ticket);
        self.session(peer, Reach::None);
        peer
    }

    /// The name that a connected endpoint calls `peer` under.
    pub(crate) fn own_name(&self, peer: PeerId) -> Option<&Address> {
        self.directory[peer].other_names.as_ref()?.own.as_ref()
    }

    /// Ends the session with `peer` from this side, and tells it so if that can be done at once.
    pub(crate) fn disconnect(&mut self, peer: PeerId, fault: Fault) {
        if let Some(connection) = self.connection_of(peer) {
            self.actions.push_back(Action::Send(connection, Box::new(Hello::goodbye()), Some(peer)));
        }
        self.end(peer, fault, None);
    }

    /// Takes no more sessions, because this process was restored to a state that its peers have left behind.
    pub(crate) fn retire(&mut self) {
        self.is_outdated = true;
    }

    /// The connection that has just been established cannot continue this side's stream.
    pub(crate) fn cannot_continue(&mut self, peer: PeerId, connection: Connection, why: Rewind) {
        // The peer must not get this side's agreement.
        self.actions.retain(|action| !matches!(action, Action::Send(on, ..) if *on == connection));
        if self.connection_of(peer) != Some(connection) {
            return;
        }
        let (address, their_era) = (self.directory.address(peer), self.directory[peer].past.heard.0);
        let fault = match why {
            Rewind::Lacks if their_era > 0 => Lineage::refusal(address),
            Rewind::Lacks => Fault::new(ErrorKind::Protocol, format!("the peer at {address} lacks what it had")),
            Rewind::Beyond => Fault::new(ErrorKind::Protocol, format!("the peer at {address} has what was never sent")),
        };
        if why == Rewind::Beyond && self.history.has_resumed() {
            self.actions.push_back(Action::Outdated(peer));
        }
        self.end(peer, fault, None);
    }

    /// Frees those of the `idle` peers that this machine does not name either, and gives them.
    pub(crate) fn release(&mut self, mut idle: Vec<PeerId>) -> Vec<PeerId> {
        let named: Vec<_> = self.handshakes.values().filter_map(|handshake| handshake.peer).collect();
        idle.retain(|peer| self.actions.is_empty() && !self.directory.has_session(*peer) && !named.contains(peer));
        idle.retain(|&peer| self.directory.family(peer).count() == 1);
        if !idle.is_empty() {
            self.directory.vacate(&idle);
            self.history.forget_one();
        }
        idle
    }

    pub(super) fn connection_of(&self, peer: PeerId) -> Option<Connection> {
        self.directory[peer].session.as_ref()?.connection
    }

    /// The peer's session, which starts with `reach` if there is none.
    pub(super) fn session(&mut self, peer: PeerId, reach: Reach) -> &mut Session {
        let new = || Session {
            ours: nonce(),
            theirs: 0,
            connection: None,
            connected_at: 0,
            route: 0,
            reach,
            belief: Belief::None,
        };
        self.directory[peer].session.get_or_insert_with(new)
    }

    /// A hello that says who this side is to `peer`. Each connected endpoint that calls is an identity of its own.
    pub(super) fn introduce(&mut self, kind: Kind, peer: PeerId, seal: Seal) -> Box<Hello> {
        let (mut hello, is_connected) = (Hello::new(kind, seal), self.own_name(peer).is_some());
        hello.fields.serial = self.next_serial().into();
        hello.set_rank(self.told_rank());
        let entry = &mut self.directory[peer];
        let (ours, theirs) = entry.session.as_ref().map_or((0, 0), |session| (session.ours, session.theirs));
        hello.fields.identity = if is_connected { ours } else { self.identity }.into();
        if kind == Kind::Call {
            hello.fields.early.nonce = early_nonce(ours).into();
        } else {
            (hello.fields.stream, hello.fields.expects) = (ours.into(), theirs.into());
            hello.fields.lineage = entry.past.acquaintance.present(&self.history);
            hello.fields.early = entry.past.early;
        }
        hello
    }

    pub(super) fn send_resume(&mut self, peer: PeerId, connection: Connection, seal: Seal) {
        let mut hello = self.introduce(Kind::Resume, peer, seal);
        hello.fields.secret = hello.seal.mask(self.secret_for(peer, connection).map_or([0; 8], Secret::to_bytes));
        (hello.fields.route, hello.rails) = (connection.route() as u8, self.own_adverts().cloned().collect());
        hello.fields.is_public = self.config.keys.is_public().into();
        self.session(peer, Reach::None).belief = Belief::Present;
        self.actions.push_back(Action::Send(connection, hello, Some(peer)));
    }

    /// Has `connection` carry the session that the peer's resume has named.
    pub(super) fn establish(&mut self, peer: PeerId, connection: Connection, resume: &Hello, now: Instant) {
        let Some(handshake) = self.take_handshake(connection) else { return };
        self.wrong_secrets = 0;
        self.end_outage(peer);
        self.close_connection(peer);
        let past = &mut self.directory[peer].past;
        past.acquaintance.note(&resume.fields.lineage);
        (past.secret, past.is_public) = (handshake.secret_in(resume), resume.fields.is_public != 0);
        past.is_unproved |= handshake.is_unproved;
        past.heard = (resume.fields.lineage.era(), resume.fields.serial.get());
        self.share_secret(peer);
        let serial = self.next_serial();
        let session = self.session(peer, Reach::None);
        (session.theirs, session.connection) = (resume.fields.stream.get(), Some(connection));
        session.connected_at = serial;
        session.route = connection.route() as u8;
        self.bind(connection, peer);
        self.actions.push_back(Action::Establish(Established {
            peer,
            connection,
            received: resume.fields.received.get(),
            early: resume.fields.early,
            term: handshake.term(),
            has_abandoned: resume.fields.discarded != 0,
            written: resume.fields.written.get(),
        }));
        self.meet_rails(peer, connection, (resume, &handshake), now);
    }

    /// Closes the connection that carries the peer's session, if there is one.
    pub(super) fn close_connection(&mut self, peer: PeerId) {
        if let Some(connection) = self.directory[peer].session.as_mut().and_then(|session| session.connection.take()) {
            self.bind(connection, PeerId::NOBODY);
            self.close_sides(peer);
            self.actions.push_back(Action::Close(connection, Some(peer)));
        }
    }

    pub(super) fn end(&mut self, peer: PeerId, fault: Fault, goodbye: Option<Goodbye>) {
        self.has_failed_probes |= !self.directory.is_met(peer);
        self.drop_session(peer);
        self.directory.turnover += 1;
        self.actions.push_back(Action::End(peer, Box::new(fault), goodbye));
    }

    pub(super) fn drop_session(&mut self, peer: PeerId) {
        self.end_outage(peer);
        self.close_connection(peer);
        self.forget_rails(peer);
        let entry = &mut self.directory[peer];
        (entry.session, entry.is_secret_refused) = (None, false);
    }

    pub(super) fn hear_in_band(&mut self, peer: PeerId, control: Control<'_>, now: Instant) {
        let hello = if let Control::Hello(bytes) = control { Hello::decode(bytes) } else { None };
        let address = self.directory.address(peer);
        match hello.map(|(hello, ..)| (hello.kind, hello)) {
            Some((Kind::Pause, hello)) => self.take_pause(peer, &hello, now),
            Some((Kind::RailDown | Kind::Move, notice)) => self.take_rail_notice(peer, &notice, now),
            Some((Kind::CallBack, hello)) => self.take_call_back(peer, (hello.fields.called, hello.rank().worker), now),
            Some((Kind::Goodbye, Hello { fields, .. })) => {
                let kind =
                    if address.as_socket().is_some() { ErrorKind::NotConnected } else { ErrorKind::ConnectionReset };
                let fault = Fault::new(kind, format!("the peer at {address} has closed its endpoint"));
                // It has heard what became of its first injects.
                self.directory[peer].past.early = Default::default();
                self.end(
                    peer,
                    fault,
                    Some(Goodbye { received: fields.received.get(), discarded: fields.discarded.get() }),
                );
            }
            Some((kind @ (Kind::Unknown | Kind::Outdated | Kind::Retired), _)) => self.take_rejection(peer, kind),
            _ => {
                let reason = format!("the peer at {address} sent a malformed control frame, and was dropped");
                self.actions.push_back(Action::Announce(reason.clone()));
                self.end(peer, Fault::new(ErrorKind::Protocol, reason), None);
            }
        }
    }

    /// The peer will not continue the session.
    pub(super) fn take_rejection(&mut self, peer: PeerId, kind: Kind) {
        // Only a process that has been resumed can be outdated, whatever a peer says.
        if kind == Kind::Outdated && self.history.has_resumed() {
            self.actions.push_back(Action::Outdated(peer));
        }
        let address = self.directory.address(peer);
        let fault = if kind == Kind::Retired { Lineage::refusal(address) } else { restarted(address) };
        self.end(peer, fault, None);
    }
}

/// What a caller's first injects are numbered under. It goes to strangers, and must not tell the stream's name.
pub(super) fn early_nonce(stream: u64) -> u64 {
    stream >> 32 | 1 << 32
}

pub(super) fn restarted(address: &Address) -> Fault {
    let reason = format!("the peer at {address} has restarted, or has given this endpoint up");
    Fault::new(ErrorKind::ConnectionReset, reason)
}

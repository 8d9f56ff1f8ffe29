//! Connections that carry no session yet. A handshake is a call and its answer, which tell who is
//! there, and then a resume each way, which tell how far their session has come.

use std::time::{Duration, Instant};

use crate::host::nonce;
use fabric_core::{Address, ErrorKind, Fault, Secret};

use super::hello::{Control, Hello, Kind, Objection, Seal};
use super::kin::Rank;
use super::{Action, Connection, PairId, PeerId, Sessions, Timed};
use crate::carrier::{Cause, End, SocketPair};
use crate::key::Key;

/// How long a caller has for each of its steps.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Handshake {
    pub(super) stage: Stage,
    /// Whom this side has dialled. `None` for a caller.
    pub(super) peer: Option<PeerId>,
    pub(super) purpose: Purpose,
    pub(super) sockets: Option<SocketPair>,
    pub(super) nonce: u64,
    /// This side's serial when it began.
    pub(super) began: u64,
    /// The other side's call or answer.
    pub(super) greeting: Option<Greeting>,
    /// How many first injects have come, and what they would cost to keep.
    pub(super) early: (u32, usize),
    /// What its hellos are sealed with, and the secret that this is made from, if any is.
    pub(super) key: Option<Box<Key>>,
    pub(super) secret: Option<Secret>,
    /// The other side has shown only that it is the public service that this one has called.
    pub(super) is_unproved: bool,
    /// What both ends of an encrypted connection have in common.
    pub(super) channel: Option<Box<[u8]>>,
    deadline: Option<Instant>,
}

/// What is kept of a call or an answer. A crowd has one for each peer.
pub(super) struct Greeting {
    pub(super) identity: u64,
    pub(super) rank: Rank,
    nonce: u64,
    pub(super) early_nonce: u64,
    pub(super) made_at: u64,
    pub(super) name: Option<Address>,
}

impl From<Hello> for Greeting {
    fn from(hello: Hello) -> Self {
        let (rank, Hello { fields, name, .. }) = (hello.rank(), hello);
        Self {
            rank,
            identity: fields.identity.get(),
            nonce: fields.nonce.get(),
            early_nonce: fields.early.nonce.get(),
            made_at: fields.made_at.get(),
            name,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Dialling,
    /// The peer's host has taken the call. The peer may be stopped, and is waited for.
    Open,
    Proposed,
    Accepted,
    Answered,
    /// The last word has been said, and the connection is on its way out.
    Parting,
    ShutDown,
}

/// What this side has dialled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Session,
    /// To tell of a suspension, where the session's connection is full or gone.
    Pause,
    /// To have the progress thread of a peer that does not poll take what is waiting for it.
    Knock,
    /// For a side connection.
    Join(PairId),
}

impl Handshake {
    /// The other side's nonce.
    pub(super) fn binding(&self) -> u64 {
        self.greeting.as_ref().map_or(0, |greeting| greeting.nonce)
    }

    /// Tells the connection from its session's others. Both sides have the same.
    pub(super) fn term(&self) -> u32 {
        (self.nonce ^ self.binding()) as u32
    }

    pub(super) fn is_join(&self) -> bool {
        matches!(self.purpose, Purpose::Join(_))
    }

    pub(super) fn is_unheeded_join(&self) -> bool {
        self.is_join() && self.stage == Stage::Dialling
    }

    pub(super) fn identity(&self) -> Option<u64> {
        Some(self.greeting.as_ref()?.identity)
    }

    /// What a line calls the other side of a connection that was accepted.
    pub(super) fn caller(&self) -> String {
        match (self.sockets, self.greeting.as_ref().and_then(|greeting| greeting.name.as_ref())) {
            (Some(sockets), _) => format!("a connection from {}", sockets.remote),
            (None, Some(name)) => format!("a connection from {}", name.to_string().escape_debug()),
            (None, None) => "a caller".to_owned(),
        }
    }
}

impl Sessions {
    pub(super) fn begin_handshake(&mut self, connection: Connection, stage: Stage) -> &mut Handshake {
        let (peer, sockets, greeting, early, key, secret, is_unproved, channel, deadline) = Default::default();
        let (purpose, began) = (Purpose::Session, self.next_serial());
        let handshake = Handshake {
            stage,
            peer,
            purpose,
            sockets,
            nonce: nonce(),
            began,
            greeting,
            early,
            key,
            secret,
            is_unproved,
            channel,
            deadline,
        };
        self.handshakes.entry(connection).insert(Box::new(handshake)).into_mut()
    }

    pub(super) fn advance(&mut self, connection: Connection, stage: Stage, deadline: Option<Instant>) {
        if let Some(handshake) = self.handshakes.get_mut(&connection) {
            handshake.stage = stage;
            let former = std::mem::replace(&mut handshake.deadline, deadline);
            self.reschedule(Timed::Handshake(connection), former, deadline);
        }
    }

    pub(super) fn stage_of(&self, connection: Connection) -> Option<Stage> {
        Some(self.handshakes.get(&connection)?.stage)
    }

    pub(super) fn take_handshake(&mut self, connection: Connection) -> Option<Box<Handshake>> {
        let handshake = self.handshakes.remove(&connection)?;
        self.reschedule(Timed::Handshake(connection), handshake.deadline, None);
        if let Some(outage) = handshake.peer.and_then(|peer| self.outages.get_mut(&peer)) {
            outage.call.take_if(|call| *call == connection);
        }
        Some(handshake)
    }

    pub(super) fn drop_handshake(&mut self, connection: Connection) -> Option<Box<Handshake>> {
        let handshake = self.take_handshake(connection)?;
        self.actions.push_back(Action::Close(connection, None));
        Some(handshake)
    }

    /// Has what did arrive delivered, and then the end reported.
    pub(super) fn shut_down(&mut self, connection: Connection) {
        if self.stage_of(connection) != Some(Stage::ShutDown) {
            self.advance(connection, Stage::ShutDown, None);
            self.actions.push_back(Action::Shutdown(connection));
        }
    }

    /// Says why the handshake goes no further, and lets the connection go once that has arrived.
    pub(super) fn reject(&mut self, connection: Connection, kind: Kind, now: Instant) {
        let Some(handshake) = self.handshakes.get_mut(&connection) else { return };
        if let Some(outage) = handshake.peer.take().and_then(|peer| self.outages.get_mut(&peer)) {
            outage.call.take_if(|call| *call == connection);
        }
        if !matches!(handshake.stage, Stage::Parting | Stage::ShutDown) {
            self.actions.push_back(Action::Send(connection, Hello::new(kind, handshake.seal(kind)), None));
            self.actions.push_back(Action::AwaitDelivery(connection));
            self.advance(connection, Stage::Parting, Some(now + PATIENCE));
        }
    }

    pub(super) fn continue_handshake(&mut self, connection: Connection, control: Control<'_>, now: Instant) {
        let Some(handshake) = self.handshakes.get(&connection) else { return };
        let dialled = handshake.peer;
        let hello = match control {
            Control::Early(header, payload) if dialled.is_none() => {
                return self.take_early(connection, header, payload, now);
            }
            Control::Hello(bytes) => self.admit(connection, bytes, now),
            Control::Encryption => Ok(*Hello::new(Kind::WrongCipher, Seal::default())),
            Control::OtherVersion(version) => {
                let behaviour =
                    format!("speaks version {version} of rfabric's protocol, and this library {}", Control::HELLO[1]);
                return self.drop_offender(connection, &behaviour, now);
            }
            _ => Err(Objection::Malformed),
        };
        match (hello, dialled) {
            (Err(Objection::Malformed), _) => self.drop_offender(connection, "sent a malformed hello", now),
            (hello, Some(peer)) => self.hear_callee(peer, connection, hello.ok(), now),
            (hello, None) => self.hear_caller(connection, hello.ok(), now),
        }
    }

    /// `behaviour` is the rest of a sentence about the other side.
    pub(super) fn drop_offender(&mut self, connection: Connection, behaviour: &str, now: Instant) {
        let Some(handshake) = self.handshakes.get(&connection) else { return };
        let reason = match handshake.peer {
            Some(peer) => format!("the peer at {} {behaviour}", self.directory.address(peer)),
            None => format!("dropped {}, which {behaviour}", handshake.caller()),
        };
        self.fail_handshake(
            connection,
            End { cause: Cause::Fatal, fault: Fault::new(ErrorKind::Protocol, reason) },
            now,
        );
    }

    pub(super) fn fail_handshake(&mut self, connection: Connection, end: End, now: Instant) {
        let Some(handshake) = self.drop_handshake(connection) else { return };
        // Whatever has a rail's address need not be the peer.
        let is_last_word = matches!(handshake.stage, Stage::Parting | Stage::ShutDown) || handshake.is_join();
        if end.cause == Cause::Fatal && end.fault.kind == ErrorKind::Protocol && !is_last_word {
            self.actions.push_back(Action::Announce(end.fault.reason.clone()));
        }
        if let Some(peer) = handshake.peer {
            self.fail_call(peer, (handshake.purpose, connection.route()), end, handshake.greeting.is_some(), now);
        }
    }

    /// A handshake's deadline has passed.
    pub(super) fn expire(&mut self, connection: Connection, now: Instant) {
        let Some(handshake) = self.handshakes.get(&connection) else { return };
        match (handshake.stage, handshake.peer) {
            (Stage::Dialling, Some(peer)) => {
                let end = End {
                    cause: Cause::Unreachable,
                    fault: Fault::new(ErrorKind::TimedOut, "a call to it was not answered"),
                };
                self.outages.entry(peer).and_modify(|outage| outage.timeouts += u32::from(!handshake.is_join()));
                self.fail_handshake(connection, end, now);
            }
            (stage, dialled) => {
                let stopped = dialled.filter(|_| handshake.purpose == Purpose::Session);
                if stage == Stage::Accepted {
                    let (caller, seconds) = (handshake.caller(), PATIENCE.as_secs());
                    self.actions
                        .push_back(Action::Announce(format!("dropped {caller}, which sent no hello in {seconds} s")));
                }
                // Its host has taken the call, so the peer is stopped, unless the rail has just failed.
                if let Some(peer) = stopped {
                    self.outages.entry(peer).and_modify(|outage| outage.timeouts += 1);
                    self.note_life(peer, now);
                }
                self.shut_down(connection);
            }
        }
    }
}

//! Connections. Each is a context that is tied to one peer, by a call and its answer.

use fabric_core::provider::Reporter;
use fabric_core::{Address, Error, ErrorKind, Fault, Result};

use super::inbound::Violation;
use super::referral::CallKind;
use super::transmit::Answer;
use super::{Chore, ContextId, Engine, Linger, State};
use crate::offer::CONNECTION_DATA_LEN;
use crate::peer::PeerId;
use crate::wire::{Denial, Header, kind};

/// What a peer is to the connections of this engine.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Stranger,
    /// It has called, and no endpoint has taken the call.
    Calling,
    /// One of the two has called the other, and there is no answer yet.
    Pending(ContextId),
    Connected(ContextId),
    /// It was sent a denial or a farewell, and is about to drop this side.
    Parting,
}

#[derive(Default)]
pub(super) struct Connection {
    pub(super) phase: Phase,
    /// The number is the peer's only until the connection has ended.
    pub(super) peer: Option<(PeerId, Address)>,
    pub(super) epoch: u32,
    /// The worker to which this side's call has been referred, until one of the two answers.
    pub(super) alternative: Option<PeerId>,
    pub(super) call: CallKind,
    pub(super) events: Option<Reporter>,
}

#[derive(Default)]
pub(super) enum Phase {
    #[default]
    Unused,
    Called,
    /// The caller gave up before this side had accepted.
    Abandoned(Box<Fault>),
    /// With the data of a denial, once that has come.
    Calling(Vec<u8>),
    Open,
    Ended(Box<Fault>),
}

/// One life of a peer that has called.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(super) peer: PeerId,
    pub(super) epoch: u32,
    pub(super) call: CallKind,
    pub(crate) address: Address,
}

/// Tells the application of a caller and its data.
pub(crate) type Announcer = Box<dyn Fn(Caller, Vec<u8>) + Send>;

pub(super) struct Reception {
    announce: Option<Announcer>,
    backlog: usize,
    waiting: usize,
}

impl Default for Reception {
    fn default() -> Self {
        Self { announce: None, backlog: 1 << 16, waiting: 0 }
    }
}

impl Reception {
    pub(super) fn is_open(&self) -> bool {
        self.announce.is_some()
    }
}

impl Connection {
    /// The peer that transfers go to.
    pub(super) fn destination(&self) -> Result<PeerId> {
        self.open_to().ok_or_else(|| self.refusal().into())
    }

    #[inline(always)]
    pub(super) fn open_to(&self) -> Option<PeerId> {
        Some(self.peer.as_ref().filter(|_| matches!(self.phase, Phase::Open))?.0)
    }

    #[cold]
    fn refusal(&self) -> Fault {
        let unconnected = |reason| Fault::new(ErrorKind::NotConnected, reason);
        match &self.phase {
            Phase::Unused => unconnected("the endpoint is not connected").remedy("call fi_connect first"),
            Phase::Called => unconnected("the endpoint has not accepted its caller").remedy("call fi_accept first"),
            Phase::Calling(_) => unconnected("the endpoint is still connecting").remedy("wait for FI_CONNECTED"),
            Phase::Open => Fault::new(ErrorKind::AlreadyConnected, "the endpoint is already connected"),
            Phase::Abandoned(fault) | Phase::Ended(fault) => {
                unconnected("the connection has ended").cause(&fault.reason).remedy("open another endpoint")
            }
        }
    }

    fn tell(&self, report: impl FnOnce(&Reporter)) {
        if let Some(events) = &self.events {
            report(events);
        }
    }
}

impl State {
    pub(super) fn connection(&mut self, ctx: ContextId) -> &mut Connection {
        self.contexts[ctx].connection.as_mut().expect("the core lets only connected endpoints come here")
    }

    pub(super) fn greet(&mut self, peer: PeerId, kind: u8, word: u64, data: &[u8]) {
        self.answer(peer, Answer::Greeting(Header::new(kind, 0, 0, word, 0), data.into()));
    }

    pub(super) fn stand(&mut self, peer: PeerId, standing: Standing) -> Standing {
        let former = std::mem::replace(&mut self.peers[peer].standing, standing);
        self.reception.waiting += usize::from(standing == Standing::Calling);
        self.reception.waiting -= usize::from(former == Standing::Calling);
        former
    }

    fn deny(&mut self, peer: PeerId, denial: Denial, data: &[u8]) {
        self.stand(peer, Standing::Parting);
        self.greet(peer, kind::DENY, denial as u64, data);
    }

    /// A frame that makes or ends a connection.
    pub(super) fn greeted(&mut self, peer: PeerId, header: &Header, data: &[u8]) -> Result<(), Violation> {
        if data.len() > CONNECTION_DATA_LEN {
            return Err("sent too much connection data");
        }
        let address = self.peers.address(peer).clone();
        let end = |kind, reason| Chore::Disconnect(peer, Box::new(Fault::new(kind, format!("{address} {reason}"))));
        match (header.kind, self.peers[peer].standing) {
            (kind::CALL, Standing::Stranger) if CallKind::of(header) == CallKind::Referred => {
                self.stand(peer, Standing::Parting);
                self.greet(peer, kind::FAREWELL, 0, &[]);
            }
            (kind::CALL, _) if CallKind::of(header) == CallKind::Referred => {}
            (kind::CALL, Standing::Stranger) => match &self.reception.announce {
                None => self.deny(peer, Denial::NotListening, &[]),
                Some(_) if self.reception.waiting >= self.reception.backlog => self.deny(peer, Denial::Backlog, &[]),
                Some(announce) => {
                    let (epoch, call) = (self.peers[peer].epoch, CallKind::of(header));
                    announce(Caller { peer, epoch, call, address }, data.to_vec());
                    self.stand(peer, Standing::Calling);
                }
            },
            (kind::FAREWELL, _) => self.chores.push(end(ErrorKind::NotConnected, "has ended the connection")),
            (kind::WELCOME | kind::REFERRAL | kind::DENY, Standing::Parting) => {}
            (kind::REFERRAL, Standing::Pending(ctx)) => self.follow_referral(ctx, peer, header)?,
            (kind::WELCOME | kind::DENY, Standing::Pending(ctx)) => {
                self.settle_on(ctx, peer);
                let connection = self.connection(ctx);
                let Phase::Calling(denial) = &mut connection.phase else { return Err("answered its own call") };
                if header.kind == kind::DENY {
                    *denial = data.to_vec();
                    self.chores.push(end(ErrorKind::ConnectionRefused, Denial::explain(header.a.get())));
                } else {
                    connection.phase = Phase::Open;
                    connection.tell(|events| events.connected(data.to_vec()));
                    self.stand(peer, Standing::Connected(ctx));
                }
            }
            _ => return Err("called or answered out of turn"),
        }
        Ok(())
    }

    /// Ends the connection with a peer that has failed, if there is one.
    pub(super) fn lose_connection(&mut self, peer: PeerId, fault: &Fault) {
        let (Standing::Pending(ctx) | Standing::Connected(ctx)) = self.stand(peer, Standing::Stranger) else {
            return;
        };
        if self.fall_back(ctx, peer) {
            return;
        }
        let address = self.peers.address(peer).clone();
        let connection = self.connection(ctx);
        match std::mem::replace(&mut connection.phase, Phase::Ended(Box::new(fault.clone()))) {
            Phase::Called => connection.phase = Phase::Abandoned(Box::new(fault.clone())),
            Phase::Calling(data) => {
                let error = Error::from(fault.clone()).during("fi_connect", format_args!("to {address}"));
                connection.tell(|events| events.failed(error, data));
            }
            _ => connection.tell(Reporter::shut_down),
        }
        self.end_receiving(ctx);
    }

    /// Ends a context's connection from this side, if it has one.
    pub(super) fn hang_up(&mut self, ctx: ContextId) {
        let Some(connection) = &mut self.contexts[ctx].connection else { return };
        let (&Some((peer, _)), Phase::Called | Phase::Calling(_) | Phase::Open) = (&connection.peer, &connection.phase)
        else {
            return;
        };
        let is_referred = connection.call == CallKind::Referred;
        connection.tell(Reporter::shut_down);
        let ended = Phase::Ended(Box::new(Fault::new(ErrorKind::Shutdown, "it was shut down on this side")));
        match std::mem::replace(&mut connection.phase, ended) {
            // Only the first worker denies, so that the caller gets the data of a rejection.
            Phase::Called if is_referred => self.dismiss(peer),
            Phase::Called => self.deny(peer, Denial::Rejected, &[]),
            _ => {
                self.stand(peer, Standing::Parting);
                self.greet(peer, kind::FAREWELL, 0, &[]);
            }
        }
        self.settle_on(ctx, peer);
        self.end_receiving(ctx);
    }

    /// The standing of a caller, unless it has gone.
    pub(super) fn standing_of(&self, caller: &Caller) -> Option<Standing> {
        let peer = self.peers.get(caller.peer)?;
        (peer.epoch == caller.epoch).then_some(peer.standing)
    }
}

impl Engine {
    /// Starts to take calls, or with `None` stops, and denies those that no endpoint has taken.
    pub(crate) fn listen(&mut self, announce: Option<Announcer>) {
        self.state.reception.announce = announce;
        let peers = self.state.peers.iter().zip(0..);
        let calling: Vec<_> = peers.filter(|(peer, _)| peer.standing == Standing::Calling).map(|(_, id)| id).collect();
        for id in calling {
            self.state.deny(PeerId(id), Denial::NotListening, &[]);
        }
        self.answer();
    }

    /// Ends a context's connection, if it has one, and waits for nothing.
    pub(crate) fn hang_up(&mut self, ctx: ContextId) {
        self.state.hang_up(ctx);
        self.answer();
    }

    pub(crate) fn set_backlog(&mut self, backlog: usize) {
        self.state.reception.backlog = backlog;
    }

    /// A name for a connected endpoint that is going to call. `None` if it needs carriers of its own for that.
    pub(crate) fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        self.transport.routes.list.last_mut().map_or(Ok(None), |route| route.carrier.reserve(source))
    }

    pub(crate) fn unreserve(&mut self, name: &Address) {
        if let Some(route) = self.transport.routes.list.last_mut() {
            route.carrier.unreserve(name);
        }
    }

    /// The wait for what a context has sent on its connection, once it has been halted.
    pub(crate) fn linger_at(&mut self, ctx: ContextId) -> Linger {
        self.linger_for(self.parting_peer(ctx).into_iter().collect())
    }

    /// Ends the session of a context that has been halted, without waiting for the peer to do so.
    pub(crate) fn disconnect(&mut self, ctx: ContextId) {
        if let Some(peer) = self.parting_peer(ctx) {
            self.state.sessions().disconnect(peer, Fault::new(ErrorKind::Shutdown, "it was shut down on this side"));
            self.do_chores();
        }
    }

    fn parting_peer(&self, ctx: ContextId) -> Option<PeerId> {
        let connection = self.state.contexts[ctx].connection.as_ref()?;
        let (id, _) = connection.peer.as_ref()?;
        self.state
            .peers
            .get(*id)
            .is_some_and(|peer| peer.epoch == connection.epoch && peer.standing == Standing::Parting)
            .then_some(*id)
    }

    /// Calls `address` under the name `own`, whose port the application has chosen if `is_pinned`.
    pub(crate) fn connect(
        &mut self,
        ctx: ContextId,
        (own, is_pinned): (Address, bool),
        address: &Address,
        data: &[u8],
    ) -> Result<()> {
        self.state.check_running()?;
        if !matches!(self.state.connection(ctx).phase, Phase::Unused) {
            let fault = Fault::new(ErrorKind::BadState, "the endpoint has been used for a connection");
            return Err(fault.remedy("open another endpoint").into());
        }
        let peer = self.state.sessions().open(address.clone(), own);
        self.state.peers.catch_up();
        let epoch = self.state.peers[peer].epoch;
        let connection = self.state.connection(ctx);
        connection.epoch = epoch;
        (connection.phase, connection.peer) = (Phase::Calling(Vec::new()), Some((peer, address.clone())));
        self.state.stand(peer, Standing::Pending(ctx));
        self.state.greet(peer, kind::CALL, if is_pinned { CallKind::Pinned } else { CallKind::Plain } as u64, data);
        self.answer();
        Ok(())
    }

    /// Gives a call to a new context. If the caller has gone, accepting will tell.
    pub(crate) fn take_call(&mut self, ctx: ContextId, caller: &Caller) -> Result<()> {
        let phase = match self.state.standing_of(caller) {
            Some(Standing::Calling) => {
                self.state.stand(caller.peer, Standing::Pending(ctx));
                Phase::Called
            }
            Some(_) => return Err(answered().into()),
            None => {
                let reason = format!("{} has given up its call", caller.address);
                Phase::Abandoned(Box::new(Fault::new(ErrorKind::ConnectionAborted, reason)))
            }
        };
        let connection = self.state.connection(ctx);
        (connection.phase, connection.peer, connection.epoch) =
            (phase, Some((caller.peer, caller.address.clone())), caller.epoch);
        connection.call = caller.call;
        Ok(())
    }

    pub(crate) fn accept(&mut self, ctx: ContextId, data: &[u8]) -> Result<()> {
        let connection = self.state.connection(ctx);
        match (&connection.phase, &connection.peer) {
            (Phase::Called, &Some((peer, _))) => {
                connection.phase = Phase::Open;
                connection.tell(|events| events.connected(Vec::new()));
                self.state.stand(peer, Standing::Connected(ctx));
                self.state.greet(peer, kind::WELCOME, 0, data);
                self.answer();
            }
            (Phase::Abandoned(cause), _) => {
                let fault = Fault::new(ErrorKind::ConnectionAborted, "the caller has gone").cause(&cause.reason);
                connection.tell(|events| events.failed(Error::from(fault.clone()).in_call("fi_accept"), Vec::new()));
                connection.phase = Phase::Ended(Box::new(fault));
                self.state.end_receiving(ctx);
            }
            _ => {
                let fault = Fault::new(ErrorKind::BadState, "the endpoint has no request to accept");
                return Err(fault.remedy("open an endpoint with the fi_info of an FI_CONNREQ event").into());
            }
        }
        Ok(())
    }

    /// Denies a call. One that an endpoint has taken, but not accepted, is denied only if `insisting`.
    pub(crate) fn reject(&mut self, caller: &Caller, data: &[u8], insisting: bool) -> Result<()> {
        match self.state.standing_of(caller) {
            None => return Ok(()),
            Some(Standing::Calling) => {}
            Some(Standing::Pending(ctx)) if insisting => {
                let rejected = Fault::new(ErrorKind::ConnectionRefused, "it was rejected on this side");
                self.state.connection(ctx).phase = Phase::Ended(Box::new(rejected));
            }
            Some(_) => return Err(answered().into()),
        }
        self.state.deny(caller.peer, Denial::Rejected, data);
        self.answer();
        Ok(())
    }

    /// The other end of a connection, from the first call on.
    pub(crate) fn peer_of(&mut self, ctx: ContextId) -> Result<Address> {
        let connection = self.state.connection(ctx);
        Ok(connection.peer.as_ref().ok_or_else(|| connection.refusal())?.1.clone())
    }
}

fn answered() -> Fault {
    Fault::new(ErrorKind::BadState, "the request has already been taken or answered")
}

//! An engine while it is suspended, and after its process has turned out to be outdated.

use fabric_core::{Address, Error, ErrorKind, Fault, Result, log};

use super::route::Route;
use super::{Chore, Engine, State};
use crate::carrier::{Calls, Carrier};
use crate::host;
use crate::peer::PeerId;

/// How far a suspension has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Departure {
    /// Peers are being told, if it has begun at all.
    #[default]
    Telling,
    /// Calls are deferred, and the last callers are being seen off.
    Deferring,
    /// The carriers before this one have been suspended.
    Suspended(usize),
}

impl Engine {
    pub(crate) fn is_suspended(&self) -> bool {
        self.state.is_suspended
    }

    /// Takes a step of a suspension. Gives what it waits for, with the peer if that is one.
    pub(crate) fn suspend(&mut self) -> Result<Option<Option<Address>>> {
        if !self.state.is_suspended {
            self.transport.routes.each(|carrier| carrier.check_suspension())?;
            if let Some(dispatcher) = self.dispatcher() {
                dispatcher.set_suspended(true);
            }
            self.take_mail();
            // What can leave now need not wait for the resumption.
            self.transport.routes.rouse();
            self.progress();
            self.state.is_suspended = true;
            self.transport.routes.unwatch();
            for peer in self.state.peers.iter_mut() {
                peer.short_below = 0;
            }
        }
        if let Some(datagrams) = &mut self.transport.datagrams {
            return datagrams.socket.suspend().map(|()| None);
        }
        if !matches!(self.departure, Departure::Suspended(_))
            && let Some(awaited) = self.leave()?
        {
            return Ok(Some(awaited.map(|peer| self.state.peers.address(peer).clone())));
        }
        while let Departure::Suspended(done) = self.departure
            && let Some(route) = self.transport.routes.list.get_mut(done)
        {
            route.carrier.suspend()?;
            self.departure = Departure::Suspended(done + 1);
        }
        Ok(None)
    }

    /// Takes a step towards having no connection.
    fn leave(&mut self) -> Result<Option<Option<PeerId>>> {
        self.transport.routes.rouse();
        self.transport.poll(&mut self.state);
        self.state.sessions().handle_timeout(host::now());
        self.do_chores();
        // An access cannot be repeated, so it must not be cut short.
        let awaited = self.state.peer_with_device_work().map(Some).or_else(|| self.state.sessions().leave(host::now()));
        self.do_chores();
        self.transport.routes.flush();
        match (awaited, self.departure) {
            (Some(_), _) => {}
            (None, Departure::Deferring) => self.departure = Departure::Suspended(0),
            (None, _) => {
                self.departure = Departure::Deferring;
                if self.driver.takes_calls {
                    self.transport.routes.each(|carrier| carrier.admit(Calls::Defer))?;
                }
                return Ok(Some(None));
            }
        }
        Ok(awaited)
    }

    pub(crate) fn resume(&mut self) -> Result<()> {
        if let Some(datagrams) = &mut self.transport.datagrams {
            datagrams.socket.resume()?;
        }
        let calls = self.driver.calls();
        while let Departure::Suspended(done @ 1..) = self.departure {
            self.resume_route(done - 1, |carrier| carrier.resume())?;
            self.departure = Departure::Suspended(done - 1);
        }
        if self.departure != Departure::Telling {
            for route in 0..self.transport.routes.list.len() {
                self.resume_route(route, |carrier| carrier.admit(calls))?;
            }
        }
        (self.departure, self.state.is_suspended) = (Departure::Telling, false);
        if let Some(dispatcher) = self.dispatcher() {
            dispatcher.set_suspended(false);
        }
        self.state.sessions().come_back(host::now());
        for id in self.state.peers.sessions.directory.ids() {
            self.state.list(id);
        }
        self.set_thread_polls(false);
        self.pump();
        self.flush();
        Ok(())
    }
}

impl Engine {
    /// Takes a step of a route's resumption. A rail that fails it is left out for now, if another can do its work.
    fn resume_route(&mut self, index: usize, step: impl FnOnce(&mut dyn Carrier) -> Result<()>) -> Result<()> {
        let routes = &mut self.transport.routes.list;
        let Err(error) = step(&mut *routes[index].carrier) else { return Ok(()) };
        let is_usable = |route: &&Route| route.dormant.is_none() && route.rail.as_ref().is_some_and(|it| it.is_chosen);
        let route = &routes[index];
        // An address that another process has taken is not a rail's fault.
        let is_spare =
            is_usable(&route) && route.connections + route.sides == 0 && error.kind() != ErrorKind::AddressInUse;
        let Some(rail) = route.rail.as_ref().filter(|_| is_spare && routes.iter().filter(is_usable).count() > 1) else {
            return Err(error);
        };
        log::announce(format_args!(
            "{}: resumes without the rail {}: {error}",
            self.state.peers.address(PeerId::SELF),
            rail.name
        ));
        self.driver.revive_at = Some(host::now());
        routes[index].lay_aside(error)
    }
}

impl State {
    /// Whether an operation may start towards a peer.
    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        self.check_current()?;
        if self.is_suspended { Err(ErrorKind::Again.into()) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn check_current(&self) -> Result<()> {
        self.outdated.as_deref().map_or(Ok(()), |fault| Err(refusal(fault)))
    }

    /// Ends all that is under way and takes nothing more: the application would repeat what its
    /// peers have had, and serve them memory that they know to have changed.
    pub(super) fn outdate(&mut self, witness: PeerId) {
        if self.outdated.is_some() {
            return;
        }
        let (own, witness) = (self.peers.address(PeerId::SELF), self.peers.address(witness));
        let reason = format!("the endpoint at {own} was restored to a state older than {witness} has seen");
        let fault = Fault::new(ErrorKind::ConnectionAborted, reason)
            .remedy("restore the whole job from images that were taken together");
        log::announce(Error::from(fault.clone()));
        self.outdated = Some(Box::new(fault.clone()));
        self.sessions().retire();
        for id in self.peers.sessions.directory.ids() {
            self.peers[id].short_below = 0;
            self.chores.push(Chore::Disconnect(id, Box::new(fault.clone())));
        }
        for ctx in self.contexts.ids() {
            self.refuse_receives(ctx);
        }
    }
}

#[cold]
fn refusal(fault: &Fault) -> Error {
    fault.clone().into()
}

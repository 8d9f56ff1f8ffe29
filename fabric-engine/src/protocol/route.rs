//! An endpoint's carriers, in the order in which a peer is tried on them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::{Address, Fault, Message, Result};
use rustix::event::epoll;

use super::peers::Peer;
use super::sink::Events;
use super::{ContextId, State};
use crate::carrier::{Carrier, ConnectionId, Properties};
use crate::peer::{Connection, MAX_ROUTES, Outlet, PeerId};

/// A route that is not the first in use takes part in this many polls after it was last used.
const EAGER_POLLS: u32 = 1024;
/// After that it takes part in one poll of this many, because asking it may cost a system call.
const QUIET_INTERVAL: u32 = 8;
/// One with no connection is polled so seldom, and only if there is no progress thread to tell of its first.
const IDLE_INTERVAL: u32 = 1024;

/// The ways by which an endpoint reaches its peers. All have one address.
pub struct Routes {
    pub(super) list: Vec<Route>,
    /// Stands for the descriptors of several carriers.
    epoll: Option<OwnedFd>,
    /// Whether it holds them. That slows every packet down, so it waits for the first sleep.
    is_watching: bool,
    polls: u32,
    /// Whether the progress thread tells of callers.
    has_watcher: bool,
}

pub(super) struct Route {
    pub(super) carrier: Box<dyn Polled>,
    pub(super) properties: Properties,
    pub(super) connections: usize,
    eager_polls: u32,
}

/// A carrier whose short paths are compiled together with the engine's, so that frames stay in registers.
pub(super) trait Polled: Carrier {
    /// Gives how many callers were accepted, and whether a frame came.
    fn poll_into(&mut self, state: &mut State, route: usize, retains: bool) -> (usize, bool);
    /// # Safety
    ///
    /// As for [`Peer::send_inline`].
    unsafe fn send_short(&mut self, id: ConnectionId, peer: &mut Peer, message: &Message<'_>) -> bool;
    /// # Safety
    ///
    /// As for [`State::lend_inline`].
    unsafe fn lend_short(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        to: PeerId,
        ctx: ContextId,
        message: &Message<'_>,
    ) -> bool;
}

impl<C: Carrier> Polled for C {
    fn poll_into(&mut self, state: &mut State, route: usize, retains: bool) -> (usize, bool) {
        let mut events = Events { state, route, retains, accepted: 0, has_heard: false };
        self.poll(&mut events);
        (events.accepted, events.has_heard)
    }

    unsafe fn send_short(&mut self, id: ConnectionId, peer: &mut Peer, message: &Message<'_>) -> bool {
        // SAFETY: the contract is the same.
        unsafe { peer.send_inline(self, id, message) }
    }

    unsafe fn lend_short(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        to: PeerId,
        ctx: ContextId,
        message: &Message<'_>,
    ) -> bool {
        // SAFETY: the contract is the same.
        unsafe { state.lend_inline((self, id), to, ctx, message) }
    }
}

impl Routes {
    /// One route. Its carrier names the endpoint, and has the last word on whether a peer is there.
    pub fn new(carrier: impl Carrier) -> Self {
        Self::none().prefer(carrier)
    }

    /// Puts a route in front of the others. A peer that it does not reach is tried on the next.
    ///
    /// # Panics
    ///
    /// If that makes more than 8.
    #[must_use]
    pub fn prefer(mut self, carrier: impl Carrier) -> Self {
        assert!(self.list.len() < MAX_ROUTES, "an endpoint has at most {MAX_ROUTES} routes");
        let (properties, carrier) = (carrier.properties(), Box::new(carrier));
        self.list.insert(0, Route { carrier, properties, connections: 0, eager_polls: 0 });
        self
    }

    /// The name that peers reach the endpoint by.
    pub fn address(&self) -> Address {
        self.list.last().expect("every list that a provider sees has a route").carrier.address()
    }

    pub(super) fn none() -> Self {
        Self { list: Vec::new(), epoll: None, is_watching: false, polls: 0, has_watcher: false }
    }

    /// Gets what the list needs, once it is complete.
    pub(super) fn finish(mut self) -> Result<Self> {
        if self.list.len() > 1 {
            let epoll = fabric_core::system::epoll();
            self.epoll = Some(epoll.map_err(|error| Fault::system("cannot create an epoll set", error))?);
        }
        Ok(self)
    }

    pub(super) fn each(&mut self, mut work: impl FnMut(&mut dyn Carrier) -> Result<()>) -> Result<()> {
        self.list.iter_mut().try_for_each(|route| work(&mut *route.carrier))
    }

    pub(super) fn enable(&mut self, has_watcher: bool) -> Result<()> {
        self.has_watcher = has_watcher;
        self.each(Carrier::enable)?;
        for route in &mut self.list {
            route.properties = route.carrier.properties();
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn outlet(&mut self, connection: Connection) -> Outlet<'_> {
        let route = &mut self.list[connection.route()];
        route.eager_polls = EAGER_POLLS;
        Outlet { carrier: &mut *route.carrier, id: connection.id(), properties: &route.properties }
    }

    #[inline(always)]
    pub(super) fn in_use(&mut self, connection: Connection) -> Option<&mut Route> {
        let route = self.list.get_mut(connection.route())?;
        // A burst is as fast as its stores are few.
        if route.eager_polls != EAGER_POLLS {
            route.eager_polls = EAGER_POLLS;
        }
        Some(route)
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, state: &mut State) {
        match &mut self.list[..] {
            [only] => _ = only.poll(0, state),
            _ => self.poll_several(state),
        }
    }

    #[inline(always)]
    fn poll_several(&mut self, state: &mut State) {
        self.polls = self.polls.wrapping_add(1);
        let is_idle_due = !self.has_watcher && self.polls.is_multiple_of(IDLE_INTERVAL);
        let mut is_first = true;
        for (index, route) in self.list.iter_mut().enumerate() {
            let is_due = if route.connections > 0 { self.polls.is_multiple_of(QUIET_INTERVAL) } else { is_idle_due };
            if route.connections > 0 && std::mem::take(&mut is_first) {
                route.poll(index, state);
            } else if route.eager_polls > 0 || is_due {
                let is_busy = route.poll(index, state);
                route.eager_polls = if is_busy { EAGER_POLLS } else { route.eager_polls.saturating_sub(1) };
                route.eager_polls *= u32::from(route.connections > 0);
            }
        }
    }

    /// Has the next poll leave nothing out.
    pub(super) fn rouse(&mut self) {
        for route in &mut self.list {
            route.eager_polls = route.eager_polls.max(1);
            route.carrier.rouse();
        }
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) {
        for route in &mut self.list {
            route.carrier.flush();
        }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_ref().map_or_else(|| self.list[0].carrier.descriptor(), AsFd::as_fd)
    }

    pub(super) fn arm(&mut self) -> bool {
        if let Some(epoll) = self.epoll.as_ref().filter(|_| !self.is_watching) {
            self.is_watching = self.list.iter().all(|route| {
                let added =
                    epoll::add(epoll, route.carrier.descriptor(), epoll::EventData::new_u64(0), epoll::EventFlags::IN);
                matches!(added, Ok(()) | Err(rustix::io::Errno::EXIST))
            });
        }
        for route in &mut self.list {
            route.eager_polls = route.eager_polls.max(1);
        }
        (self.is_watching || self.epoll.is_none()) && self.list.iter_mut().all(|route| route.carrier.arm())
    }

    /// A carrier may have another descriptor after a suspension.
    pub(super) fn unwatch(&mut self) {
        if let Some(epoll) = self.epoll.as_ref().filter(|_| std::mem::take(&mut self.is_watching)) {
            for route in &self.list {
                _ = epoll::delete(epoll, route.carrier.descriptor());
            }
        }
    }
}

impl Route {
    /// Returns whether a frame came.
    #[inline(always)]
    fn poll(&mut self, index: usize, state: &mut State) -> bool {
        let (accepted, has_heard) = self.carrier.poll_into(state, index, self.properties.retains);
        self.connections += accepted;
        has_heard
    }
}

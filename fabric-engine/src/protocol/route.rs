//! An endpoint's carriers, in the order in which a peer is tried on them.

use std::any::TypeId;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::{Address, Fault, Result, Rma};
use rustix::event::epoll;

use super::short_send::ShortSends;
use super::sink::Events;
use super::{ContextId, State};
use crate::carrier::{Calls, Carrier, ConnectionId, Properties};
use crate::host;
use crate::peer::{Advert, Connection, MAX_ROUTES, Outlet, OwnRail, PeerId, RouteInfo};
use crate::progress::Timer;

/// A route that is not the first in use takes part in this many polls after it was last used.
const EAGER_POLLS: u32 = 1024;
/// After that it takes part in one poll of this many, because asking it may cost a system call.
const QUIET_INTERVAL: u32 = 8;
/// One with no connection is polled so seldom, and only if there is no progress thread to tell of its first.
const IDLE_INTERVAL: u32 = 1024;

/// One that has only side connections is polled so seldom while nothing is striped.
const SIDE_INTERVAL: u32 = 256;

/// A network interface or an RDMA port that a route runs over.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rail {
    /// What the user calls it.
    pub name: String,
    /// The length of its IP network's prefix, if it has one.
    pub prefix_len: u8,
    /// In bits a second, or 0 if that is unknown.
    pub speed: u64,
    /// The number that its device has for a [region](crate::carrier::DeviceRegion::handle_on).
    pub device: usize,
    /// Whether the user has asked for rails. If not, it only serves to fail over between the named routes.
    pub is_chosen: bool,
}

impl Rail {
    /// One of which only the name is known.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// The ways by which an endpoint reaches its peers. The *named* routes come first, and have the endpoint's address.
pub struct Routes {
    pub(super) list: Vec<Route>,
    named: usize,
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
    /// That of the carrier, which only [`replace_carrier`](Self::replace_carrier) changes.
    pub(super) carrier_type: TypeId,
    pub(super) properties: Properties,
    /// How many it has, but for the side connections, and how many of those.
    pub(super) connections: usize,
    pub(super) sides: usize,
    eager_polls: u32,
    pub(super) rail: Option<Rail>,
    /// The real carrier, while it cannot be resumed.
    pub(super) dormant: Option<Box<dyn Polled>>,
}

/// A carrier whose short paths are compiled together with the engine's, so that frames stay in registers.
pub(super) trait Polled: Carrier {
    fn branch_boxed(&self, timer: Timer) -> Result<Option<Box<dyn Polled>>>;
    fn short_sends(&self) -> ShortSends;
    /// Gives how many callers were accepted, and whether a frame came.
    fn poll_into(&mut self, state: &mut State, route: usize, retains: bool) -> (usize, bool);
    /// # Safety
    ///
    /// As for [`State::send_access`].
    unsafe fn read_short(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        to: PeerId,
        ctx: ContextId,
        rma: &Rma<'_>,
    ) -> bool;
    /// # Safety
    ///
    /// As for [`State::send_access`].
    unsafe fn write_short(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        to: PeerId,
        ctx: ContextId,
        rma: &Rma<'_>,
    ) -> bool;
}

impl<C: Carrier> Polled for C {
    fn branch_boxed(&self, timer: Timer) -> Result<Option<Box<dyn Polled>>> {
        Ok(self.branch(timer)?.map(|carrier| Box::new(carrier) as _))
    }

    fn poll_into(&mut self, state: &mut State, route: usize, retains: bool) -> (usize, bool) {
        let mut events = Events { state, route, retains, accepted: 0, has_heard: false };
        self.poll(&mut events);
        (events.accepted, events.has_heard)
    }

    fn short_sends(&self) -> ShortSends {
        ShortSends::of::<C>()
    }

    unsafe fn read_short(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        to: PeerId,
        ctx: ContextId,
        rma: &Rma<'_>,
    ) -> bool {
        // SAFETY: the contract is the same.
        unsafe { state.send_access::<true>((self, id), to, ctx, rma) }
    }

    unsafe fn write_short(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        to: PeerId,
        ctx: ContextId,
        rma: &Rma<'_>,
    ) -> bool {
        // SAFETY: the contract is the same.
        unsafe { state.send_access::<false>((self, id), to, ctx, rma) }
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
    /// If that makes more than 64.
    #[must_use]
    pub fn prefer(mut self, carrier: impl Carrier) -> Self {
        self.insert(0, carrier, None);
        self.named += 1;
        self
    }

    /// Says which rail the route in front runs over, unless that has been said.
    #[must_use]
    pub fn on_rail(mut self, rail: Rail) -> Self {
        self.list[0].rail.get_or_insert(rail);
        self
    }

    /// Adds a route with an address of its own, which peers learn when they meet. A named route of its kind must be
    /// [on a rail](Self::on_rail).
    ///
    /// # Panics
    ///
    /// If that makes more than 64.
    pub fn add_rail(&mut self, carrier: impl Carrier, rail: Rail) {
        self.insert(self.list.len(), carrier, Some(rail));
    }

    fn insert(&mut self, index: usize, carrier: impl Carrier, rail: Option<Rail>) {
        assert!(self.list.len() < MAX_ROUTES, "an endpoint has at most {MAX_ROUTES} routes");
        self.list.insert(index, Route::new(Box::new(carrier), rail));
    }

    /// The same routes for another worker, if all of them [branch](Carrier::branch).
    pub(super) fn branch(&self, timer: &Timer) -> Result<Option<Self>> {
        let mut routes = Self { named: self.named, ..Self::none() };
        for route in &self.list {
            let Some(carrier) = route.carrier.branch_boxed(timer.sibling())? else { return Ok(None) };
            routes.list.push(Route::new(carrier, route.rail.clone()));
        }
        Ok(Some(routes))
    }

    /// The name that peers reach the endpoint by.
    pub fn address(&self) -> Address {
        self.list[self.named - 1].carrier.address()
    }

    pub(super) fn none() -> Self {
        Self { list: Vec::new(), named: 0, epoll: None, is_watching: false, polls: 0, has_watcher: false }
    }

    pub(super) fn is_named(&self, route: usize) -> bool {
        route < self.named
    }

    /// The routes, as the sessions see them.
    pub(super) fn describe(&self) -> Vec<RouteInfo> {
        let describe = |(index, route): (usize, &Route)| {
            let Properties { name: carrier, has_accesses, .. } = route.properties;
            let own = |&Rail { ref name, prefix_len, speed, is_chosen, .. }: &Rail| {
                let (kind, address) = (Advert::kind_of(carrier), route.carrier.address());
                OwnRail::new(name.clone(), Advert { route: index as u8, kind, address, prefix_len, speed, is_chosen })
            };
            let rank = self.list.iter().position(|other| other.properties.name == carrier).unwrap_or(index) as u8;
            RouteInfo { has_accesses, is_named: self.is_named(index), rank, rail: route.rail.as_ref().map(own) }
        };
        self.list.iter().enumerate().map(describe).collect()
    }

    /// Tries the carriers again that could not be resumed. Returns whether any is left.
    pub(super) fn revive(&mut self, calls: Calls) -> bool {
        for route in &mut self.list {
            self.is_watching &= !route.revive(calls);
        }
        self.list.iter().any(|route| route.dormant.is_some())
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
            let is_due = match (route.connections, route.sides) {
                // A simulation has no thread to tell of callers, and few polls.
                _ if host::is_simulated() => true,
                (0, 0) => is_idle_due,
                (_, 1..) if !state.striping.is_empty() => true,
                (0, _) => self.polls.is_multiple_of(SIDE_INTERVAL),
                _ => self.polls.is_multiple_of(QUIET_INTERVAL),
            };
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
    fn new(carrier: Box<dyn Polled>, rail: Option<Rail>) -> Self {
        Self {
            properties: carrier.properties(),
            carrier_type: carrier.short_sends().carrier_type,
            carrier,
            connections: 0,
            sides: 0,
            eager_polls: 0,
            rail,
            dormant: None,
        }
    }

    pub(super) fn replace_carrier(&mut self, carrier: Box<dyn Polled>) -> Box<dyn Polled> {
        self.carrier_type = carrier.short_sends().carrier_type;
        std::mem::replace(&mut self.carrier, carrier)
    }

    /// The carrier, if it is a `C`. `Any` would take a call to tell.
    #[inline(always)]
    pub(super) fn carrier_as<C: Carrier>(&mut self) -> Option<&mut C> {
        // SAFETY: the box holds a carrier of that type.
        (self.carrier_type == TypeId::of::<C>()).then(|| unsafe { &mut *(&raw mut *self.carrier).cast() })
    }

    /// Returns whether a frame came.
    #[inline(always)]
    fn poll(&mut self, index: usize, state: &mut State) -> bool {
        let (accepted, has_heard) = self.carrier.poll_into(state, index, self.properties.retains);
        self.connections += accepted;
        has_heard
    }
}

//! Two transports as one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::sync::Deadline;
use fabric_core::{Address, Descriptor, Error, Fault, Result};
use fabric_engine::Transport;
use fabric_engine::checkpoint::{Condition, Departure};
use fabric_engine::native::{DeviceAccess, DeviceHandle};
use fabric_engine::transport::{Brief, Full, Payload, PeerId, Route, Sink, Ticket, Token};
use prov_shm::ShmTransport;
use prov_verbs::Unreached;
use rustix::event::epoll;

use crate::NAME;
use crate::preferred::Preferred;
use crate::routes::{Routes, Side, Witness};

/// The remote transport takes part in this many polls after it was last used.
const EAGER_POLLS: u32 = 1024;

/// After that it takes part in one poll of this many, for as long as it has a peer.
const QUIET_INTERVAL: u32 = 8;

/// The most polls that are spent on the last frames of a peer that failed on the other transport.
const LAST_POLLS: usize = 256;

/// `L` for the peers that it reaches, and `R` for the rest.
pub struct AutoTransport<R, L = ShmTransport> {
    /// `None` if the host does not allow it.
    local: Option<L>,
    routes: Routes,
    /// Peers that have passed to the remote transport. The engine has not been told yet.
    rerouted: Vec<(PeerId, Route)>,
    last_look: i64,
    eager_polls: u32,
    quiet_polls: u32,
    remote: R,
    epoll: OwnedFd,
    /// Whether the epoll set holds the transports' descriptors. That slows every packet down, so it
    /// waits for the first sleep.
    watching: bool,
    is_remote_suspended: bool,
}

impl<R: Transport, L: Preferred> AutoTransport<R, L> {
    pub(crate) fn new(local: Option<L>, remote: R) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC);
        let epoll = epoll.map_err(|error| Fault::system("cannot create an epoll set", error))?;
        let (routes, rerouted) = Default::default();
        Ok(Self {
            local,
            routes,
            rerouted,
            last_look: 0,
            eager_polls: 0,
            quiet_polls: 0,
            remote,
            epoll,
            watching: false,
            is_remote_suspended: false,
        })
    }

    /// The local transport, if that is the one that sends to `peer`.
    #[inline(always)]
    fn local_to(&mut self, peer: PeerId) -> Option<&mut L> {
        self.local.as_mut().filter(|_| !self.routes.of(peer).sends_remotely)
    }

    /// The remote transport, for something that will bring an answer.
    #[inline(always)]
    fn busy_remote(&mut self) -> &mut R {
        self.eager_polls = EAGER_POLLS;
        &mut self.remote
    }

    #[inline(never)]
    unsafe fn send_remotely(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.busy_remote().send(peer, header, payload) }
    }

    #[inline(always)]
    fn is_remote_due(&mut self) -> bool {
        if self.eager_polls > 0 {
            self.eager_polls -= 1;
            return true;
        }
        if self.routes.remote_peers == 0 {
            return false;
        }
        self.quiet_polls = (self.quiet_polls + 1) % QUIET_INTERVAL;
        self.quiet_polls == 0
    }

    /// Returns whether anything was reported.
    #[inline(never)]
    fn poll_remote(&mut self, sink: &mut impl Sink) -> bool {
        let mut witness = Witness::<_, true>::new(sink, &mut self.routes);
        self.remote.poll(&mut witness);
        if witness.heard {
            self.eager_polls = EAGER_POLLS;
        }
        witness.heard
    }

    /// Gives the remote transport the peers that the local one has tried in vain.
    #[inline(always)]
    fn hand_over(&mut self) {
        while let Some(unreached) = self.local.as_mut().and_then(L::take_unreached) {
            self.reroute(unreached);
        }
    }

    #[cold]
    fn reroute(&mut self, Unreached { peer, address, fault, frame }: Unreached) {
        note_detour::<L>(&address, &fault.into());
        self.routes.forget_locally(peer);
        let route = match self.busy_remote().introduce(peer, &address) {
            Ok(route) => route,
            Err(error) => return self.routes.half_failed.push((peer, error.into_fault())),
        };
        self.routes.choose(peer, Side::Remote);
        self.rerouted.push((peer, route));
        // SAFETY: the frame holds its own copy during the call, or a loan that is passed on.
        let accepted = frame.map(|frame| unsafe {
            match frame.token() {
                Some(token) => self.remote.lend(peer, frame.header(), frame.payload(), token),
                None => self.remote.send(peer, frame.header(), frame.payload()),
            }
        });
        debug_assert_ne!(accepted, Some(Err(Full)), "a transport accepts the first frame to a peer");
    }

    #[cold]
    fn report_detours(&mut self, sink: &mut impl Sink) {
        for (peer, route) in self.rerouted.drain(..) {
            sink.rerouted(peer, route);
            if route.connected {
                sink.connected(peer);
            }
        }
    }

    /// Delivers what the transport that has not reported a failure still holds, and then reports it.
    #[cold]
    fn finish_failures(&mut self, sink: &mut impl Sink) {
        for _ in 0..LAST_POLLS {
            let mut witness = Witness::<_, false>::new(sink, &mut self.routes);
            if let Some(local) = &mut self.local {
                local.poll_thoroughly(&mut witness);
            }
            if !(witness.heard | self.poll_remote(sink)) {
                break;
            }
        }
        while let Some((peer, fault)) = self.routes.half_failed.pop() {
            self.disconnect(peer);
            sink.failed(peer, fault);
        }
    }

    fn watch(&self) -> bool {
        let mut descriptors = self.local.iter().map(L::descriptor).chain([self.remote.descriptor()]);
        descriptors.all(|descriptor| {
            let added = epoll::add(&self.epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN);
            matches!(added, Ok(()) | Err(rustix::io::Errno::EXIST))
        })
    }
}

fn note_detour<L: Preferred>(address: &Address, error: &Error) {
    let message = format_args!("{} does not reach {address}: {error}", L::NAME);
    log::write(NAME, Level::Info, Subsystem::EndpointControl, message);
}

// SAFETY: every payload goes to one of two transports that keep the contract, and a failure is
// reported only once both have given the peer up.
#[warn(clippy::missing_trait_methods)]
unsafe impl<R: Transport, L: Preferred> Transport for AutoTransport<R, L> {
    const NATIVE: bool = R::NATIVE;

    fn address(&self) -> Address {
        self.remote.address()
    }

    fn enable(&mut self) -> Result<()> {
        self.local.as_mut().map_or(Ok(()), L::enable).and_then(|()| self.remote.enable())
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        if let Some(local) = self.local.as_mut().filter(|_| !self.routes.of(peer).remote) {
            match local.reach(peer, address) {
                Ok(route) => {
                    self.routes.choose(peer, Side::Local);
                    return Ok(route);
                }
                Err(error) => note_detour::<L>(address, &error),
            }
        }
        let route = self.busy_remote().introduce(peer, address)?;
        self.routes.choose(peer, Side::Remote);
        Ok(route)
    }

    #[inline(always)]
    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.local_to(peer) {
                Some(local) => local.send(peer, header, payload),
                None => self.send_remotely(peer, header, payload),
            }
        }
    }

    #[inline(always)]
    fn send_brief(&mut self, peer: PeerId, frame: Brief<'_>) -> bool {
        // It declines a peer that it does not send to.
        self.local.as_mut().is_some_and(|local| local.send_brief(peer, frame))
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.local_to(peer) {
                Some(local) => local.lend(peer, header, payload, token),
                None => self.busy_remote().lend(peer, header, payload, token),
            }
        }
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        match self.local_to(peer) {
            Some(local) => local.reclaim(peer, token),
            None => self.remote.reclaim(peer, token),
        }
    }

    unsafe fn expose(
        &mut self,
        peer: PeerId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Ticket> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.local_to(peer) {
                Some(local) => local.expose(peer, payload, descriptor, token),
                None => self.busy_remote().expose(peer, payload, descriptor, token),
            }
        }
    }

    fn conceal(&mut self, peer: PeerId, token: Token) {
        match self.local_to(peer) {
            Some(local) => local.conceal(peer, token),
            None => self.remote.conceal(peer, token),
        }
    }

    unsafe fn pull(
        &mut self,
        peer: PeerId,
        ticket: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let ways = self.routes.of(peer);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match &mut self.local {
                Some(local) if !ways.remote => local.pull(peer, ticket, room, descriptor, token),
                // If both know the peer, there is no telling whose ticket this is.
                _ => !ways.local && self.busy_remote().pull(peer, ticket, room, descriptor, token),
            }
        }
    }

    unsafe fn access(
        &mut self,
        peer: PeerId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        // SAFETY: the caller's promise is passed on.
        self.routes.of(peer).sends_remotely
            && unsafe { self.busy_remote().access(peer, access, descriptor, target, token) }
    }

    fn has_delivered_all(&self, peer: PeerId) -> bool {
        self.routes.of(peer).sends_remotely && self.remote.has_delivered_all(peer)
    }

    fn atomic_unit(&self) -> Option<&'static Mutex<()>> {
        self.remote.atomic_unit()
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        // Asking for news costs the remote transport a system call. While it has no peer, it asks
        // only when the local one looks around.
        let mut witness = Witness::<_, false>::new(sink, &mut self.routes);
        let looked_around =
            self.local.as_mut().is_none_or(|local| local.poll_and_tell(&mut witness, &mut self.last_look));
        self.hand_over();
        if L::MAY_GIVE_UP && !self.rerouted.is_empty() {
            self.report_detours(sink);
        }
        if self.is_remote_due() | looked_around {
            self.poll_remote(sink);
        }
        if !self.routes.half_failed.is_empty() {
            self.finish_failures(sink);
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if let Some(local) = &mut self.local {
            local.flush();
        }
        self.hand_over();
        self.remote.flush();
    }

    fn disconnect(&mut self, peer: PeerId) {
        if let Some(local) = &mut self.local {
            local.disconnect(peer);
        }
        self.hand_over();
        self.rerouted.retain(|(other, _)| *other != peer);
        if self.routes.forget(peer).remote {
            self.remote.disconnect(peer);
        }
    }

    fn release(&mut self, peer: PeerId) -> bool {
        let is_pending = self.routes.half_failed.iter().any(|(other, _)| *other == peer)
            || self.rerouted.iter().any(|(other, _)| *other == peer);
        if is_pending || !self.local.as_mut().is_none_or(|local| local.release(peer)) {
            return false;
        }
        // If the remote transport keeps the peer, the local one meets it as a new one under the same number.
        self.routes.forget_locally(peer);
        let is_free = self.remote.release(peer);
        if is_free {
            self.routes.forget(peer);
        }
        is_free
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.watching = self.watching || self.watch();
        self.eager_polls = self.eager_polls.max(1);
        let is_quiet = self.rerouted.is_empty() && self.routes.half_failed.is_empty();
        self.watching && is_quiet && self.local.as_mut().is_none_or(L::arm) && self.remote.arm()
    }

    fn await_room(&mut self, deadline: Deadline) -> bool {
        self.local.as_mut().is_some_and(|local| local.await_room(deadline)) || self.remote.await_room(deadline)
    }

    fn drain(&mut self, deadline: Deadline) {
        if L::MAY_GIVE_UP {
            self.remote.flush();
            self.local.iter_mut().for_each(|local| local.drain(deadline));
            self.hand_over();
            return self.remote.drain(deadline);
        }
        // Remote frames may still be in this process, whereas those in shared memory are safe once accepted.
        self.remote.drain(deadline);
        self.local.iter_mut().for_each(|local| local.drain(deadline));
    }

    fn abandon_pulls(&mut self) {
        self.local.iter_mut().for_each(L::abandon_pulls);
        self.remote.abandon_pulls();
    }

    fn catch_up(&mut self) {
        self.local.iter_mut().for_each(L::catch_up);
        self.remote.catch_up();
    }

    fn suspend(&mut self, sink: &mut impl Sink) -> Result<Departure> {
        let mut witness = Witness::<_, false>::new(sink, &mut self.routes);
        let local = self.local.as_mut().map_or(Ok(Departure::Done), |local| local.suspend(&mut witness))?;
        // A peer that the local transport gives up meanwhile needs a remote one that still runs.
        self.hand_over();
        self.report_detours(sink);
        if L::MAY_GIVE_UP && local != Departure::Done {
            self.poll_remote(sink);
            return Ok(local);
        }
        self.is_remote_suspended = true;
        Ok(local.and(self.remote.suspend(&mut Witness::<_, true>::new(sink, &mut self.routes))?))
    }

    fn resume(&mut self) -> Result<()> {
        self.local.as_mut().map_or(Ok(()), L::resume)?;
        if self.is_remote_suspended {
            self.busy_remote().resume()?;
        }
        self.is_remote_suspended = false;
        Ok(())
    }

    fn describe(&self, condition: &mut Condition) {
        self.local.iter().for_each(|local| local.describe(condition));
        self.remote.describe(condition);
    }
}

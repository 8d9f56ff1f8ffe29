//! Suspension for a transport that cannot replace a connection, such as a device's.
//!
//! Each pair first *parts*: both send their last frame and finish with each other's memory. That
//! takes the peer's polling. The transport is then dropped, and later opened again at its address.

mod access;
mod berth;
mod errands;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzzing;
mod lookout;
mod signal;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use fabric_core::sync::Deadline;
use fabric_core::{Address, Descriptor, ErrorKind, Fault, Result};
use rustix::event::epoll;
use rustix::time::{TimerfdClockId, TimerfdFlags};

use super::{Condition, Departure, History};
use crate::Transport;
use crate::native::{DeviceAccess, DeviceHandle};
use crate::transport::{Brief, Full, MAX_TICKET_LEN, Payload, PeerId, Route, Sink, Ticket, Token};
use berth::{Harbour, Phase, Use};
use lookout::Lookout;

/// A ticket ends with the number of partings before it, because the next one voids it.
const TERM_LEN: usize = size_of::<u32>();

type Opener<T> = dyn FnMut(&Address) -> Result<T> + Send;

/// Makes `T` one that can be suspended. Both ends must use it.
pub struct Parking<T> {
    /// `None` while it is suspended.
    inner: Option<T>,
    harbour: Harbour,
    reopen: Box<Opener<T>>,
    address: Address,
    atomic_unit: Option<&'static Mutex<()>>,
    is_enabled: bool,
    /// The time that closing has, once it has waited for a suspended peer.
    extension: Option<Deadline>,
    /// Holds the inner transport's descriptor and the timer.
    epoll: OwnedFd,
    timer: OwnedFd,
    is_timer_set: bool,
}

impl<T: Transport> Parking<T> {
    /// `reopen` gives a new transport at the address of `inner`, once that has been dropped.
    pub fn new(inner: T, reopen: impl FnMut(&Address) -> Result<T> + Send + 'static) -> Result<Self> {
        let open = || {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            watch(&epoll, timer.as_fd()).and_then(|()| watch(&epoll, inner.descriptor())).map(|()| (epoll, timer))
        };
        let (epoll, timer) = open().map_err(|error| Fault::system("cannot create an epoll set", error))?;
        Ok(Self {
            harbour: Harbour::new(History::new()?),
            reopen: Box::new(reopen),
            address: inner.address(),
            atomic_unit: inner.atomic_unit(),
            inner: Some(inner),
            is_enabled: false,
            extension: None,
            epoll,
            timer,
            is_timer_set: false,
        })
    }

    /// The inner transport, if `peer` is open to the engine's frames.
    #[inline(always)]
    fn way_to(&mut self, peer: PeerId) -> Option<&mut T> {
        if !self.harbour.is_clear(peer) {
            self.harbour.berth(peer).has_refused = true;
            return None;
        }
        self.inner.as_mut()
    }

    fn open_again(&mut self) -> Result<T> {
        let mut inner = (self.reopen)(&self.address)?;
        if inner.address() != self.address {
            let fault = Fault::value(ErrorKind::AddressUnavailable, "address", &self.address, "cannot be had again");
            return Err(fault.cause(format!("the device gave {}", inner.address())).into());
        }
        if self.is_enabled {
            inner.enable()?;
        }
        watch(&self.epoll, inner.descriptor()).map_err(|error| Fault::system("cannot watch a descriptor", error))?;
        Ok(inner)
    }
}

fn watch(epoll: &OwnedFd, descriptor: BorrowedFd<'_>) -> rustix::io::Result<()> {
    epoll::add(epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
}

// SAFETY: all memory goes to an inner transport that keeps the contract. A failure is hidden, or made
// up, only for a peer that has parted: it has no loan, pull or access, and its exposures are void.
#[warn(clippy::missing_trait_methods)]
unsafe impl<T: Transport> Transport for Parking<T> {
    const NATIVE: bool = T::NATIVE;

    fn address(&self) -> Address {
        self.address.clone()
    }

    fn enable(&mut self) -> Result<()> {
        self.inner.as_mut().ok_or(ErrorKind::Again)?.enable().inspect(|()| self.is_enabled = true)
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        let berth = self.harbour.name(peer, address);
        if let (Phase::Parted { .. }, Some(route)) = (berth.phase, berth.route) {
            // No frame passes until it has answered.
            return Ok(Route { connected: true, ..route });
        }
        let route = self.connect(peer)?;
        self.harbour.meet(peer);
        self.harbour.review(peer);
        self.run_errands();
        Ok(route)
    }

    #[inline(always)]
    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.way_to(peer).ok_or(Full)?.send(peer, header, payload) }
    }

    #[inline(always)]
    fn send_brief(&mut self, peer: PeerId, frame: Brief<'_>) -> bool {
        self.harbour.is_clear(peer) && self.inner.as_mut().is_some_and(|inner| inner.send_brief(peer, frame))
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.way_to(peer).ok_or(Full)?.lend(peer, header, payload, token) }?;
        self.harbour.begin_use(peer, Use::Loan, token);
        Ok(())
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        self.harbour.end_use(Use::Loan, token);
        self.inner.iter_mut().for_each(|inner| inner.reclaim(peer, token));
    }

    unsafe fn expose(
        &mut self,
        peer: PeerId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Ticket> {
        let inner = self.way_to(peer)?;
        // SAFETY: the caller's promise is passed on.
        let mut ticket = unsafe { inner.expose(peer, payload, descriptor, token) }?;
        if ticket.len() + TERM_LEN > MAX_TICKET_LEN {
            inner.conceal(peer, token);
            return None;
        }
        ticket.extend_from_slice(&self.harbour.berth(peer).term.to_le_bytes());
        self.harbour.begin_use(peer, Use::Exposure, token);
        Some(ticket)
    }

    fn conceal(&mut self, peer: PeerId, token: Token) {
        if self.harbour.end_use(Use::Exposure, token) {
            self.inner.iter_mut().for_each(|inner| inner.conceal(peer, token));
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
        let term = self.harbour.berth(peer).term.to_le_bytes();
        let (Some(ticket), Some(inner)) = (ticket.strip_suffix(&term), self.way_to(peer)) else { return false };
        // SAFETY: the caller's promise is passed on.
        let has_started = unsafe { inner.pull(peer, ticket, room, descriptor, token) };
        has_started.then(|| self.harbour.begin_use(peer, Use::Pull, token)).is_some()
    }

    unsafe fn access(
        &mut self,
        peer: PeerId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        let Some(inner) = self.way_to(peer) else { return false };
        // SAFETY: the caller's promise is passed on.
        let has_started = unsafe { inner.access(peer, access, descriptor, target, token) };
        has_started.then(|| self.harbour.begin_use(peer, Use::Access, token)).is_some()
    }

    fn has_delivered_all(&self, peer: PeerId) -> bool {
        self.harbour.is_clear(peer) && self.inner.as_ref().is_some_and(|inner| inner.has_delivered_all(peer))
    }

    fn atomic_unit(&self) -> Option<&'static Mutex<()>> {
        self.atomic_unit
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.look_around(Some(sink));
    }

    #[inline(always)]
    fn flush(&mut self) {
        if let Some(inner) = &mut self.inner {
            inner.flush();
        }
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.inner.iter_mut().for_each(|inner| inner.disconnect(peer));
        self.harbour.void.retain(|(of, _)| *of != peer);
        self.harbour.berth(peer).lose_connection();
        self.harbour.estrange(peer);
    }

    fn release(&mut self, peer: PeerId) -> bool {
        let is_free = self.harbour.is_stranger(peer) && self.inner.as_mut().is_none_or(|inner| inner.release(peer));
        is_free.then(|| self.harbour.forget(peer)).is_some()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.set_timer();
        self.harbour.doomed.is_empty() && self.inner.as_mut().is_none_or(T::arm)
    }

    fn await_room(&mut self, deadline: Deadline) -> bool {
        self.await_return(deadline)
            || self.inner.as_mut().is_some_and(|inner| inner.await_room(self.extension.unwrap_or(deadline)))
    }

    fn drain(&mut self, deadline: Deadline) {
        let deadline = self.extension.unwrap_or(deadline);
        self.inner.iter_mut().for_each(|inner| inner.drain(deadline));
    }

    fn abandon_pulls(&mut self) {
        self.inner.iter_mut().for_each(T::abandon_pulls);
    }

    fn catch_up(&mut self) {
        self.inner.iter_mut().for_each(T::catch_up);
    }

    fn suspend(&mut self, sink: &mut impl Sink) -> Result<Departure> {
        Ok(self.step_back(sink))
    }

    fn resume(&mut self) -> Result<()> {
        if self.inner.is_none() {
            self.inner = Some(self.open_again()?);
        }
        self.call_everyone()
    }

    fn describe(&self, condition: &mut Condition) {
        self.inner.iter().for_each(|inner| inner.describe(condition));
        let is_absent = |phase: Phase| matches!(phase, Phase::Parted { absence, .. } if absence.is_announced());
        condition.absent.extend(self.harbour.peers().filter(|(_, berth)| is_absent(berth.phase)).map(|(peer, _)| peer));
    }
}

impl<T: Transport> Parking<T> {
    #[inline(always)]
    fn look_around<S: Sink>(&mut self, mut sink: Option<&mut S>) {
        if let Some(inner) = &mut self.inner {
            inner.poll(&mut Lookout { harbour: &mut self.harbour, sink: sink.as_deref_mut() });
        }
        if !(self.harbour.listed.is_empty() & self.harbour.doomed.is_empty() & self.harbour.void.is_empty()) {
            self.tend(sink);
        }
    }
}

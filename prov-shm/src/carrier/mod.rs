//! One endpoint's connections, as the engine sees them.

mod connections;
mod inbounds;
mod loans;
mod pulls;
mod stalls;
mod upkeep;
mod windows;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use fabric_core::settings::{Kind, Setting};
use fabric_core::sync::Unshared;
use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::carrier::{
    Blockers, Calls, ConnectionId, Dispatcher, End, Full, Inline, Payload, Properties, RemoteMemory, SMALL_PAYLOAD_LEN,
    Salvage, Sink, Token,
};
use fabric_engine::{Carrier, Timer};
use hashbrown::HashMap;

use crate::direct::{Pull, Seal};
use crate::lane::Lane;
use crate::manager::Manager;
use crate::name;
use crate::outbound::Outbound;
use inbounds::{HOT_LANES, Inbounds};
use stalls::Awaited;
use upkeep::{Attention, Upkeep};
use windows::Windows;

const EAGER_MAX: usize = 128 << 10;

/// The lines of a shorter payload are taken back soon enough when the peer is heard from.
const CLAIM_MIN: usize = 512;

pub(crate) static DISABLE_CMA: Setting = Setting::new(
    "FI_SHM_DISABLE_CMA",
    Kind::Boolean,
    "Never call process_vm_readv, for sandboxes that kill a process for trying (default: no).",
);

/// Everything about sending on one connection.
struct Sender {
    outbound: Outbound,
    exposed: HashMap<Token, Seal>,
    /// Whether it is among the carrier's `attended`.
    attended: bool,
    /// Whether the other side has disconnected.
    has_lost_peer: bool,
    /// Whether a stall of its accesses would be noticed.
    is_awaited: bool,
    windows: Windows,
}

/// Moves frames through shared memory.
pub struct ShmCarrier {
    /// By connection, for those that have their memory.
    senders: Vec<Option<Box<Sender>>>,
    inbounds: Inbounds,
    attention: Attention,
    /// The connections whose senders need a look at each poll.
    attended: Vec<ConnectionId>,
    awaited: Vec<Awaited>,
    pulls: VecDeque<Pull>,
    /// The connection whose lines idle polls [claim](Outbound::claim_ahead).
    claiming: Option<ConnectionId>,
    reads_directly: bool,
    last_seal: u64,
    upkeep: Upkeep,
    manager: Manager,
}

impl ShmCarrier {
    /// Opens a carrier that peers reach by `address`, which may belong to another carrier too.
    pub fn open(address: Address, timer: Timer) -> Result<Self> {
        Self::new(address, timer, Calls::Accept)
    }

    fn new(address: Address, timer: Timer, calls: Calls) -> Result<Self> {
        Ok(Self {
            senders: Vec::new(),
            inbounds: Inbounds::default(),
            attention: Attention::Usual,
            attended: Vec::new(),
            awaited: Vec::new(),
            pulls: VecDeque::new(),
            claiming: None,
            reads_directly: DISABLE_CMA.boolean()? != Some(true),
            last_seal: first_seal()?,
            manager: Manager::new(address, timer.watcher(), calls)?,
            upkeep: Upkeep::new(timer),
        })
    }

    #[inline(never)]
    fn poll_unfinished(&mut self, sink: &mut impl Sink) {
        self.look_after_senders();
        self.advance_pulls(sink);
        self.tell(sink);
    }

    #[inline(never)]
    fn claim_ahead(&mut self, id: ConnectionId) {
        if !self.sender(id).is_some_and(|sender| sender.outbound.claim_ahead()) {
            self.claiming = None;
        }
    }

    #[inline(always)]
    fn poll_lanes(&mut self, sink: &mut impl Sink) -> bool {
        let mut found = false;
        for index in 0..self.inbounds.alert_len().min(HOT_LANES) {
            found |= self.poll_lane(index, sink);
        }
        if self.inbounds.alert_len() > HOT_LANES {
            found |= self.poll_cold_lanes(HOT_LANES, sink);
        }
        found
    }

    #[inline(never)]
    fn poll_cold_lanes(&mut self, most: usize, sink: &mut impl Sink) -> bool {
        let mut found = false;
        for _ in 0..self.inbounds.alert_len().saturating_sub(HOT_LANES).min(most) {
            let place = self.inbounds.next_cold();
            if self.poll_lane(place, sink) {
                self.inbounds.heat(place);
                found = true;
            }
        }
        found
    }

    #[inline(always)]
    fn poll_lane(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let ready = self.inbounds[index].is_ready();
        if ready {
            self.take_turn(index, sink);
        }
        ready
    }

    #[inline(never)]
    fn take_turn(&mut self, index: usize, sink: &mut impl Sink) {
        let inbound = &mut self.inbounds[index];
        if let Some(Some(sender)) = self.senders.get_mut(inbound.connection.index()) {
            sender.outbound.expect_to_send();
        }
        inbound.was_heard = true;
        let outcome = inbound.receive(sink);
        if inbound.lane().controls().room.0.ring() {
            self.manager.wake_peer(inbound.connection);
        }
        let id = inbound.connection;
        if inbound.has_large_frame {
            self.follow_large_frame(index);
        }
        if let Err(corrupt) = outcome {
            self.condemn(id, corrupt);
        }
    }

    #[inline(always)]
    fn sender(&mut self, id: ConnectionId) -> Option<&mut Sender> {
        self.senders.get_mut(id.index())?.as_deref_mut()
    }

    /// # Safety
    ///
    /// The payload can be read.
    #[cold]
    #[inline(never)]
    unsafe fn send_slowly(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.hurry_offers(id);
        // SAFETY: the caller vouches for the payload.
        self.write_slowly(id, |outbound| unsafe { outbound.send(header, payload) })
    }

    #[inline(never)]
    fn send_behind_loans(&mut self, id: ConnectionId, header: &[u8]) -> Result<(), Full> {
        if self.sender(id).is_some_and(|sender| sender.outbound.takes_follower()) {
            return self.write_slowly(id, |outbound| outbound.follow(header));
        }
        // SAFETY: there is no payload.
        unsafe { self.send(id, header, Payload::default()) }
    }

    fn hurry_offers(&mut self, id: ConnectionId) {
        if let Some(sender) = self.sender(id).filter(|sender| sender.outbound.has_offer()) {
            sender.outbound.hurry_offers();
            self.push_loan(id);
        }
    }

    /// Writes through `write` with every decision that a full or a small ring calls for.
    fn write_slowly(
        &mut self,
        id: ConnectionId,
        write: impl FnOnce(&mut Outbound) -> Result<(), Full>,
    ) -> Result<(), Full> {
        let sender = self.senders.get_mut(id.index()).and_then(Option::as_deref_mut).ok_or(Full)?;
        let was_grown = sender.outbound.is_grown();
        let outcome = write(&mut sender.outbound);
        if outcome.is_ok() {
            announce(sender.outbound.lane(), id, &self.manager);
        }
        let (grew, held_up) = (sender.outbound.is_grown() && !was_grown, sender.outbound.is_held_up());
        if grew {
            self.note_growth();
        }
        if held_up {
            self.attend(id);
        }
        outcome
    }

    fn attend(&mut self, id: ConnectionId) {
        if self.sender(id).is_some_and(|sender| !std::mem::replace(&mut sender.attended, true)) {
            self.attended.push(id);
        }
        self.stir();
    }

    /// The manager has been used between polls, and may have events or something to retry.
    fn follow_manager(&mut self) {
        if self.manager.must_retry() {
            self.schedule_chores();
        }
        if !self.manager.events.is_empty() {
            self.stir();
        }
    }

    /// A poll has work that a sleeper does not know of.
    fn stir(&self) {
        if self.attention == Attention::Armed {
            self.manager.ring();
        }
    }
}

/// Leaves the highest bit free, with room for more seals than a process can issue.
fn first_seal() -> Result<u64> {
    Ok(fabric_core::system::random()? >> 2)
}

/// Wakes the receiver of `lane` if it sleeps.
#[inline(always)]
fn announce(lane: &Lane, id: ConnectionId, manager: &Manager) {
    if lane.controls().data.0.bell.ring() {
        manager.wake_peer(id);
    }
}

// SAFETY: payloads are only copied from, during a send or until a loan ends. A peer writes here only to
// regions that the sink gave, until they are revoked. It discards what it read from an exposure or an offer whose seal was dropped. Pulls end with their connection.
unsafe impl Carrier for ShmCarrier {
    fn address(&self) -> Address {
        self.manager.address().clone()
    }

    fn properties(&self) -> Properties {
        Properties {
            copy_max: SMALL_PAYLOAD_LEN,
            eager_max: EAGER_MAX,
            retains: true,
            survives_fork: true,
            is_confidential: true,
            ..Properties::new(crate::NAME)
        }
    }

    fn branches(&self) -> bool {
        true
    }

    fn dispatch_with(&mut self, dispatcher: Dispatcher) {
        self.manager.dispatcher = Some(dispatcher);
    }

    fn branch(&self, timer: Timer) -> Result<Option<Self>> {
        Self::new(self.address(), timer, Calls::Refuse).map(Some)
    }

    fn adopt(&mut self, socket: Unshared) {
        self.manager.take_caller(socket);
        self.follow_manager();
    }

    fn dial(&mut self, to: &Address, from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        self.dial_worker(to, from, 0)
    }

    fn dial_worker(&mut self, to: &Address, _from: Option<&Address>, worker: u8) -> Result<ConnectionId, Box<End>> {
        let (id, lane) = self.manager.dial(&(to.clone(), worker))?;
        if let Some(lane) = lane {
            self.start_sending(id, lane);
        }
        self.follow_manager();
        Ok(id)
    }

    #[inline(always)]
    unsafe fn send(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let Some(Some(sender)) = self.senders.get_mut(id.index()) else { return Err(Full) };
        if sender.outbound.lane().controls().seems_closed() {
            return Err(Full);
        }
        if payload.len > CLAIM_MIN {
            sender.outbound.plan_claims(payload.len);
            self.claiming = Some(id);
        }
        // SAFETY: the caller vouches for the payload.
        if unsafe { sender.outbound.send_at_once(header, payload) } {
            announce(sender.outbound.lane(), id, &self.manager);
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { self.send_slowly(id, header, payload) }
    }

    #[inline(always)]
    fn send_inline(&mut self, id: ConnectionId, frame: Inline<'_>) -> bool {
        let Some(Some(sender)) = self.senders.get_mut(id.index()) else { return false };
        let sent = !sender.outbound.lane().controls().seems_closed() && sender.outbound.send_inline(frame);
        if sent {
            announce(sender.outbound.lane(), id, &self.manager);
        }
        sent
    }

    #[inline(always)]
    unsafe fn send_lazily(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        if payload.len == 0 && self.sender(id).is_some_and(|sender| sender.outbound.has_loan()) {
            return self.send_behind_loans(id, header);
        }
        // SAFETY: the caller vouches for the payload.
        unsafe { self.send(id, header, payload) }
    }

    unsafe fn lend(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        if payload.len <= SMALL_PAYLOAD_LEN {
            // SAFETY: the caller vouches for the payload.
            unsafe { self.send(id, header, payload)? };
            let end = self.sender(id).ok_or(Full)?.outbound.mark();
            self.release(id, token, end);
        } else {
            let seal = self.next_seal();
            self.claiming = Some(id);
            if !self.sender(id).ok_or(Full)?.outbound.takes_further_offer(payload) {
                self.hurry_offers(id);
            }
            // SAFETY: the caller vouches for the payload for as long as the loan lasts.
            self.write_slowly(id, |outbound| unsafe { outbound.lend(header, payload, token, seal) })?;
            if self.sender(id).is_some_and(|sender| !sender.outbound.has_offer()) {
                self.push_loan(id);
            }
        }
        Ok(())
    }

    fn reclaim(&mut self, id: ConnectionId, token: Token, copy: Payload<'_>) {
        if let Some(sender) = self.sender(id) {
            sender.outbound.reclaim(token, copy);
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        let found = self.poll_lanes(sink);
        if !self.attended.is_empty() || !self.manager.events.is_empty() || !self.pulls.is_empty() {
            self.poll_unfinished(sink);
        }
        if let Some(id) = self.claiming.filter(|_| !found) {
            self.claim_ahead(id);
        }
        if self.attention != Attention::Usual || self.upkeep.is_due(found) {
            self.keep_up(sink);
        }
    }

    fn rouse(&mut self) {
        if self.attention == Attention::Usual {
            self.attention = Attention::Roused;
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if !self.attended.is_empty() {
            self.push_loans();
        }
        if self.upkeep.timer_has_expired() {
            if !self.awaited.is_empty() {
                // Only a poll can tell whether the answers have come.
                self.upkeep.timer.watcher().wake();
            }
            self.do_chores();
        }
        if self.upkeep.second_look.is_some() {
            self.take_second_look();
        }
    }

    fn undelivered(&mut self, id: ConnectionId) -> usize {
        // The kernel keeps the memory for a receiver that is still going to read it.
        let is_unsafe = |sender: &&mut Sender| sender.has_lost_peer || sender.outbound.lane().controls().is_closed();
        let held = self.sender(id).map_or(0, |sender| sender.outbound.held_frames());
        held + self.sender(id).filter(is_unsafe).map_or(0, |sender| sender.outbound.unread_lines())
    }

    fn shutdown(&mut self, id: ConnectionId) {
        self.stop(id);
        self.manager.shutdown(id);
        self.rouse();
        self.stir();
    }

    fn close(&mut self, id: ConnectionId, salvage: &mut dyn Salvage) {
        self.remove(id, salvage);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.manager.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }

    fn admit(&mut self, calls: Calls) -> Result<()> {
        let outcome = self.manager.admit(calls);
        self.follow_manager();
        outcome
    }

    fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        name::choose(source).map(Some)
    }

    fn check_suspension(&self) -> Result<()> {
        Ok(())
    }

    fn suspend(&mut self) -> Result<()> {
        // The engine has closed those that it knows of.
        if self.manager.len() > 0 {
            let fault = Fault::new(ErrorKind::TooManyFiles, "cannot take the shared memory of a peer that has called");
            return Err(fault.remedy("raise the limits on file descriptors and memory (ulimit -n and -v)").into());
        }
        self.upkeep.cancel();
        self.manager.close_interrupts();
        // This clears the bell, and nothing else is left to make the descriptor readable.
        self.manager.service();
        self.attention = Attention::Usual;
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        // A process that was restored may have a twin with the same seals.
        self.last_seal = first_seal()?;
        self.manager.open_interrupts()
    }

    fn describe(&self, blockers: &mut Blockers) {
        blockers.holds(self.manager.len(), "Unix connection");
        blockers.holds(2 * self.senders.iter().flatten().count(), "shared memory lane");
    }

    #[inline(always)]
    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }
}

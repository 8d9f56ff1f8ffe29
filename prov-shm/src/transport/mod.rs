//! One endpoint's lanes, as the engine sees them.

mod closing;
mod delivery;
mod inbounds;
mod large;
mod peers;
mod suspension;
mod upkeep;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use fabric_core::settings::{Kind, Setting};
use fabric_core::sync::Deadline;
use fabric_core::{Address, Descriptor, Error, Result};
use fabric_engine::checkpoint::{Absence, Acquaintance, Condition, Departure, History};
use fabric_engine::transport::{Brief, Full, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Ticket, Token};
use fabric_engine::{Alarm, Key, Transport};
use hashbrown::HashMap;
use rustix::process::{Pid, getpid};

use crate::direct::{Pull, Seal};
use crate::greeting::{Canonical, Identity};
use crate::lane::{Deed, Lane, Lanes};
use crate::outbound::Outbound;
use crate::switchboard::{Line, Switchboard};
use crate::sync;
use inbounds::{HOT_LANES, Inbounds};

pub(crate) static DISABLE_CMA: Setting = Setting::new(
    "FI_SHM_DISABLE_CMA",
    Kind::Boolean,
    "Never call process_vm_readv, for sandboxes that kill a process for trying (default: no).",
);

/// Everything about sending to one peer.
struct Link {
    outbound: Outbound,
    /// The connection that carried the lane to the peer.
    line: Option<Line>,
    undelivered: Option<Box<Undelivered>>,
    /// Its name for the records, which stays when they move to another lane.
    stream: u64,
    exposed: HashMap<Token, Seal>,
    /// Whether it is among the transport's `attended`.
    attended: bool,
}

/// A lane that is still to be handed over.
struct Undelivered {
    address: Address,
    /// `None` until the records have moved into a lane that can be.
    deed: Option<Deed>,
    /// Set while the peer is, or may be, suspended, with the time of the next call.
    absence: Option<(Absence, Instant)>,
    /// Whether either side has been suspended since the two last spoke.
    is_reunion: bool,
}

/// What the engine's failure of a peer does not end.
#[derive(Clone, Copy, Default)]
struct Past {
    acquaintance: Acquaintance,
    /// The last stream from the peer that has ended, which must not be read again.
    ended_stream: u64,
}

/// What the next poll has to tell the engine.
enum Report {
    Released(PeerId, Token),
    Connected(PeerId),
    Failed(PeerId, Error),
}

impl Report {
    fn peer(&self) -> PeerId {
        let (Self::Released(peer, _) | Self::Connected(peer) | Self::Failed(peer, _)) = self;
        *peer
    }
}

/// Moves frames through shared memory.
pub struct ShmTransport {
    /// By peer.
    links: Vec<Option<Box<Link>>>,
    inbound: Inbounds,
    light_fences: bool,
    armed: bool,
    /// The peers whose links need a look at each poll.
    attended: Vec<PeerId>,
    reports: VecDeque<Report>,
    pulls: VecDeque<Pull>,
    reads_directly: bool,
    last_seal: u64,
    upkeep: upkeep::Upkeep,
    lanes: Lanes,
    switchboard: Switchboard,
    history: History,
    /// By peer.
    pasts: Vec<Past>,
    /// Set from the first step of a suspension on.
    is_leaving: bool,
    /// A forked child must not end what it only inherited.
    owner: Pid,
}

impl ShmTransport {
    /// Opens a transport that peers reach by `address`, which may belong to another transport.
    /// `canonical` checks the addresses that callers give as theirs.
    /// It exchanges lanes only with those that have the same `key`.
    pub fn open(address: Address, key: Option<Key>, canonical: Canonical, alarm: Alarm) -> Result<Self> {
        Ok(Self {
            links: Vec::new(),
            inbound: Inbounds::default(),
            light_fences: sync::enable_light_fences(),
            armed: false,
            attended: Vec::new(),
            reports: VecDeque::new(),
            pulls: VecDeque::new(),
            reads_directly: DISABLE_CMA.boolean()? != Some(true),
            last_seal: fabric_core::system::random()? >> 1,
            upkeep: upkeep::Upkeep::new(alarm.sibling()),
            lanes: Lanes::default(),
            switchboard: Switchboard::new(Identity { address, key, canonical }, alarm)?,
            history: History::new()?,
            pasts: Vec::new(),
            is_leaving: false,
            owner: getpid(),
        })
    }

    /// As [`Transport::poll`]. Returns whether it also looked at its sockets, which it does after a
    /// sleep, at each tick of the kernel's clock, and every few hundred polls that find nothing.
    #[inline(always)]
    pub fn poll_and_tell(&mut self, sink: &mut impl Sink) -> bool {
        let found = self.poll_lanes(sink);
        if !self.attended.is_empty() || !self.reports.is_empty() || !self.pulls.is_empty() {
            self.poll_unfinished(sink);
        }
        let due = self.armed || self.upkeep.is_due(found);
        if due {
            self.keep_up(sink);
        }
        due
    }

    /// A poll that looks at the sockets and at every lane.
    pub fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        self.upkeep.hasten();
        self.poll(sink);
    }

    #[inline(always)]
    fn poll_lanes(&mut self, sink: &mut impl Sink) -> bool {
        let mut found = false;
        for index in 0..self.inbound.alert_len().min(HOT_LANES) {
            found |= self.poll_lane(index, sink);
        }
        if self.inbound.alert_len() > HOT_LANES {
            found |= self.poll_cold_lanes(HOT_LANES, sink);
        }
        found
    }

    #[inline(never)]
    fn poll_cold_lanes(&mut self, most: usize, sink: &mut impl Sink) -> bool {
        let mut found = false;
        for _ in 0..self.inbound.alert_len().saturating_sub(HOT_LANES).min(most) {
            let place = self.inbound.next_cold();
            if self.poll_lane(place, sink) {
                self.inbound.heat(place);
                found = true;
            }
        }
        found
    }

    #[inline(always)]
    fn poll_lane(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let ready = self.inbound[index].is_ready();
        if ready {
            self.take_turn(index, sink);
        }
        ready
    }

    #[inline(never)]
    fn take_turn(&mut self, index: usize, sink: &mut impl Sink) {
        let inbound = &mut self.inbound[index];
        if let Some(Some(link)) = self.links.get_mut(inbound.peer.index()) {
            link.outbound.expect_to_send();
        }
        inbound.was_heard = true;
        let outcome = inbound.receive(sink);
        if inbound.lane().controls().room.0.ring(self.light_fences) {
            self.switchboard.wake(inbound.line);
        }
        if let Err(corrupt) = outcome {
            let peer = inbound.peer;
            self.condemn(peer, peers::corruption(corrupt));
        }
    }

    #[inline(always)]
    fn link(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.links.get_mut(peer.index())?.as_deref_mut()
    }

    /// # Safety
    ///
    /// The payload can be read.
    #[cold]
    #[inline(never)]
    unsafe fn send_slowly(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller vouches for the payload.
        self.write_slowly(peer, |outbound| unsafe { outbound.send(header, payload) })
    }

    /// Writes through `write` with every decision that a full or a small ring calls for.
    fn write_slowly(
        &mut self,
        peer: PeerId,
        write: impl FnOnce(&mut Outbound) -> Result<(), Full>,
    ) -> Result<(), Full> {
        let link = self.links.get_mut(peer.index()).and_then(Option::as_deref_mut).ok_or(Full)?;
        let was_grown = link.outbound.is_grown();
        let outcome = write(&mut link.outbound);
        if outcome.is_ok() {
            announce(link.outbound.lane(), link.line, &self.switchboard, self.light_fences);
        }
        let (grew, held_up) = (link.outbound.is_grown() && !was_grown, link.outbound.is_held_up());
        if grew {
            self.note_growth();
        }
        if held_up {
            self.attend(peer);
        }
        outcome
    }

    fn attend(&mut self, peer: PeerId) {
        if self.link(peer).is_some_and(|link| !std::mem::replace(&mut link.attended, true)) {
            self.attended.push(peer);
        }
        self.stir();
    }

    fn report(&mut self, report: Report) {
        self.reports.push_back(report);
        self.stir();
    }

    /// A poll has work that a sleeper does not know of.
    fn stir(&self) {
        if self.armed {
            self.switchboard.ring();
        }
    }
}

/// Wakes the receiver of `lane` if it sleeps.
#[inline(always)]
fn announce(lane: &Lane, line: Option<Line>, switchboard: &Switchboard, light_fences: bool) {
    if lane.controls().data.0.ring(light_fences) {
        switchboard.wake(line);
    }
}

// SAFETY: payloads are only copied from, during a send or until a loan's link is dropped. A peer
// never writes here, and discards what it read from an exposure whose seal was dropped.
unsafe impl Transport for ShmTransport {
    fn address(&self) -> Address {
        self.switchboard.address().clone()
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        self.open_link(peer, address)
    }

    #[inline(always)]
    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        if let Some(Some(link)) = self.links.get_mut(peer.index())
            // SAFETY: the caller vouches for the payload.
            && unsafe { link.outbound.send_at_once(header, payload) }
        {
            announce(link.outbound.lane(), link.line, &self.switchboard, self.light_fences);
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { self.send_slowly(peer, header, payload) }
    }

    #[inline(always)]
    fn send_brief(&mut self, peer: PeerId, frame: Brief<'_>) -> bool {
        let Some(Some(link)) = self.links.get_mut(peer.index()) else { return false };
        let sent = link.outbound.send_brief(frame);
        if sent {
            announce(link.outbound.lane(), link.line, &self.switchboard, self.light_fences);
        }
        sent
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        if payload.len <= SMALL_PAYLOAD_LEN {
            // SAFETY: the caller vouches for the payload.
            unsafe { self.send(peer, header, payload)? };
            self.report(Report::Released(peer, token));
        } else {
            // SAFETY: the caller vouches for the payload for as long as the loan lasts.
            self.write_slowly(peer, |outbound| unsafe { outbound.lend(header, payload, token) })?;
            self.push_loan(peer);
        }
        Ok(())
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        self.reports.retain(|report| !matches!(report, Report::Released(_, released) if *released == token));
        if let Some(link) = self.link(peer) {
            link.outbound.reclaim(token);
        }
    }

    unsafe fn expose(
        &mut self,
        peer: PeerId,
        payload: Payload<'_>,
        _descriptor: Descriptor,
        token: Token,
    ) -> Option<Ticket> {
        self.last_seal += 1;
        let (seal, ticket) = Seal::issue(payload, self.last_seal).filter(|_| self.reads_directly)?;
        self.link(peer)?.exposed.insert(token, seal);
        self.attend(peer);
        Some(ticket)
    }

    fn conceal(&mut self, peer: PeerId, token: Token) {
        if let Some(link) = self.link(peer) {
            link.exposed.remove(&token);
        }
    }

    unsafe fn pull(
        &mut self,
        peer: PeerId,
        ticket: &[u8],
        room: Payload<'_>,
        _descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let inbound = self.inbound.of(peer).filter(|inbound| inbound.process.is_some());
        // SAFETY: a pull is dropped when it is reported or its peer fails.
        let pull = inbound.and_then(|inbound| unsafe { Pull::new(peer, token, inbound.pulse(), ticket, room) });
        let Some(pull) = pull else { return false };
        self.pulls.push_back(pull);
        self.stir();
        true
    }

    fn abandon_pulls(&mut self) {
        self.pulls.clear();
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.poll_and_tell(sink);
    }

    #[inline(always)]
    fn flush(&mut self) {
        if !self.attended.is_empty() {
            self.push_loans();
        }
        if self.upkeep.alarm_has_gone_off() | self.switchboard.has_missed() {
            self.do_chores();
        }
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.forget(peer);
    }

    fn release(&mut self, peer: PeerId) -> bool {
        self.let_go(peer)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.switchboard.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }

    fn await_room(&mut self, deadline: Deadline) -> bool {
        self.owner == getpid() && self.linger(Outbound::is_held_up, deadline)
    }

    fn drain(&mut self, deadline: Deadline) {
        if self.owner == getpid() {
            self.finish_sending(deadline);
        }
    }

    fn suspend(&mut self, sink: &mut impl Sink) -> Result<Departure> {
        self.step_back(sink).map(|()| Departure::Done)
    }

    fn resume(&mut self) -> Result<()> {
        self.come_back()
    }

    fn describe(&self, condition: &mut Condition) {
        self.state_condition(condition);
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        if self.owner == getpid() {
            self.hang_up();
        }
    }
}

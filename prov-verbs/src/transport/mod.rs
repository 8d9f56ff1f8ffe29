//! The engine's transport over reliable queue pairs, one for each peer, that share a receive queue.
//!
//! Only a poll has a sink, whereas the device is also attended to when the application makes no
//! call. So whatever the engine must hear waits in one queue of reports, in order.

mod calls;
mod ending;
mod jobs;
mod lane;
mod link;
mod receive;
mod transmit;
mod upkeep;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use ending::Unreached;
use fabric_core::settings::peer_timeout;
use fabric_core::sync::Deadline;
use fabric_core::{Address, Descriptor, Error, Fault, IoVec, Result};
use fabric_engine::checkpoint::{Condition, Parking};
use fabric_engine::native::{DeviceAccess, DeviceHandle, DeviceOutcome};
use fabric_engine::transport::{Brief, Full, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Ticket, Token};
use fabric_engine::{Alarm, Key, Transport};
use hashbrown::HashMap;
use lane::Outbox;
use link::{Link, LinkId, Stage};
use slab::Slab;
pub use transmit::Outgoing;
use wire::{COUNT_MASK, Exposure, SLOT_LEN};
use zerocopy::{FromBytes, IntoBytes};

use crate::attention::Attention;
use crate::connect::{Call, Membership, Switchboard};
use crate::device::{Channel, CompletionQueue, ReceiveRing, Shape, SharedQueue, Slots, lock_limit};
use crate::region::Use;
use crate::site::Site;
use crate::sys::*;
use crate::watcher::{Listener, Watch};
use crate::{NAME, Port};

/// Above this, two copies cost more than a registration from the cache and a round trip.
const EAGER_MAX: usize = 16 << 10;

const SEND_BUFFERS: u32 = 128;
const FEWEST_BUFFERS: u32 = 4;

/// The count of delivered frames must not wrap while they wait here.
const MOST_BUFFERS: u32 = COUNT_MASK / 4;

/// The most requests under way, to all peers together.
const SEND_COMPLETIONS: u32 = 4096;

/// While no completion is due, one poll of this many looks for a failure of what was not signalled.
const QUIET_REAP_INTERVAL: u8 = 64;

/// What the transport is wrapped in, whose frames it carries beside the engine's.
type Wrapper = Parking<VerbsTransport>;

enum Report {
    Arrival(ibv_wc),
    Connected,
    Released(Token),
    Pulled(Token),
    Transacted(Token, DeviceOutcome),
    /// Always a link's last.
    Failed,
}

/// One endpoint on one port.
// The fields end in this order: the watch before its descriptor, and the queues before their buffers.
pub struct VerbsTransport {
    _watch: Watch,
    switchboard: Box<dyn Switchboard>,
    links: Slab<Link>,
    /// That of each link's main pair.
    shape: Shape,
    shared: Arc<SharedQueue>,
    channel: Arc<Channel>,
    inbox: ReceiveRing,
    outbox: Outbox,

    by_peer: Vec<Option<LinkId>>,
    by_pair: HashMap<u32, LinkId>,
    by_address: HashMap<Address, LinkId>,
    by_call: HashMap<Call, LinkId>,
    /// The links whose frames or jobs wait for room.
    waiting: VecDeque<LinkId>,
    failing: Vec<LinkId>,
    reports: VecDeque<(LinkId, Report)>,
    unreached: Vec<Unreached>,

    /// The link of the latest sends, and how many there were.
    burst: (LinkId, u32),
    gather_alarm: Alarm,
    quiet_polls: u8,
    /// Whether a frame was refused since the last poll, and whether it may fit now.
    has_refused: bool,
    has_room: bool,
    is_armed: bool,

    attention: Arc<Attention>,
    is_timed: bool,
    next_review: Option<Instant>,
    last_probes: Instant,
    /// The first link that the present round of probes has not come to.
    next_probe: Option<LinkId>,
    membership: Membership,
    /// How long any call may take, and how long one of this side's, if another transport carries on after it.
    longest_call: Duration,
    patience: Option<Duration>,
    /// Why no link can be made now, and whether that is for good.
    outage: Option<Error>,
    is_broken: bool,
    lanes_made: u64,
    address: Address,
    port: Port,
    site: Arc<Site>,
}

impl VerbsTransport {
    pub(crate) fn open(
        site: Arc<Site>,
        key: Option<Key>,
        patience: Option<Duration>,
        alarm: Alarm,
        open_switchboard: impl FnOnce(&Port) -> Result<Box<dyn Switchboard>>,
    ) -> Result<Self> {
        let (gather_alarm, attention) = (alarm.sibling(), Arc::new(Attention::new(alarm)));
        // In this order, no change of the port is missed.
        site.adapter().subscribe(&attention);
        let (port, adapter, config) = (site.port()?, site.adapter().clone(), &site.config);
        let limits = port.limits;

        // Most of a memlock limit is left to the application's buffers.
        let affordable = |share: u64, each: usize, least: u32| {
            lock_limit().map_or(u32::MAX, |limit| (limit / share / each as u64).clamp(least.into(), 1 << 30) as u32)
        };
        let buffers = |wanted: u32, share| {
            Slots::new(
                &site.protection,
                SLOT_LEN,
                wanted.min(affordable(share, SLOT_LEN, FEWEST_BUFFERS)),
                FEWEST_BUFFERS,
            )
        };
        let (switchboard, channel) = (open_switchboard(&port)?, Channel::new(&adapter)?);
        let completions = SEND_COMPLETIONS.min(limits.completions).min(affordable(32, size_of::<ibv_wc>(), 64));
        let sends = CompletionQueue::new(&channel, completions)?;
        let inbox = buffers(config.rx_size.min(limits.shared_queue_len).min(limits.completions).min(MOST_BUFFERS), 4)?;
        let (receives, shared) =
            (CompletionQueue::new(&channel, inbox.count)?, SharedQueue::new(&adapter, inbox.count)?);
        // One completion is kept for the request that ends a lane.
        let outbox = Outbox::new(buffers(SEND_BUFFERS, 8)?, completions - 1);
        let cap = ibv_qp_cap {
            max_send_wr: config.tx_size.min(limits.queue_len).min(completions).max(2),
            max_send_sge: limits.segments.min(2),
            max_inline_data: config.inline_size.min(SLOT_LEN as u32),
            ..Default::default()
        };
        let longest_call = switchboard.patience().min(peer_timeout()?);
        // SAFETY: the watch is dropped before the switchboard.
        let watch = unsafe { Watch::new(switchboard.descriptor(), Arc::<Attention>::downgrade(&attention)) }?;
        let mut transport = Self {
            _watch: watch,
            address: switchboard.address(),
            longest_call,
            switchboard,
            links: Slab::new(),
            shape: Shape { adapter, qp_type: IBV_QPT_RC, sends, receives, shared: Some(shared.clone()), cap },
            shared,
            channel,
            inbox: ReceiveRing::new(inbox),
            outbox,
            by_peer: Vec::new(),
            by_pair: HashMap::new(),
            by_address: HashMap::new(),
            by_call: HashMap::new(),
            waiting: VecDeque::new(),
            failing: Vec::new(),
            reports: VecDeque::new(),
            unreached: Vec::new(),
            burst: (0, 0),
            gather_alarm,
            quiet_polls: 0,
            has_refused: false,
            has_room: false,
            is_armed: false,
            attention,
            is_timed: false,
            next_review: None,
            last_probes: Instant::now(),
            next_probe: None,
            membership: Membership { is_beside_another: patience.is_some(), key },
            patience,
            outage: None,
            is_broken: false,
            lanes_made: 0,
            port,
            site,
        };
        transport.refill();
        transport.tend();
        transport.outage.clone().map_or(Ok(transport), Err)
    }

    #[inline(always)]
    fn link_of(&self, peer: PeerId) -> Option<LinkId> {
        *self.by_peer.get(peer.index())?
    }

    /// The link that the engine meets next under `address`. One that has ended with messages still
    /// undelivered comes before its successor.
    fn known_link(&self, address: &Address) -> Option<LinkId> {
        let ended = self.reports.iter().filter(|(_, report)| matches!(report, Report::Failed)).map(|&(id, _)| id);
        let mut candidates = ended.chain(self.by_address.get(address).copied());
        candidates.find(|&id| self.links[id].address == *address && !self.links[id].is_disowned)
    }
}

// SAFETY: payloads are copied or held as each method says, and only a sink's or a job's memory is
// written. A link's queue pairs are destroyed before its failure is reported or `disconnect` returns.
unsafe impl Transport for VerbsTransport {
    const NATIVE: bool = true;

    fn address(&self) -> Address {
        self.address.clone()
    }

    fn enable(&mut self) -> Result<()> {
        // A call may have come before the alarm had an endpoint to wake. And it gets its timer now, since a
        // process that has run out of descriptors must still answer and time its calls.
        self.attention.wake();
        Ok(())
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        let known = self.link_of(peer).or_else(|| self.known_link(address));
        let id = known.map_or_else(|| self.dial(address), Ok)?;
        self.bind(id, peer);
        self.links[id].is_fresh = true;
        let connected = self.links[id].stage == Stage::Ready;
        Ok(Route { name: NAME, copy_max: SMALL_PAYLOAD_LEN, eager_max: EAGER_MAX, connected })
    }

    #[inline]
    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.send_on(self.link_of(peer).ok_or(Full)?, header, payload) }
    }

    #[inline(always)]
    fn send_brief(&mut self, peer: PeerId, frame: Brief<'_>) -> bool {
        self.link_of(peer).is_some_and(|id| self.send_brief_on(id, frame))
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.enqueue(self.link_of(peer).ok_or(Full)?, true, || Outgoing::lent(header, payload, token))
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        let Some(id) = self.link_of(peer) else { return };
        self.reports.retain(|report| !matches!(*report, (of, Report::Released(it)) if of == id && it == token));
        if let Some(frame) = self.links[id].backlog.iter_mut().find(|frame| frame.token() == Some(token)) {
            // SAFETY: a lent payload can be read until it has been reclaimed.
            unsafe { frame.take_copy() };
        }
    }

    unsafe fn expose(
        &mut self,
        peer: PeerId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Ticket> {
        let (&[source], id) = (payload.segments, self.link_of(peer)?) else { return None };
        // SAFETY: the caller vouches for the payload until it is concealed.
        let lease = unsafe { self.site.lease(descriptor, source, Use::Exposed) }?;
        let (address, len) = (source.base.addr() as u64, source.len as u64);
        let exposure = Exposure { address: address.into(), len: len.into(), rkey: lease.rkey.into() };
        self.links[id].exposures.insert(token, lease);
        Some(Ticket::from_slice(exposure.as_bytes()))
    }

    fn conceal(&mut self, peer: PeerId, token: Token) {
        self.link_of(peer).and_then(|id| self.links[id].exposures.remove(&token));
    }

    unsafe fn pull(
        &mut self,
        peer: PeerId,
        ticket: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let (Ok(source), &[first], Some(id)) = (Exposure::read_from_bytes(ticket), room.segments, self.link_of(peer))
        else {
            return false;
        };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.start_pull(id, source, IoVec { len: first.len.min(room.len), ..first }, descriptor, token) }
            .is_some()
    }

    unsafe fn access(
        &mut self,
        peer: PeerId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        // SAFETY: the caller's promise is the one that is needed.
        self.link_of(peer).and_then(|id| unsafe { self.start_access(id, access, descriptor, target, token) }).is_some()
    }

    fn has_delivered_all(&self, peer: PeerId) -> bool {
        let link = self.link_of(peer).map(|id| &self.links[id]);
        link.is_some_and(|link| link.sent & COUNT_MASK == link.confirmed)
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.end_burst();
        (self.has_refused, self.has_room) = (false, false);
        if self.needs_tending() {
            self.tend();
        }
        self.quiet_polls = self.quiet_polls.wrapping_add(1);
        if self.outbox.awaited > 0 || self.quiet_polls.is_multiple_of(QUIET_REAP_INTERVAL) {
            self.reap();
        }
        self.advance_waiting();
        self.close_failed();
        if !self.reports.is_empty() {
            self.report(sink);
        }
        self.receive(sink);
    }

    #[inline]
    fn flush(&mut self) {
        self.end_burst();
        if self.needs_tending() {
            self.tend();
        }
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.link_of(peer).into_iter().for_each(|id| self.abandon(id));
    }

    fn release(&mut self, peer: PeerId) -> bool {
        self.link_of(peer).is_none() && self.unreached.iter().all(|unreached| unreached.peer != peer)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.flush();
        if self.channel.clear() || !self.is_armed {
            let armed = self.shape.receives.arm().and_then(|()| self.shape.sends.arm());
            self.is_armed = armed.is_ok();
            if let Err(error) = armed {
                let reason = format!("{} cannot arm a completion queue", self.port);
                self.break_down(Fault::system(reason, error));
            }
        }
        // What completed before the arming raises no event.
        while self.reap() {}
        self.advance_waiting();
        let has_arrivals = self.set_arrivals_aside();
        self.close_failed();
        !has_arrivals && self.reports.is_empty() && !self.has_room
    }

    fn await_room(&mut self, deadline: Deadline) -> bool {
        let may_come = std::mem::take(&mut self.has_refused) && !deadline.has_passed();
        if may_come {
            Self::pause();
            self.step_closing();
        }
        may_come
    }

    fn drain(&mut self, deadline: Deadline) {
        self.finish(deadline);
    }

    fn describe(&self, condition: &mut Condition) {
        condition.blockers.push(format!("the queues and buffers on {}", self.port));
        condition.holds(self.by_address.len(), "RDMA connection");
    }
}

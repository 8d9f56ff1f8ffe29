//! All that a carrier has of the device, which it drops for a suspension.
//!
//! Only a poll has a sink, whereas completions and events are also taken in other calls. So whatever
//! the engine must hear waits in one queue of reports, in order.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::settings::peer_timeout;
use fabric_core::{Fault, Result};
use fabric_engine::carrier::{ConnectionId, DeviceOutcome, End, Sink, SocketPair, Token};
use fabric_engine::{Timer, Watcher};
use hashbrown::HashMap;

use super::Role;
use super::connection::Connections;
use super::immediate::{MOST_RECEIVES, RECEIVES};
use super::inbox::{FEWEST_BUFFERS, Inbox};
use super::lane::Outbox;
use super::transmit::InlineSend;
use super::waking::{Armed, Listener, Waking};
use super::wire::SLOT_LEN;
use crate::Port;
use crate::connect::{CmId, ConnectionManager};
use crate::device::{Channel, CompletionQueue, Shape, Slots, Subscription, Window, lock_limit};
use crate::open_port::OpenPort;
use crate::sys::*;

const SEND_BUFFERS: u32 = 128;

/// The most requests under way, on all connections together.
const SEND_COMPLETIONS: u32 = 4096;

/// While no completion is due, one poll of this many looks for a failure of what was not signalled.
const QUIET_REAP_INTERVAL: u8 = 64;

pub(super) enum Report {
    Accepted(Option<Box<SocketPair>>),
    Opened,
    Arrival(ibv_wc),
    /// The length and the CQ data of a write.
    Written(usize, u64),
    Released(Token),
    Pulled(Token, bool),
    Transacted(Token, DeviceOutcome),
    Concealed(Token, Window),
    /// Always a connection's last.
    Ended(Box<End>),
}

/// The fields end in this order: the queues before their buffers.
pub(super) struct Worker {
    pub manager: Box<dyn ConnectionManager>,
    pub connections: Connections,
    /// That of each connection's main pair.
    pub shape: Shape,
    pub channel: Arc<Channel>,
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub inline_send: InlineSend,
    /// `None` if windows are not used.
    pub spare_windows: Option<Vec<Window>>,

    pub by_pair: HashMap<u32, ConnectionId>,
    /// The responders that have receives, and how many more the completion queue has room for.
    pub by_responder: HashMap<u32, ConnectionId>,
    pub spare_receives: u32,
    pub by_cm_id: HashMap<CmId, ConnectionId>,
    /// The connections whose loan, control messages or jobs wait for room.
    pub waiting: VecDeque<ConnectionId>,
    pub failing: Vec<(ConnectionId, Box<End>)>,
    pub reports: VecDeque<(ConnectionId, Report)>,

    /// The connection of the latest sends, and how many there were.
    pub burst: (ConnectionId, u32),
    pub gather_timer: Timer,
    quiet_polls: u8,
    /// Whether the engine has been left waiting for room or an acknowledgement since the last poll,
    /// and whether that may have come.
    pub is_awaited: bool,
    pub has_news: bool,
    pub receives_armed: Armed,
    pub are_sends_armed: bool,
    pub waking: Waking,

    pub device_events: Subscription,
    pub watcher: Watcher,
    pub is_roused: bool,
    pub timer: Timer,
    /// Whether there is something to do once the timer is no longer set.
    pub is_timed: bool,
    pub has_progress_thread: bool,
    pub next_review: Option<Instant>,
    pub last_probes: Instant,
    /// The first connection that the present round of probes has not come to.
    pub next_probe: Option<usize>,
    /// When a connection last ended with its last frames unacknowledged.
    pub last_vain_wait: Option<Instant>,
    /// How long a dial may go unanswered.
    pub patience: Duration,
    pub role: Role,
    /// Why no connection can be made: for good, if the cause is fatal.
    pub outage: Option<Box<End>>,
    pub lanes_made: u64,
    pub port: Port,
    pub open_port: Arc<OpenPort>,
}

impl Worker {
    pub fn open(
        open_port: Arc<OpenPort>,
        role: Role,
        timer: &Timer,
        open_manager: impl FnOnce(&Port) -> Result<Box<dyn ConnectionManager>>,
    ) -> Result<Self> {
        // In this order, no change of the port is missed.
        let device_events = Subscription::new(open_port.adapter(), timer.watcher())?;
        let (port, adapter, config) = (open_port.port()?, open_port.adapter().clone(), &open_port.config);
        let limits = port.limits;

        // Most of a memlock limit is left to the application's buffers.
        let affordable = |share: u64, each: usize, least: u32| {
            lock_limit().map_or(u32::MAX, |limit| (limit / share / each as u64).clamp(least.into(), 1 << 30) as u32)
        };
        let (manager, channel) = (open_manager(&port)?, Channel::new(&adapter)?);
        let watched = channel.as_fd().try_clone_to_owned();
        let watched = watched.map_err(|error| Fault::system("cannot watch for completions", error))?;
        let completions = SEND_COMPLETIONS.min(limits.completions).min(affordable(32, size_of::<ibv_wc>(), 64));
        let sends = CompletionQueue::new(&channel, completions)?;
        // Peers that cannot share buffers need more of them.
        let share = if limits.shared_queue_len > 0 { 4 } else { 2 };
        let inbox = Inbox::new(&open_port, &limits, affordable(share, SLOT_LEN, FEWEST_BUFFERS))?;
        let spare_receives = match role.has_regions && limits.queue_len >= RECEIVES {
            true => MOST_RECEIVES.min(limits.completions - inbox.capacity).min(affordable(128, size_of::<ibv_wc>(), 0)),
            false => 0,
        };
        let receives = CompletionQueue::new(&channel, inbox.capacity + spare_receives)?;
        let send_buffers = SEND_BUFFERS.min(affordable(8, SLOT_LEN, FEWEST_BUFFERS));
        // One completion is kept for the request that ends a lane.
        let outbox =
            Outbox::new(Slots::new(&open_port.protection, SLOT_LEN, send_buffers, FEWEST_BUFFERS)?, completions - 1);
        let cap = ibv_qp_cap {
            max_send_wr: config.tx_size.min(limits.queue_len).min(completions).max(2),
            max_send_sge: limits.segments.min(2),
            max_inline_data: config.inline_size.min(SLOT_LEN as u32),
            ..Default::default()
        };
        // A binding and its send go together.
        let spare_windows = (adapter.has_windows && cap.max_send_wr >= 8).then(Vec::new);
        let mut worker = Self {
            patience: role.patience.unwrap_or(manager.patience().min(peer_timeout()?)),
            role,
            manager,
            connections: Connections::default(),
            shape: Shape { adapter, qp_type: IBV_QPT_RC, sends, receives, shared: inbox.shared.clone(), cap },
            channel,
            inbox,
            outbox,
            inline_send: InlineSend::default(),
            spare_windows,
            by_pair: HashMap::new(),
            by_responder: HashMap::new(),
            spare_receives,
            by_cm_id: HashMap::new(),
            waiting: VecDeque::new(),
            failing: Vec::new(),
            reports: VecDeque::new(),
            burst: (ConnectionId(0), 0),
            gather_timer: timer.sibling(),
            quiet_polls: 0,
            is_awaited: false,
            has_news: false,
            receives_armed: Armed::No,
            are_sends_armed: false,
            waking: Waking::new(watched),
            device_events,
            watcher: timer.watcher(),
            is_roused: false,
            timer: timer.sibling(),
            is_timed: false,
            has_progress_thread: false,
            next_review: None,
            last_probes: Instant::now(),
            next_probe: None,
            last_vain_wait: None,
            outage: None,
            lanes_made: 0,
            port,
            open_port,
        };
        worker.watcher.watch_input(worker.manager.descriptor());
        worker.watcher.watch_input(worker.waking.descriptor.as_fd());
        worker.refill();
        worker.listen();
        worker.tend();
        worker.outage.take().map_or(Ok(worker), |end| Err(end.fault.into()))
    }

    #[inline]
    pub fn poll(&mut self, sink: &mut impl Sink) {
        self.end_burst();
        (self.is_awaited, self.has_news) = (false, false);
        if self.needs_tending() {
            self.tend();
        }
        if matches!(self.waking.listener, Listener::Both) {
            self.listen();
        }
        self.quiet_polls = self.quiet_polls.wrapping_add(1);
        if self.outbox.awaited > 0 || self.quiet_polls.is_multiple_of(QUIET_REAP_INTERVAL) {
            self.reap();
        }
        self.advance_waiting();
        self.end_failing();
        if !self.reports.is_empty() {
            self.report(sink);
        }
        self.receive(sink);
        // What has arrived may have brought credit, or made some due.
        self.advance_waiting();
    }

    #[inline]
    pub fn flush(&mut self) {
        self.end_burst();
        if self.needs_tending() {
            self.tend();
            if !self.reports.is_empty() {
                self.watcher.wake();
            }
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn arm(&mut self) -> bool {
        self.flush();
        self.lend_channel();
        if let Err(error) = self.arm_queues() {
            self.break_down(Fault::system(format!("{} cannot arm a completion queue", self.port), error));
        }
        // What completed before the arming raises no event.
        while self.reap() {}
        self.advance_waiting();
        let has_arrivals = self.set_arrivals_aside();
        self.end_failing();
        !has_arrivals && self.reports.is_empty() && !self.has_news
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        for id in self.connections.ids() {
            self.connections[id].free_windows();
        }
        self.watcher.forget(self.manager.descriptor());
        self.watcher.forget(self.waking.descriptor.as_fd());
    }
}

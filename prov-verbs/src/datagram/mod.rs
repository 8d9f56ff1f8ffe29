//! An unreliable datagram queue pair with its buffers.

mod socket;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{ErrorKind, Fault, Result};
use fabric_engine::carrier::Payload;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
pub(crate) use socket::Socket;

use crate::class::Class;
use crate::device::{AddressHandle, Channel, Completions, QueuePair, ReceiveRing, Shape, Slots};
use crate::device::{CompletionQueue, lock_limit};
use crate::name::PairName;
use crate::open_port::OpenPort;
use crate::sys::*;
use crate::{Gid, Port, announce};

/// Each received datagram follows room for a routing header.
const ROUTE_LEN: usize = 40;

const SEND_BUFFERS: u32 = 64;

/// Beyond this many, address handles are made afresh.
const MAX_HANDLES: usize = 4096;

/// The device needs microseconds to send what it has been given.
const SEND_PATIENCE: Duration = Duration::from_millis(200);

/// What a queue pair carries.
#[derive(Clone, Copy)]
pub(crate) struct Purpose {
    /// Only those with the same key hear each other.
    pub qkey: u32,
    pub max_len: usize,
    pub nonce: u64,
    /// Whether InfiniBand too gets a global route, which tells the receiver the sender's GID.
    pub always_routes: bool,
    pub class: Class,
}

pub(crate) struct Datagram<'a> {
    completion: ibv_wc,
    route: &'a [u8; ROUTE_LEN],
    pub payload: &'a [u8],
}

/// The fields end in this order.
pub(crate) struct Datagrams {
    pair: QueuePair,
    handles: HashMap<([u8; 16], u16), AddressHandle>,
    sends: Arc<CompletionQueue>,
    receives: Arc<CompletionQueue>,
    channel: Arc<Channel>,
    inbox: ReceiveRing,
    arrived: VecDeque<ibv_wc>,
    /// The slot of the last datagram that was received.
    lent: Option<u32>,
    outbox: Slots,
    free: Vec<u32>,
    purpose: Purpose,
    pub name: PairName,
    pub port: Port,
    pub source: Gid,
    open_port: Arc<OpenPort>,
    /// A forked child has none of the buffers.
    process: u32,
}

impl Datagrams {
    pub fn open(open_port: &Arc<OpenPort>, port: &Port, purpose: Purpose) -> Result<Self> {
        let Purpose { max_len, nonce, .. } = purpose;
        let (adapter, limits) = (open_port.adapter(), port.limits);
        let source =
            open_port.config.gid(port).ok_or_else(|| Fault::new(ErrorKind::NoDevice, format!("{port} has no GID")))?;
        let slots = |wanted: u32, len: usize| {
            let slot_len = (ROUTE_LEN + len).next_multiple_of(64);
            let affordable =
                lock_limit().map_or(u32::MAX, |limit| (limit / 8 / slot_len as u64).clamp(2, 1 << 20) as u32);
            let count =
                wanted.min(limits.queue_len).min(limits.completions).min(affordable).min(ReceiveRing::MAX_CHUNK);
            Slots::new(&open_port.protection, slot_len, count, 2)
        };
        // Anyone may send up to the MTU, and a datagram that overflows its buffer stops the pair.
        let inbox = slots(open_port.config.rx_size, max_len.max(port.mtu.bytes()))?;
        let (outbox, channel) = (slots(SEND_BUFFERS, max_len)?, Channel::new(adapter)?);
        let sends = CompletionQueue::new(&channel, outbox.count)?;
        let receives = CompletionQueue::new(&channel, inbox.count)?;
        let cap = ibv_qp_cap {
            max_send_wr: outbox.count,
            max_recv_wr: inbox.count,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: open_port.config.inline_size.min(max_len as u32),
        };
        let (qp_type, adapter) = (IBV_QPT_UD, adapter.clone());
        let pair = QueuePair::new(Shape {
            adapter,
            qp_type,
            sends: sends.clone(),
            receives: receives.clone(),
            shared: None,
            cap,
        })?;
        let name = PairName { qp_num: pair.number.into(), nonce: nonce.into(), ..PairName::of_port(port, source) };
        let mut datagrams = Self {
            pair,
            handles: HashMap::new(),
            sends,
            receives,
            channel,
            inbox: ReceiveRing::new(inbox),
            arrived: VecDeque::new(),
            free: Vec::new(),
            lent: None,
            outbox,
            purpose,
            name,
            port: port.clone(),
            source,
            open_port: open_port.clone(),
            process: std::process::id(),
        };
        datagrams.start().map(|()| datagrams)
    }

    /// Takes the pair from RESET to RTS, and gives it its buffers.
    fn start(&mut self) -> Result<()> {
        let (pkey_index, port) = (self.open_port.config.pkey_index as u16, &self.port);
        let attr = ibv_qp_attr { pkey_index, port_num: port.number, qkey: self.purpose.qkey, ..Default::default() };
        for (qp_state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ] {
            self.pair.modify(port, ibv_qp_attr { qp_state, ..attr }, mask)?;
        }
        self.free = (0..self.send_depth()).collect();
        self.inbox.recall(self.lent);
        Ok(self.refill().map_err(|error| Fault::system(format!("{} takes no receive buffers", self.port), error))?)
    }

    fn send_depth(&self) -> u32 {
        self.pair.shape.cap.max_send_wr
    }

    /// A failure stops the send queue, or on some cards the whole pair.
    #[cold]
    fn recover(&mut self) -> Result<()> {
        self.pair.refresh_state();
        let attr = |qp_state| ibv_qp_attr { qp_state, cur_qp_state: IBV_QPS_SQE, ..Default::default() };
        match self.pair.state {
            // Without the present state, mlx4 and mlx5 start from the last one that they have set.
            IBV_QPS_SQE => self.pair.modify(&self.port, attr(IBV_QPS_RTS), IBV_QP_CUR_STATE),
            IBV_QPS_ERR => {
                self.pair.modify(&self.port, attr(IBV_QPS_RESET), 0)?;
                let mut room = Completions::new();
                while !self.sends.poll(&mut room).is_empty() || !self.receives.poll(&mut room).is_empty() {}
                self.arrived.clear();
                self.start()
            }
            _ => Ok(()),
        }
    }

    fn recover_or_announce(&mut self) {
        if let Err(error) = self.recover() {
            announce(format_args!("cannot restart its datagrams after a failure: {error}"));
        }
    }

    /// `false` means that there is no room now.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    pub unsafe fn send(&mut self, to: &PairName, payload: Payload<'_>) -> Result<bool> {
        // The port's MTU may have shrunk since the endpoint was offered.
        if let Some(fault) = Fault::above_limit(ErrorKind::Invalid, "len", payload.len, self.purpose.max_len) {
            return Err(fault.into());
        }
        // A failure that has not been noticed would take this one along.
        self.reap();
        let ah = self.handle(to)?;
        let Some(slot) = self.free.pop() else { return Ok(false) };
        // SAFETY: the caller vouches for the payload, which fits the slot.
        unsafe { payload.copy_to(self.outbox.start(slot)) };
        let mut entry = self.outbox.entry(slot, payload.len);
        let mut request = ibv_send_wr {
            wr_id: slot.into(),
            // To some devices, a length of 0 means 2 GiB. irdma reads the first entry of any list.
            sg_list: if payload.len > 0 { &mut entry } else { std::ptr::null_mut() },
            num_sge: (payload.len > 0).into(),
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED | if payload.len <= self.pair.inline_max { IBV_SEND_INLINE } else { 0 },
            wr: ibv_target { ud: ibv_ud_target { ah, remote_qpn: to.qp_num.get(), remote_qkey: self.purpose.qkey } },
            ..Default::default()
        };
        // SAFETY: the slot and the handle are kept until the request completes.
        if let Err(error) = unsafe { self.pair.post_send(&mut request) } {
            self.free.push(slot);
            return Err(Fault::system(format!("{} cannot send a datagram to {to}", self.port), error).into());
        }
        Ok(true)
    }

    fn handle(&mut self, to: &PairName) -> Result<*mut ibv_ah> {
        if self.handles.len() >= MAX_HANDLES && self.await_sends() {
            self.handles.clear();
        }
        let handle = match self.handles.entry((to.gid, to.lid.get())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut route = to.route(&self.port, self.source);
                route.is_global |= u8::from(self.purpose.always_routes && to.gid != [0; 16]);
                self.purpose.class.apply(&mut route);
                place.insert(AddressHandle::new(self.open_port.adapter(), &self.port, route)?)
            }
        };
        Ok(handle.raw.as_ptr())
    }

    fn reap(&mut self) {
        let mut has_failed = false;
        for completion in self.sends.poll(&mut Completions::new()) {
            has_failed |= completion.status != IBV_WC_SUCCESS;
            self.free.push(completion.wr_id as u32);
        }
        if has_failed {
            self.recover_or_announce();
        }
    }

    /// Waits a moment for everything to leave, and says whether it has.
    pub fn await_sends(&mut self) -> bool {
        let deadline = Deadline::after(Some(SEND_PATIENCE));
        while self.free.len() < self.send_depth() as usize {
            if deadline.has_passed() {
                return false;
            }
            self.reap();
            std::thread::yield_now();
        }
        true
    }

    /// The next datagram, whose buffer goes back to the device at the next call.
    pub fn receive(&mut self) -> Option<Datagram<'_>> {
        if let Some(slot) = self.lent.take() {
            self.inbox.give_back(slot);
            // Only a dead device refuses, and datagrams may be lost.
            _ = self.refill();
        }
        let completion = loop {
            self.has_arrivals();
            match self.arrived.pop_front()? {
                completion @ ibv_wc { status: IBV_WC_SUCCESS, .. } => break completion,
                // The restart takes every buffer back.
                _ => self.recover_or_announce(),
            }
        };
        let slot = *self.lent.insert(completion.wr_id as u32);
        // SAFETY: the slot has completed, and is not posted again while it is borrowed.
        let (route, payload) = unsafe { self.inbox.bytes(slot, completion.byte_len as usize) }.split_first_chunk()?;
        Some(Datagram { completion, route, payload })
    }

    fn has_arrivals(&mut self) -> bool {
        if self.arrived.is_empty() {
            self.arrived.extend(&*self.receives.poll(&mut Completions::new()));
        }
        !self.arrived.is_empty()
    }

    fn refill(&mut self) -> std::io::Result<()> {
        // SAFETY: the ring's buffers outlive the pair.
        self.inbox.refill(|first| unsafe { self.pair.post_receive(first) })
    }

    /// Makes the next datagram wake the descriptor. `false` if one is there already.
    pub fn arm(&mut self) -> bool {
        self.channel.clear(drop);
        // Only a dead device refuses, and nothing arrives on that.
        _ = self.receives.arm();
        !self.has_arrivals()
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        // What counts as sent must not end with the queue pair.
        if self.process == std::process::id() {
            self.await_sends();
        }
    }
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

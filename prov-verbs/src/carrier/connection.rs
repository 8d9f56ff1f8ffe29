//! All that is under way on one connection.

use std::ops::{Index, IndexMut};
use std::time::Instant;

use fabric_core::{Address, Result};
use fabric_engine::carrier::{ConnectionId, Token};
use hashbrown::HashMap;
use slab::Slab;

use super::credit::Credit;
use super::exposure::Exposed;
use super::immediate::{Receives, Responder};
use super::inbox::Allotment;
use super::lane::{Held, Lane, Outbox};
use super::transmit::Loan;
use super::wire::{CREDIT, LaneEnd};
use crate::connect::{CmId, Path};
use crate::device::QueuePair;
use crate::sys::*;
use crate::{Config, Port};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Connecting,
    Accepting,
    Ready,
    /// It is about to be dismantled, or only its number and its reports are left.
    Ended,
}

/// A bad access kills a queue pair, so one-sided accesses have their own, which can be replaced.
#[derive(Default)]
pub(super) enum AccessLane {
    #[default]
    Absent,
    Requested(Box<Lane>),
    Open(Box<Lane>),
    Refused,
}

impl AccessLane {
    pub fn open(&mut self) -> Option<&mut Lane> {
        if let Self::Open(lane) = self { Some(lane) } else { None }
    }

    /// Whether it is open or not.
    pub fn any(&mut self) -> Option<&mut Lane> {
        if let Self::Requested(lane) | Self::Open(lane) = self { Some(lane) } else { None }
    }

    /// Whether a write may be waiting for a receive of the responder.
    pub fn lacks_receives(&self) -> bool {
        matches!(self, Self::Open(lane) if lane.receives == Receives::Granted(0) && !lane.jobs.is_empty())
    }

    pub fn take(&mut self) -> Option<Lane> {
        match std::mem::take(self) {
            Self::Requested(lane) | Self::Open(lane) => Some(*lane),
            _ => None,
        }
    }
}

/// What both sides have agreed.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub path: Path,
    pub initiator_depth: u8,
    /// Whether the atomics of both devices hold against their processors'.
    pub has_global_atomics: bool,
}

/// The queue pairs come first, so that they stop before any registration ends.
pub(super) struct Connection {
    /// `None` once it is dismantled.
    pub main: Option<Lane>,
    pub access: AccessLane,
    pub responder: Option<Box<Responder>>,
    pub stage: Stage,
    pub loan: Option<Box<Loan>>,
    /// The control messages that wait for room.
    pub lane_request: Option<Box<LaneEnd>>,
    pub lane_answer: Option<Box<LaneEnd>>,
    /// Whether it is in the list of those that wait for room.
    pub is_listed: bool,
    /// Whether it is in the list of those whose peer may have to be woken, and the frame that the peer must answer.
    pub is_waking: bool,
    pub awaited_frame: Option<u32>,

    pub credit: Credit,
    pub allotment: Allotment,
    /// Frames that were accepted for the peer, and that its engine has had.
    pub sent: u32,
    pub confirmed: u32,
    /// What is still to come of a frame that has begun to arrive.
    pub due: usize,
    /// The last request with a frame that was not lent, and the last that the peer's device is known to have.
    pub last_sent: u64,
    pub acknowledged: u64,
    /// The last request as of the last round of probes.
    pub last_seen: u64,
    pub exposures: HashMap<Token, Exposed>,
    /// The one whose window is bound with the next send.
    pub unbound: Option<Token>,

    /// Whether the peer's device may reach memory through the main pair, and this one the peer's.
    pub is_trusted: bool,
    pub is_trusting: bool,
    /// It has broken the protocol, so what else it has sent is dropped.
    pub is_ignored: bool,
    pub peer: Address,
    pub cm_id: CmId,
    pub stale_retries: u8,
    /// When a dial must have been answered.
    pub deadline: Option<Instant>,
    pub terms: Option<Terms>,
}

impl Connection {
    pub fn new(peer: Address, cm_id: CmId, (main, allotment): (Lane, Allotment), stage: Stage) -> Self {
        Self {
            main: Some(main),
            access: AccessLane::Absent,
            responder: None,
            stage,
            loan: None,
            lane_request: None,
            lane_answer: None,
            is_listed: false,
            is_waking: false,
            awaited_frame: None,
            credit: Credit::new(allotment.window()),
            allotment,
            sent: 0,
            confirmed: 0,
            due: 0,
            last_sent: 0,
            acknowledged: 0,
            last_seen: 0,
            exposures: HashMap::new(),
            unbound: None,
            is_trusted: false,
            is_trusting: false,
            is_ignored: false,
            peer,
            cm_id,
            stale_retries: 0,
            deadline: None,
            terms: None,
        }
    }

    /// Soft-RoCE cannot destroy a pair that a window is bound to.
    pub fn free_windows(&mut self) {
        for exposed in self.exposures.values_mut() {
            exposed.window = None;
        }
        if let Some(lane) = &mut self.main {
            lane.free_windows();
        }
    }

    /// Gives back the memory that past traffic has needed.
    pub fn slim(&mut self) {
        self.exposures.shrink_to_fit();
        if let Some(lane) = &mut self.main {
            lane.slim();
        }
        if let AccessLane::Open(lane) = &mut self.access {
            lane.slim();
        }
    }

    /// Adds a request that only the peer's device answers, or a `CREDIT` if that might refuse it.
    pub fn add_probe(&mut self, outbox: &mut Outbox, is_signalled: bool) {
        let Some(lane) = &mut self.main else { return };
        if self.is_trusting {
            outbox.add_probe(lane, is_signalled);
        } else {
            let imm_data = self.credit.stamp(CREDIT, 0);
            let request = ibv_send_wr { opcode: IBV_WR_SEND_WITH_IMM, imm_data, ..Default::default() };
            outbox.add(lane, request, &[], is_signalled.then_some(Held::Nothing));
        }
    }

    /// The main lane, if it can carry traffic.
    #[inline(always)]
    pub fn ready_lane(&mut self) -> Option<&mut Lane> {
        self.main.as_mut().filter(|_| self.stage == Stage::Ready)
    }
}

/// The connections that the engine has not closed.
#[derive(Default)]
pub(super) struct Connections(Slab<Connection>);

impl Connections {
    pub fn insert(&mut self, connection: Connection) -> ConnectionId {
        ConnectionId(self.0.insert(connection) as u32)
    }

    pub fn remove(&mut self, id: ConnectionId) -> Connection {
        self.0.remove(id.index())
    }

    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.0.get_mut(id.index())
    }

    pub fn ids(&self) -> Vec<ConnectionId> {
        self.0.iter().map(|(index, _)| ConnectionId(index as u32)).collect()
    }

    /// No number is as high.
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.0[id.index()]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline(always)]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.0[id.index()]
    }
}

/// What a trusted peer's device may do.
pub(super) fn remote_rights(port: &Port) -> u32 {
    let atomic = if port.limits.has_global_atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomic
}

impl Terms {
    /// Takes a new pair, whose first packet is to be `psn`, to RTS towards `far`, which gets these `rights`.
    pub fn connect(
        &self,
        pair: &mut QueuePair,
        psn: u32,
        (far, rights): (LaneEnd, u32),
        port: &Port,
        config: &Config,
    ) -> Result<()> {
        // The settings have been checked against the port, so each fits its field.
        let attr = ibv_qp_attr {
            port_num: port.number,
            pkey_index: self.path.pkey_index,
            qp_access_flags: rights,
            ah_attr: self.path.ah_attr,
            path_mtu: self.path.mtu.code(),
            dest_qp_num: far.qp_num.get(),
            rq_psn: far.psn.get(),
            max_dest_rd_atomic: config.depth(port.limits.responder_depth),
            min_rnr_timer: config.min_rnr_timer as u8,
            sq_psn: psn,
            timeout: config.timeout as u8,
            retry_cnt: config.retry_cnt as u8,
            rnr_retry: config.rnr_retry as u8,
            max_rd_atomic: self.initiator_depth,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ];
        steps.into_iter().try_for_each(|(qp_state, mask)| pair.modify(port, ibv_qp_attr { qp_state, ..attr }, mask))
    }
}

//! All that is under way with one peer.

use std::collections::VecDeque;
use std::time::Instant;

use fabric_core::{Address, Fault, Result};
use fabric_engine::transport::{PeerId, Token};
use hashbrown::HashMap;

use super::lane::Lane;
use super::transmit::Outgoing;
use super::wire::LaneEnd;
use crate::connect::{Call, Hello, Path};
use crate::device::{Lease, QueuePair};
use crate::sys::*;
use crate::{Config, Port};

pub(super) type LinkId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Dialing,
    /// Both sides called, and the peer's call is awaited.
    Yielding,
    Accepting,
    Ready,
    /// It has a fault, and is about to be closed.
    Failing,
    /// Only its reports are left.
    Closed,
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
    pub theirs: Hello,
    pub path: Path,
    pub initiator_depth: u8,
}

/// The queue pairs come first, so that they stop before any registration ends.
pub(super) struct Link {
    /// `None` once it is closed.
    pub main: Option<Lane>,
    pub access: AccessLane,
    /// The far end of the peer's access lane.
    pub responder: Option<Box<QueuePair>>,
    pub stage: Stage,
    pub backlog: VecDeque<Outgoing>,
    /// Whether the engine has yet to send the frame that must be accepted at once.
    pub is_fresh: bool,
    /// Whether it is in the list of those that wait for room.
    pub is_listed: bool,

    /// Frames that were accepted for the peer, that its engine has had, and that ours has had.
    pub sent: u32,
    pub confirmed: u32,
    pub delivered: u32,
    /// What is still to come of a frame that has begun to arrive.
    pub due: usize,
    /// The last request that carried a frame.
    pub last_frame: u64,
    /// The last request as of the last round of probes.
    pub last_seen: u64,
    pub exposures: HashMap<Token, Lease>,

    /// `None` until the engine has met it.
    pub peer: Option<PeerId>,
    /// The engine hears nothing more of it.
    pub is_disowned: bool,
    /// It has broken the protocol, so what else it has sent is dropped.
    pub is_ignored: bool,
    pub address: Address,
    pub call: Option<Call>,
    pub session: u64,
    pub redials: u8,
    /// `None` once it has been ready.
    pub deadline: Option<Instant>,
    pub terms: Option<Terms>,
    pub fault: Option<Box<Fault>>,
}

impl Link {
    pub fn new(address: Address, session: u64, deadline: Instant) -> Self {
        Self {
            main: None,
            access: AccessLane::Absent,
            responder: None,
            stage: Stage::Dialing,
            backlog: VecDeque::new(),
            is_fresh: false,
            is_listed: false,
            sent: 0,
            confirmed: 0,
            delivered: 0,
            due: 0,
            last_frame: 0,
            last_seen: 0,
            exposures: HashMap::new(),
            peer: None,
            is_disowned: false,
            is_ignored: false,
            address,
            call: None,
            session,
            redials: 0,
            deadline: Some(deadline),
            terms: None,
            fault: None,
        }
    }

    pub fn is_alive(&self) -> bool {
        !matches!(self.stage, Stage::Failing | Stage::Closed)
    }

    /// Gives back the memory that past traffic has needed.
    pub fn slim(&mut self) {
        self.backlog.shrink_to_fit();
        self.exposures.shrink_to_fit();
        self.main.iter_mut().for_each(Lane::slim);
        if let AccessLane::Open(lane) = &mut self.access {
            lane.slim();
        }
    }

    /// The main lane, if it can carry traffic.
    #[inline(always)]
    pub fn ready_lane(&mut self) -> Option<&mut Lane> {
        self.main.as_mut().filter(|_| self.stage == Stage::Ready)
    }
}

impl Terms {
    /// Takes a new pair, whose first packet is to be `psn`, to RTS towards `far`.
    pub fn connect(&self, pair: &mut QueuePair, psn: u32, far: LaneEnd, port: &Port, config: &Config) -> Result<()> {
        let atomic = if port.limits.has_global_atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        // The settings have been checked against the port, so each fits its field.
        let attr = ibv_qp_attr {
            port_num: port.number,
            pkey_index: self.path.pkey_index,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomic,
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

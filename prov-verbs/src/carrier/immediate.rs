//! CQ data that arrives with a device's write.
//!
//! Its low half is the write's immediate. A high half that is not zero goes just before, as the immediate of an empty
//! send. Each takes a receive of the responder, which needs no buffer. An initiator asks for such receives when it
//! first has CQ data, and never uses more than it has been granted.

use std::ptr::null_mut;

use fabric_core::sync::Deadline;
use fabric_engine::carrier::ConnectionId;

use super::connection::AccessLane;
use super::ending::FLUSH_PATIENCE;
use super::worker::Worker;
use crate::device::QueuePair;
use crate::sys::*;

/// How many receives a responder has. Half of them are granted again at a time.
pub(super) const RECEIVES: u32 = 32;

/// How many an endpoint's responders have together. Further peers' writes with CQ data go as messages.
pub(super) const MOST_RECEIVES: u32 = 256 * RECEIVES;

/// Tells these receives from those that have a buffer.
pub(super) const RECEIVE_ID: u64 = u64::MAX;

/// What an access lane knows of its responder's receives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receives {
    Unwanted,
    /// The request waits for room.
    Wanted,
    Requested,
    Granted(u32),
}

impl Receives {
    pub fn left(self) -> u32 {
        if let Self::Granted(left) = self { left } else { 0 }
    }

    pub fn take_one(&mut self) -> Option<()> {
        *self = Self::Granted(self.left().checked_sub(1)?);
        Some(())
    }
}

/// The far end of a peer's access lane.
pub(super) struct Responder {
    pair: QueuePair,
    /// The receives that have not completed. `None` until the peer has asked for some.
    posted: Option<u32>,
    /// Those of them that the peer has not been told of.
    pub ungranted: u32,
    high_half: u32,
}

impl Responder {
    pub fn new(pair: QueuePair) -> Self {
        Self { pair, posted: None, ungranted: 0, high_half: 0 }
    }
}

impl Worker {
    /// The peer asks for receives, or with a `count` grants some.
    #[cold]
    pub(super) fn take_receives(&mut self, id: ConnectionId, count: u32) {
        let connection = &mut self.connections[id];
        if count > 0 {
            // Otherwise they were for a lane that has been given up.
            if let AccessLane::Open(lane) = &mut connection.access {
                lane.receives = Receives::Granted(lane.receives.left().saturating_add(count));
            }
        } else if let Some(responder) = connection.responder.as_mut().filter(|it| it.posted.is_none())
            && self.spare_receives >= RECEIVES
        {
            self.spare_receives -= RECEIVES;
            self.by_responder.insert(responder.pair.number, id);
            responder.posted = Some(0);
            self.fill_responder(id);
        }
    }

    fn fill_responder(&mut self, id: ConnectionId) {
        let Some(Responder { pair, posted: Some(posted), ungranted, .. }) =
            self.connections[id].responder.as_deref_mut()
        else {
            return;
        };
        let empty = || ibv_recv_wr { wr_id: RECEIVE_ID, next: null_mut(), sg_list: null_mut(), num_sge: 0 };
        let (mut chain, mut first) = ([(); RECEIVES as usize].map(|()| empty()), null_mut());
        for request in &mut chain[*posted as usize..] {
            request.next = first;
            first = request;
        }
        // SAFETY: the chain lasts for the call, and names no memory.
        match unsafe { pair.post_receive(first) } {
            Ok(()) => {
                *ungranted += RECEIVES - std::mem::replace(posted, RECEIVES);
                self.advance(id);
            }
            Err(error) => self.lose_to_post(id, error),
        }
    }

    /// Takes the completion of a responder's receive. Gives the length and the CQ data of a write.
    pub(super) fn take_immediate(&mut self, arrival: &ibv_wc) -> Option<(ConnectionId, usize, u64)> {
        let id = *self.by_responder.get(&arrival.qp_num)?;
        let responder = self.connections[id].responder.as_mut()?;
        let posted = responder.posted.insert(responder.posted?.saturating_sub(1));
        // A refused access has failed the pair, which its initiator then replaces.
        if arrival.status != IBV_WC_SUCCESS {
            return None;
        }
        let (is_write, half) = (arrival.opcode == IBV_WC_RECV_RDMA_WITH_IMM, u32::from_be(arrival.imm_data));
        let high_half = std::mem::replace(&mut responder.high_half, if is_write { 0 } else { half });
        if *posted <= RECEIVES / 2 && responder.pair.state == IBV_QPS_RTS {
            self.fill_responder(id);
        }
        is_write.then_some((id, arrival.byte_len as usize, u64::from(high_half) << 32 | u64::from(half)))
    }

    /// Destroys a connection's responder, once the writes that it has acknowledged have been set aside.
    #[cold]
    pub(super) fn drop_responder(&mut self, id: ConnectionId) {
        if let Some(responder) = self.connections[id].responder.as_mut().filter(|it| it.posted.is_some()) {
            let (number, failed) = (responder.pair.number, ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() });
            let is_flushing = responder.pair.modify(&self.port, failed, 0).is_ok();
            let deadline = Deadline::after(Some(FLUSH_PATIENCE));
            let has_receives = |it: &Self| it.connections[id].responder.as_ref().is_some_and(|it| it.posted > Some(0));
            while has_receives(self) && (self.set_arrivals_aside() || is_flushing && !deadline.has_passed()) {}
            self.by_responder.remove(&number);
            self.spare_receives += RECEIVES;
        }
        self.connections[id].responder = None;
    }
}

//! Giving the application its memory back while a stream that refers to it goes on.

use fabric_core::{Error, ErrorKind, Fault, IoVec};

use super::inbound::{Inflow, Purpose};
use super::operation::{Awaits, Lender};
use super::transmit::Answer;
use super::{Engine, State};
use crate::carrier::MAX_EAGER_LEN;
use crate::memory;
use crate::peer::PeerId;
use crate::wire::{Header, flag, kind};

impl Engine {
    /// Has an operation that has started need none of the application's memory, and adds what that takes to
    /// `copied`. After `false` there was no memory for a copy, and the session cannot go on.
    pub(super) fn detach_operation(&mut self, id: u32, copied: &mut usize) -> bool {
        /// The most that is copied at a time for one peer.
        const MAX_COPIED: usize = 1 << 30;
        let (operation, token) = (&mut self.state.operations[id as usize], Lender::Operation(id).into());
        let peer = &mut self.state.peers[operation.peer];
        if operation.awaits.intersects(Awaits::RELEASE | Awaits::CTS | Awaits::DATA) {
            *copied += operation.source_len;
        }
        if *copied > MAX_COPIED {
            return false;
        }
        if operation.awaits.contains(Awaits::CONCEAL)
            && let Some((memory, connection)) = self.transport.remote_memory(peer.path)
        {
            memory.conceal(connection, token);
        }
        let to = operation.peer;
        if operation.awaits.contains(Awaits::RELEASE) && !self.reclaim(to, token) {
            return false;
        }
        let (operation, peer) = (&mut self.state.operations[id as usize], &mut self.state.peers[to]);
        if operation.awaits.intersects(Awaits::CTS | Awaits::DATA) {
            if Vec::<u8>::new().try_reserve_exact(operation.source_len).is_err() {
                return false;
            }
            // SAFETY: the source is the engine's until the operation is reported.
            unsafe { operation.take_copy() };
        }
        if let Some(inflow) = peer.inflow.as_mut().filter(|it| matches!(it.purpose, Purpose::Reply(of) if of == id)) {
            inflow.room.clear();
        }
        operation.result.clear();
        operation.awaits -= Awaits::RELEASE | Awaits::CONCEAL;
        true
    }

    /// Reports an operation that has started as failed. It may still take effect, once and in its turn.
    pub(super) fn abandon_operation(&mut self, id: u32, error: &Error, copied: &mut usize) -> bool {
        let is_detached = self.state.operations[id as usize].is_reported || self.detach_operation(id, copied);
        if is_detached {
            self.state.operations[id as usize].error = Some(error.clone());
            self.state.report_operation(id);
            self.state.advance(id, Awaits::empty());
        }
        is_detached
    }
}

impl State {
    /// Fails the receive of a rendezvous, and has its sender fail too. What still comes for it is dropped.
    pub(super) fn abandon_rndv(&mut self, number: u32, error: &Error) {
        let rndv = &mut self.rndvs[number as usize];
        if std::mem::replace(&mut rndv.is_abandoned, true) {
            return;
        }
        rndv.rkey.clear();
        let (label, claim, notice) =
            (rndv.label, rndv.claim.take(), Header::new(kind::ABANDON, 0, rndv.op, 0, number.into()));
        let is_its = |purpose: &Purpose| matches!(*purpose, Purpose::Rendezvous { number: of, .. } if of == number);
        if let Some(inflow) = self.peers[label.peer].inflow.as_mut().filter(|inflow| is_its(&inflow.purpose)) {
            inflow.room.clear();
        }
        self.report(&label, claim, Some(error.clone()));
        self.answer(label.peer, Answer::Bare(notice));
    }

    /// Fails the receive of a short rendezvous, whose sender may have been told that it has left, and keeps the message.
    pub(super) fn postpone_rndv(&mut self, number: u32, error: &Error) {
        if self.is_fetching(self.rndvs[number as usize].label.peer, number) {
            return self.abandon_rndv(number, error);
        }
        let rndv = &mut self.rndvs[number as usize];
        let is_its =
            |inflow: &&mut Inflow| matches!(inflow.purpose, Purpose::Rendezvous { number: of, .. } if of == number);
        let inflow = self.peers[rndv.label.peer].inflow.as_deref_mut().filter(is_its);
        if !rndv.accepted && inflow.is_none() {
            rndv.len = rndv.label.len;
        }
        if rndv.is_abandoned || rndv.len != rndv.label.len || rndv.len > MAX_EAGER_LEN {
            return self.abandon_rndv(number, error);
        }
        let (label, claim, mut bytes) = (rndv.label, rndv.claim.take(), Vec::with_capacity(rndv.len));
        let arrived = inflow.as_ref().map_or(0, |inflow| rndv.len - inflow.due());
        // SAFETY: a claim's room is the engine's until it is reported, and this much of it has been written.
        unsafe { memory::gather(&memory::prefix(&claim.room, arrived), &mut bytes) };
        bytes.resize(rndv.len, 0);
        rndv.claim.room = memory::keep(&[IoVec::from(&mut bytes[..])]);
        if let Some(inflow) = inflow {
            inflow.room = rndv.claim.room.clone();
        }
        (rndv.is_abandoned, rndv.kept) = (true, Some(bytes));
        rndv.rkey.clear();
        self.report(&label, claim, Some(error.clone()));
    }

    /// Fails a receive that has part of an eager message. Once that is whole, it goes to another receive.
    pub(super) fn abandon_inflow(&mut self, id: PeerId, error: &Error) {
        let Some(inflow) = &mut self.peers[id].inflow else { return };
        let (label, claim) = match std::mem::replace(&mut inflow.purpose, Purpose::Nothing) {
            Purpose::Receive(label, claim) if label.len <= claim.capacity => (label, claim),
            // It was too short, and has used the message up.
            Purpose::Receive(label, claim) => {
                inflow.room.clear();
                self.peers[id].credit.forgo(label.len);
                if label.header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) {
                    self.acknowledge(&label);
                }
                return self.report(&label, claim, Some(error.clone()));
            }
            other => return inflow.purpose = other,
        };
        let mut bytes = Vec::with_capacity(label.len);
        // SAFETY: a claim's room is the engine's until it is reported, and this much of it has been written.
        unsafe { memory::gather(&memory::prefix(&inflow.room, label.len - inflow.due()), &mut bytes) };
        inflow.room = memory::keep(&[IoVec { base: bytes.as_mut_ptr(), len: label.len }]);
        inflow.purpose = Purpose::Unexpected(label, bytes);
        self.report(&label, claim, Some(error.clone()));
    }
}

/// What ends a session whose transfers cannot be copied.
pub(super) fn out_of_memory() -> Fault {
    Fault::new(ErrorKind::NoMemory, "there is no memory to copy the transfers under way")
}

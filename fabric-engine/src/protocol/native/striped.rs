//! A large access in parts, one for each rail's device. Devices keep no order between each other, so it goes alone.

use fabric_core::OpFlags;

use crate::carrier::{DeviceHandle, DeviceOutcome, DeviceTransfer, Full};
use crate::peer::PeerId;
use crate::protocol::operation::Lender;
use crate::protocol::peers::Path;
use crate::protocol::stripes::{Part, shares};
use crate::protocol::{Engine, State, Thresholds};
use crate::wire::{flag, kind};
use crate::{host, memory};

pub(super) struct StripedAccess {
    operation: u32,
    parts: usize,
    /// The worst so far.
    outcome: DeviceOutcome,
}

impl Engine {
    /// Gives an access to the devices of several rails, if it is one for that. `false` declines with no effect.
    pub(super) fn stripe_access(&mut self, id: u32, main: DeviceHandle) -> Result<bool, Full> {
        let Self { transport, state, .. } = self;
        let operation = &state.operations[id as usize];
        let (to, is_read) = (operation.peer, operation.header.kind == kind::READ);
        // The target learns the length of a write with CQ data from its one request.
        let is_large = operation.len > Thresholds::get().striped && operation.header.kind != kind::ATOMIC;
        let has_sides = |state: &mut State| state.peers.sessions.rails_mut(to).is_some_and(|it| it.links().count() > 1);
        if !is_large || operation.header.has(flag::CQ_DATA) || !has_sides(state) {
            return Ok(false);
        }
        if state.peers[to].has_device_work() {
            return Err(Full);
        }
        let operation = &state.operations[id as usize];
        let Some(rails) = state.peers.sessions.rails_mut(to) else { return Ok(false) };
        let (mut start, mut striped) = (0, StripedAccess { operation: id, parts: 0, outcome: DeviceOutcome::Done });
        for share in shares(rails, operation.len, host::now()) {
            let (operation, peer, range) =
                (&state.operations[id as usize], &mut state.peers[to], start..start + share.len);
            let own = peer.remote.as_ref().and_then(|it| it.keys.locate_on(share.pair.theirs, &operation.spans[0]));
            let ways = [own.zip(share.via.map(Path::Open)), Some((main, peer.path))];
            let number = peer.stripes().parts.vacant_key() as u32;
            let segments = memory::stretch(if is_read { &operation.result } else { &operation.source }, &range);
            let taken = ways.into_iter().flatten().find(|&(handle, path)| {
                // What follows goes through another card, and must find the bytes in memory.
                let awaits_delivery =
                    !is_read && (path != peer.path || operation.flags.contains(OpFlags::DELIVERY_COMPLETE));
                let transfer = DeviceTransfer {
                    is_read,
                    segments: &segments,
                    len: share.len,
                    is_inject: false,
                    awaits_delivery,
                    data: None,
                };
                let target = DeviceHandle { address: handle.address.wrapping_add(start as u64), ..handle };
                transport.remote_memory(path).is_some_and(|(memory, connection)| {
                    // SAFETY: the buffers are the engine's until the operation finishes, which waits for every part.
                    unsafe {
                        memory.transfer(
                            connection,
                            &transfer,
                            operation.descriptor,
                            target,
                            Lender::Part(to, number).into(),
                        )
                    }
                })
            });
            let via = share.via.filter(|_| taken.is_some_and(|(_, path)| path != peer.path));
            peer.stripes().parts.insert(Part::of_access(range, via, share.pair));
            if taken.is_none() {
                state.remove_part(to, number, false);
                striped.outcome = DeviceOutcome::Revoked;
            }
            (start, striped.parts) = (start + share.len, striped.parts + usize::from(taken.is_some()));
        }
        state.note_striping(to);
        let Some(remote) = state.peers[to].remote.as_mut().filter(|_| striped.parts > 0) else { return Ok(false) };
        (remote.striped, remote.short_len) = (Some(striped), 0);
        Ok(true)
    }
}

impl State {
    pub(in crate::protocol) fn access_part_finished(&mut self, id: PeerId, number: u32, outcome: DeviceOutcome) {
        let is_done = matches!(outcome, DeviceOutcome::Done);
        let Some(part) = self.remove_part(id, number, is_done) else { return };
        self.note_striping(id);
        let peer = &mut self.peers[id];
        let Some(striped) = peer.remote.as_mut().and_then(|remote| remote.striped.as_mut()) else { return };
        striped.parts -= 1;
        if !is_done && !matches!(striped.outcome, DeviceOutcome::Failed(_)) {
            striped.outcome = outcome;
        }
        let (operation, connection) = (striped.operation, part.via.or(peer.path.connection()));
        let whole = peer.remote.as_mut().and_then(|remote| remote.striped.take_if(|striped| striped.parts == 0));
        if is_done {
            self.count_access(operation, connection, part.range.len());
        }
        if let Some(whole) = whole {
            self.end_access(operation, whole.outcome);
        }
    }
}

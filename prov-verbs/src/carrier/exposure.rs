//! Large messages, which their receiver's device reads from their sender's buffer.
//!
//! A memory window opens exactly that buffer to that peer, until the send completes. A buffer that no window
//! can cover is registered for that long instead. On a card that has none, the cached registration itself is readable.

use fabric_core::{Descriptor, ErrorKind, Fault, IoVec};
use fabric_engine::carrier::{Cause, ConnectionId, Rkey, Token};
use zerocopy::IntoBytes;

use super::connection::{Connection, Stage};
use super::jobs::{Job, Task};
use super::wire::Exposure;
use super::worker::Worker;
use crate::device::{Lease, Window};
use crate::region::Use;
use crate::sys::*;

/// The most windows that are kept for later messages.
const SPARE_WINDOWS: usize = 64;

/// mlx5 binds no more.
const MAX_WINDOW_LEN: usize = 1 << 31;

/// The window ends first: a registration cannot end under it.
pub(super) struct Exposed {
    pub window: Option<Window>,
    lease: Lease,
    source: IoVec,
}

// SAFETY: the memory is lent to the carrier on whichever thread it runs.
unsafe impl Send for Exposed {}

impl Worker {
    fn take_window(&mut self) -> Option<Window> {
        let spare = self.spare_windows.as_mut()?;
        spare.pop().or_else(|| Window::new(&self.shape.adapter).ok())
    }

    pub(super) fn keep_window(&mut self, window: Window) {
        if let Some(spare) = self.spare_windows.as_mut().filter(|spare| spare.len() < SPARE_WINDOWS) {
            spare.push(window);
        }
    }

    /// # Safety
    ///
    /// As for [`RemoteMemory::expose`](fabric_engine::carrier::RemoteMemory::expose).
    pub(super) unsafe fn open_buffer(
        &mut self,
        id: ConnectionId,
        source: IoVec,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Rkey> {
        if self.connections[id].stage != Stage::Ready {
            return None;
        }
        // SAFETY: the caller vouches for the source until it is concealed.
        let (lease, window) = unsafe {
            if self.spare_windows.is_none() {
                (self.open_port.lease(descriptor, source, Use::Exposed)?, None)
            } else {
                let lease = self.open_port.lease(descriptor, source, Use::Source)?;
                match (lease.takes_windows && source.len <= MAX_WINDOW_LEN).then(|| self.take_window()).flatten() {
                    Some(window) => (lease, Some(window)),
                    None => (self.open_port.lease_exactly(source)?, None),
                }
            }
        };
        let (address, len) = (source.base.addr() as u64, source.len as u64);
        let rkey = window.as_ref().map_or(lease.rkey, |window| window.rkey);
        let connection = &mut self.connections[id];
        // The frame that names it comes next, or else its end: binding waits until that frame has room.
        connection.unbound = window.is_some().then_some(token);
        connection.exposures.insert(token, Exposed { window, lease, source });
        Some(Rkey::from_slice(Exposure { address: address.into(), len: len.into(), rkey: rkey.into() }.as_bytes()))
    }

    /// Chains the binding that must precede the next send, and says whether there is room for both.
    pub(super) fn bind_window(&mut self, id: ConnectionId) -> bool {
        let Connection { main: Some(lane), unbound, exposures, .. } = &mut self.connections[id] else { return false };
        if !self.outbox.has_room_for(lane, 2) {
            return false;
        }
        if let Some(Exposed { window: Some(window), lease, source }) = unbound.take().and_then(|it| exposures.get(&it))
        {
            self.outbox.add(lane, window.binding(lease, *source), &[], None);
        }
        true
    }

    /// Ends an exposure at once. If the peer may yet read it, the connection ends too: the read would fail its pair
    /// later, and the engine has the message sent over the next one.
    pub(super) fn close_buffer(&mut self, id: ConnectionId, token: Token) {
        let connection = &mut self.connections[id];
        if connection.unbound.take_if(|unbound| *unbound == token).is_some() {
            if let Some(window) = connection.exposures.remove(&token).and_then(|exposed| exposed.window) {
                self.keep_window(window);
            }
        } else if connection.exposures.get(&token).is_some_and(|exposed| exposed.window.is_some()) {
            self.lose(
                id,
                Cause::Closed,
                Fault::new(ErrorKind::ConnectionAborted, "may not read a send that was given up"),
            );
            self.end_failing();
        } else {
            connection.exposures.remove(&token);
        }
    }

    /// Has the device end an exposure, and says whether that will be reported.
    pub(super) fn close_buffer_later(&mut self, id: ConnectionId, token: Token) -> bool {
        let connection = &mut self.connections[id];
        let exposed = connection.exposures.remove(&token).filter(|exposed| exposed.window.is_some());
        let (Some(exposed), Some(lane)) = (exposed, connection.ready_lane()) else { return false };
        lane.jobs.push_back(Job { token, task: Task::Invalidation(exposed) });
        self.advance(id);
        true
    }

    /// A card that states that it has windows may yet refuse them.
    pub(super) fn note_status(&mut self, status: u32) {
        if status == IBV_WC_MW_BIND_ERR {
            self.spare_windows = None;
        }
    }
}

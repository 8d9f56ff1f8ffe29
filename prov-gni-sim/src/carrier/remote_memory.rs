//! The engine's way into its peers' memory.

use std::sync::Mutex;

use fabric_core::{Access, Descriptor};
use fabric_engine::carrier::{ConnectionId, DeviceAccess, DeviceHandle, Payload, RemoteMemory, Rkey, Token};
use zerocopy::{FromBytes, IntoBytes};

use super::attached::Attached;
use super::jobs::Purpose;
use crate::memory::{self, LOCAL_READ};
use crate::ugni::{self, Connection};

/// Messages that wait for their receives pin at most one in so many of the node's memory descriptors
/// for each endpoint. Further ones go through the mailbox, so a flood leaves the rest to other uses.
const EXPOSED_SHARE: usize = 16;

impl RemoteMemory for Attached {
    unsafe fn expose(
        &mut self,
        connection: ConnectionId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Rkey> {
        let &[source] = payload.segments else { return None };
        if self.exposures.len() * EXPOSED_SHARE >= self.domain.config().node.limits.memory_descriptors as usize {
            return None;
        }
        // SAFETY: the caller vouches for the payload until it is concealed.
        let lease =
            unsafe { self.domain.lease_buffer(descriptor, memory::range(source), LOCAL_READ | Access::REMOTE_READ) }
                .ok()?;
        let rkey = Rkey::from_slice([source.base.addr() as u64, lease.handle().0].as_bytes());
        self.exposures.insert((connection.into(), token), lease);
        Some(rkey)
    }

    fn conceal(&mut self, connection: ConnectionId, token: Token) {
        self.exposures.remove(&(connection.into(), token));
    }

    unsafe fn pull(
        &mut self,
        connection: ConnectionId,
        rkey: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let (Ok([address, registration]), &[room]) = (<[u64; 2]>::read_from_bytes(rkey), room.segments) else {
            return false;
        };
        let source = DeviceHandle { address, registration };
        // SAFETY: `room` can be written until the job is reported or the connection is closed.
        unsafe { self.start_job(connection.into(), DeviceAccess::Read(room), descriptor, source, Purpose::Pull(token)) }
    }

    fn abandon_pulls(&mut self) {
        for number in 0..self.states.len() as u32 {
            self.abandon_pulls_of(Connection(number));
        }
    }

    unsafe fn access(
        &mut self,
        connection: ConnectionId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        // SAFETY: the stretch can be used until the job is reported or the connection is closed.
        unsafe { self.start_job(connection.into(), access, descriptor, target, Purpose::Access(token)) }
    }

    fn unread(&self, connection: ConnectionId) -> Option<usize> {
        let state = self.states.get(connection.index())?;
        state.loan.is_none().then(|| self.nic.smsg_unreleased(connection.into()) as usize)
    }

    fn atomic_unit(&self) -> Option<&'static Mutex<()>> {
        Some(ugni::atomic_unit())
    }
}

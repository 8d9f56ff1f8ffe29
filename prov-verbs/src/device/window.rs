//! Memory windows, which open a part of a registration to one peer for a while.

use std::io;
use std::sync::Arc;

use fabric_core::IoVec;

use super::{Adapter, Lease, Owned};
use crate::sys::*;

/// One of type 2. Dropping it ends its peer's access at once.
pub(crate) struct Window {
    raw: Owned<ibv_mw>,
    /// That of its next binding, or of the one that it has.
    pub rkey: u32,
    _adapter: Arc<Adapter>,
}

/// Only the lowest byte of an rkey is its owner's to choose.
fn next_rkey(rkey: u32) -> u32 {
    rkey & !0xff | rkey.wrapping_add(1) & 0xff
}

impl Window {
    pub fn new(adapter: &Arc<Adapter>) -> io::Result<Self> {
        let ops = adapter.context.ops();
        let (allocate, free) = ops.alloc_mw.zip(ops.dealloc_mw).ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the window keeps the protection domain, and is live once it has been made.
        unsafe {
            let raw = Owned::new(|| allocate(adapter.pd.as_ptr(), IBV_MW_TYPE_2), free)?;
            Ok(Self { rkey: next_rkey((*raw.as_ptr()).rkey), raw, _adapter: adapter.clone() })
        }
    }

    /// The request that lets the peer of its queue pair read `stretch`, which `lease` covers.
    pub fn binding(&self, lease: &Lease, stretch: IoVec) -> ibv_send_wr {
        let (addr, length) = (stretch.base.addr() as u64, stretch.len as u64);
        let bind_info =
            ibv_mw_bind_info { mr: lease.raw.as_ptr(), addr, length, mw_access_flags: IBV_ACCESS_REMOTE_READ };
        let bind_mw = ibv_binding { mw: self.raw.as_ptr(), rkey: self.rkey, bind_info };
        ibv_send_wr { opcode: IBV_WR_BIND_MW, bind_mw, ..Default::default() }
    }

    pub fn invalidation(&self) -> ibv_send_wr {
        ibv_send_wr { opcode: IBV_WR_LOCAL_INV, imm_data: self.rkey, ..Default::default() }
    }

    /// Readies it for another binding, once its invalidation has completed.
    pub fn renew(&mut self) {
        // SAFETY: the window is live. mlx5 names it by this field, and leaves the update to its caller.
        unsafe { (*self.raw.as_ptr()).rkey = self.rkey };
        self.rkey = next_rkey(self.rkey);
    }
}

//! Naming a peer that is in no address vector. A caller is the peer's number and its epoch, so it takes no
//! table, and means nothing once that life has ended.

use fabric_core::{Addr, ErrorKind, Fault, Result};

use super::peers::Peers;
use crate::peer::PeerId;

/// The bits that a peer's number has between the epoch and the mark.
const NUMBER_BITS: u32 = Addr::CALLER.ilog2() - u32::BITS;

pub(super) fn as_caller(peer: PeerId, epoch: u32) -> Addr {
    let caller = Addr(Addr::CALLER | u64::from(peer.0) << u32::BITS | u64::from(epoch));
    if peer.0 >> NUMBER_BITS == 0 { caller } else { Addr::UNSPEC }
}

/// The reverse of [`as_caller`]. `None` if `addr` is not of a caller's form.
pub(super) fn life_of(addr: Addr) -> Option<(PeerId, u32)> {
    let id = PeerId(((addr.0 ^ Addr::CALLER) >> u32::BITS) as u32);
    (addr.0 >> Addr::CALLER.ilog2() == 1).then_some((id, addr.0 as u32))
}

impl Peers {
    /// `None` if `addr` is not of a caller's form.
    pub(super) fn caller(&self, addr: Addr) -> Option<Result<PeerId>> {
        let (id, epoch) = life_of(addr).filter(|_| self.names_callers)?;
        if self.get(id).is_some_and(|peer| peer.epoch == epoch) {
            return Some(Ok(id));
        }
        Some(Err(Fault::new(ErrorKind::NotConnected, "the caller has gone, or has been evicted").into()))
    }
}

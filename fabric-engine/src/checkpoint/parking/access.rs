//! For an inner transport that leaves the peers that it never reaches to another one.

use zerocopy::FromBytes;

use super::Parking;
use super::signal::{self, Kinds, Signal};
use crate::transport::PeerId;

impl<T> Parking<T> {
    /// Whether a frame is a parking's own, which no other transport may be given.
    #[doc(hidden)]
    pub fn is_signal(header: &[u8]) -> bool {
        signal::is_signal(header)
    }

    /// Whether a frame calls a peer that has parted. If that does not answer, it is absent and not out of reach.
    #[doc(hidden)]
    pub fn is_recall(header: &[u8]) -> bool {
        Self::is_signal(header) && Signal::read_from_bytes(header).is_ok_and(|signal| signal.kind() == Kinds::RESUME)
    }

    /// Asks the inner transport for a peer that it has dropped without reporting it, and forgets that peer too.
    #[inline(always)]
    pub fn take_dropped<D>(&mut self, take: impl FnOnce(&mut T) -> Option<(PeerId, D)>) -> Option<D> {
        let (peer, dropped) = take(self.inner.as_mut()?)?;
        self.harbour.berth(peer).lose_connection();
        self.harbour.estrange(peer);
        Some(dropped)
    }
}

//! Keeping programs that rank the answers themselves on the host's device.
//!
//! MPICH asks without hints, and takes the first of the answers that have the most features. One feature more in
//! `auto` would move its job from the device to tcp.

use fabric_abi::fi_info;
use fabric_core::{Caps, EndpointType, FlagSet, Info, Order};

const RANKED_CAPS: Caps = Caps::TAGGED.union(Caps::MULTI_RECV).union(Caps::ONE_SIDED);
const RANKED_ORDERS: Order =
    Order::ATOMIC_RAR.union(Order::ATOMIC_RAW).union(Order::ATOMIC_WAR).union(Order::ATOMIC_WAW);

/// Those features, as a reliable endpoint of the device has them.
#[derive(Clone, Copy)]
pub(crate) struct Features {
    caps: Caps,
    order: Order,
}

impl Features {
    /// # Safety
    ///
    /// `answer` is valid.
    pub(super) unsafe fn of(answer: &fi_info) -> Option<Self> {
        // SAFETY: the caller vouches for its attributes.
        let (endpoint, tx) = unsafe { (answer.ep_attr.as_ref()?, answer.tx_attr.as_ref()?) };
        let (caps, order) = (Caps::from_raw(answer.caps) & RANKED_CAPS, Order::from_raw(tx.msg_order) & RANKED_ORDERS);
        (endpoint.type_ == EndpointType::RDM.0).then_some(Self { caps, order })
    }

    pub(super) fn count(&self) -> (u32, u32) {
        (self.caps.bits().count_ones(), self.order.bits().count_ones())
    }

    /// Takes from one of rfabric's answers what the device lacks. Hints can still ask for it.
    pub(crate) fn limit(self, answer: &mut Info) {
        let mut lacking = RANKED_CAPS - self.caps;
        if !self.caps.intersects(Caps::ONE_SIDED) {
            lacking |= Caps::ONE_SIDED_DIRECTIONS | Caps::RMA_EVENT;
        }
        for caps in [&mut answer.caps, &mut answer.tx.caps, &mut answer.rx.caps] {
            *caps -= lacking;
        }
        for order in [&mut answer.tx.msg_order, &mut answer.rx.msg_order] {
            *order -= RANKED_ORDERS - self.order;
        }
    }
}

//! The traffic class and the service level that an endpoint's packets carry.

use fabric_core::Info;

use crate::Config;
use crate::sys::ibv_ah_attr;

/// `FI_TC_DSCP`: the low bits of a `tclass` are a code point.
const DSCP: u32 = 0x100;

/// What is `None` is left to rdma_cm and the site, which for an accepted connection means to its caller.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Class {
    pub traffic_class: Option<u8>,
    service_level: Option<u8>,
}

impl Class {
    /// A label such as `FI_TC_BULK_DATA` changes nothing: only the site knows which classes are lossless.
    pub fn new(info: &Info, config: &Config) -> Self {
        let code_point = [info.tx.tclass, info.domain.tclass].into_iter().find(|tclass| tclass & DSCP != 0);
        Self {
            traffic_class: code_point.map(|tclass| (tclass << 2) as u8).or(config.traffic_class),
            service_level: config.service_level,
        }
    }

    pub fn apply(self, route: &mut ibv_ah_attr) {
        route.grh.traffic_class = self.traffic_class.unwrap_or(route.grh.traffic_class);
        route.sl = self.service_level.unwrap_or(route.sl);
    }
}

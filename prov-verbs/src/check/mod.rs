//! Checks a queue pair's transition before the driver sees it, and says what is wrong.
//!
//! Drivers differ in what they check, and one that refuses says only `EINVAL`. [`Transition`] holds
//! the attributes to the InfiniBand specification and to the device and port. [`modify_qp`] does that
//! for a queue pair that any program has made.
//!
//! ```
//! # use prov_verbs::{Port, check::Transition, sys::*};
//! fn explain(port: &Port) -> String {
//!     let attr = ibv_qp_attr { qp_state: IBV_QPS_RTS, retry_cnt: 20, timeout: 14, ..Default::default() };
//!     let mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
//!         | IBV_QP_MAX_QP_RD_ATOMIC;
//!     let transition = Transition { port, qp_type: IBV_QPT_RC, from: IBV_QPS_RTR, attr: &attr, mask };
//!     // ibv_modify_qp(RC queue pair on qedr0 port 1, RTR to RTS): retry_cnt 20 does not fit its 3 bits [FI_EINVAL]
//!     //   accepted: 0 to 7
//!     transition.check().unwrap_err().to_string()
//! }
//! ```

mod foreign;
mod masks;
mod route;
mod values;

use std::fmt::Display;
use std::io;

use fabric_core::{Error, ErrorKind, Fault, Faults, Result};
pub use foreign::modify_qp;
pub use route::address;
pub use values::Field;

use crate::sys::*;
use crate::{LinkLayer, Mtu, Port};

const CALL: &str = "ibv_modify_qp";

/// The arguments of one `ibv_modify_qp`, with what they must agree with.
#[derive(Clone, Copy, Debug)]
pub struct Transition<'a> {
    /// The port that the queue pair is on, or is to be on.
    pub port: &'a Port,
    /// `IBV_QPT_RC`, `IBV_QPT_UC` or `IBV_QPT_UD`. Other types are left to the driver.
    pub qp_type: u32,
    /// The state that the queue pair is in.
    pub from: u32,
    /// The attributes.
    pub attr: &'a ibv_qp_attr,
    /// Which of them are given.
    pub mask: u32,
}

impl Transition<'_> {
    /// Lists everything that is wrong with it.
    pub fn check(&self) -> Result<()> {
        if !(IBV_QPT_RC..=IBV_QPT_UD).contains(&self.qp_type) {
            return Ok(());
        }
        let mut faults = Faults::new();
        masks::check(self, &mut faults);
        values::check(self, &mut faults);
        faults.into_result().map_err(|error| error.during(CALL, self.object()))
    }

    /// The error of a driver that has refused it with `errno`, with every attribute.
    pub fn refused(&self, errno: i32) -> Error {
        let reason = format!("the driver refused to move the {}, with {}", self.object(), values::list(self));
        let fault = Fault::system(reason, io::Error::from_raw_os_error(errno));
        let is_unanswered = matches!(errno, libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH);
        let fault = match is_unanswered && self.has(IBV_QP_AV) {
            true => fault.remedy("check that the destination GID is a live address on this port's network"),
            false => fault,
        };
        Error::from(fault).in_call(CALL)
    }

    fn has(&self, bit: u32) -> bool {
        self.mask & bit != 0
    }

    fn object(&self) -> String {
        let kind = match self.qp_type {
            IBV_QPT_RC => "RC".to_owned(),
            IBV_QPT_UC => "UC".to_owned(),
            IBV_QPT_UD => "UD".to_owned(),
            other => format!("type {other}"),
        };
        let [from, to] = [self.from, masks::target(self)].map(masks::state_name);
        format!("{kind} queue pair on {}, {from} to {to}", self.port)
    }
}

/// Checks that `port` can be paired with the port of `peer`, and gives the MTU for both to use.
pub fn pairing(port: &Port, peer: impl Display, link_layer: LinkLayer, mtu: Mtu) -> Result<Mtu> {
    if link_layer == port.link_layer {
        return Ok(mtu.min(port.mtu));
    }
    let reason =
        format!("{port} is an {} port, and cannot be paired with the {link_layer} port of {peer}", port.link_layer);
    let remedy = "open both endpoints on ports of one link layer: name the domain, or set FI_VERBS_DEVICE_NAME";
    Err(Fault::new(ErrorKind::NetworkUnreachable, reason).remedy(remedy).into())
}

fn invalid(field: impl Display, value: impl Display, reason: impl Display) -> Fault {
    Fault::value(ErrorKind::Invalid, field, value, reason)
}

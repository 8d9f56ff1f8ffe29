//! The range of each attribute.

use fabric_core::{Fault, Faults};

use super::{Transition, invalid, masks, route};
use crate::sys::*;
use crate::{Mtu, Port};

/// A numeric attribute of a queue pair, named as in `ibv_qp_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Field {
    RetryCnt,
    RnrRetry,
    Timeout,
    MinRnrTimer,
    MaxRdAtomic,
    MaxDestRdAtomic,
    PkeyIndex,
    RqPsn,
    SqPsn,
    DestQpNum,
}

impl Field {
    /// Its name in C.
    pub fn name(self) -> &'static str {
        match self {
            Self::RetryCnt => "retry_cnt",
            Self::RnrRetry => "rnr_retry",
            Self::Timeout => "timeout",
            Self::MinRnrTimer => "min_rnr_timer",
            Self::MaxRdAtomic => "max_rd_atomic",
            Self::MaxDestRdAtomic => "max_dest_rd_atomic",
            Self::PkeyIndex => "pkey_index",
            Self::RqPsn => "rq_psn",
            Self::SqPsn => "sq_psn",
            Self::DestQpNum => "dest_qp_num",
        }
    }

    /// What is wrong with `value` on `port`, if anything.
    pub fn fault(self, value: u64, port: &Port) -> Option<Fault> {
        let most: u64 = match self {
            Self::RetryCnt | Self::RnrRetry => (1 << 3) - 1,
            Self::Timeout | Self::MinRnrTimer => (1 << 5) - 1,
            Self::RqPsn | Self::SqPsn | Self::DestQpNum => (1 << 24) - 1,
            Self::MaxRdAtomic => port.limits.initiator_depth.into(),
            Self::MaxDestRdAtomic => port.limits.responder_depth.into(),
            Self::PkeyIndex => port.pkeys.saturating_sub(1).into(),
        };
        let reason = || match self {
            Self::MaxRdAtomic | Self::MaxDestRdAtomic => format!("is more than {} can do", port.device),
            Self::PkeyIndex => format!("is beyond the partition table of {port}"),
            _ => format!("does not fit its {} bits", most.count_ones()),
        };
        (value > most).then(|| invalid(self.name(), value, reason()).accepted(format!("0 to {most}")))
    }
}

/// The numbers that the mask gives.
fn numbers(transition: &Transition<'_>) -> impl Iterator<Item = (Field, u64)> {
    let attr = transition.attr;
    let all: [(u32, Field, u64); 10] = [
        (IBV_QP_PKEY_INDEX, Field::PkeyIndex, attr.pkey_index.into()),
        (IBV_QP_DEST_QPN, Field::DestQpNum, attr.dest_qp_num.into()),
        (IBV_QP_RQ_PSN, Field::RqPsn, attr.rq_psn.into()),
        (IBV_QP_MAX_DEST_RD_ATOMIC, Field::MaxDestRdAtomic, attr.max_dest_rd_atomic.into()),
        (IBV_QP_MIN_RNR_TIMER, Field::MinRnrTimer, attr.min_rnr_timer.into()),
        (IBV_QP_SQ_PSN, Field::SqPsn, attr.sq_psn.into()),
        (IBV_QP_TIMEOUT, Field::Timeout, attr.timeout.into()),
        (IBV_QP_RETRY_CNT, Field::RetryCnt, attr.retry_cnt.into()),
        (IBV_QP_RNR_RETRY, Field::RnrRetry, attr.rnr_retry.into()),
        (IBV_QP_MAX_QP_RD_ATOMIC, Field::MaxRdAtomic, attr.max_rd_atomic.into()),
    ];
    all.into_iter().filter(|&(bit, ..)| transition.has(bit)).map(|(_, field, value)| (field, value))
}

pub(super) fn check(transition: &Transition<'_>, faults: &mut Faults) {
    let &Transition { port, attr, from, .. } = transition;
    numbers(transition).for_each(|(field, value)| faults.add(field.fault(value, port)));
    if transition.has(IBV_QP_CUR_STATE) && attr.cur_qp_state > IBV_QPS_ERR {
        faults.add(invalid("cur_qp_state", attr.cur_qp_state, "is no state").accepted(masks::state_name(from)));
    }
    if transition.has(IBV_QP_PORT) {
        faults.add(route::port_fault("port_num", attr.port_num, port));
    }
    let rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    // Later releases add rights above these bits, which only the driver knows.
    if transition.has(IBV_QP_ACCESS_FLAGS) && attr.qp_access_flags & 0xff & !rights != 0 {
        let fault = invalid("qp_access_flags", format!("{:#x}", attr.qp_access_flags), "has flags of a memory region");
        faults.add(fault.accepted("IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC"));
    }
    if transition.has(IBV_QP_PATH_MTU) {
        faults.add(mtu_fault(attr.path_mtu, port));
    }
    if transition.has(IBV_QP_AV) {
        route::check(&attr.ah_attr, port, faults);
    }
    if transition.has(IBV_QP_ALT_PATH) {
        let fault = Field::Timeout.fault(attr.alt_timeout.into(), port);
        faults.add(fault.map(|fault| renamed(fault, "alt_timeout")));
        faults.add(route::unknown_port("alt_port_num", attr.alt_port_num, port));
    }
}

fn renamed(mut fault: Fault, field: &str) -> Fault {
    fault.field = Some(field.to_owned());
    fault
}

impl Mtu {
    /// What is wrong with it as a path's MTU from `port`, if anything.
    pub fn fault(self, port: &Port) -> Option<Fault> {
        let reason = format!("is above the active MTU of {port}");
        (self > port.mtu).then(|| invalid("path_mtu", self, reason).accepted(format!("at most {}", port.mtu)))
    }
}

fn mtu_fault(code: u32, port: &Port) -> Option<Fault> {
    match Mtu::from_code(code) {
        Some(mtu) => mtu.fault(port),
        None => {
            let accepted = format!("1 ({}) to {} ({})", Mtu::MIN, port.mtu.code(), port.mtu);
            Some(invalid("path_mtu", code, "is no value of enum ibv_mtu").accepted(accepted))
        }
    }
}

/// The mask, and every attribute that it gives.
pub(super) fn list(transition: &Transition<'_>) -> String {
    let attr = transition.attr;
    let mtu = Mtu::from_code(attr.path_mtu).map_or_else(|| attr.path_mtu.to_string(), |mtu| mtu.to_string());
    let alternative = format!(
        "alt_ah_attr {}, alt_pkey_index {}, alt_port_num {}, alt_timeout {}",
        route::list(&attr.alt_ah_attr),
        attr.alt_pkey_index,
        attr.alt_port_num,
        attr.alt_timeout
    );
    let others = [
        (IBV_QP_CUR_STATE, format!("cur_qp_state {}", masks::state_name(attr.cur_qp_state))),
        (IBV_QP_EN_SQD_ASYNC_NOTIFY, format!("en_sqd_async_notify {}", attr.en_sqd_async_notify)),
        (IBV_QP_PORT, format!("port_num {}", attr.port_num)),
        (IBV_QP_ACCESS_FLAGS, format!("qp_access_flags {:#x}", attr.qp_access_flags)),
        (IBV_QP_QKEY, format!("qkey {:#x}", attr.qkey)),
        (IBV_QP_PATH_MTU, format!("path_mtu {mtu}")),
        (IBV_QP_AV, format!("ah_attr {}", route::list(&attr.ah_attr))),
        (IBV_QP_ALT_PATH, alternative),
        (IBV_QP_PATH_MIG_STATE, format!("path_mig_state {}", attr.path_mig_state)),
        (IBV_QP_CAP, format!("cap {:?}", attr.cap)),
        (IBV_QP_RATE_LIMIT, format!("rate_limit {}", attr.rate_limit)),
    ];
    let mut parts = vec![format!("attr_mask {}", masks::bit_names(transition.mask))];
    parts.extend(others.into_iter().filter(|(bit, _)| transition.has(*bit)).map(|(_, text)| text));
    parts.extend(numbers(transition).map(|(field, value)| format!("{} {value}", field.name())));
    parts.join(", ")
}

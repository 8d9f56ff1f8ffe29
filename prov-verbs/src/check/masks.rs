//! Which states follow which, and the attributes that each step requires and allows.

use fabric_core::Faults;

use super::{Transition, invalid};
use crate::sys::*;

const STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];

macro_rules! named {
    ($($bit:ident),*) => { [$(($bit, stringify!($bit))),*] };
}

const BITS: [(u32, &str); 22] = named! {
    IBV_QP_STATE, IBV_QP_CUR_STATE, IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX, IBV_QP_PORT,
    IBV_QP_QKEY, IBV_QP_AV, IBV_QP_PATH_MTU, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN,
    IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_ALT_PATH, IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN, IBV_QP_MAX_DEST_RD_ATOMIC,
    IBV_QP_PATH_MIG_STATE, IBV_QP_CAP, IBV_QP_DEST_QPN, IBV_QP_RATE_LIMIT
};

struct Rule {
    required: u32,
    optional: u32,
}

/// `None` if the step does not exist.
fn rule(qp_type: u32, from: u32, to: u32) -> Option<Rule> {
    let only = |wanted: bool, bits: u32| if wanted { bits } else { 0 };
    let datagram = |bits| only(qp_type == IBV_QPT_UD, bits);
    let connected = |bits| only(qp_type != IBV_QPT_UD, bits);
    let reliable = |bits| only(qp_type == IBV_QPT_RC, bits);

    let rights = datagram(IBV_QP_QKEY) | connected(IBV_QP_ACCESS_FLAGS);
    let placement = rights | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    let path = connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN);
    let migration = connected(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
    let responder = reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    let requester = reliable(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    let while_sending = IBV_QP_CUR_STATE | rights | migration | reliable(IBV_QP_MIN_RNR_TIMER | IBV_QP_RATE_LIMIT);
    let while_drained = IBV_QP_PKEY_INDEX | rights | connected(IBV_QP_AV) | migration | reliable(IBV_QP_PORT);

    let (required, optional) = match (from, to) {
        (IBV_QPS_RESET..=IBV_QPS_ERR, IBV_QPS_RESET) | (IBV_QPS_INIT..=IBV_QPS_ERR, IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (placement, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, placement),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (path | responder, rights | IBV_QP_PKEY_INDEX | connected(IBV_QP_ALT_PATH)),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | requester, while_sending),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (0, while_sending),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (IBV_QPS_SQD, IBV_QPS_SQD) => (0, while_drained | requester | responder),
        (IBV_QPS_SQE, IBV_QPS_RTS) if qp_type != IBV_QPT_RC => (0, IBV_QP_CUR_STATE | rights),
        _ => return None,
    };
    Some(Rule { required: required | only(from != to, IBV_QP_STATE), optional: optional | IBV_QP_STATE })
}

/// The state that is meant. A mask without `IBV_QP_STATE` that cannot mean staying has forgotten it.
pub(super) fn target(&Transition { qp_type, from, attr, mask, .. }: &Transition<'_>) -> u32 {
    let could_stay = rule(qp_type, from, from).is_some_and(|rule| mask & !rule.optional == 0);
    if mask & IBV_QP_STATE == 0 && (could_stay || attr.qp_state == IBV_QPS_RESET) { from } else { attr.qp_state }
}

pub(super) fn check(transition: &Transition<'_>, faults: &mut Faults) {
    let (&Transition { qp_type, from, mask, .. }, to) = (transition, target(transition));
    let Some(Rule { required, optional }) = rule(qp_type, from, to) else {
        let next = (IBV_QPS_RESET..=IBV_QPS_ERR).filter(|&to| rule(qp_type, from, to).is_some());
        let fault = invalid("qp_state", state_name(to), format!("cannot follow {}", state_name(from)));
        return faults.add(fault.one_of(next.map(state_name)));
    };
    let (missing, stray) = (required & !mask, mask & !(required | optional));
    if missing != 0 {
        faults.add(invalid("attr_mask", bit_names(missing), "is required, and is missing"));
    }
    if stray != 0 {
        faults
            .add(invalid("attr_mask", bit_names(stray), "is not valid here").accepted(bit_names(required | optional)));
    }
}

pub(super) fn state_name(state: u32) -> String {
    STATES.get(state as usize).map_or_else(|| state.to_string(), |&name| name.to_owned())
}

pub(super) fn bit_names(mask: u32) -> String {
    let unknown = BITS.iter().fold(mask, |rest, (bit, _)| rest & !bit);
    let known = BITS.iter().filter(|(bit, _)| mask & bit != 0).map(|&(_, name)| name.to_owned());
    known.chain((unknown != 0 || mask == 0).then(|| format!("{unknown:#x}"))).collect::<Vec<_>>().join(" | ")
}

//! `ibv_modify_qp` and address vectors, as a driver that checks everything has them.

use prov_verbs::sys::*;

use super::PortModel;
use super::objects::World;

/// The table of ibv_modify_qp(3).
fn required(qp_type: u32, from: u32, to: u32) -> Option<u32> {
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    let retries = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
    let bits = match (qp_type, from, to) {
        (IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        (IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR) => path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        (IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS) => IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retries,
        (IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS) => IBV_QP_ACCESS_FLAGS,
        (IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        (IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS) => IBV_QP_SQ_PSN,
        // Without it, mlx5 would make the transition from RTS.
        (IBV_QPT_UD, IBV_QPS_SQE, IBV_QPS_RTS) => IBV_QP_CUR_STATE,
        (IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR) | (_, _, IBV_QPS_ERR | IBV_QPS_RESET) => 0,
        _ => return None,
    };
    Some(bits | IBV_QP_STATE)
}

pub fn is_route(port: &PortModel, route: &ibv_ah_attr) -> bool {
    let is_global = route.is_global != 0 && usize::from(route.grh.sgid_index) < port.gids.len();
    match port.link_layer {
        IBV_LINK_LAYER_ETHERNET => is_global && route.grh.hop_limit > 1,
        _ => route.dlid != 0 && (route.is_global == 0 || is_global),
    }
}

impl World {
    pub fn modify(&mut self, address: usize, new: ibv_qp_attr, mask: u32) -> i32 {
        let pair = &self.pairs[&address];
        let (card, qp_type, mut attr) = (pair.card, pair.qp_type, pair.attr);
        if qp_type == IBV_QPT_RC {
            self.cards[card].record.transitions.push(new);
            if self.cards[card].model.refuses_state == Some(new.qp_state) {
                return libc::EINVAL;
            }
        }
        let is_misled = mask & IBV_QP_CUR_STATE != 0 && new.cur_qp_state != attr.qp_state;
        if required(qp_type, attr.qp_state, new.qp_state) != Some(mask) || is_misled {
            return self.complain(card, format!("mask {mask:#x} from state {} to {}", attr.qp_state, new.qp_state));
        }
        macro_rules! take {
            ($($bit:ident: $field:ident),*) => { $(if mask & $bit != 0 { attr.$field = new.$field })* };
        }
        take! {
            IBV_QP_STATE: qp_state, IBV_QP_PORT: port_num, IBV_QP_PKEY_INDEX: pkey_index, IBV_QP_QKEY: qkey,
            IBV_QP_ACCESS_FLAGS: qp_access_flags, IBV_QP_AV: ah_attr, IBV_QP_PATH_MTU: path_mtu,
            IBV_QP_DEST_QPN: dest_qp_num, IBV_QP_RQ_PSN: rq_psn, IBV_QP_SQ_PSN: sq_psn, IBV_QP_TIMEOUT: timeout,
            IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic, IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic,
            IBV_QP_MIN_RNR_TIMER: min_rnr_timer, IBV_QP_RETRY_CNT: retry_cnt, IBV_QP_RNR_RETRY: rnr_retry
        }
        let is_valid = self.port(card, attr.port_num).is_some_and(|port| {
            let is_path = is_route(port, &attr.ah_attr) && attr.ah_attr.port_num == attr.port_num;
            (mask & IBV_QP_AV == 0 || is_path && (1..=port.mtu).contains(&attr.path_mtu))
                && attr.retry_cnt.max(attr.rnr_retry) < 8
                && attr.timeout.max(attr.min_rnr_timer) < 32
                && attr.dest_qp_num.max(attr.rq_psn).max(attr.sq_psn) < 1 << 24
                && attr.max_rd_atomic.max(attr.max_dest_rd_atomic) <= self.cards[card].model.max_rd_atom
                && attr.pkey_index == 0
        });
        if !is_valid {
            return self.complain(card, format!("invalid attributes: {attr:?}"));
        }
        if attr.qp_state == IBV_QPS_ERR {
            self.fail_pair(address);
        }
        let pair = self.pairs.get_mut(&address).unwrap();
        if attr.qp_state == IBV_QPS_RESET {
            (pair.freed, pair.pending) = (pair.posted, Default::default());
            self.receive_queues.get_mut(&address).unwrap().buffers.clear();
        }
        pair.attr = attr;
        self.run();
        0
    }
}

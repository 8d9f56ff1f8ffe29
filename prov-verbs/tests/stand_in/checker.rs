//! The public checker, with each mistake that some driver lets through or refuses without a word.

use prov_verbs::check::Transition;

use super::*;

/// The mask of a reliable pair's step to `state`.
pub fn required(state: u32) -> u32 {
    IBV_QP_STATE
        | match state {
            IBV_QPS_INIT => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            IBV_QPS_RTR => {
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER
            }
            _ => IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
        }
}

fn port() -> Port {
    let _card = Card::install(Model::new("roce0", [PortModel::ethernet()]));
    provider(Config::default()).ports().unwrap().remove(0)
}

/// With every value at its limit.
fn step(port: &Port, qp_state: u32, mask: u32, change: impl FnOnce(&mut ibv_qp_attr)) -> Result<()> {
    let grh =
        ibv_global_route { dgid: ibv_gid { raw: port.gids[3].value.octets() }, sgid_index: 3, ..Default::default() };
    let mut attr = ibv_qp_attr { qp_state, port_num: 1, path_mtu: 3, ..Default::default() };
    attr.ah_attr = ibv_ah_attr { grh, is_global: 1, port_num: 1, ..Default::default() };
    (attr.retry_cnt, attr.rnr_retry, attr.timeout, attr.min_rnr_timer) = (7, 7, 31, 31);
    (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (16, 16);
    [attr.rq_psn, attr.sq_psn, attr.dest_qp_num] = [0xff_ffff; 3];
    change(&mut attr);
    Transition { port, qp_type: IBV_QPT_RC, from: qp_state - 1, attr: &attr, mask }.check()
}

#[test]
fn each_value_out_of_range_is_the_one_fault() {
    type Mistake = (u32, &'static str, fn(&mut ibv_qp_attr));
    let mistakes: [Mistake; 21] = [
        (IBV_QPS_INIT, "pkey_index", |attr| attr.pkey_index = 1),
        (IBV_QPS_INIT, "port_num", |attr| attr.port_num = 0),
        (IBV_QPS_INIT, "port_num", |attr| attr.port_num = 2),
        (IBV_QPS_RTR, "min_rnr_timer", |attr| attr.min_rnr_timer += 1),
        (IBV_QPS_RTR, "max_dest_rd_atomic", |attr| attr.max_dest_rd_atomic += 1),
        (IBV_QPS_RTR, "rq_psn", |attr| attr.rq_psn += 1),
        (IBV_QPS_RTR, "dest_qp_num", |attr| attr.dest_qp_num += 1),
        (IBV_QPS_RTR, "path_mtu", |attr| attr.path_mtu = 0),
        (IBV_QPS_RTR, "path_mtu", |attr| attr.path_mtu = 4),
        (IBV_QPS_RTR, "path_mtu", |attr| attr.path_mtu = 1024),
        (IBV_QPS_RTR, "ah_attr.is_global", |attr| attr.ah_attr.is_global = 0),
        (IBV_QPS_RTR, "ah_attr.port_num", |attr| attr.ah_attr.port_num = 0),
        (IBV_QPS_RTR, "ah_attr.sl", |attr| attr.ah_attr.sl = 16),
        (IBV_QPS_RTR, "ah_attr.grh.dgid", |attr| attr.ah_attr.grh.dgid = ibv_gid::default()),
        (IBV_QPS_RTR, "ah_attr.grh.sgid_index", |attr| attr.ah_attr.grh.sgid_index = 9),
        (IBV_QPS_RTR, "ah_attr.grh.sgid_index", |attr| attr.ah_attr.grh.sgid_index = 1),
        (IBV_QPS_RTS, "retry_cnt", |attr| attr.retry_cnt += 1),
        (IBV_QPS_RTS, "rnr_retry", |attr| attr.rnr_retry += 1),
        (IBV_QPS_RTS, "timeout", |attr| attr.timeout += 1),
        (IBV_QPS_RTS, "max_rd_atomic", |attr| attr.max_rd_atomic += 1),
        (IBV_QPS_RTS, "sq_psn", |attr| attr.sq_psn += 1),
    ];
    let port = port();
    for (state, field, mistake) in mistakes {
        step(&port, state, required(state), |_| {}).unwrap();
        let faults = step(&port, state, required(state), mistake).unwrap_err().into_faults();
        assert!(matches!(&faults[..], [fault] if fault.field.as_deref() == Some(field)), "{field}: {faults:?}");
    }
}

#[test]
fn each_missing_or_forbidden_bit_is_named() {
    let port = port();
    for (state, optional) in [
        (IBV_QPS_INIT, 0),
        (IBV_QPS_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_ALT_PATH),
        (
            IBV_QPS_RTS,
            IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE | IBV_QP_ALT_PATH,
        ),
    ] {
        for bit in (0..=20).map(|shift| 1 << shift) {
            let outcome = step(&port, state, required(state) ^ bit, |attr| attr.alt_port_num = 1);
            match (required(state) & bit, optional & bit) {
                (0, 0) => assert_says(outcome.unwrap_err(), &["attr_mask IBV_QP_", "is not valid here"]),
                (0, _) => outcome.unwrap(),
                _ => assert_says(outcome.unwrap_err(), &["attr_mask IBV_QP_", "is required"]),
            }
        }
    }
}

#[test]
fn a_skipped_state_is_named_and_every_fault_is_listed() {
    let port = port();
    let skip = step(&port, IBV_QPS_INIT, required(IBV_QPS_RTS), |attr| attr.qp_state = IBV_QPS_RTS);
    assert_says(skip.unwrap_err(), &["qp_state RTS cannot follow RESET"]);
    let mask = required(IBV_QPS_RTS) & !IBV_QP_SQ_PSN;
    let several = step(&port, IBV_QPS_RTS, mask, |attr| (attr.retry_cnt, attr.timeout) = (20, 40));
    assert_says(several.unwrap_err(), &["3 faults", "IBV_QP_SQ_PSN is required", "timeout 40", "retry_cnt 20"]);
}

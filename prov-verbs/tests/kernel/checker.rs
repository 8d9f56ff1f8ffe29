//! The checker beside the kernel's own judgement.

use std::ptr::null_mut;

use prov_verbs::check;
use prov_verbs::sys::*;

use super::*;

const STEPS: [(u32, u32); 3] = [
    (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
    (
        IBV_QPS_RTR,
        IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER,
    ),
    (IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
];

/// A reliable pair that is led to itself.
struct Pair {
    table: &'static VerbsTable,
    qp: *mut ibv_qp,
    attr: ibv_qp_attr,
}

impl Pair {
    fn new() -> Self {
        let (table, port) = (VerbsTable::system().unwrap(), Verbs::default().ports().unwrap().remove(0));
        let cap = ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        // SAFETY: each call gets what the one before it has made, and nothing is destroyed.
        let qp = unsafe {
            let context = (table.ibv_open_device)(*(table.ibv_get_device_list)(&mut 0));
            let cq = (table.ibv_create_cq)(context, 1, null_mut(), null_mut(), 0);
            let mut init =
                ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
            (table.ibv_create_qp)((table.ibv_alloc_pd)(context), &mut init)
        };
        let gid = port.best_gid().unwrap();
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: gid.value.octets() },
            sgid_index: gid.index as u8,
            ..Default::default()
        };
        let ah_attr = ibv_ah_attr { grh, is_global: 1, port_num: 1, ..Default::default() };
        Self { table, qp, attr: ibv_qp_attr { port_num: 1, path_mtu: 3, ah_attr, cap, ..Default::default() } }
    }

    /// What the checker and then the bare kernel say to one of the steps, after `change`.
    fn verdicts(&self, step: usize, flipped: u32, change: fn(&mut ibv_qp_attr)) -> (Result<()>, i32) {
        let prepare = || {
            for (qp_state, mask) in [(IBV_QPS_RESET, 0)].into_iter().chain(STEPS).take(step + 1) {
                // SAFETY: the pair is live.
                unsafe {
                    check::modify_qp(self.table, self.qp, &ibv_qp_attr { qp_state, ..self.attr }, mask | IBV_QP_STATE)
                }
                .unwrap();
            }
            let mut attr = ibv_qp_attr { qp_state: STEPS[step].0, cur_qp_state: step as u32, ..self.attr };
            change(&mut attr);
            attr
        };
        let mask = (STEPS[step].1 | IBV_QP_STATE) ^ flipped;
        // SAFETY: as above.
        unsafe {
            (
                check::modify_qp(self.table, self.qp, &prepare(), mask),
                (self.table.ibv_modify_qp)(self.qp, &mut prepare(), mask as i32),
            )
        }
    }
}

#[test]
fn it_explains_what_the_kernel_refuses_and_what_it_lets_through() {
    run_test(|| {
        let pair = Pair::new();
        for (step, bit) in (0..3).flat_map(|step| (1..=20).map(move |shift| (step, 1 << shift))) {
            let (ours, errno) = pair.verdicts(step, bit, |_| {});
            assert_eq!(ours.is_ok(), errno == 0, "bit {bit:#x} of step {step}: {ours:?}");
            assert!(
                ours.err().is_none_or(|error| error.faults()[0].field.is_some()),
                "only the kernel saw bit {bit:#x} of step {step}"
            );
        }

        let (ours, errno) = pair.verdicts(2, 0, |attr| attr.retry_cnt = 20);
        assert_says(ours.unwrap_err(), &["rxe0 port 1, RTR to RTS", "retry_cnt 20", "0 to 7"]);
        assert_eq!(errno, 0);
        let (ours, errno) = pair.verdicts(1, 0, |attr| (attr.ah_attr.is_global, attr.ah_attr.dlid) = (0, 7));
        assert_says(ours.unwrap_err(), &["by LID, and rxe0 port 1 is Ethernet", "(::ffff:192.0.2.1, RoCE v2)"]);
        assert_eq!(errno, libc::EINVAL);
        let (ours, errno) = pair.verdicts(1, 0, |attr| attr.ah_attr.grh.dgid.raw[15] = 9);
        assert_says(
            ours.unwrap_err(),
            &[
                "the driver refused",
                "INIT to RTR",
                "dgid ::ffff:192.0.2.9",
                "path_mtu IBV_MTU_1024",
                "is a live address",
            ],
        );
        assert_ne!(errno, 0);
    });
}

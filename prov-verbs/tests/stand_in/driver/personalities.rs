//! What each vendor's driver does differently, from rdma-core and Linux.
//!
//! Where the firmware decides a limit, it is that of a common card.

use super::{Destruction, Excess, Model, PortModel};

pub type Personality = fn(&mut Model);

pub const ALL: [(&str, Personality); 6] =
    [("mlx5", mlx5), ("mlx4", mlx4), ("bnxt_re", bnxt_re), ("irdma", irdma), ("qedr", qedr), ("hfi1", hfi1)];

fn on_ethernet(model: &mut Model) {
    model.ports = vec![PortModel::ethernet()];
}

/// `mlx5_calc_sq_size` takes a quarter of the depth that the device states.
pub fn mlx5(model: &mut Model) {
    (model.max_qp_wr, model.max_srq_wr, model.max_cqe, model.max_sge) = (32_768, 32_767, 4_194_303, 30);
    (model.max_send_wr, model.max_inline, model.has_windows) = (8192, 828, true);
    model.entry_lens = [256, 32, 64];
}

/// Its kernel driver states no `max_mw`.
pub fn mlx4(model: &mut Model) {
    (model.max_qp_wr, model.max_srq_wr, model.max_cqe, model.max_sge) = (16_351, 16_383, 4_194_303, 30);
    (model.max_inline, model.entry_lens) = (900, [256, 32, 32]);
}

/// `bnxt_re_check_qp_limits` sets no errno, and `bnxt_re_poll_err_scqe` takes any failure for the whole pair's.
pub fn bnxt_re(model: &mut Model) {
    on_ethernet(model);
    (model.max_sge, model.max_inline, model.excess_inline) = (6, 96, Excess::RefusedInSilence);
    (model.max_rd_atom, model.has_global_atomics, model.entry_lens) = (126, true, [144, 128, 64]);
    (model.tells_of_last_receive, model.fails_whole_pair) = (false, true);
}

/// An E810 has no shared receive queues.
pub fn irdma(model: &mut Model) {
    on_ethernet(model);
    (model.max_qp_wr, model.max_srq_wr, model.max_cqe, model.max_sge) = (4063, 0, 1_048_574, 13);
    (model.max_inline, model.max_rd_atom, model.entry_lens) = (101, 127, [128, 32, 64]);
}

/// A real one has no datagrams either, without which the stand-in could not connect: see `absences.rs`.
pub fn qedr(model: &mut Model) {
    on_ethernet(model);
    (model.max_qp_wr, model.max_cqe, model.max_sge, model.max_rd_atom) = (32_767, 8_388_480, 4, 32);
    (model.entry_lens, model.lack_for_completions) = ([288, 80, 32], libc::EINVAL);
    (model.tells_of_last_receive, model.destruction) = (false, Destruction::Dangles);
}

/// Its queues are the kernel's, and `rvt_create_qp` answers any inline size with 0.
pub fn hfi1(model: &mut Model) {
    (model.max_qp_wr, model.max_srq_wr, model.max_cqe, model.max_sge) = (16_383, 131_071, 3_145_727, 96);
    (model.max_inline, model.excess_inline, model.has_global_atomics) = (0, Excess::Lowered, true);
    (model.entry_lens, model.destruction) = ([0; 3], Destruction::Keeps);
}

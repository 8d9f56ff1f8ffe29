//! The check for a queue pair that another program has made.

use fabric_core::Result;

use super::Transition;
use crate::device::query_ports;
use crate::sys::*;

/// `ibv_modify_qp` from `table`, which first checks, and explains a refusal.
///
/// The pointers are those of any binding of libibverbs, cast. The port is asked afresh each time.
///
/// # Safety
///
/// As for `ibv_modify_qp`: `qp` is a live queue pair of that library.
pub unsafe fn modify_qp(table: &VerbsTable, qp: *mut ibv_qp, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
    // SAFETY: the caller vouches for the queue pair.
    let ibv_qp { context, qp_type, state, .. } = unsafe { *qp };
    let (mut now, mut created) = (ibv_qp_attr { qp_state: state, ..Default::default() }, ibv_qp_init_attr::default());
    // SAFETY: as above. If it fails, the library's own note of the state stands.
    unsafe { (table.ibv_query_qp)(qp, &mut now, (IBV_QP_STATE | IBV_QP_PORT) as i32, &mut created) };
    // SAFETY: a live queue pair's context is open.
    let ports = unsafe { query_ports(table, context) }?;
    let number = if mask & IBV_QP_PORT != 0 { attr.port_num } else { now.port_num };
    let port = ports.iter().find(|port| port.number == number).unwrap_or(&ports[0]);
    let transition = Transition { port, qp_type, from: now.qp_state, attr, mask };
    transition.check()?;
    // SAFETY: as above.
    match unsafe { (table.ibv_modify_qp)(qp, &mut { *attr }, mask as i32) } {
        0 => Ok(()),
        errno => Err(transition.refused(crate::device::errno_of(errno))),
    }
}

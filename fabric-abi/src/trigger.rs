//! Operations that start when a counter reaches a threshold.

use std::ffi::{c_int, c_uint, c_void};

use crate::{
    fi_context2, fi_msg, fi_msg_atomic, fi_msg_compare, fi_msg_fetch, fi_msg_rma, fi_msg_tagged, fid_cntr, fid_ep,
};

c_items! {
    /// A value of `fi_triggered_context::event_type`.
    const c_uint {
        FI_TRIGGER_THRESHOLD = 0,
        FI_TRIGGER_XPU = 1,
    }

    /// A value of `fi_deferred_work::op_type`.
    const c_uint {
        FI_OP_RECV = 0,
        FI_OP_SEND = 1,
        FI_OP_TRECV = 2,
        FI_OP_TSEND = 3,
        FI_OP_READ = 4,
        FI_OP_WRITE = 5,
        FI_OP_ATOMIC = 6,
        FI_OP_FETCH_ATOMIC = 7,
        FI_OP_COMPARE_ATOMIC = 8,
        FI_OP_CNTR_SET = 9,
        FI_OP_CNTR_ADD = 10,
    }

    /// The context of an operation posted with `FI_TRIGGER`: `fi_trigger(3)`.
    struct fi_triggered_context {
        event_type: c_uint,
        trigger: Trigger<3>,
    }

    /// The same under the mode `FI_CONTEXT2`.
    struct fi_triggered_context2 {
        event_type: c_uint,
        trigger: Trigger<7>,
    }

    /// The condition of `FI_TRIGGER_THRESHOLD`.
    struct fi_trigger_threshold {
        cntr: *mut fid_cntr,
        threshold: usize,
    }

    /// The condition of `FI_TRIGGER_XPU`.
    struct fi_trigger_xpu {
        count: c_int,
        iface: c_uint,
        device: u64,
        var: *mut fi_trigger_var,
    }

    /// A variable that a device writes to start an operation.
    struct fi_trigger_var {
        datatype: c_uint,
        count: c_int,
        addr: *mut c_void,
        value: u64,
    }

    /// The argument of `FI_QUEUE_WORK`. `op_type` says which `fi_op_*` `op` points to.
    struct fi_deferred_work {
        context: fi_context2,
        threshold: u64,
        triggering_cntr: *mut fid_cntr,
        completion_cntr: *mut fid_cntr,
        op_type: c_uint,
        op: *mut c_void,
    }

    /// A deferred send or receive.
    struct fi_op_msg {
        ep: *mut fid_ep,
        msg: fi_msg,
        flags: u64,
    }

    /// A deferred tagged send or receive.
    struct fi_op_tagged {
        ep: *mut fid_ep,
        msg: fi_msg_tagged,
        flags: u64,
    }

    /// A deferred read or write.
    struct fi_op_rma {
        ep: *mut fid_ep,
        msg: fi_msg_rma,
        flags: u64,
    }

    /// A deferred atomic update.
    struct fi_op_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        flags: u64,
    }

    /// A deferred atomic update that returns the old values.
    struct fi_op_fetch_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        flags: u64,
    }

    /// A deferred conditional update.
    struct fi_op_compare_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        compare: fi_msg_compare,
        flags: u64,
    }

    /// A deferred change to a counter.
    struct fi_op_cntr {
        cntr: *mut fid_cntr,
        value: u64,
    }
}

/// The union in a triggered context, padded to `WORDS` pointers. `event_type` names its member.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Trigger<const WORDS: usize> {
    /// For `FI_TRIGGER_THRESHOLD`.
    pub threshold: fi_trigger_threshold,
    /// For `FI_TRIGGER_XPU`.
    pub xpu: fi_trigger_xpu,
    /// The provider's scratch space.
    pub internal: [*mut c_void; WORDS],
}

impl<const WORDS: usize> Default for Trigger<WORDS> {
    fn default() -> Self {
        Self { internal: [std::ptr::null_mut(); WORDS] }
    }
}

impl<const WORDS: usize> std::fmt::Debug for Trigger<WORDS> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trigger").finish_non_exhaustive()
    }
}

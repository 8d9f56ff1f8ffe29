//! `fid_domain`.

use std::ffi::{c_int, c_uint, c_void};

use fabric_abi::{
    FI_CANCEL_WORK, FI_CLASS_DOMAIN, FI_FLUSH_WORK, FI_MAP_RAW_MR, FI_QUEUE_WORK, FI_UNMAP_KEY, fi_atomic_attr,
    fi_ops_domain, fid, fid_domain,
};
use fabric_core::{AtomicClass, AtomicFlags, AtomicOp, Datatype, Domain, ErrorKind, Fault, Result};

use crate::boundary::{call, probe};
use crate::endpoint::{contexts, triggered};
use crate::event_queue::Events;
use crate::handle::{Handle, Object};
use crate::{address_vector, arguments, completion_queue, counter, endpoint, region};

impl Object for Domain {
    type Public = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;
    const NAME: &'static str = "a domain";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }

    /// A domain has no events of its own, so its default queue stays empty.
    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: the caller vouches for it.
        let checked = unsafe { Handle::<Events>::checked("fid", other) }
            .and_then(|_| arguments::unused_flags("fi_domain_bind", flags));
        checked.map_err(|error| error.during("fi_domain_bind", self))
    }

    fn provider_ops(&self, name: &str) -> Option<*mut c_void> {
        crate::gni::table(self, name)
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        match command {
            // SAFETY: that is what this command takes.
            FI_MAP_RAW_MR => Some(call("fi_mr_map_raw", || unsafe { region::map_raw(argument.cast()) })),
            // Mapping a key keeps nothing.
            FI_UNMAP_KEY => Some(0),
            FI_QUEUE_WORK | FI_CANCEL_WORK | FI_FLUSH_WORK => {
                // SAFETY: each takes deferred work, or null to flush it all.
                Some(unsafe { triggered::control_work(self, command, argument.cast()) })
            }
            _ => None,
        }
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(address_vector::open),
    cq_open: Some(completion_queue::open),
    endpoint: Some(endpoint::open),
    scalable_ep: Some(contexts::open_scalable),
    cntr_open: Some(counter::open),
    poll_open: Some(crate::sets::open_poll),
    stx_ctx: Some(contexts::open_shared_transmit),
    srx_ctx: Some(contexts::open_shared_receive),
    query_atomic: Some(query_atomic),
    query_collective: absent!(probe, "fi_query_collective", "collectives", A B C D),
    endpoint2: Some(endpoint::open_with_flags),
    xpu_ctx: absent!(probe, "fi_xpu_ctx", "objects for an accelerator (FI_XPU)", A B C D),
};

pub(crate) fn wrap(domain: Domain, context: *mut c_void) -> *mut fid_domain {
    let (ops, mr) = ((&raw const OPS).cast_mut(), (&raw const region::OPS).cast_mut());
    Handle::publish(domain, context, |fid| fid_domain { fid, ops, mr })
}

unsafe extern "C" fn query_atomic(
    this: *mut fid_domain,
    datatype: c_uint,
    op: c_uint,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    // SAFETY: the pointers are as fi_atomic(3) describes them.
    probe("fi_query_atomic", || unsafe {
        let either = AtomicFlags::FETCH_ATOMIC | AtomicFlags::COMPARE_ATOMIC;
        let class = match arguments::known_flags("fi_query_atomic", flags, either, AtomicFlags::TAGGED)? {
            AtomicFlags::FETCH_ATOMIC => AtomicClass::Fetch,
            AtomicFlags::COMPARE_ATOMIC => AtomicClass::Compare,
            none if none.is_empty() => AtomicClass::Update,
            both => {
                return Err(Fault::flags(ErrorKind::BadFlags, "flags", both, "exclude each other")
                    .accepted("either")
                    .into());
            }
        };
        let count = Handle::<Domain>::get(this).atomic_limit(class, Datatype(datatype), AtomicOp(op))?;
        if !out.is_null() {
            out.write(fi_atomic_attr { count, size: Datatype(datatype).size().unwrap_or(0) });
        }
        Ok(0)
    })
}

//! `fi_gni_ops_domain`: what `fi_open_ops` gives for `FI_GNI_DOMAIN_OPS_1`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use fabric_abi::fid;
use fabric_core::{Domain, Error, Result};
use prov_gni_sim::{DomainOps, Knob};

use crate::arguments;
use crate::boundary::{absent_feature, call};
use crate::handle::Handle;

const NAME: &str = "domain ops 1";

#[repr(C)]
struct Table {
    set_val: unsafe extern "C" fn(*mut fid, c_uint, *mut c_void) -> c_int,
    get_val: unsafe extern "C" fn(*mut fid, c_uint, *mut c_void) -> c_int,
    flush_cache: unsafe extern "C" fn(*mut fid) -> c_int,
}

static TABLE: Table = Table { set_val, get_val, flush_cache };

/// The table, if `name` is its name and `domain` is gni-sim's.
pub(crate) fn table(domain: &Domain, name: &str) -> Option<*mut c_void> {
    (name == NAME && domain.extension::<DomainOps>().is_some()).then(|| (&raw const TABLE).cast_mut().cast())
}

/// # Safety
///
/// `this` is null or an open object.
unsafe fn operate(name: &'static str, this: *mut fid, work: impl FnOnce(&DomainOps) -> Result<()>) -> c_int {
    call(name, || {
        // SAFETY: the caller vouches for it.
        let domain = unsafe { Handle::<Domain>::checked("fid", this) }?;
        let ops = domain.extension().ok_or_else(|| absent_feature("gni operations for this provider"));
        ops.and_then(work).map(|()| 0).map_err(|error: Error| error.during(name, domain))
    })
}

unsafe extern "C" fn set_val(this: *mut fid, code: c_uint, value: *mut c_void) -> c_int {
    // SAFETY: the value is what fi_gni(7) says for the code: a string's pointer, or 32 bits.
    unsafe {
        operate("set_val", this, |ops| {
            let value = arguments::output("val", value)?;
            if code != Knob::CACHE_POLICY_CODE {
                return ops.set(Knob::from_code(code)?, value.cast().read());
            }
            let text = arguments::present("*val", value.cast::<*const c_char>().read())?;
            ops.set_cache_policy(arguments::lossy(text).unwrap_or_default().parse()?)
        })
    }
}

unsafe extern "C" fn get_val(this: *mut fid, code: c_uint, value: *mut c_void) -> c_int {
    // SAFETY: as for `set_val`.
    unsafe {
        operate("get_val", this, |ops| {
            let value = arguments::output("val", value)?;
            match code {
                Knob::CACHE_POLICY_CODE => value.cast().write(ops.cache_policy().name().as_ptr()),
                _ => value.cast().write(ops.get(Knob::from_code(code)?)),
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn flush_cache(this: *mut fid) -> c_int {
    let flush = |ops: &DomainOps| {
        ops.flush_cache();
        Ok(())
    };
    // SAFETY: it is an open object, as fi_gni(7) says.
    unsafe { operate("flush_cache", this, flush) }
}

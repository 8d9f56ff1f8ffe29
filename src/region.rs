//! `fid_mr`, and the domain's calls that make one.

use std::ffi::{c_int, c_void};

use fabric_abi::{
    FI_CLASS_MR, FI_ENABLE, FI_GET_RAW_MR, FI_HMEM_SYSTEM, FI_REFRESH, fi_mr_attr, fi_mr_map_raw, fi_mr_modify,
    fi_mr_raw_attr, fi_ops_mr, fid, fid_mr, info, iovec, mr_attr_size,
};
use fabric_core::{
    Access, BindFlags, Counter, Domain, ErrorKind, Fault, Faults, FlagSet, MrFlags, Region, RegionAttr, Result,
};

use crate::arguments;
use crate::boundary::{call, probe};
use crate::endpoint::Portal;
use crate::handle::{Handle, Object, wrong_class};

impl Object for Region {
    type Public = fid_mr;
    const CLASS: usize = FI_CLASS_MR;
    const NAME: &'static str = "a memory region";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        let flags = BindFlags::from_raw(flags);
        // SAFETY: the caller vouches for it.
        unsafe {
            (Handle::<Counter>::downcast(other).map(|counter| self.bind_counter(counter, flags)))
                .or_else(|| Handle::<Portal>::downcast(other).map(|portal| self.bind_endpoint(&portal.inner, flags)))
                .unwrap_or_else(|| Err(wrong_class("fid", other, "a counter or an endpoint")))
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        Some(match command {
            FI_ENABLE => call("fi_mr_enable", || self.enable().map(|()| 0)),
            // No provider needs FI_MR_MMU_NOTIFY, so there is nothing to refresh.
            FI_REFRESH => call("fi_mr_refresh", || {
                // SAFETY: the command takes this struct, whose first field every version has.
                arguments::unused_flags("fi_mr_refresh", unsafe {
                    (*arguments::present("arg", argument.cast::<fi_mr_modify>())?).flags
                })
                .map(|()| 0)
            }),
            // SAFETY: the command takes this struct, with the pointers that fi_mr(3) describes.
            FI_GET_RAW_MR => probe("fi_mr_raw_attr", || unsafe {
                let attr = arguments::required("arg", argument.cast::<fi_mr_raw_attr>())?;
                arguments::unused_flags("fi_mr_raw_attr", attr.flags)?;
                let key = self.key().to_le_bytes();
                arguments::check_room(
                    "key_size",
                    arguments::write_sized(&key, attr.raw_key.cast(), attr.key_size)?,
                    key.len(),
                )?;
                arguments::output("base_addr", attr.base_addr)?.write(self.base());
                Ok(0)
            }),
            _ => return None,
        })
    }
}

/// # Safety
///
/// `map` is null or as fi_mr(3) describes it.
pub(crate) unsafe fn map_raw(map: *const fi_mr_map_raw) -> Result<usize> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let map = arguments::required("arg", map)?;
        arguments::unused_flags("fi_mr_map_raw", map.flags)?;
        if map.key_size != size_of::<u64>() {
            return Err(Fault::value(ErrorKind::Invalid, "key_size", map.key_size, "is not a key's")
                .accepted(size_of::<u64>())
                .into());
        }
        let key = arguments::present("raw_key", map.raw_key)?.cast::<[u8; 8]>().read();
        arguments::output("key", map.key)?.write(u64::from_le_bytes(key));
    }
    Ok(0)
}

pub(crate) static OPS: fi_ops_mr =
    fi_ops_mr { size: size_of::<fi_ops_mr>(), reg: Some(reg), regv: Some(regv), regattr: Some(regattr) };

unsafe extern "C" fn reg(
    domain: *mut fid,
    buf: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let only = arguments::single(buf, len);
    let attr = fi_mr_attr { mr_iov: &only, iov_count: 1, access, offset, requested_key, context, ..Default::default() };
    // SAFETY: the pointers are as fi_mr(3) describes them.
    call("fi_mr_reg", || unsafe { register(Handle::checked("domain", domain)?, &attr, flags, out) })
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() };
    // SAFETY: the pointers are as fi_mr(3) describes them.
    call("fi_mr_regv", || unsafe { register(Handle::checked("domain", domain)?, &attr, flags, out) })
}

unsafe extern "C" fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
    // SAFETY: the struct has at least the fields of the API version that the program asked for.
    call("fi_mr_regattr", || unsafe {
        let domain = Handle::<Domain>::checked("domain", domain)?;
        let attr =
            info::read_prefix(arguments::present("attr", attr)?, mr_attr_size(domain.fabric().attr().api_version.0));
        register(domain, &attr, flags, out)
    })
}

/// # Safety
///
/// The pointers are as fi_mr(3) describes them, which includes that the memory outlives the region.
unsafe fn register(domain: &Domain, attr: &fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> Result<usize> {
    let mut faults = Faults::new();
    if attr.iface != FI_HMEM_SYSTEM {
        let iface = crate::text::hmem_name(attr.iface);
        faults.add(
            Fault::value(ErrorKind::NotImplemented, "iface", iface, "is device memory").accepted("FI_HMEM_SYSTEM"),
        );
    }
    if !attr.base_mr.is_null() {
        faults.add(
            Fault::value(ErrorKind::NotImplemented, "base_mr", format!("{:p}", attr.base_mr), "is not supported")
                .accepted("NULL"),
        );
    }
    let own_key = &domain.info().domain.auth_key;
    // SAFETY: the caller vouches for the key, and its length has been compared first.
    let is_own_key = || unsafe { std::slice::from_raw_parts(attr.auth_key, own_key.len()) } == own_key;
    if attr.auth_key_size > 0 && (attr.auth_key_size != own_key.len() || attr.auth_key.is_null() || !is_own_key()) {
        let fault =
            Fault::value(ErrorKind::Invalid, "auth_key_size", attr.auth_key_size, "gives the region a key of its own");
        faults.add(fault.accepted("0, or the domain's auth_key"));
    }
    let out = faults.absorb(arguments::output("mr", out));
    // SAFETY: the caller vouches for the list, and `IoVec` is laid out as `iovec`.
    let segments = faults.absorb(unsafe { arguments::list("iov", attr.mr_iov.cast(), attr.iov_count) });
    faults.into_result().map_err(|error| error.during("fi_mr_reg", domain))?;

    let (access, flags) = (Access::from_raw(attr.access), MrFlags::from_raw(flags));
    let wanted = RegionAttr {
        segments: segments.unwrap_or_default(),
        access,
        offset: attr.offset,
        requested_key: attr.requested_key,
        flags,
        ..RegionAttr::default()
    };
    // SAFETY: the caller vouches for the memory and for the place of the result.
    unsafe {
        let region = domain.register(&wanted)?;
        let (mem_desc, key) = (std::ptr::with_exposed_provenance_mut(region.descriptor().0), region.key());
        let public = Handle::publish(region, attr.context, |fid| fid_mr { fid, mem_desc, key });
        out.iter().for_each(|out| out.write(public));
    }
    Ok(0)
}

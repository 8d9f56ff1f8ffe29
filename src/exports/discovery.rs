//! From `fi_getinfo` to an open fabric.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use fabric_abi::{Abi, fi_fabric_attr, fi_info, fid, fid_fabric, info};
use fabric_core::{Domain, ErrorKind, Fabric, FabricAttr, Fault, FlagSet, Info, InfoFlags, Query, Result, Version};

use crate::arguments::{self, no_flags};
use crate::boundary::{absent_feature, call, probe};
use crate::handle::Handle;
use crate::listener::{Origin, origin};

const fn abi(minor: u8) -> Abi {
    match minor {
        0 => Abi::V1_0,
        1 => Abi::V1_1,
        2 => Abi::V1_2,
        3 => Abi::V1_3,
        7 => Abi::V1_7,
        8 => Abi::V1_8,
        _ => Abi::V1_9,
    }
}

pub(super) extern "C" fn version() -> u32 {
    Version::CURRENT.0
}

pub(super) unsafe extern "C" fn getinfo<const MINOR: u8>(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    c_hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the pointers are as fi_getinfo(3) describes them, in the ABI of this symbol version.
    probe("fi_getinfo", || unsafe {
        let out = arguments::output("info", out)?;
        out.write(ptr::null_mut());
        let (node, service) = (info::read_name("node", node)?, info::read_name("service", service)?);
        let opened = Opened::read(c_hints, abi(MINOR));
        let mut hints = (!c_hints.is_null()).then(|| info::read(c_hints, abi(MINOR))).transpose()?;
        hints.iter_mut().try_for_each(|hints| opened.narrow(hints))?;
        let (node, service, flags) = (node.as_deref(), service.as_deref(), InfoFlags::from_raw(flags));
        let mut answers = crate::providers::registry()?.discover(&Query {
            version: Version(version),
            node,
            service,
            flags,
            hints: hints.as_ref(),
            ..Query::default()
        })?;
        fabric_core::nic::hide_lesser_cards(&mut answers);

        let mut list = ptr::null_mut();
        for answer in answers.iter().rev() {
            let Some(entry) = info::allocate(answer).as_mut() else {
                info::free(list);
                return Err(Fault::new(ErrorKind::NoMemory, "there is no memory for the answers").into());
            };
            (entry.next, entry.handle) = (list, opened.handle);
            ((*entry.fabric_attr).fabric, (*entry.domain_attr).domain) = (opened.fabric, opened.domain);
            list = entry;
        }
        out.write(list);
        Ok(0)
    })
}

/// The open objects that hints refer to. Answers must be about them, and refer to them too.
struct Opened {
    fabric: *mut fid_fabric,
    domain: *mut fabric_abi::fid_domain,
    handle: *mut fid,
}

impl Opened {
    /// # Safety
    ///
    /// `hints` is null or valid in `abi`.
    unsafe fn read(hints: *const fi_info, abi: Abi) -> Self {
        // SAFETY: the caller vouches for the struct, and each pointer is its attributes' first field.
        unsafe {
            let hints: fi_info = info::read_prefix(hints, abi.info);
            let fabric = info::read_prefix(hints.fabric_attr, size_of::<usize>()).fabric;
            Self {
                fabric,
                domain: info::read_prefix(hints.domain_attr, size_of::<usize>()).domain,
                handle: hints.handle,
            }
        }
    }

    /// # Safety
    ///
    /// The objects are still open.
    unsafe fn narrow(&self, hints: &mut Info) -> Result<()> {
        let mut adopt = |attr: &FabricAttr| hints.fabric = attr.clone();
        // SAFETY: the caller vouches for them.
        unsafe {
            if !self.fabric.is_null() {
                adopt(Handle::<Fabric>::checked("fabric_attr.fabric", self.fabric.cast())?.attr());
            }
            if !self.domain.is_null() {
                let domain = Handle::<Domain>::checked("domain_attr.domain", self.domain.cast())?;
                adopt(&domain.info().fabric);
                hints.domain.name.clone_from(&domain.info().domain.name);
            }
        }
        if let (None, Ok(Origin::Listener(listener))) = (&hints.source, origin(self.handle)) {
            hints.source = listener.address().ok();
        }
        Ok(())
    }
}

pub(super) unsafe extern "C" fn dupinfo<const MINOR: u8>(original: *const fi_info) -> *mut fi_info {
    // SAFETY: it is null or valid in the ABI of this symbol version.
    unsafe { info::duplicate(original, abi(MINOR)) }
}

pub(super) unsafe extern "C" fn freeinfo(list: *mut fi_info) {
    // SAFETY: every version of `getinfo` and `dupinfo` allocates today's structs.
    unsafe { info::free(list) }
}

pub(super) unsafe extern "C" fn fabric_1_0(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_fabric(3) describes them.
    call("fi_fabric", || unsafe { open_fabric(attr, Abi::V1_0, out, context) })
}

pub(super) unsafe extern "C" fn fabric(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_fabric(3) describes them.
    call("fi_fabric", || unsafe { open_fabric(attr, Abi::V1_9, out, context) })
}

pub(super) unsafe extern "C" fn fabric2(
    info: *mut fi_info,
    out: *mut *mut fid_fabric,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_fabric(3) describes them.
    call("fi_fabric2", || unsafe {
        arguments::unused_flags("fi_fabric2", flags)?;
        open_fabric((*arguments::present("info", info)?).fabric_attr, Abi::V1_9, out, context)
    })
}

unsafe fn open_fabric(
    attr: *const fi_fabric_attr,
    abi: Abi,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> Result<usize> {
    // SAFETY: the callers vouch for the pointers.
    unsafe {
        let out = arguments::output("fabric", out)?;
        let mut attr = info::read_fabric_attr(arguments::present("attr", attr)?, abi)?;
        if attr.api_version.0 == 0 {
            attr.api_version = Version::new(1, 4);
        }
        out.write(crate::fabric::wrap(crate::providers::registry()?.open_fabric(&attr)?, context));
    }
    Ok(0)
}

pub(super) unsafe extern "C" fn open(
    _version: u32,
    name: *const c_char,
    _attr: *mut c_void,
    _attr_len: usize,
    flags: u64,
    out: *mut *mut fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_provider(3) describes them.
    probe("fi_open", || unsafe {
        let name = info::read_name("name", name)?.unwrap_or_default();
        if name != "logging" {
            return Err(absent_feature(format_args!("library object \"{name}\"")));
        }
        no_flags(flags)?;
        arguments::output("fid", out)?.write(super::imported_log::open(context)?);
        Ok(0)
    })
}

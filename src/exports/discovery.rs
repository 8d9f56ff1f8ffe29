//! From `fi_getinfo` to an open fabric.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use fabric_abi::info::Hints;
use fabric_abi::{Abi, fi_fabric_attr, fi_info, fid, fid_fabric, info};
use fabric_core::{
    Domain, Error, ErrorKind, Fabric, FabricAttr, Fault, FlagSet, Info, InfoFlags, Query, Registry, Result, Version,
};
use rfabric::upstream::{Plan, Request, loaded, owner};

use crate::arguments::{self, no_flags};
use crate::boundary::{absent_feature, call, probe};
use crate::handle::{Handle, is_ours};
use crate::listener::{Origin, origin};
use crate::stack::with_a_threads_room;
use crate::upstream::Search;

/// One entry at today's size, which is not yet the program's.
pub(crate) struct Answer(NonNull<fi_info>);

impl Answer {
    /// # Safety
    ///
    /// `entry` is new from [`info::allocate`] or [`info::duplicate`].
    pub(crate) unsafe fn new(entry: *mut fi_info) -> Result<Self> {
        let no_memory = || Fault::new(ErrorKind::NoMemory, "there is no memory for the answers");
        Ok(Self(NonNull::new(entry).ok_or_else(no_memory)?))
    }

    pub(crate) fn as_ptr(&self) -> *mut fi_info {
        self.0.as_ptr()
    }

    /// Gives it up, as the head of a list.
    fn before(self, rest: *mut fi_info) -> *mut fi_info {
        let entry = std::mem::ManuallyDrop::new(self).as_ptr();
        // SAFETY: the entry is ours.
        unsafe { (*entry).next = rest };
        entry
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        // SAFETY: the entry is ours, and in no list.
        unsafe { info::free(self.as_ptr()) }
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
        let (registry, abi) = (crate::providers::registry()?, Abi::of_symbol_version(MINOR));
        let hints = Hints::read(c_hints, abi);
        let search = Search {
            version: Version(version),
            node,
            service,
            flags,
            hints: (!c_hints.is_null()).then_some(hints),
            best: None.into(),
        };
        let (opened, names) = (Opened::of(&hints), info::read_name("fabric_attr.prov_name", hints.fabric.prov_name));
        let mut request = Request {
            names: names.as_ref().ok().and_then(Option::as_deref),
            version: Version(hints.fabric.prov_version),
            ..Request::default()
        };
        // Upstream's answers point unasked to whichever fabric and domain are open, and it lets them outlast those.
        if !request.copies_their_answer() {
            request.has_foreign_object = opened.is_foreign();
        }
        let plan = Plan::new(&registry, request);
        let ours = || {
            let faults = hints.beyond(Abi::V1_9, "is for transfers that an accelerator starts, which rfabric lacks");
            if !faults.is_empty() {
                return Err(Error::with_faults(ErrorKind::NoData, faults));
            }
            let mut hints = (!c_hints.is_null()).then(|| info::read(c_hints, abi)).transpose()?;
            hints.iter_mut().try_for_each(|hints| opened.narrow(hints))?;
            own_answers(&registry, &search, hints.as_ref(), &opened, !plan.devices().is_empty())
        };
        let answers = match plan.wanted() {
            [] => ours(),
            _ => with_a_threads_room(|| plan.search(ours, |library, name| search.ask(library, name))),
        }?;
        out.write(answers.into_iter().rfold(ptr::null_mut(), |rest, answer| answer.before(rest)));
        Ok(0)
    })
}

/// # Safety
///
/// The search's node and service are null or strings.
unsafe fn own_answers(
    registry: &Registry,
    search: &Search,
    hints: Option<&Info>,
    opened: &Opened,
    has_device: bool,
) -> Result<Vec<Answer>> {
    // SAFETY: the caller vouches for them.
    let (node, service) =
        unsafe { (info::read_name("node", search.node)?, info::read_name("service", search.service)?) };
    let (node, service, flags) = (node.as_deref(), service.as_deref(), InfoFlags::from_raw(search.flags));
    let query = Query { version: search.version, node, service, flags, hints, ..Query::default() };
    let mut answers = registry.discover_own(&query)?;
    fabric_core::nic::hide_lesser_cards(&mut answers);
    if let Some(device) = search.best.get().filter(|_| has_device && hints.is_none()) {
        answers.iter_mut().for_each(|answer| device.limit(answer));
    }
    // SAFETY: each entry is new, and has all of its attributes.
    let write = |answer| unsafe {
        let answer = Answer::new(info::allocate(answer))?;
        let entry = &mut *answer.as_ptr();
        (entry.handle, (*entry.fabric_attr).fabric, (*entry.domain_attr).domain) =
            (opened.handle, opened.fabric, opened.domain);
        Ok(answer)
    };
    answers.iter().map(write).collect()
}

/// The open objects that hints refer to. Answers must be about them, and refer to them too.
struct Opened {
    fabric: *mut fid_fabric,
    domain: *mut fabric_abi::fid_domain,
    handle: *mut fid,
}

impl Opened {
    fn of(hints: &Hints) -> Self {
        Self { fabric: hints.fabric.fabric, domain: hints.domain.domain, handle: hints.info.handle }
    }

    /// Whether they are another libfabric's, if there are any.
    ///
    /// # Safety
    ///
    /// The fabric and the domain are still open. The handle need not be.
    unsafe fn is_foreign(&self) -> Option<bool> {
        let object = [self.domain.cast::<fid>(), self.fabric.cast()].into_iter().find(|object| !object.is_null());
        // SAFETY: the caller vouches for it.
        let is_foreign = object.map(|object| loaded().is_some() && !unsafe { is_ours(object) });
        is_foreign.or_else(|| origin(self.handle).is_ok().then_some(false))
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
    unsafe { info::duplicate(original, Abi::of_symbol_version(MINOR)) }
}

pub(super) unsafe extern "C" fn freeinfo(list: *mut fi_info) {
    // SAFETY: every version of `getinfo` and `dupinfo` allocates today's structs, and no other libfabric has less than 1.17's.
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
        let (registry, given) = (crate::providers::registry()?, arguments::present("attr", attr)?);
        let mut attr = info::read_fabric_attr(given, abi)?;
        if attr.api_version.0 == 0 {
            attr.api_version = Version::new(1, 4);
        }
        out.write(match owner(&registry, &attr)? {
            None => crate::fabric::wrap(registry.open_fabric(&attr)?, context),
            Some(library) => {
                let given = fi_fabric_attr { api_version: attr.api_version.0, ..*given };
                crate::upstream::open_fabric(library, attr.prov_name.as_deref().unwrap_or_default(), given, context)?
            }
        });
    }
    Ok(0)
}

pub(super) unsafe extern "C" fn open(
    version: u32,
    c_name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    out: *mut *mut fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_provider(3) describes them.
    probe("fi_open", || unsafe {
        let name = info::read_name("name", c_name)?.unwrap_or_default();
        if name != "logging" {
            let passed_on = (name == "mr_cache")
                .then(|| crate::upstream::open(version, c_name, (attr, attr_len), flags, out, context));
            return passed_on
                .flatten()
                .unwrap_or_else(|| Err(absent_feature(format_args!("library object \"{name}\""))));
        }
        no_flags(flags)?;
        arguments::output("fid", out)?.write(super::imported_log::open(context)?);
        Ok(0)
    })
}

//! The functions that a library exports, and the `fi_info` that they exchange.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::mem::transmute;
use std::path::Path;
use std::ptr::{self, NonNull, null, null_mut};

use fabric_abi::{Abi, fi_fabric_attr, fi_info, fi_param, fid, fid_fabric, info};
use fabric_core::{Error, ErrorKind, Fault, Info, Query, Result, Version};

use crate::loader::Module;
use crate::modes::Hidden;

const OLDEST: Version = Version::new(1, 17);

type GetVersion = unsafe extern "C" fn() -> u32;
type GetInfo = unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
type FreeInfo = unsafe extern "C" fn(*mut fi_info);
type DupInfo = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
type OpenFabric = unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
type LastError = unsafe extern "C" fn() -> *const c_char;
type StrError = unsafe extern "C" fn(c_int) -> *const c_char;
type ToStr = unsafe extern "C" fn(*mut c_char, usize, *const c_void, c_uint) -> *mut c_char;
type Open = unsafe extern "C" fn(u32, *const c_char, *mut c_void, usize, u64, *mut *mut fid, *mut c_void) -> c_int;
type GetParams = unsafe extern "C" fn(*mut *mut fi_param, *mut c_int) -> c_int;
type FreeParams = unsafe extern "C" fn(*mut fi_param);

/// One loaded library.
pub struct Api {
    pub(crate) module: Module,
    /// Its `fi_version`.
    pub version: Version,
    /// The sizes of the structs that these functions take and give.
    pub abi: Abi,
    pub(crate) symbol_version: &'static CStr,
    pub(crate) hidden: Hidden,
    /// `fi_fabric`.
    pub fabric: OpenFabric,
    /// `fi_tostr_r`.
    pub tostr: Option<ToStr>,
    /// `fi_open`.
    pub open: Option<Open>,
    getinfo: GetInfo,
    freeinfo: FreeInfo,
    pub(crate) dupinfo: DupInfo,
    strerror: StrError,
    params: Option<(GetParams, FreeParams)>,
    /// Only rfabric's own library has it.
    last_error: Option<LastError>,
}

/// One of a library's environment variables, as `fi_getparams` describes it.
#[allow(missing_docs)]
pub struct Parameter {
    pub name: String,
    pub kind: c_uint,
    pub help: String,
}

/// A list of `fi_info`, with the function that frees it.
pub struct InfoList {
    pub(crate) first: *mut fi_info,
    free: FreeInfo,
}

impl InfoList {
    /// The entries, which are valid for the library's ABI while the list lasts.
    pub fn entries(&self) -> impl Iterator<Item = NonNull<fi_info>> {
        // SAFETY: the list is whole.
        std::iter::successors(NonNull::new(self.first), |entry| NonNull::new(unsafe { (*entry.as_ptr()).next }))
    }
}

// SAFETY: it is plain memory that nothing else owns, and `&self` gives only the address.
unsafe impl Send for InfoList {}
// SAFETY: as above.
unsafe impl Sync for InfoList {}

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and `free` belongs to whoever allocated it.
        unsafe { (self.free)(self.first) }
    }
}

impl Api {
    /// Loads the library and finds its functions. It calls none but `fi_version`.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let module = Module::open(path)?;
        let refuse = |reason: String| {
            Fault::value(ErrorKind::Invalid, "library", format!("\"{}\"", module.path.display()), reason)
                .accepted(format!("a libfabric.so.1 of version {OLDEST} or later"))
        };
        let lacks = |name: &CStr| Error::from(refuse(format!("does not export {}", name.to_string_lossy())));
        let get_version = module.symbol(c"fi_version").ok_or_else(|| lacks(c"fi_version"))?;
        // SAFETY: every libfabric declares the function so.
        let version = Version(unsafe { transmute::<NonNull<c_void>, GetVersion>(get_version)() });
        if version < OLDEST {
            return Err(refuse(format!("is libfabric {version}")).into());
        }

        // The main branch still has 2.6's number. A library without symbol versions has one function for both.
        let [released, next] = [c"FABRIC_1.9", c"FABRIC_1.10"].map(|tag| module.versioned_symbol(c"fi_getinfo", tag));
        let (abi, abi_tag) = match Abi::of_release(version.0) {
            Abi::V1_3 => (Abi::V1_3, c"FABRIC_1.3"),
            Abi::V1_7 => (Abi::V1_7, c"FABRIC_1.7"),
            Abi::V1_8 => (Abi::V1_8, c"FABRIC_1.8"),
            _ if next.is_some() && next != released => (Abi::V1_10, c"FABRIC_1.10"),
            _ => (Abi::V1_9, c"FABRIC_1.9"),
        };
        // A library may be built without symbol versions, but a newer one's default may take longer structs.
        let find = |name, tag| {
            let by_default = || module.symbol(name).filter(|_| version <= Version::CURRENT);
            module.versioned_symbol(name, tag).or_else(by_default).ok_or_else(|| lacks(name))
        };
        // SAFETY: each type is the declaration of that symbol in every ABI.
        unsafe {
            Ok(Self {
                getinfo: transmute::<NonNull<c_void>, GetInfo>(find(c"fi_getinfo", abi_tag)?),
                freeinfo: transmute::<NonNull<c_void>, FreeInfo>(find(c"fi_freeinfo", abi_tag)?),
                dupinfo: transmute::<NonNull<c_void>, DupInfo>(find(c"fi_dupinfo", abi_tag)?),
                fabric: transmute::<NonNull<c_void>, OpenFabric>(find(c"fi_fabric", c"FABRIC_1.1")?),
                strerror: transmute::<NonNull<c_void>, StrError>(find(c"fi_strerror", c"FABRIC_1.0")?),
                last_error: module.symbol(c"rfabric_last_error").map(|it| transmute::<NonNull<c_void>, LastError>(it)),
                tostr: module.symbol(c"fi_tostr_r").map(|it| transmute::<NonNull<c_void>, ToStr>(it)),
                open: module.symbol(c"fi_open").map(|it| transmute::<NonNull<c_void>, Open>(it)),
                params: module.symbol(c"fi_getparams").zip(module.symbol(c"fi_freeparams")).map(|(get, free)| {
                    (transmute::<NonNull<c_void>, GetParams>(get), transmute::<NonNull<c_void>, FreeParams>(free))
                }),
                symbol_version: abi_tag,
                module,
                hidden: Hidden::default(),
                version,
                abi,
            })
        }
    }

    pub(crate) fn is_rfabric(&self) -> bool {
        self.last_error.is_some()
    }

    /// Whether both are the same loaded library, under whatever paths.
    pub fn is(&self, other: &Self) -> bool {
        ptr::fn_addr_eq(self.getinfo, other.getinfo)
    }

    /// The version to ask for. The caller was built for rfabric, and cannot know the library's.
    pub fn api_version(&self, wanted: Version) -> Version {
        if wanted.0 == 0 { self.version } else { wanted.min(self.version) }
    }

    /// `fi_getinfo`.
    pub fn getinfo(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let node = query.node.map(|node| c_text("node", node)).transpose()?;
        let service = query.service.map(|service| c_text("service", service)).transpose()?;
        let [node, service] = [&node, &service].map(|text| text.as_deref().map_or(null(), CStr::as_ptr));
        let hints = query.hints.map(|hints| self.to_c(hints)).transpose()?;
        let hints = hints.as_ref().map_or(null_mut(), |hints| hints.first);
        // SAFETY: every argument is null or outlives the call.
        self.read(&unsafe { self.getinfo_in_c(query.version, node, service, query.flags.bits(), hints) }?)
    }

    /// `fi_getinfo`, for a caller that has C's arguments.
    ///
    /// # Safety
    ///
    /// The pointers are as fi_getinfo(3) describes them, and the hints have at least the library's sizes.
    pub unsafe fn getinfo_in_c(
        &self,
        version: Version,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
    ) -> Result<InfoList> {
        let mut first = null_mut();
        // SAFETY: the caller vouches for the arguments.
        let status = unsafe { (self.getinfo)(self.api_version(version).0, node, service, flags, hints, &mut first) };
        self.check("fi_getinfo", status as isize).map(|_| InfoList { first, free: self.freeinfo })
    }

    /// The provider of each answer that it gives without hints.
    pub(crate) fn offering_providers(&self) -> Vec<String> {
        // SAFETY: each pointer may be null, and every answer has fabric attributes.
        unsafe {
            let list = self.getinfo_in_c(self.version, null(), null(), 0, null());
            let entries = list.iter().flat_map(InfoList::entries);
            entries.filter_map(|entry| read_text((*(*entry.as_ptr()).fabric_attr).prov_name)).collect()
        }
    }

    /// `fi_getparams`.
    pub fn parameters(&self) -> Vec<Parameter> {
        let (Some((get, free)), mut first, mut count) = (self.params, null_mut(), 0) else { return Vec::new() };
        // SAFETY: on success the list has `count` entries, whose texts are copied before it is freed.
        unsafe {
            if get(&mut first, &mut count) != 0 || first.is_null() {
                return Vec::new();
            }
            let read = |it: &fi_param| {
                Some(Parameter { name: read_text(it.name)?, kind: it.type_, help: read_text(it.help_string)? })
            };
            let all = std::slice::from_raw_parts(first, count.max(0) as usize).iter().filter_map(read).collect();
            free(first);
            all
        }
    }

    fn read(&self, list: &InfoList) -> Result<Vec<Info>> {
        // SAFETY: the library's entries are valid for the ABI of the symbol that made them.
        list.entries().map(|entry| unsafe { info::read(entry.as_ptr(), self.abi) }).collect()
    }

    /// Takes a list over, and reads it.
    ///
    /// # Safety
    ///
    /// `first` is null or a list that this library has made, and that nothing else frees.
    pub unsafe fn adopt(&self, first: *mut fi_info) -> (InfoList, Result<Vec<Info>>) {
        let list = InfoList { first, free: self.freeinfo };
        let entries = self.read(&list);
        (list, entries)
    }

    /// An answer as the library gave it, with its API version and all of its modes: what to open an object with.
    pub fn restore(&self, answer: &Info) -> Info {
        let mut info = answer.clone();
        info.fabric.api_version = self.api_version(info.fabric.api_version);
        self.hidden.restore(&mut info);
        info
    }

    /// A copy made by the library, and so of the size that its providers read, however new they are.
    pub fn to_c(&self, info: &Info) -> Result<InfoList> {
        unsafe extern "C" fn free_ours(list: *mut fi_info) {
            // SAFETY: it is only paired with `info::allocate`.
            unsafe { info::free(list) }
        }
        for (field, name) in [
            ("domain_attr.name", &info.domain.name),
            ("fabric_attr.name", &info.fabric.name),
            ("fabric_attr.prov_name", &info.fabric.prov_name),
        ] {
            c_text(field, name.as_deref().unwrap_or_default())?;
        }
        let no_memory = || Fault::new(ErrorKind::NoMemory, "there is no memory for an fi_info");
        let ours =
            InfoList { first: NonNull::new(info::allocate(info)).ok_or_else(no_memory)?.as_ptr(), free: free_ours };
        // SAFETY: our entry is at least as long as the library's ABI expects.
        let theirs = NonNull::new(unsafe { (self.dupinfo)(ours.first) }).ok_or_else(no_memory)?;
        Ok(InfoList { first: theirs.as_ptr(), free: self.freeinfo })
    }

    /// The outcome of `call`: a count, or the error that a negative `status` stands for.
    #[inline]
    pub fn check(&self, call: &'static str, status: isize) -> Result<usize> {
        match usize::try_from(status) {
            Ok(count) => Ok(count),
            Err(_) if is(status, ErrorKind::Again) => Err(ErrorKind::Again.into()),
            Err(_) if is(status, ErrorKind::FailureAvailable) => Err(ErrorKind::FailureAvailable.into()),
            Err(_) => Err(self.refusal(call, status)),
        }
    }

    #[cold]
    fn refusal(&self, call: &'static str, status: isize) -> Error {
        let errno = c_int::try_from(status.unsigned_abs()).unwrap_or(c_int::MAX);
        let fault = self.fault(errno, format!("{call} returned {status}"));
        Error::from(fault).in_call(call)
    }

    /// What `happened` in this library, with its words for `errno`.
    pub fn fault(&self, errno: c_int, happened: String) -> Fault {
        let reason = format!("{happened} in {self}");
        let mut fault = Fault::new(ErrorKind::from_errno(errno), reason);
        // SAFETY: `fi_strerror` takes any number, and its text outlasts the copying.
        let summary = unsafe { read_text((self.strerror)(errno)) };
        // SAFETY: the text lasts until this thread's next call.
        let explanation = self.last_error.and_then(|last_error| unsafe { read_text(last_error()) });
        // A code that only reports a state leaves an older refusal's text in place.
        let explanation = explanation.filter(|text| text.contains(&format!("[{}]", fault.kind)));
        fault.cause = explanation.map(|text| text.lines().map(str::trim).collect::<Vec<_>>().join("; ")).or(summary);
        fault
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "libfabric {} at {}", self.version, self.module.path.display())
    }
}

/// Whether `status` is the error of this kind.
#[inline]
pub fn is(status: isize, kind: ErrorKind) -> bool {
    status == -(kind.errno() as isize)
}

/// # Safety
///
/// `text` is null or ends in a zero byte.
pub unsafe fn read_text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for the text.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

pub fn c_text(field: &str, text: &str) -> Result<CString> {
    let refuse = |_| Fault::value(ErrorKind::Invalid, field, format!("\"{text}\""), "holds a zero byte");
    Ok(CString::new(text).map_err(|error| refuse(error).accepted("text that C can read to its end"))?)
}

//! The calls that go to the site's libfabric. `rfabric::upstream` decides which do.
//!
//! Only the library's exported functions are here. The objects that it opens are its own, and so are their calls.

mod fabric;
mod log;
mod ranking;

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::{NonNull, null, null_mut};

use fabric_abi::info::{self, Hints};
use fabric_abi::{FI_TYPE_FABRIC_ATTR, FI_TYPE_FID, FI_TYPE_INFO, fi_fabric_attr, fi_info, fid};
use fabric_core::settings::has_layers;
use fabric_core::{Error, ErrorKind, Result, Version};
use rfabric::upstream::{Library, Plan, Request, inside, loaded};

pub(crate) use fabric::open as open_fabric;
pub(crate) use log::import as import_log;

use crate::arguments::{c_string, lossy};
use crate::exports::Answer;
use crate::handle::is_ours;
use crate::stack::with_a_threads_room;

/// The longest text that upstream's `fi_tostr` gives.
const TEXT_LEN: usize = 16 << 10;

/// The library, if the environment or the host's devices call for it with no hints given.
pub(crate) fn in_use() -> Option<&'static Library> {
    let registry = rfabric::registry();
    let plan = Plan::new(&registry, Request::default());
    loaded().or_else(|| (!plan.wanted().is_empty()).then(|| with_a_threads_room(|| plan.library().ok()))?)
}

/// The arguments of `fi_getinfo`.
pub(crate) struct Search {
    pub(crate) version: Version,
    pub(crate) node: *const c_char,
    pub(crate) service: *const c_char,
    pub(crate) flags: u64,
    pub(crate) hints: Option<Hints>,
    /// The best that the library has answered with so far.
    pub(crate) best: Cell<Option<ranking::Features>>,
}

impl Search {
    /// The library's answers for one of its names, each with its provider.
    ///
    /// # Safety
    ///
    /// The pointers are as fi_getinfo(3) describes them.
    pub(crate) unsafe fn ask(&self, library: &'static Library, name: &str) -> Result<Vec<(String, Answer)>> {
        let api = library.api();
        log::share(library);
        // SAFETY: the caller vouches for the pointers, and the hints have the largest size.
        let ask = |hints| unsafe { api.getinfo_in_c(self.version, self.node, self.service, self.flags, hints) };
        let list = match self.hints {
            None => ask(null())?,
            Some(hints) => {
                let faults = hints.beyond(api.abi, &format!("is newer than {api}"));
                if !faults.is_empty() {
                    return Err(Error::with_faults(ErrorKind::NoData, faults));
                }
                let name: Option<CString> = (!name.is_empty()).then(|| c_string(name));
                hints.lend(name.as_deref(), |hints| ask(hints))?
            }
        };
        let widen = |entry: NonNull<fi_info>| {
            // SAFETY: the list is ours, and valid for the library's ABI. The card moves, since not all can be copied.
            unsafe {
                let card = std::mem::replace(&mut (*entry.as_ptr()).nic, null_mut());
                let answer = Answer::new(info::duplicate(entry.as_ptr(), api.abi));
                (*answer.as_ref().map_or(entry.as_ptr(), Answer::as_ptr)).nic = card;
                let answer = answer?;
                let provider =
                    (*answer.as_ptr()).fabric_attr.as_ref().and_then(|it| lossy(it.prov_name)).unwrap_or_default();
                let features = ranking::Features::of(&*answer.as_ptr()).filter(|_| has_layers(&provider, name));
                self.best.set(self.best.get().into_iter().chain(features).max_by_key(ranking::Features::count));
                Ok((provider, answer))
            }
        };
        list.entries().map(widen).collect()
    }
}

/// The library's own `fi_tostr` for what is its own: it knows its addresses, protocols and cards.
///
/// # Safety
///
/// `data` points to a value of the type that `kind` names.
pub(crate) unsafe fn text(data: *const c_void, kind: c_uint) -> Option<String> {
    let library = loaded()?;
    // SAFETY: the caller vouches for the data, and the buffer has its length and ends in a zero byte.
    unsafe {
        let is_listed = |attr: *const fi_fabric_attr| {
            attr.as_ref()
                .is_some_and(|it| library.lists(&lossy(it.prov_name).unwrap_or_default(), Version(it.prov_version)))
        };
        let is_its_own = match kind {
            FI_TYPE_INFO => is_listed((*data.cast::<fi_info>()).fabric_attr),
            FI_TYPE_FABRIC_ATTR => is_listed(data.cast()),
            FI_TYPE_FID => {
                !is_ours(data.cast())
                    && crate::listener::origin(data.cast_mut().cast()).is_err()
                    && info::nic_text(data.cast()).is_none()
            }
            _ => false,
        };
        let (tostr, mut text) = (library.api().tostr.filter(|_| is_its_own)?, vec![0; TEXT_LEN + 1]);
        tostr(text.as_mut_ptr(), TEXT_LEN, data, kind);
        Some(CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
    }
}

/// `fi_open` for an object that rfabric lacks. Open MPI gives the cache its memory monitor so, before any search.
///
/// # Safety
///
/// The pointers are as fi_provider(3) describes them.
pub(crate) unsafe fn open(
    version: u32,
    name: *const c_char,
    (attr, attr_len): (*mut c_void, usize),
    flags: u64,
    out: *mut *mut fid,
    context: *mut c_void,
) -> Option<Result<usize>> {
    let api = in_use()?.api();
    let (open, version) = (api.open?, api.api_version(Version(version)).0);
    // SAFETY: the caller vouches for the pointers.
    let status: c_int = inside(|| unsafe { open(version, name, attr, attr_len, flags, out, context) });
    Some(api.check("fi_open", status as isize))
}

//! The list of environment variables, and those that a program defines for itself.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use fabric_abi::{fi_param, fi_provider};
use fabric_core::fork::{Mutex, MutexGuard};
use fabric_core::settings::{Kind, Setting};
use fabric_core::{ErrorKind, Fault, Result};

use super::logging::name_of;
use crate::arguments::{self, c_string, lossy};
use crate::boundary::{call, probe};

/// In the order of their numbers in C.
const KINDS: [Kind; 4] = [Kind::Text, Kind::Integer, Kind::Boolean, Kind::Size];

/// What `fi_param_define` has added. As with the library's own, they last as long as the process.
fn defined() -> MutexGuard<'static, Vec<&'static Setting>> {
    static DEFINED: Mutex<Vec<&'static Setting>> = Mutex::new(Vec::new());
    DEFINED.lock()
}

fn all() -> Vec<&'static Setting> {
    [crate::providers::registry().unwrap_or_else(|_| rfabric::registry()).settings(), defined().clone()].concat()
}

/// # Safety
///
/// Each pointer is null or valid.
unsafe fn variable(provider: *const fi_provider, name: *const c_char) -> Result<String> {
    // SAFETY: the caller vouches for them.
    let (provider, name) = unsafe { (name_of(provider), lossy(arguments::present("param_name", name)?)) };
    let prefix = provider.filter(|provider| provider != "core").map_or_else(String::new, |provider| provider + "_");
    Ok(format!("FI_{prefix}{}", name.unwrap_or_default()).to_ascii_uppercase())
}

pub(super) unsafe extern "C" fn define(
    provider: *const fi_provider,
    name: *const c_char,
    kind: c_uint,
    help: *const c_char,
) -> c_int {
    call("fi_param_define", || {
        // SAFETY: each pointer is null or valid.
        let (name, help) = unsafe { (variable(provider, name)?, lossy(help).unwrap_or_default()) };
        let unknown =
            || Fault::value(ErrorKind::Invalid, "type", kind, "is unknown").accepted("a value of enum fi_param_type");
        let kind = *KINDS.get(kind as usize).ok_or_else(unknown)?;
        if help.is_empty() {
            return Err(Fault::value(ErrorKind::Invalid, "help_string", "\"\"", "is empty")
                .accepted("a description")
                .into());
        }
        if !all().iter().any(|known| known.name == name) {
            defined().push(Box::leak(Box::new(Setting::new(name.leak(), kind, help.leak()))));
        }
        Ok(0)
    })
}

pub(super) unsafe extern "C" fn get(provider: *const fi_provider, name: *const c_char, value: *mut c_void) -> c_int {
    // SAFETY: `value` has room for the type that the variable was defined with.
    probe("fi_param_get", || unsafe {
        let (name, value) = (variable(provider, name)?, arguments::output("value", value)?);
        let undefined =
            || Fault::value(ErrorKind::NotFound, "variable", &name, "is not defined").remedy("call fi_param_define");
        let setting = all().into_iter().find(|setting| setting.name == name).ok_or_else(undefined)?;
        let text = setting.text().ok_or(ErrorKind::NoData)?;
        match setting.kind {
            Kind::Text => value.cast().write(libc::getenv(c_string(&name).as_ptr())),
            Kind::Boolean => value.cast().write(c_int::from(setting.boolean()?.unwrap_or_default())),
            Kind::Size => value.cast().write(setting.number(0..=u64::MAX)?.unwrap_or_default() as usize),
            Kind::Integer => value.cast().write(match text.parse::<c_int>() {
                Ok(number) => number,
                Err(_) => setting.number(0..=c_int::MAX as u64)?.unwrap_or_default() as c_int,
            }),
        }
        Ok(0)
    })
}

pub(super) unsafe extern "C" fn list(out: *mut *mut fi_param, count: *mut c_int) -> c_int {
    call("fi_getparams", || {
        let (out, count) = (arguments::output("params", out)?, arguments::output("count", count)?);
        let describe = |name: &str, type_, help: &str| fi_param {
            name: c_string(name).into_raw(),
            type_,
            help_string: c_string(help).into_raw(),
            value: match std::env::var_os(name).map(|text| text.to_string_lossy().trim().to_owned()) {
                Some(text) if !text.is_empty() => c_string(text).into_raw(),
                _ => std::ptr::null_mut(),
            },
        };
        let (ours, mut theirs) = (all(), crate::upstream::in_use().map_or_else(Vec::new, |it| it.api().parameters()));
        theirs.retain(|their| ours.iter().all(|our| our.name != their.name));
        let number = |kind| KINDS.iter().position(|&known| known == kind).unwrap_or(0) as c_uint;
        let ours = ours.iter().map(|it| describe(it.name, number(it.kind), it.help));
        let theirs = theirs.iter().map(|it| describe(&it.name, it.kind, &it.help));
        let list: Box<[fi_param]> = ours.chain(theirs).chain([fi_param::default()]).collect();
        // SAFETY: both can be written.
        unsafe {
            count.write(list.len() as c_int - 1);
            out.write(Box::into_raw(list).cast());
        }
        Ok(0)
    })
}

pub(super) unsafe extern "C" fn free_list(first: *mut fi_param) {
    if first.is_null() {
        return;
    }
    // SAFETY: it came from `list`, which ends it with an entry that has no name.
    unsafe {
        let len = (0..).take_while(|&index| !(*first.add(index)).name.is_null()).count() + 1;
        let list = Box::from_raw(std::ptr::slice_from_raw_parts_mut(first, len));
        let texts = list.iter().flat_map(|entry| [entry.name, entry.help_string, entry.value]);
        texts.filter(|text| !text.is_null()).for_each(|text| drop(CString::from_raw(text.cast_mut())));
    }
}

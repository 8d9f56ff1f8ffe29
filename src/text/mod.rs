//! `fi_tostr`: the same YAML as upstream's, which scripts parse.

mod names;
mod structs;

use std::ffi::{c_char, c_int, c_uint, c_void};

use fabric_abi as abi;
use fabric_core::log::{Level, Subsystem};
use fabric_core::{
    AddressFormat, AtomicOp, AvType, Caps, Code, CompletionFlags, Datatype, EndpointType, FlagSet, Mode, MrMode,
    OpFlags, Order, Progress, Protocol, Threading, Version, WaitCondition, WaitObject,
};
pub(crate) use names::{CQ_FORMATS, class_name, command_name, hmem_name};
use structs::Yaml;

use crate::arguments::{c_string, write_text};
use crate::boundary::call;
use crate::thread_texts::ThreadTexts;

pub(crate) unsafe extern "C" fn tostr(data: *const c_void, kind: c_uint) -> *mut c_char {
    /// Programs pass several results to one `printf`, so each outlives the next few.
    static RESULTS: ThreadTexts<8> = ThreadTexts::new();
    let mut result = std::ptr::null_mut();
    if !data.is_null() {
        let _: c_int = call("fi_tostr", || {
            // SAFETY: the data is of the kind that the caller says.
            result = RESULTS.keep(c_string(unsafe { render(data, kind) })).cast_mut();
            Ok(0)
        });
    }
    result
}

pub(crate) unsafe extern "C" fn tostr_r(
    buf: *mut c_char,
    len: usize,
    data: *const c_void,
    kind: c_uint,
) -> *mut c_char {
    if data.is_null() || buf.is_null() || len == 0 {
        return std::ptr::null_mut();
    }
    // SAFETY: the data is of the kind that the caller says, and the buffer has that length.
    let _: c_int = call("fi_tostr_r", || unsafe {
        write_text(render(data, kind).as_bytes(), buf, len);
        Ok(0)
    });
    buf
}

fn code<C: Code>(number: u32) -> String {
    C::from_raw(number).name().unwrap_or(names::UNKNOWN).to_owned()
}

/// The names of the flags that are set. Bits that have none are left out.
fn flags<F: FlagSet>(bits: u64) -> String {
    F::NAMES.iter().filter(|(_, bit)| bits & bit != 0).map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}

/// # Safety
///
/// `data` points to a value of the type that `kind` names.
unsafe fn render(data: *const c_void, kind: c_uint) -> String {
    // SAFETY: the caller vouches for the data.
    if let Some(text) = unsafe { crate::upstream::text(data, kind) } {
        return text;
    }
    // SAFETY: each is called only for a kind of that width.
    let (number, bits) = (|| unsafe { data.cast::<u32>().read() }, || unsafe { data.cast::<u64>().read() });
    let listed =
        |prefix, list| names::find(prefix, list, number() as usize).unwrap_or_else(|| names::UNKNOWN.to_owned());
    let word = |word: Option<&str>| word.unwrap_or(names::UNKNOWN).to_owned();
    match kind {
        abi::FI_TYPE_EP_TYPE => code::<EndpointType>(number()),
        abi::FI_TYPE_ADDR_FORMAT => code::<AddressFormat>(number()),
        abi::FI_TYPE_THREADING => code::<Threading>(number()),
        abi::FI_TYPE_PROGRESS => code::<Progress>(number()),
        abi::FI_TYPE_PROTOCOL => code::<Protocol>(number()),
        abi::FI_TYPE_AV_TYPE => code::<AvType>(number()),
        abi::FI_TYPE_ATOMIC_TYPE => code::<Datatype>(number()),
        abi::FI_TYPE_ATOMIC_OP => code::<AtomicOp>(number()),
        abi::FI_TYPE_CQ_WAIT_COND => code::<WaitCondition>(number()),
        abi::FI_TYPE_WAIT_OBJ => code::<WaitObject>(number()),
        abi::FI_TYPE_CAPS => flags::<Caps>(bits()),
        abi::FI_TYPE_OP_FLAGS => flags::<OpFlags>(bits()),
        abi::FI_TYPE_MSG_ORDER => flags::<Order>(bits()),
        abi::FI_TYPE_MODE => flags::<Mode>(bits()),
        abi::FI_TYPE_CQ_EVENT_FLAGS => flags::<CompletionFlags>(bits()),
        abi::FI_TYPE_MR_MODE => flags::<MrMode>(number().into()),
        abi::FI_TYPE_EQ_EVENT => listed("FI_", names::EVENTS),
        abi::FI_TYPE_OP_TYPE => listed("FI_OP_", names::OP_TYPES),
        abi::FI_TYPE_COLLECTIVE_OP => listed("FI_", names::COLLECTIVES),
        abi::FI_TYPE_LOG_LEVEL => word(Level::NAMED.get(number() as usize).map(|level| level.0)),
        abi::FI_TYPE_LOG_SUBSYS => word(Subsystem::NAMED.get(number() as usize).map(|subsystem| subsystem.0)),
        abi::FI_TYPE_HMEM_IFACE => hmem_name(number()),
        abi::FI_TYPE_CQ_FORMAT => names::cq_format_name(number()).to_owned(),
        abi::FI_TYPE_VERSION => format!("{}.0 (rfabric {})", Version::CURRENT, env!("CARGO_PKG_VERSION")),
        // SAFETY: the caller vouches for the data.
        _ => unsafe { Yaml::of_struct(data, kind) }.unwrap_or_else(|| "Unknown type".to_owned()),
    }
}

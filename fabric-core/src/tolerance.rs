//! Accepting calls that the manual forbids, where upstream libfabric does and they have one sensible meaning.
//!
//! Only `libfabric.so.1` asks for this: the user of a C program cannot act on a remedy that needs its source.
//! It covers a caller's own objects, and never a region's rights, bounds, key or lifetime, nor authentication.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::fork::Mutex;
use crate::log::{self, Level, Subsystem};
use crate::settings::{Kind, Setting};
use crate::{Direction, Error, Fault, FlagSet, OpFlags, Result};

pub(crate) static STRICT: Setting = Setting::new(
    "FI_RFABRIC_STRICT",
    Kind::Boolean,
    "Refuse every call that libfabric's manual forbids, even where upstream accepts it (default: no).",
);

/// The most kinds of tolerated call that are logged.
const MAX_LINES: usize = 1024;

/// These belong to single calls, but do as defaults what they would do there.
pub(crate) const TRANSMIT_DEFAULTS: OpFlags =
    OpFlags::COMMIT_COMPLETE.union(OpFlags::MATCH_COMPLETE).union(OpFlags::FENCE);

static IS_GRANTED: AtomicBool = AtomicBool::new(false);
static IS_DENIED: AtomicBool = AtomicBool::new(false);
static ON_LARGE_STACK: OnceLock<fn(&mut dyn FnMut())> = OnceLock::new();

/// Makes this process tolerant, unless `FI_RFABRIC_STRICT` says otherwise. A transfer that is tolerated may do the
/// work of a control call, for which `on_large_stack` gives it room.
pub fn grant(on_large_stack: fn(&mut dyn FnMut())) -> Result<()> {
    let is_strict = STRICT.boolean()? == Some(true);
    ON_LARGE_STACK.get_or_init(|| on_large_stack);
    IS_GRANTED.store(!is_strict, Relaxed);
    IS_DENIED.store(is_strict, Relaxed);
    Ok(())
}

/// Runs `work` where it has the stack of a control call.
pub(crate) fn with_room<T>(work: impl FnOnce() -> T) -> T {
    let Some(on_large_stack) = ON_LARGE_STACK.get() else { return work() };
    let (mut work, mut outcome) = (Some(work), None);
    on_large_stack(&mut || outcome = work.take().map(|work| catch_unwind(AssertUnwindSafe(work))));
    outcome.expect("it has run").unwrap_or_else(|panic| resume_unwind(panic))
}

/// Whether this process is tolerant.
pub fn is_granted() -> bool {
    IS_GRANTED.load(Relaxed)
}

/// Gives `fault` back if this process is strict. Otherwise logs it once, with what happens `instead`.
pub fn excuse(call: &str, fault: impl Into<Option<Fault>>, instead: &str) -> Option<Fault> {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let fault = fault.into()?;
    if !is_granted() {
        return Some(fault);
    }
    if log::enabled("core", Level::Warn, Subsystem::Core) {
        let fault = Error::from(Fault { accepted: None, remedy: None, ..fault }).to_string();
        let fault = fault.rsplit_once(" [").map_or(&*fault, |(sentence, _code)| sentence);
        let line = format!("{call}: tolerated: {fault}; {instead}");
        let mut logged = LOGGED.lock();
        let is_new = logged.len() < MAX_LINES && logged.insert(line.clone());
        drop(logged);
        if is_new {
            log::write("core", Level::Warn, Subsystem::Core, line);
        }
    }
    None
}

/// As [`excuse`], for a call that has no other faults.
pub fn check(call: &str, fault: impl Into<Option<Fault>>, instead: &str) -> Result<()> {
    excuse(call, fault, instead).map_or(Ok(()), |fault| Err(fault.into()))
}

/// As [`check`], for what rfabric promises beyond the manual. Only `FI_RFABRIC_STRICT` refuses that.
pub(crate) fn check_extension(call: &str, fault: impl Into<Option<Fault>>, instead: &str) -> Result<()> {
    if is_granted() || IS_DENIED.load(Relaxed) { check(call, fault, instead) } else { Ok(()) }
}

/// The fault of those among the `given` flags that are not `accepted`. A tolerant process ignores all but the
/// `essential` ones, without which the call would do something else than was asked.
pub fn stray_flags<F: FlagSet>(call: &str, field: &str, given: F, accepted: F, essential: F) -> Option<Fault> {
    let part = |mask: u64| Fault::stray_flags(field, F::from_raw(given.raw() & mask), accepted);
    match part(essential.raw()).filter(|_| is_granted()) {
        None => excuse(call, part(u64::MAX), "it is ignored"),
        refusal => refusal,
    }
}

/// What becomes of the flags that are `given` as an endpoint's defaults.
pub fn default_flags(call: &str, field: &str, direction: Direction, given: OpFlags) -> Result<OpFlags> {
    let (usual, further, essential) = match direction {
        Direction::Transmit => (OpFlags::TRANSMIT_DEFAULTS, TRANSMIT_DEFAULTS, OpFlags::empty()),
        Direction::Receive => (OpFlags::RECEIVE_DEFAULTS, OpFlags::empty(), OpFlags::AUTH_KEY),
    };
    check(call, Fault::stray_flags(field, given & further, usual), "each transfer gets it")?;
    let fault = stray_flags(call, field, given - further, usual, essential);
    fault.map_or(Ok(given & (usual | further)), |fault| Err(fault.into()))
}

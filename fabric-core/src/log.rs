//! Diagnostics on standard error, chosen by `FI_LOG_LEVEL` and its companions.

use std::fmt::{self, Display};

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use crate::Error;
use crate::fork::{self, Mutex};
use crate::settings::{Kind, NameFilter, Setting};

static LEVEL: Setting = Setting::new(
    "FI_LOG_LEVEL",
    Kind::Text,
    "How much to log: warn, trace, info or debug. When unset, only refusals that are not probes are printed.",
);
static PROVIDERS: Setting =
    Setting::new("FI_LOG_PROV", Kind::Text, "Log only these providers, or after ^ all but these (default: all).");
static SUBSYSTEMS: Setting = Setting::new(
    "FI_LOG_SUBSYS",
    Kind::Text,
    "Log only these of core, fabric, domain, ep_ctrl, ep_data, av, cq, eq, mr and cntr, or after ^ all but these.",
);

pub(crate) static SETTINGS: [&Setting; 3] = [&LEVEL, &PROVIDERS, &SUBSYSTEMS];

/// How much a line matters, in libfabric's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Something failed.
    Warn,
    /// An object was opened or closed.
    Trace,
    /// A decision was made.
    Info,
    /// Anything else.
    Debug,
}

impl Level {
    /// Each level by name, in the order of their numbers in C.
    pub const NAMED: [(&'static str, Self); 4] =
        [("warn", Self::Warn), ("trace", Self::Trace), ("info", Self::Info), ("debug", Self::Debug)];
}

/// The part of the library that a line is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subsystem {
    /// Finding providers.
    Core,
    /// Fabrics.
    Fabric,
    /// Domains.
    Domain,
    /// Setting up endpoints and connections.
    EndpointControl,
    /// Transfers.
    EndpointData,
    /// Address vectors.
    AddressVector,
    /// Completion queues.
    CompletionQueue,
    /// Event queues.
    EventQueue,
    /// Memory registration.
    Memory,
    /// Counters.
    Counter,
}

impl Subsystem {
    /// Each subsystem by name, in the order of their numbers in C.
    pub const NAMED: [(&'static str, Self); 10] = [
        ("core", Self::Core),
        ("fabric", Self::Fabric),
        ("domain", Self::Domain),
        ("ep_ctrl", Self::EndpointControl),
        ("ep_data", Self::EndpointData),
        ("av", Self::AddressVector),
        ("cq", Self::CompletionQueue),
        ("eq", Self::EventQueue),
        ("mr", Self::Memory),
        ("cntr", Self::Counter),
    ];

    /// As `FI_LOG_SUBSYS` has it.
    pub fn name(self) -> &'static str {
        Self::NAMED[self as usize].0
    }
}

struct Filter {
    level: Option<Level>,
    providers: Option<NameFilter>,
    subsystems: Option<NameFilter>,
}

fn filter() -> &'static Filter {
    static FILTER: OnceLock<Filter> = OnceLock::new();
    FILTER.get_or_init(|| {
        let _no_fork = fork::defer();
        let subsystems = SUBSYSTEMS.filter();
        let known = Subsystem::NAMED.map(|(name, _)| name);
        for name in subsystems.iter().flat_map(NameFilter::names) {
            if !known.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                announce_once(&SUBSYSTEMS.refuse(name, "is no subsystem").one_of(known).into());
            }
        }
        // Whoever mistypes the level still wants to see what went wrong.
        let level = LEVEL.choice(&Level::NAMED).unwrap_or(Some(Level::Warn));
        Filter { level, providers: PROVIDERS.filter(), subsystems }
    })
}

/// An application's own log. It is called from any thread.
///
/// # Safety
///
/// It neither panics, nor uses or drops any object of the library, which may be in the middle of a change.
pub unsafe trait Logger: Send + Sync {
    /// Whether it wants such a line; `None` leaves that to the variables.
    fn enabled(&self, provider: &str, level: Level, subsystem: Subsystem) -> Option<bool>;

    /// Takes a line; `false` leaves it for standard error.
    fn write(&self, provider: &str, level: Level, subsystem: Subsystem, line: &str) -> bool;
}

static LOGGER: RwLock<Option<Arc<dyn Logger>>> = RwLock::new(None);

/// Sends lines to `logger` from now on, or with `None` to standard error. Once this returns, the
/// former logger is not called again.
pub fn set_logger(logger: Option<Arc<dyn Logger>>) {
    let _no_fork = fork::defer();
    *LOGGER.write().unwrap_or_else(PoisonError::into_inner) = logger;
}

static DEFAULT_LOGGER: OnceLock<&dyn Logger> = OnceLock::new();

/// Has `logger` stand in for standard error, and so take [announcements](announce) too. Only the first call counts.
#[doc(hidden)]
pub fn set_default_logger(logger: &'static dyn Logger) {
    let _no_fork = fork::defer();
    DEFAULT_LOGGER.get_or_init(|| logger);
}

fn ask_logger<T>(ask: impl FnOnce(&dyn Logger) -> Option<T>) -> Option<T> {
    let _no_fork = fork::defer();
    LOGGER.read().unwrap_or_else(PoisonError::into_inner).as_deref().or(DEFAULT_LOGGER.get().copied()).and_then(ask)
}

/// Whether `FI_LOG_PROV` lets this provider's lines through.
pub fn admits_provider(provider: &str) -> bool {
    filter().providers.as_ref().is_none_or(|providers| providers.admits(provider))
}

/// Whether such a line would be printed.
pub fn enabled(provider: &str, level: Level, subsystem: Subsystem) -> bool {
    let filter = filter();
    ask_logger(|logger| logger.enabled(provider, level, subsystem)).unwrap_or_else(|| {
        Some(level) <= filter.level
            && admits_provider(provider)
            && filter.subsystems.as_ref().is_none_or(|subsystems| subsystems.admits(subsystem.name()))
    })
}

/// Prints a line if it is [`enabled`]. Text from outside belongs in a [`Printable`](crate::Printable).
pub fn write(provider: &str, level: Level, subsystem: Subsystem, message: impl Display) {
    if !enabled(provider, level, subsystem) {
        return;
    }
    let line = message.to_string();
    if ask_logger(|logger| Some(logger.write(provider, level, subsystem, &line))) != Some(true) {
        print(format_args!("{provider}:{}:{}: {line}", subsystem.name(), Level::NAMED[level as usize].0));
    }
}

/// Prints a line whatever the level: for what the user must see and no call can return.
pub fn announce(message: impl Display) {
    let line = message.to_string();
    if !DEFAULT_LOGGER.get().is_some_and(|logger| logger.write("core", Level::Warn, Subsystem::Core, &line)) {
        print(format_args!(" {line}"));
    }
}

static ANNOUNCED: Mutex<Vec<Error>> = Mutex::new(Vec::new());
static IS_HELD: AtomicBool = AtomicBool::new(false);

/// As [`announce`], unless the same error was announced before.
pub fn announce_once(error: &Error) {
    let mut seen = ANNOUNCED.lock();
    if !seen.contains(error) {
        seen.push(error.clone());
        if !IS_HELD.load(Ordering::Relaxed) {
            announce(error);
        }
    }
}

/// Stops [`announce_once`] from printing in this process, and gives what it has been told so far: for a program
/// that reports on the settings itself.
#[doc(hidden)]
pub fn hold_announcements() -> Vec<Error> {
    IS_HELD.store(true, Ordering::Relaxed);
    ANNOUNCED.lock().clone()
}

/// Writes to standard error, which may be closed, or a pipe that nobody reads.
fn print(line: fmt::Arguments<'_>) {
    // One write, so that the lines of many processes do not mix. The standard library's lock would not survive a fork.
    let line = format!("rfabric:{}:{line}\n", std::process::id());
    let write = || rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), line.as_bytes()));
    crate::sync::without_broken_pipe_signal(|| write() == Err(rustix::io::Errno::PIPE));
}

/// Announces a stream of similar lines without flooding: ten at once, then one a second.
#[derive(Debug, Default)]
pub struct Throttle {
    /// The time, in seconds of [`Throttle::now`], by which the lines so far are paid for.
    paid_until: AtomicU64,
    held_back: AtomicU64,
}

impl Throttle {
    const BURST: u64 = 10;

    /// A throttle that has let nothing through yet.
    pub const fn new() -> Self {
        Self { paid_until: AtomicU64::new(0), held_back: AtomicU64::new(0) }
    }

    /// Announces `message`, or counts it for the next line that gets through.
    pub fn announce(&self, message: impl Display) {
        match self.admit(Self::now()) {
            Some(0) => announce(message),
            Some(held_back) => announce(format_args!("{message}\n  ({held_back} earlier lines were held back)")),
            None => {}
        }
    }

    fn admit(&self, now: u64) -> Option<u64> {
        let charge = |paid: u64| (paid < now + Self::BURST).then(|| paid.max(now) + 1);
        if self.paid_until.fetch_update(Ordering::Relaxed, Ordering::Relaxed, charge).is_ok() {
            return Some(self.held_back.swap(0, Ordering::Relaxed));
        }
        self.held_back.fetch_add(1, Ordering::Relaxed);
        None
    }

    fn now() -> u64 {
        rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_sec as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttle_passes_a_burst_and_counts_the_rest() {
        let throttle = Throttle::new();
        assert_eq!((0..25).filter_map(|_| throttle.admit(5)).count(), 10);
        assert_eq!([throttle.admit(6), throttle.admit(6)], [Some(15), None]);
    }
}

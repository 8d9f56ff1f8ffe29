//! The library's log as `tracing` events.
//!
//! Lines are written under an endpoint's lock, where a subscriber could neither use the library nor do I/O without
//! holding up transfers. So a thread of its own hands them on.

use std::cell::Cell;
use std::sync::mpsc::{self, SyncSender};

use fabric_core::fork::Mutex;
use fabric_core::log::{Level, Logger, Subsystem};
use tracing::Dispatch;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;

use crate::background::ExitDelay;

/// The most lines that wait for a subscriber. Further ones go to standard error.
const MAX_WAITING: usize = 1 << 14;

thread_local!(static IS_FORWARDER: Cell<bool> = const { Cell::new(false) });

struct Tracing;

struct Line {
    subscriber: Dispatch,
    provider: String,
    level: Level,
    subsystem: Subsystem,
    text: String,
    _exit: ExitDelay,
}

pub(crate) fn install() {
    fabric_core::log::set_default_logger(&Tracing);
}

/// libfabric's `trace` is about objects, and says more than its `warn` and less than its `info`.
fn level_of(level: Level) -> tracing::Level {
    match level {
        Level::Warn => tracing::Level::WARN,
        Level::Trace | Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    }
}

/// This thread's subscriber. A line that a subscriber itself causes has none, or there would be no end of them.
fn subscriber() -> Option<Dispatch> {
    let is_possible = LevelFilter::current() != LevelFilter::OFF && !IS_FORWARDER.get();
    is_possible.then(|| tracing::dispatcher::get_default(Dispatch::clone)).filter(|it| !it.is::<NoSubscriber>())
}

// SAFETY: it only queues lines, and runs no subscriber.
unsafe impl Logger for Tracing {
    fn enabled(&self, _provider: &str, level: Level, _subsystem: Subsystem) -> Option<bool> {
        subscriber().map(|_| level_of(level) <= LevelFilter::current())
    }

    fn write(&self, provider: &str, level: Level, subsystem: Subsystem, line: &str) -> bool {
        let queue = || {
            let (subscriber, _exit) = (subscriber()?, ExitDelay::new()?);
            let line =
                Line { subscriber, provider: provider.to_owned(), level, subsystem, text: line.to_owned(), _exit };
            forwarder()?.try_send(line).ok()
        };
        queue().is_some()
    }
}

fn forwarder() -> Option<SyncSender<Line>> {
    static CURRENT: Mutex<Option<(u32, SyncSender<Line>)>> = Mutex::new(None);
    let mut current = CURRENT.lock();
    // A forked child inherits the value and not the thread.
    if current.as_ref().is_none_or(|(process, _)| *process != std::process::id()) {
        let (sender, lines) = mpsc::sync_channel(MAX_WAITING);
        let forward = move || {
            IS_FORWARDER.set(true);
            for line in lines {
                // A subscriber's panic has been printed, and must not end the log.
                _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| emit(&line)));
            }
        };
        fabric_core::sync::detach_quietly(c"rfabric-log", forward).ok()?;
        std::mem::forget(current.replace((std::process::id(), sender)));
    }
    current.as_ref().map(|(_, sender)| sender.clone())
}

fn emit(Line { subscriber, provider, level, subsystem, text, .. }: &Line) {
    let subsystem = subsystem.name();
    tracing::dispatcher::with_default(subscriber, || match level_of(*level) {
        tracing::Level::WARN => tracing::warn!(target: "rfabric", provider, subsystem, "{text}"),
        tracing::Level::INFO => tracing::info!(target: "rfabric", provider, subsystem, "{text}"),
        _ => tracing::debug!(target: "rfabric", provider, subsystem, "{text}"),
    });
}

//! Where a result becomes a code for C, a refusal becomes text, and a panic stops.

use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fabric_core::log::{self, Level, Subsystem, Throttle};
use fabric_core::{Error, ErrorKind, Fault, Reserve, Result};

use crate::arguments::c_string;
use crate::thread_texts::ThreadTexts;

static LAST_ERROR: ThreadTexts<1> = ThreadTexts::new();

/// What a call returns to C: a count, or a negative code.
pub(crate) trait Status {
    fn new(value: isize) -> Self;
}

impl Status for isize {
    #[inline(always)]
    fn new(value: isize) -> Self {
        value
    }
}

impl Status for c_int {
    #[inline(always)]
    fn new(value: isize) -> Self {
        value as Self
    }
}

/// Whether a refusal is printed although `FI_LOG_LEVEL` is unset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Voice {
    Loud,
    Quiet,
    /// Quiet only about what is not there: programs ask for optional features and shared objects to see.
    Opening,
}

/// Runs a call of the data path, which needs little stack. The user must see its refusal.
#[inline(always)]
pub(crate) fn transfer<S: Status>(name: &'static str, work: impl FnOnce() -> Result<usize>) -> S {
    S::new(run(name, Voice::Loud, work))
}

/// Runs any other call whose refusal the user must see.
pub(crate) fn call<S: Status>(name: &'static str, work: impl FnOnce() -> Result<usize>) -> S {
    run_with_room(name, Voice::Loud, work)
}

/// Runs a call that healthy programs make in order to find something out.
pub(crate) fn probe<S: Status>(name: &'static str, work: impl FnOnce() -> Result<usize>) -> S {
    run_with_room(name, Voice::Quiet, work)
}

/// Runs a call that opens an object.
pub(crate) fn opening<S: Status>(name: &'static str, work: impl FnOnce() -> Result<usize>) -> S {
    run_with_room(name, Voice::Opening, || Reserve::check().and_then(|()| work()))
}

fn run_with_room<S: Status>(name: &'static str, voice: Voice, work: impl FnOnce() -> Result<usize>) -> S {
    let (mut work, mut status) = (Some(work), 0);
    let mut run = || status = work.take().map_or(0, |work| run(name, voice, work));
    // SAFETY: `run` catches a panic, and a cancellation is held off.
    crate::cancellation::held_off(|| unsafe { crate::stack::with_room(&mut run) });
    S::new(status)
}

#[inline(always)]
fn run(name: &'static str, voice: Voice, work: impl FnOnce() -> Result<usize>) -> isize {
    let translate = || match work() {
        Ok(count) => count as isize,
        Err(error) if error.is_bare() => -(error.errno() as isize),
        Err(error) => refuse(error.in_call(name), voice),
    };
    catch_unwind(AssertUnwindSafe(translate)).unwrap_or_else(|_| panicked(name))
}

#[cold]
fn panicked(name: &'static str) -> isize {
    let fault = Fault::new(ErrorKind::Other, "the library panicked").remedy("report this with the message on stderr");
    refuse(Error::from(fault).in_call(name), Voice::Loud)
}

/// Records and perhaps prints a refusal, and gives its negative code.
#[cold]
pub(crate) fn refuse(error: Error, voice: Voice) -> isize {
    static LINES: Throttle = Throttle::new();
    LAST_ERROR.keep(c_string(&error));
    let loud = voice == Voice::Loud
        || voice == Voice::Opening && !matches!(error.kind(), ErrorKind::NotImplemented | ErrorKind::NotFound);
    let provider = error.object().and_then(|object| object.split(' ').next()).unwrap_or("core");
    if log::enabled(provider, Level::Warn, Subsystem::Core) {
        log::write(provider, Level::Warn, Subsystem::Core, &error);
    } else if loud {
        LINES.announce(&error);
    }
    -(error.errno() as isize)
}

pub(crate) fn last_error() -> *const c_char {
    LAST_ERROR.latest()
}

/// The refusal of something that the library does not have.
pub(crate) fn absent_feature(what: impl Display) -> Error {
    Fault::new(ErrorKind::NotImplemented, format!("this library has no {what}")).into()
}

/// An entry for a table of operations that refuses by name, with one letter for each argument.
macro_rules! absent {
    ($run:ident, $call:literal, $what:literal, $($argument:ident)*) => {{
        extern "C" fn refuse<$($argument,)* Out: $crate::boundary::Status>($(_: $argument),*) -> Out {
            $crate::boundary::$run($call, || Err($crate::boundary::absent_feature($what)))
        }
        Some(refuse)
    }};
}

//! Keeping the calls that open or close something apart from a suspension.

use super::process::{Process, State};
use crate::sync::Deadline;
use crate::{ErrorKind, Fault, Result};

/// While it lasts the process is not suspended. A thread may hold several.
#[must_use]
pub struct Admission(&'static Process);

/// Waits until the process is not suspended. The thread that suspended it is refused instead.
pub fn admit() -> Result<Admission> {
    let process = Process::current();
    let may_go_on = |state: &State| !state.is_suspended || state.suspenders.contains(&std::thread::current().id());
    let Some(mut state) = process.once(Deadline::after(None), may_go_on).filter(|state| !state.is_suspended) else {
        let fault = Fault::new(ErrorKind::Again, "this thread has suspended the process");
        return Err(fault.remedy("call rfabric_resume first").into());
    };
    state.admitted += 1;
    Ok(Admission(process))
}

/// As [`admit`], for a call that cannot be refused: the thread that suspended the process resumes it.
/// `None` says that this failed, and that what is still suspended must close as it is.
pub fn admit_closing() -> Option<Admission> {
    admit().or_else(|_| super::resume().and_then(|()| admit())).ok()
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.change(|state| state.admitted -= 1);
    }
}

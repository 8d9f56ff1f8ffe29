//! Whether this process is suspended, and who its members are.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::ThreadId;

use super::{Member, Stage};
use crate::sync::Deadline;

/// The locks are the standard library's, which keep no state outside themselves for a fork to break.
#[derive(Default)]
pub(super) struct Process {
    id: u32,
    state: Mutex<State>,
    changed: Condvar,
    members: Mutex<Vec<(Stage, Weak<dyn Member>)>>,
    pub(super) is_controlled: Mutex<bool>,
    pub(super) is_exiting: AtomicBool,
}

#[derive(Default)]
pub(super) struct State {
    /// Whether a thread is suspending or resuming.
    in_transition: bool,
    pub(super) is_suspended: bool,
    /// The application's threads that suspended, which must not wait for themselves to resume.
    pub(super) suspenders: HashSet<ThreadId>,
    /// The calls that a suspension must wait for.
    pub(super) admitted: usize,
}

/// The right to suspend or resume.
pub(super) struct Transition<'a>(&'a Process);

impl Drop for Transition<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.in_transition = false);
    }
}

impl Process {
    /// A forked child starts afresh: what it inherited is its parent's, and is left alone.
    pub(super) fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
        let id = std::process::id();
        loop {
            let known = CURRENT.load(SeqCst);
            // SAFETY: it is null or a value that is never freed.
            if let Some(process) = unsafe { known.as_ref() }.filter(|process| process.id == id) {
                return process;
            }
            // If another thread is first, this one's is never used.
            let _ =
                CURRENT.compare_exchange(known, Box::leak(Box::new(Self { id, ..Self::default() })), SeqCst, SeqCst);
        }
    }

    pub(super) fn enrol(&self, stage: Stage, member: Weak<dyn Member>) {
        let mut members = lock(&self.members);
        if members.len() == members.capacity() {
            members.retain(|(_, member)| member.strong_count() > 0);
        }
        members.push((stage, member));
    }

    pub(super) fn members(&self, stage: Stage) -> Vec<Arc<dyn Member>> {
        lock(&self.members).iter().filter(|(of, _)| *of == stage).filter_map(|(_, member)| member.upgrade()).collect()
    }

    pub(super) fn is_suspended(&self) -> bool {
        lock(&self.state).is_suspended
    }

    pub(super) fn begin_transition(&self, deadline: Deadline) -> Option<Transition<'_>> {
        self.once(deadline, |state| !state.in_transition)?.in_transition = true;
        Some(Transition(self))
    }

    /// Waits for the admitted calls to end, and admits no more. Returns whether any could be before.
    pub(super) fn close_doors(&self, suspender: Option<ThreadId>, deadline: Deadline) -> Option<bool> {
        let mut state = self.once(deadline, |state| state.admitted == 0)?;
        state.suspenders.extend(suspender);
        Some(!std::mem::replace(&mut state.is_suspended, true))
    }

    pub(super) fn open_doors(&self) {
        self.change(|state| (state.is_suspended, state.suspenders) = (false, HashSet::new()));
    }

    pub(super) fn change(&self, work: impl FnOnce(&mut State)) {
        work(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// The state once it is `wanted`, or nothing at `deadline`.
    pub(super) fn once(&self, deadline: Deadline, wanted: impl Fn(&State) -> bool) -> Option<MutexGuard<'_, State>> {
        let (state, unwanted) = (lock(&self.state), |state: &mut State| !wanted(state));
        let state = match deadline.remaining() {
            None => self.changed.wait_while(state, unwanted).unwrap_or_else(PoisonError::into_inner),
            Some(left) => {
                self.changed.wait_timeout_while(state, left, unwanted).unwrap_or_else(PoisonError::into_inner).0
            }
        };
        wanted(&state).then_some(state)
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Counters.

use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fabric_abi::{fi_cntr_attr, fid_cntr};
use fabric_core::provider::{self, Waitable};
use fabric_core::sync::Deadline;
use fabric_core::{CounterAttr, ErrorKind, Result, WaitObject};

use crate::domain::Scope;
use crate::object::Object;
use crate::{api, wait};

pub struct Counter {
    pub object: Object<fid_cntr>,
    wait: WaitObject,
    /// The failures that the caller knows of. A wait in turns cannot begin by reading them: that
    /// makes progress, and could take in the very failure that should end the wait.
    known_errors: AtomicU64,
}

impl Counter {
    pub fn open(scope: &Arc<Scope>, attr: &CounterAttr) -> Result<Self> {
        let mut c_attr = fi_cntr_attr {
            events: attr.events.0,
            wait_obj: attr.wait.0,
            wait_set: null_mut(),
            flags: attr.flags.bits(),
        };
        let domain = scope.domain();
        // SAFETY: the domain is open, and the attributes outlive the call.
        let open = |out| unsafe { call!((*domain).ops, cntr_open(domain, &mut c_attr, out, null_mut())) };
        Ok(Self { object: Object::open(scope, "fi_cntr_open", open)?, wait: attr.wait, known_errors: 0.into() })
    }

    /// # Safety
    ///
    /// `counter` is what [`Object::with`] gave.
    unsafe fn learn_errors(&self, counter: *mut fid_cntr) -> u64 {
        // SAFETY: the counter is open.
        let errors = unsafe { entry!((*counter).ops, readerr).map_or(0, |read| read(counter)) };
        self.known_errors.store(errors, Relaxed);
        errors
    }
}

// SAFETY: the descriptor belongs to something that it keeps.
unsafe impl Waitable for Counter {
    fn descriptor(&self) -> Result<RawFd> {
        wait::descriptor(&self.object, self.wait)
    }

    fn try_wait(&self) -> Result<()> {
        wait::try_wait(&self.object)
    }
}

impl provider::Counter for Counter {
    fn read(&self) -> u64 {
        // SAFETY: the counter is open.
        self.object.with(|counter| unsafe { entry!((*counter).ops, read).map_or(0, |read| read(counter)) })
    }

    fn read_errors(&self) -> u64 {
        // SAFETY: the pointer comes from `with`.
        self.object.with(|counter| unsafe { self.learn_errors(counter) })
    }

    fn add(&self, value: u64) -> Result<()> {
        // SAFETY: the counter is open.
        self.object.call("fi_cntr_add", |it| unsafe { call!((*it).ops, add(it, value)) }).map(drop)
    }

    fn add_errors(&self, value: u64) -> Result<()> {
        // SAFETY: the counter is open.
        self.object.call("fi_cntr_adderr", |it| unsafe { call!((*it).ops, adderr(it, value)) })?;
        self.known_errors.fetch_add(value, Relaxed);
        Ok(())
    }

    fn set(&self, value: u64) -> Result<()> {
        // SAFETY: the counter is open.
        self.object.call("fi_cntr_set", |it| unsafe { call!((*it).ops, set(it, value)) }).map(drop)
    }

    fn set_errors(&self, value: u64) -> Result<()> {
        // SAFETY: the counter is open.
        self.object.call("fi_cntr_seterr", |it| unsafe { call!((*it).ops, seterr(it, value)) })?;
        self.known_errors.store(value, Relaxed);
        Ok(())
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let (deadline, errors) = (Deadline::after(timeout), self.known_errors.load(Relaxed));
        let in_turns = !self.object.scope.is_thread_safe();
        loop {
            let (turn, is_last) = wait::next_turn(&self.object.scope, deadline);
            // SAFETY: the counter is open, and the pointer comes from `with`.
            let (status, failed) = self.object.with(|counter| unsafe {
                let status = call!((*counter).ops, wait(counter, threshold, turn));
                (status, in_turns && status < 0 && self.learn_errors(counter) != errors)
            });
            if !api::is(status, ErrorKind::TimedOut) {
                return self.object.scope.api.check("fi_cntr_wait", status).map(drop);
            } else if failed {
                return Err(ErrorKind::FailureAvailable.into());
            } else if is_last {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

//! A worker as a member of its process's suspensions.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fabric_core::suspension::{self, Admission, Member, Stage, Status};
use fabric_core::{Error, Faults, Result};

use super::{Inside, Worker};

pub(in crate::objects) fn enrol(worker: &Arc<Worker>, admission: &Admission) {
    suspension::enrol(admission, Stage::Endpoint, Arc::<Worker>::downgrade(worker));
    #[cfg(feature = "test-hooks")]
    OPENED_HERE.with_borrow_mut(|opened| {
        opened.retain(|member| member.strong_count() > 0);
        opened.push(Arc::<Worker>::downgrade(worker));
    });
}

#[cfg(feature = "test-hooks")]
thread_local!(static OPENED_HERE: std::cell::RefCell<Vec<std::sync::Weak<dyn Member>>> = Default::default());

/// An endpoint that this thread opened, for a test that suspends it alone and step by step.
///
/// # Panics
///
/// If there is none at `address`.
#[cfg(feature = "test-hooks")]
pub fn endpoint_at(address: &fabric_core::Address) -> Arc<dyn Member> {
    let is_there = |member: &Arc<dyn Member>| {
        let mut status = Status::default();
        member.describe(&mut status);
        status.endpoints.iter().any(|endpoint| endpoint["address"] == address.to_string())
    };
    let found =
        OPENED_HERE.with_borrow(|opened| opened.iter().rev().filter_map(std::sync::Weak::upgrade).find(is_there));
    found.expect("this thread has opened an endpoint at that address")
}

impl Worker {
    /// Says which endpoint each of an error's faults is about.
    fn attribute(&self, inside: &Inside, error: Error) -> Error {
        let (kind, name) = (error.kind(), self.name(inside));
        Error::with_faults(kind, error.into_faults().into_iter().map(|fault| fault.scope(&name)).collect())
    }

    /// Has the sleepers wake for the carriers again, unless those are suspended.
    fn watch_again(inside: &Inside) -> Result<()> {
        let mut faults = Faults::new();
        for it in &inside.watches {
            if let Some(descriptor) = inside.engine.descriptor().filter(|_| it.is_direct) {
                faults.absorb(it.watch.add(descriptor));
            }
            it.watch.wake();
        }
        faults.into_result()
    }

    fn name(&self, inside: &Inside) -> String {
        format!("{} endpoint {}", self.provider, inside.engine.address())
    }
}

impl Member for Worker {
    fn suspend(&self) -> Result<Option<String>> {
        let step = self.lock_unbiased(|inside| {
            // Nothing will read what makes the descriptor ready, so a sleeper would spin.
            if let Some(descriptor) = inside.engine.descriptor() {
                for it in &inside.watches {
                    it.watch.remove(descriptor);
                }
            }
            let outcome = inside.engine.suspend();
            if outcome.is_err() {
                _ = Self::watch_again(inside);
            }
            let wait = outcome.map_err(|error| self.attribute(inside, error))?;
            Ok(wait.map(|peer| match peer {
                Some(peer) => format!("the peer {peer} to answer {}", self.name(inside)),
                None => format!("{} to let go of its connections", self.name(inside)),
            }))
        });
        step.unwrap_or(Ok(None))
    }

    fn resume(&self) -> Result<()> {
        let resumed = self.lock_unbiased(|inside| {
            if !inside.engine.is_suspended() {
                return Ok(());
            }
            inside.engine.resume().map_err(|error| self.attribute(inside, error))?;
            self.watcher.wake();
            Self::watch_again(inside)
        });
        resumed.unwrap_or(Ok(()))
    }

    fn describe(&self, status: &mut Status) {
        if self.is_closing.load(Ordering::Relaxed) {
            if self.lock.try_lock_unbiased().is_none() {
                status.blockers.push(format!("a {} endpoint that is closing, and waits for its peers", self.provider));
            }
            return;
        }
        self.lock_unbiased(|inside| {
            let ((entry, blockers), name) = (inside.engine.describe(&self.provider), self.name(inside));
            status.endpoints.push(entry);
            status.blockers.extend(blockers.iter().map(|blocker| format!("{blocker} of {name}")));
        });
    }
}

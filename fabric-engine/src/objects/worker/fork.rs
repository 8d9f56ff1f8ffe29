//! A worker through a fork: either the parent or a child that becomes a daemon goes on with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fabric_core::fork::{self, Handover, Heritable, Outcome};
use fabric_core::sync::{BiasedGuard, Deadline};
use fabric_core::{Error, ErrorKind, Fault, suspension};

use super::{Inside, Worker};
use crate::progress;
use crate::protocol::RegionEntry;

/// How long a fork waits for a thread that is inside. A daemon has no such thread.
const PATIENCE: Duration = Duration::from_millis(20);

/// No process has this id.
const NOBODY: u32 = 0;

type Guard<'a> = BiasedGuard<'a, Option<Inside>>;

impl Worker {
    /// Whether it is another process's. A forked child has its memory, but not its connections.
    pub(in crate::objects) fn is_inherited(&self) -> bool {
        self.process.load(SeqCst) != std::process::id()
    }

    /// A child has closed something that the worker uses, which it therefore cannot take over any more.
    pub(in crate::objects) fn forfeit(&self) {
        self.process.store(NOBODY, SeqCst);
    }

    /// A child has closed a region. That takes effect if it goes on with the worker, and before anything else does.
    pub(super) fn revoke_later(&self, key: u64, region: &Arc<RegionEntry>) {
        let mut guard = self.lock.try_lock_unbiased();
        match guard.as_mut().and_then(|guard| guard.as_mut()).filter(|inside| inside.handover.is_some()) {
            Some(inside) => inside.revoked.push((key, region.clone())),
            None => self.forfeit(),
        }
    }

    /// Takes `guard` again once it is decided who goes on after a fork.
    #[cold]
    pub(super) fn claim<'a>(&'a self, mut guard: Guard<'a>) -> Guard<'a> {
        while let Some(handover) = guard.as_ref().and_then(|inside| inside.handover.clone()) {
            drop(guard);
            handover.claim();
            guard = self.lock.lock_unbiased();
        }
        guard
    }

    /// Why a worker that has no engine refuses a call.
    #[cold]
    pub(super) fn absence(&self) -> Error {
        if !self.is_inherited() {
            return ErrorKind::BadState.into();
        }
        let fault = Fault::new(ErrorKind::BadState, "another process has gone on with the endpoint after a fork");
        let remedy =
            "open another in this process; or have a daemon call setsid, and its parent exit, right after the fork";
        fault.remedy(remedy).into()
    }

    /// Before an exit: whether the worker is left to a child, which may be a daemon.
    pub(super) fn is_left_to_child(&self) -> bool {
        let Some(mut guard) = self.lock.try_lock_unbiased() else { return false };
        let Some((handover, engine)) = guard.as_mut().and_then(|it| Some((it.handover.clone()?, &mut it.engine)))
        else {
            return false;
        };
        let has_heir = handover.has_heir();
        if has_heir && !engine.holds_messages() {
            return true;
        }
        drop(guard);
        std::thread::sleep(if has_heir { handover.grace_left() } else { Duration::ZERO });
        handover.claim();
        false
    }

    fn move_in(self: &Arc<Self>) {
        self.process.store(std::process::id(), SeqCst);
        if let Ok(admission) = suspension::admit() {
            super::enrol(self, &admission);
        }
        // The fabric's opening has reported a bad setting.
        _ = suspension::control::start_if_asked();
        progress::drain_at_exit(Arc::<Self>::downgrade(self));
        self.watcher.move_in();
    }
}

impl Heritable for Worker {
    fn freeze(&self, handover: &Arc<Handover>) -> Option<bool> {
        let deadline = Deadline::after(Some(PATIENCE));
        let mut guard = loop {
            if self.is_inherited() || self.is_closing.load(SeqCst) || deadline.has_passed() {
                return None;
            }
            match self.lock.try_lock_unbiased() {
                Some(guard) => break guard,
                None => std::thread::yield_now(),
            }
        };
        let inside = guard.as_mut().filter(|inside| inside.engine.survives_fork())?;
        inside.engine.flush();
        (inside.handover, inside.watched) = (Some(handover.clone()), true);
        let has_peers = inside.engine.has_peers();
        // Until then the handover keeps the sockets open, even if this process dies.
        if has_peers {
            self.watcher.set(fork::GRACE);
        }
        Some(has_peers)
    }

    unsafe fn thaw(&self) {
        // SAFETY: the caller vouches that no other thread exists, and that it holds no guard.
        unsafe { self.lock.forget_holders() }
    }

    fn settle(self: Arc<Self>, outcome: Outcome) {
        let mut guard = self.lock.lock_unbiased();
        let Some(inside) = guard.as_mut() else { return };
        match outcome {
            Outcome::Kept => inside.handover = None,
            // It may be half way through any change, and dropping it would disturb the process that has it.
            Outcome::Lost => {
                self.forfeit();
                std::mem::forget(guard.take());
            }
            Outcome::Inherited if self.process.load(SeqCst) == NOBODY => *guard = None,
            Outcome::Inherited => {
                inside.handover = None;
                for (key, region) in std::mem::take(&mut inside.revoked) {
                    inside.engine.revoke(key, &region);
                }
                drop(guard);
                self.move_in();
            }
        }
    }
}

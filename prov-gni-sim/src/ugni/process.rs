//! What the device keeps for each process.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix_futex_sync::Mutex;

use super::memory::Table;
use super::node::Ledger;

#[derive(Default)]
pub(super) struct Process {
    id: u32,
    pub ledger: Mutex<Ledger>,
    /// Taken before `memory`.
    pub atomic_unit: std::sync::Mutex<()>,
    pub memory: Mutex<Table>,
}

impl Process {
    /// A forked child starts afresh, and never touches its parent's locks or descriptors.
    pub fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let known = CURRENT.load(Acquire);
            // SAFETY: whatever is stored here was leaked.
            if let Some(process) = unsafe { known.as_ref() }.filter(|process| process.is_current()) {
                return process;
            }
            let fresh = Box::leak(Box::new(Self { id: std::process::id(), ..Self::default() }));
            _ = CURRENT.compare_exchange(known, fresh, AcqRel, Acquire);
        }
    }

    pub fn is_current(&self) -> bool {
        self.id == std::process::id()
    }
}

/// Closes what the device keeps open for this process, once that has no registration and no claim.
pub fn close_if_idle() {
    Process::current().memory.lock().close_if_idle();
    Process::current().ledger.lock().close_if_idle();
}

/// Whether there is anything that [`close_if_idle`] has not closed.
pub fn is_open() -> bool {
    let has_pipe = Process::current().memory.lock().is_open();
    has_pipe || Process::current().ledger.lock().is_open()
}

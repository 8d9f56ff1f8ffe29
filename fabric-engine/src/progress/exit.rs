//! What was reported as sent still leaves a process that exits without closing its endpoints.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use fabric_core::fork::Mutex;
use fabric_core::sync::Deadline;

use crate::host;

/// An endpoint that has something to do before its process ends.
pub(crate) trait Departing: Send + Sync {
    /// Begins, unless the endpoint is in use until `deadline`. Each call of the result takes a step, and says
    /// whether another is needed. The last, which is given `true`, says goodbye.
    fn depart(self: Arc<Self>, deadline: Deadline) -> Option<Box<dyn FnMut(bool) -> bool>>;
}

/// How long other threads have to finish their calls.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

static ENDPOINTS: Mutex<Vec<Weak<dyn Departing>>> = Mutex::new(Vec::new());

/// The process that the endpoints belong to. A forked child must leave its parent's alone.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// This runs after every `atexit` handler and C++ destructor, which may still use their endpoints.
// SAFETY: the section holds functions of exactly this type.
#[unsafe(link_section = ".fini_array")]
#[used]
static HOOK: extern "C" fn() = drain_all;

pub(crate) fn drain_at_exit(endpoint: Weak<dyn Departing>) {
    let mut endpoints = ENDPOINTS.lock();
    let inherited = OWNER.swap(std::process::id(), Ordering::Relaxed) != std::process::id();
    endpoints.retain(|endpoint| !inherited && endpoint.strong_count() > 0);
    endpoints.push(endpoint);
}

extern "C" fn drain_all() {
    if OWNER.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    // A panic has been printed, and must not unwind into C.
    let _ = std::panic::catch_unwind(|| {
        let deadline = Deadline::after(Some(PATIENCE));
        fabric_core::suspension::end_for_exit(deadline);
        let endpoints = std::mem::take(&mut *ENDPOINTS.lock());
        // All wait together, because they may be waiting for each other.
        let mut steps: Vec<_> = endpoints.iter().filter_map(|endpoint| endpoint.upgrade()?.depart(deadline)).collect();
        while steps.iter_mut().map(|step| step(false)).filter(|&waits| waits).count() > 0 {
            host::nap(None);
        }
        for step in &mut steps {
            step(true);
        }
    });
}

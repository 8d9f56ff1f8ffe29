//! What a `fork` does to the library.
//!
//! The child has one thread, so it must inherit no lock of the process's that another thread holds: see
//! [`defer`]. And it has a copy of every endpoint, which only one of the two may go on with: see [`Handover`].

mod gate;
mod handover;

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub use gate::{Deferral, Mutex, MutexGuard, defer};
pub use handover::{GRACE, Handover, Heritable, Outcome, enrol};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// What the forking thread holds from before the fork until after it.
struct Held {
    offer: Option<handover::Offer>,
    closed: gate::Closed,
}

// With no destructor, it never allocates.
thread_local!(static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) });

/// At load time, since a fork could catch any later registration half done.
// SAFETY: the section holds functions of exactly this type.
#[unsafe(link_section = ".init_array")]
#[used]
static HOOK: extern "C" fn() = register;

extern "C" fn register() {
    // SAFETY: the handlers are functions of the library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

extern "C" fn before() {
    let closed = gate::close();
    // A panic has been printed, and must not unwind into C.
    let offer = std::panic::catch_unwind(handover::Offer::make).unwrap_or(None);
    closed.note_ready();
    HELD.set(Some(ManuallyDrop::new(Held { offer, closed })));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(Held { offer, closed }) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    closed.forget_other_threads();
    match offer {
        Some(offer) => offer.receive(closed.is_breached()),
        None => crate::sync::unshared::replace_all(None),
    }
    handover::start_leases();
}

/// Tells an object that is not an endpoint that a forked child is using it, which then wants its endpoints too.
pub(crate) struct Birth(AtomicU32);

impl Birth {
    pub(crate) fn now() -> Self {
        Self(GENERATION.load(Relaxed).into())
    }

    pub(crate) fn note_use(&self) {
        let generation = GENERATION.load(Relaxed);
        if self.0.load(Relaxed) != generation {
            handover::claim_inherited();
            self.0.store(generation, Relaxed);
        }
    }
}

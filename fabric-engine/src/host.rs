//! Time and chance, which a simulation can take over.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant, SystemTime};

use fabric_core::sync::{Deadline, wait_readable};

/// What the endpoints that one thread steps have in place of a clock, randomness and a progress thread.
#[cfg(feature = "test-hooks")]
pub trait Simulation {
    /// The time.
    fn now(&self) -> Instant;
    /// A number that is not 0.
    fn nonce(&self) -> u64;
    /// An endpoint that is closing waits for the rest of the world.
    fn wait(&self);
    /// Whether IP addresses have secrets, and all endpoints one key file. If not, anyone is admitted.
    fn has_default_keys(&self) -> bool {
        false
    }
}

#[cfg(feature = "test-hooks")]
thread_local!(static SIMULATION: std::cell::RefCell<Option<std::rc::Rc<dyn Simulation>>> = Default::default());

/// Has the endpoints that this thread opens and steps live in `simulation`.
#[cfg(feature = "test-hooks")]
pub fn simulate(simulation: Option<std::rc::Rc<dyn Simulation>>) {
    SIMULATION.set(simulation);
}

macro_rules! simulated {
    ($simulation:pat => $value:expr) => {
        #[cfg(feature = "test-hooks")]
        if let Ok(Some($simulation)) = SIMULATION.try_with(|it| it.borrow().clone()) {
            return $value;
        }
    };
}

pub(crate) fn is_simulated() -> bool {
    simulated!(_ => true);
    false
}

/// Microseconds by a clock that hosts roughly share.
pub(crate) fn wall_time() -> u64 {
    simulated!(simulation => {
        thread_local!(static START: Instant = now());
        START.with(|&start| simulation.now().saturating_duration_since(start)).as_micros() as u64
    });
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

pub(crate) fn has_default_keys() -> bool {
    simulated!(simulation => simulation.has_default_keys());
    true
}

pub(crate) fn now() -> Instant {
    simulated!(simulation => simulation.now());
    Instant::now()
}

/// A random number that is not 0.
pub(crate) fn nonce() -> u64 {
    simulated!(simulation => simulation.nonce());
    fabric_core::system::nonce()
}

/// Waits a moment, or until `descriptor` is readable. Nothing signals that a peer's host has taken something.
pub(crate) fn nap(descriptor: Option<BorrowedFd<'_>>) {
    simulated!(simulation => fabric_core::sync::rank::as_another_thread(|| simulation.wait()));
    match descriptor {
        Some(descriptor) => _ = wait_readable(descriptor, Deadline::after(Some(Duration::from_millis(1)))),
        None => std::thread::sleep(Duration::from_micros(100)),
    }
}

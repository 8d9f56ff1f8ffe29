//! Work that blocks, done on a thread of its own for the sake of an executor.

use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use fabric_core::{Address, ErrorKind, Fault, Result};
use futures_channel::oneshot;

use crate::wording::Called;

/// The id of the process that has such work, above the count of it. A forked child has none of the threads.
static UNFINISHED: AtomicU64 = AtomicU64::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Parses an address as [`str::parse`] does, and looks a host's name up without blocking the executor.
pub async fn resolve(address: &str) -> Result<Address> {
    if let Ok(address) = Address::parse_without_lookup(address) {
        return Ok(address);
    }
    let text = address.to_owned();
    let no_thread =
        |_| Err(Fault::new(ErrorKind::NoSpace, format!("no thread is left to look \"{address}\" up")).into());
    spawn(c"rfabric-resolve", move || text.parse()).await.unwrap_or_else(no_thread).called("resolve")
}

/// Starts `work`. If there is no thread for it, it is dropped here, and the receiver is told so.
pub(crate) fn spawn<T: Send + 'static>(
    name: &'static CStr,
    work: impl FnOnce() -> T + Send + 'static,
) -> oneshot::Receiver<T> {
    let (sender, receiver) = oneshot::channel();
    _ = fabric_core::sync::detach_quietly(name, move || _ = sender.send(work()));
    receiver
}

/// While one exists, `exit` and a return from `main` wait.
pub(crate) struct ExitDelay(());

impl ExitDelay {
    /// `None` once it is too late.
    pub(crate) fn new() -> Option<Self> {
        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        if !IS_HOOKED.swap(true, SeqCst) {
            // SAFETY: the function takes nothing and does not unwind.
            unsafe { libc::atexit(wait_for_all) };
        }
        let ours = u64::from(std::process::id()) << u32::BITS;
        _ = UNFINISHED.fetch_update(SeqCst, SeqCst, |old| Some(ours + count_in(old) + 1));
        Some(Self(())).filter(|_| !IS_EXITING.load(SeqCst))
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }
}

fn count_in(unfinished: u64) -> u64 {
    if unfinished >> u32::BITS == u64::from(std::process::id()) { unfinished & u64::from(u32::MAX) } else { 0 }
}

extern "C" fn wait_for_all() {
    IS_EXITING.store(true, SeqCst);
    while count_in(UNFINISHED.load(SeqCst)) > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
}

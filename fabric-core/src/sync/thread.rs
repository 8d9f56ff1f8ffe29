//! What the library needs from the system's threads.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use rustix::thread::{MembarrierCommand, membarrier};

/// A number, never zero, that no other living thread has.
///
/// It is the thread pointer, because a shared library reaches a `thread_local!` through a call.
#[inline(always)]
pub(super) fn token() -> usize {
    let pointer: usize;
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the ABI keeps the thread pointer at fs:0.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags, pure));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: the register can always be read.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags, pure));
    }
    #[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
    {
        thread_local!(static MARK: u8 = const { 0 });
        pointer = MARK.with(|mark| std::ptr::from_ref(mark).addr());
    }
    pointer
}

/// Whether [`fence_all`] works here. The first call is quick only while the process has one thread.
pub(super) fn can_fence_all() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    let _no_fork = crate::fork::defer();
    *REGISTERED.get_or_init(|| !cfg!(miri) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
}

/// Makes every running thread of the process execute a memory fence.
pub(super) fn fence_all() {
    let expedited = || membarrier(MembarrierCommand::PrivateExpedited);
    // A process that was restored from a checkpoint may have lost its registration.
    let fenced = expedited()
        .or_else(|_| membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| expedited()))
        .or_else(|_| membarrier(MembarrierCommand::Global));
    if fenced.is_err() {
        // A seccomp filter came later. No processor holds back a store for anywhere near this long.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// Starts a thread of the library's own, which never takes a signal that the application is
/// waiting for.
pub fn spawn_quietly(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<std::thread::JoinHandle<()>> {
    with_signals_blocked(|| std::thread::Builder::new().name(name.to_owned()).spawn(work))
}

/// As [`spawn_quietly`], for a thread that nobody waits for. One of the standard library's would end the process if
/// memory ran out before it had begun to run.
#[doc(hidden)]
pub fn detach_quietly(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    const STACK_LEN: usize = 2 << 20;
    type Work = Box<dyn FnOnce() + Send>;
    extern "C" fn run(work: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box that was made for this thread.
        let work = unsafe { Box::from_raw(work.cast::<Work>()) };
        // A panic has been printed, and must not unwind into C.
        _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        std::ptr::null_mut()
    }
    let work: *mut Work = Box::into_raw(Box::new(Box::new(move || {
        _ = rustix::thread::set_name(name);
        work()
    })));
    let (mut attr, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised before their use. The thread owns `work` if it has been made.
    unsafe {
        libc::pthread_attr_init(attr.as_mut_ptr());
        libc::pthread_attr_setstacksize(attr.as_mut_ptr(), STACK_LEN);
        libc::pthread_attr_setdetachstate(attr.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        let code = with_signals_blocked(|| libc::pthread_create(thread.as_mut_ptr(), attr.as_ptr(), run, work.cast()));
        libc::pthread_attr_destroy(attr.as_mut_ptr());
        if code != 0 {
            drop(Box::from_raw(work));
            return Err(std::io::Error::from_raw_os_error(code));
        }
    }
    Ok(())
}

/// A thread that `spawn` starts inherits the full mask.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and the caller's mask is put back as it was.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
    }
}

/// Runs `write`, which says whether it has met a broken pipe, and keeps the signal for that from the program.
pub(crate) fn without_broken_pipe_signal(write: impl FnOnce() -> bool) {
    let [mut pipe, mut before, mut pending] = [MaybeUninit::uninit(); 3];
    // SAFETY: each set is filled before it is read, and the caller's mask is put back as it was.
    unsafe {
        libc::sigemptyset(pipe.as_mut_ptr());
        libc::sigaddset(pipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, pipe.as_ptr(), before.as_mut_ptr());
        libc::sigpending(pending.as_mut_ptr());
        if write() && libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 0 {
            libc::sigtimedwait(pipe.as_ptr(), std::ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
    }
}

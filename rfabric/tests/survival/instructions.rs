//! Counting the instructions that another process runs: a cost that no clock or load affects.

use std::cell::Cell;
use std::time::Duration;

use crate::process::{Process, listen, say};

/// After so long without a poll, the progress thread has taken over and sleeps. Until then it leaves its chores to
/// the next poll, which would put them into some counts and not into others.
const HANDOVER: Duration = Duration::from_millis(100);

thread_local! {
    static STOPPED_AT: Cell<Option<libc::timespec>> = const { Cell::new(None) };
}

/// Takes the place of the C library's. Stepping is so slow that every periodic chore would otherwise fall due.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    // SAFETY: the caller gives room for a time.
    unsafe {
        match STOPPED_AT.get().filter(|_| clock == libc::CLOCK_MONOTONIC) {
            Some(stopped) => time.write(stopped),
            None if clock == libc::CLOCK_MONOTONIC => time.write(now()),
            None => return libc::syscall(libc::SYS_clock_gettime, clock, time) as libc::c_int,
        }
    }
    0
}

fn now() -> libc::timespec {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    libc::timespec { tv_sec: now.tv_sec, tv_nsec: now.tv_nsec }
}

/// Runs `body` twice: the second time for a test that is in [`count`].
pub fn counted(body: impl Fn()) {
    // SAFETY: neither takes a pointer, and the tracer discards the signals.
    unsafe {
        say(libc::gettid());
        listen();
        std::thread::sleep(HANDOVER);
        STOPPED_AT.set(Some(now()));
        body();
        libc::raise(libc::SIGUSR2);
        body();
        libc::raise(libc::SIGUSR2);
        STOPPED_AT.set(None);
    }
}

/// Steps `process` through one [`counted`]. It counts no further than `limit`.
pub fn count(process: &mut Process, limit: usize) -> usize {
    let thread: libc::pid_t = process.hear().parse().unwrap();
    // SAFETY: none of the requests that are made here takes a pointer.
    let trace = |request| assert_eq!(unsafe { libc::ptrace(request, thread, 0usize, 0usize) }, 0);
    let is_at_mark = || {
        let mut status = 0;
        // SAFETY: the status outlasts the call.
        assert!(unsafe { libc::waitpid(thread, &mut status, libc::__WALL) } == thread && libc::WIFSTOPPED(status));
        libc::WSTOPSIG(status) == libc::SIGUSR2
    };
    trace(libc::PTRACE_SEIZE);
    process.tell("");
    assert!(is_at_mark());
    let steps = (0..limit).take_while(|_| {
        trace(libc::PTRACE_SINGLESTEP);
        !is_at_mark()
    });
    let steps = steps.count();
    if steps == limit {
        trace(libc::PTRACE_CONT);
        assert!(is_at_mark());
    }
    trace(libc::PTRACE_DETACH);
    steps
}

//! What the rest of a program does to the process: forks, signals, and taking every descriptor.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rfabric::{Endpoint, ErrorKind};
use rustix::process::{Pid, WaitOptions};

use crate::bare::Bare;
use crate::process::{Process, limit_descriptors, listen, program, say, status};
use crate::rig::*;

on!([shm, auto, tcp, gni_sim]:
    forks_and_system_disturb_nothing,
    a_storm_of_signals_disturbs_nothing,
    sending_to_a_dead_peer_raises_no_signal,
    a_tiny_queue_that_is_not_read_loses_nothing,
    a_lack_of_descriptors_is_survived_or_named,
);

/// Starts a process that calls `ours`, and then echoes `rounds` conversations.
fn with_echo(rig: Rig, rounds: usize, test: impl FnOnce(&Endpoint, &mut Process)) {
    let echoer = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        (0..rounds).for_each(|_| echo(&endpoint, peer));
    });
    let ours = rig.open();
    let mut echoer = echoer.start(ours.address());
    test(&ours, &mut echoer);
    assert!(idle_during(&ours, || echoer.wait()).success());
}

/// Runs `body` in a forked child, and waits for that.
fn in_fork(body: impl FnOnce()) {
    // SAFETY: glibc's allocator works in a child, and the library under test promises to.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
        // SAFETY: it takes no pointer.
        unsafe { libc::exit(status.into()) }
    };
    assert_eq!(rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

fn forks_and_system_disturb_nothing(rig: Rig) {
    with_echo(rig, 4, |ours, _| {
        let peer = answer(ours);
        let acts: [&dyn Fn(); 4] = [
            // SAFETY: the string ends with a zero byte.
            &|| assert_eq!(unsafe { libc::system(c"exit 0".as_ptr()) }, 0),
            &|| in_fork(|| {}),
            // SAFETY: the child exits without using or dropping the original.
            &|| in_fork(|| drop(unsafe { std::ptr::read(ours) })),
            &fork_sleeper,
        ];
        for act in acts {
            for (number, len) in SIZES.into_iter().enumerate() {
                ours.receive(ours.buffer(len).unwrap()).post(1).unwrap();
                ours.send(peer, ours.buffer_from(numbered(number, len)).unwrap()).post(0).unwrap();
                act();
                (0..2).for_each(|_| assert!(outcome(ours).unwrap().buffer[..] == numbered(number, len)));
            }
        }
    });
}

fn a_storm_of_signals_disturbs_nothing(rig: Rig) {
    const ROUNDS: usize = 20;
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    /// Interrupts the calling thread's system calls for as long as `body` runs.
    fn in_storm(body: impl FnOnce()) {
        // SAFETY: the handler only counts. With no SA_RESTART, each call that it interrupts fails.
        let target = unsafe {
            let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
            libc::pthread_self()
        };
        let is_over = AtomicBool::new(false);
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    // SAFETY: the target outlasts this scope.
                    unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                    std::thread::sleep(Duration::from_micros(20));
                }
            });
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            is_over.store(true, Relaxed);
            outcome
        });
        assert!(outcome.is_ok() && SIGNALS.load(Relaxed) > 0);
    }
    let echoer = program(|address| {
        in_storm(|| {
            for _ in 0..ROUNDS {
                let (endpoint, peer) = caller(rig, address);
                echo(&endpoint, peer);
            }
        });
    });
    let ours = rig.open();
    let mut echoer = echoer.start(ours.address());
    in_storm(|| (0..ROUNDS).for_each(|_| converse(&ours, answer(&ours))));
    assert!(idle_during(&ours, || echoer.wait()).success());
}

fn sending_to_a_dead_peer_raises_no_signal(rig: Rig) {
    let victim = program(|address| {
        let (endpoint, _) = caller(rig, address);
        say("ready");
        idle_during(&endpoint, listen);
    });
    // SAFETY: it restores the default, which Rust's runtime changed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // glibc keeps the signals from 32 on for its threads.
    let handling = || ["SigCgt", "SigIgn"].map(|field| u64::from_str_radix(&status(field), 16).unwrap() << 33);
    let (before, ours) = (handling(), rig.open());
    for len in SIZES {
        let mut victim = victim.start(ours.address());
        let peer = answer(&ours);
        idle_during(&ours, || victim.expect("ready"));
        drop(victim);
        // The first write draws the reset, and the later ones meet it.
        for _ in 0..10 {
            ours.send(peer, ours.buffer(len).unwrap()).delivered().post(0).unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        (0..10).for_each(|_| assert!(outcome(&ours).is_err()));
    }
    assert_eq!(handling(), before);
}

fn a_tiny_queue_that_is_not_read_loses_nothing(rig: Rig) {
    const COUNT: usize = 2000;
    let echoer = program(|address| {
        let endpoint = rig.open();
        let peer = meet(&endpoint, address);
        say(endpoint.address());
        for number in 0..COUNT {
            expect_numbered(&endpoint, number, 8);
            send_numbered(&endpoint, peer, number, 8);
        }
        endpoint.send(peer, endpoint.buffer(0).unwrap()).delivered().wait(PATIENCE).unwrap();
    });
    let sent: &[u8] = (0..COUNT).flat_map(|number| numbered(number, 8)).collect::<Vec<_>>().leak();
    let mut received = [0; 8 * COUNT];
    let ours = Bare::open(&rig.plain_hints().automatic_progress(), 2);
    let mut echoer = echoer.start(ours.address());
    let peer = ours.meet(&echoer.hear());
    for (number, (message, room)) in sent.chunks(8).zip(received.chunks_mut(8)).enumerate() {
        // SAFETY: the array outlasts the endpoint, and is left alone until everything has completed.
        unsafe { ours.receive(room, None, 2 * number) };
        ours.send(peer, None, message, 2 * number + 1).unwrap();
    }
    assert!(echoer.wait().success());

    let mut contexts: Vec<_> = std::iter::from_fn(|| ours.completion(Duration::from_millis(10))).collect();
    contexts.sort_unstable();
    assert!(contexts.iter().copied().eq(0..2 * COUNT), "{} completions", contexts.len());
    assert!(received == sent);
}

fn a_lack_of_descriptors_is_survived_or_named(rig: Rig) {
    let part = program(|argument| match argument.split_once(' ').unwrap() {
        ("callee", _) => {
            let endpoint = rig.open();
            say(endpoint.address());
            echo(&endpoint, answer(&endpoint));
        }
        (_, address) => {
            listen();
            let (endpoint, peer) = caller(rig, address);
            (0..2).for_each(|_| echo(&endpoint, peer));
        }
    });
    limit_descriptors(256);
    for spare in 0..3 {
        let ours = rig.open();
        let mut others = ["friend", "latecomer", "callee"].map(|role| part.start(format!("{role} {}", ours.address())));
        let callee = meet(&ours, &others[2].hear());
        others[0].tell("");
        let friend = answer(&ours);
        converse(&ours, friend);

        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.truncate(hoard.len() - spare);
        let is_named = |error: rfabric::Error| {
            assert!(error.kind() == ErrorKind::TooManyFiles && error.to_string().contains("ulimit -n"), "{error}");
        };
        match Endpoint::open(&rig.hints()) {
            Ok(_) => assert!(spare == 2, "an endpoint needs a listening socket and an epoll set"),
            Err(error) => is_named(error),
        }
        let first = ours.send(callee, ours.buffer(8).unwrap()).tag(1).start();
        others[1].tell("");
        converse(&ours, friend);
        idle(&ours, Duration::from_millis(100));

        drop(hoard);
        _ = first.and_then(|first| first.wait(PATIENCE)).map_err(|failed| is_named(failed.error));
        let latecomer = answer(&ours);
        (0..2).for_each(|_| converse(&ours, latecomer));
        call(&ours, callee);
        converse(&ours, callee);
        assert!(idle_during(&ours, || others.iter_mut().all(|other| other.wait().success())));
    }
}

//! The process that runs one case, and its peer.

use std::fmt::Display;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Signal, WaitOptions};

use crate::case::Body;
use crate::rig::{Side, Target};
use crate::{Case, Role, Verdict};

/// Names the case that this process was started for.
pub(crate) const VARIABLE: &str = "RFABRIC_CONFORM_CASE";

/// Names its role, if its peer is on another host. Its standard input is then the line to that.
pub(crate) const ROLE: &str = "RFABRIC_CONFORM_ROLE";

/// Surrounds a verdict in the output, where a provider may also write.
const MARK: char = '\u{1e}';

pub(crate) fn assignment() -> Option<String> {
    std::env::var(VARIABLE).ok()
}

/// The first verdict in a worker's output.
pub(crate) fn verdict_in(output: &str) -> Option<Verdict> {
    let (kind, reason) = output.split(MARK).nth(1)?.split_once(' ')?;
    Some(match kind {
        "passed" => Verdict::Passed,
        "skipped" => Verdict::Skipped(reason.to_owned()),
        _ => Verdict::Failed(reason.to_owned()),
    })
}

fn conclude(kind: &str, reason: impl Display) -> ! {
    let _ = std::io::stderr().write_all(format!("{MARK}{kind} {reason}{MARK}\n").as_bytes());
    // SAFETY: it ends the process. No handler runs, since the provider may be the one at fault.
    unsafe { libc::_exit(0) }
}

/// Ends the case as one that does not apply.
pub(crate) fn skip(reason: impl Display) -> ! {
    conclude("skipped", reason)
}

pub(crate) fn run(case: Option<&Case>, target: &Target) -> ! {
    end_with_parent();
    blame("");
    let case = case.expect("the program chose other cases when it was started again");
    match &case.body {
        Body::Bare(body) => body(target),
        Body::Solo(body) => Side::open(target, &case.needs, None, true).run(&**body),
        Body::Pair(body) if std::env::var_os(ROLE).is_some() => {
            let is_initiator = std::env::var(ROLE).is_ok_and(|name| name == Role::Initiator.name());
            blame(if is_initiator { "the initiator: " } else { "the target: " });
            let line = std::io::stdin().as_fd().try_clone_to_owned().expect("the line can be duplicated");
            Side::open(target, &case.needs, Some(line.into()), is_initiator).run(&**body);
        }
        Body::Pair(body) if target.uses_threads => {
            let (near, far) = UnixStream::pair().expect("a socket pair can be made");
            std::thread::scope(|scope| {
                scope.spawn(|| Side::open(target, &case.needs, Some(far), false).run(&**body));
                Side::open(target, &case.needs, Some(near), true).run(&**body);
            });
        }
        Body::Pair(body) => {
            let (near, far) = UnixStream::pair().expect("a socket pair can be made");
            // SAFETY: no other thread of this process is at work yet, so the child inherits no held lock.
            let peer = unsafe { libc::fork() };
            assert!(peer >= 0, "cannot start the peer: {}", std::io::Error::last_os_error());
            let Some(peer) = Pid::from_raw(peer) else {
                drop(near);
                end_with_parent();
                blame("the target: ");
                Side::open(target, &case.needs, Some(far), false).run(&**body);
                // SAFETY: as in `conclude`.
                unsafe { libc::_exit(PEER_PASSED) }
            };
            drop(far);
            blame("the initiator: ");
            let watcher = std::thread::spawn(move || watch(peer));
            Side::open(target, &case.needs, Some(near), true).run(&**body);
            watcher.join().expect("the watcher does not panic");
        }
    }
    conclude("passed", "")
}

/// The status of a peer that has come to the end of its part.
const PEER_PASSED: i32 = 42;

/// Ends the case as soon as the peer has ended in any other way. Its own verdict, if any, is first.
fn watch(peer: Pid) {
    let status = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(peer), WaitOptions::empty()));
    match status.ok().flatten().map(|(_, status)| (status.exit_status(), status.terminating_signal())) {
        Some((Some(PEER_PASSED), _)) => {}
        Some((_, Some(signal))) => conclude("failed", format_args!("the target crashed with signal {signal}")),
        _ => conclude("failed", "the target ended early"),
    }
}

fn blame(who: &'static str) {
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map_or(String::new(), |place| format!("\nat {}:{}", place.file(), place.line()));
        let message =
            panic.payload().downcast_ref::<String>().map(String::as_str).or(panic.payload().downcast_ref().copied());
        conclude("failed", format_args!("{who}{}{place}", message.unwrap_or("it panicked")))
    }));
}

fn end_with_parent() {
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
}

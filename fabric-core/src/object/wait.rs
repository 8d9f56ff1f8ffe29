//! The rules of wait objects, which queues and counters share.

use std::sync::Arc;
use std::time::Duration;

use super::wait_set::{Membership, WaitSet};
use crate::lifecycle::Node;
use crate::provider::Waitable;
use crate::sync::Deadline;
use crate::{ErrorKind, Fault, Result, WaitObject, tolerance};

const SUPPORTED: [WaitObject; 6] =
    [WaitObject::NONE, WaitObject::UNSPEC, WaitObject::SET, WaitObject::FD, WaitObject::YIELD, WaitObject::POLLFD];

/// What is wrong with asking for `wait`, perhaps as a member of `set`.
pub(super) fn unsupported(wait: WaitObject, set: Option<&WaitSet>) -> Option<Fault> {
    if wait == WaitObject::SET && set.is_none() {
        return Some(
            Fault::value(ErrorKind::Invalid, "wait_set", "NULL", "is not valid with FI_WAIT_SET")
                .accepted("a wait set"),
        );
    }
    let refuse = || Fault::value(ErrorKind::NotImplemented, "wait_obj", wait, "is not supported").one_of(SUPPORTED);
    match wait {
        WaitObject::MUTEX_COND => tolerance::excuse("opening a queue", refuse(), "only blocking calls can wait for it"),
        _ => (!SUPPORTED.contains(&wait)).then(refuse),
    }
}

/// What a provider is asked for: sets and lists of descriptors are built on its one descriptor.
pub(super) fn of_provider(wait: WaitObject) -> WaitObject {
    if matches!(wait, WaitObject::SET | WaitObject::POLLFD | WaitObject::MUTEX_COND) { WaitObject::FD } else { wait }
}

/// Puts an object in its set, if it asked for one.
pub(super) fn join(
    wait: WaitObject,
    set: Option<&WaitSet>,
    member: Arc<dyn Waitable + Send + Sync>,
    node: &Node,
) -> Result<Option<Membership>> {
    set.filter(|_| wait == WaitObject::SET).map(|set| set.admit(member, node)).transpose()
}

/// What a wait for an object that has no wait object does, although the manual forbids it.
pub(super) const POLLS: &str = "the call polls";

pub(super) fn no_wait_object() -> Fault {
    let fault = Fault::value(ErrorKind::Invalid, "wait_obj", WaitObject::NONE, "does not allow waiting");
    fault.one_of(&SUPPORTED[1..]).remedy("open the object with a wait object")
}

/// Waits for a queue that has no wait object, if that is tolerated.
pub(super) fn poll_queue<T>(call: &str, timeout: Option<Duration>, read: impl FnMut() -> Result<T>) -> Result<T> {
    tolerance::check(call, no_wait_object(), POLLS)?;
    poll(timeout, ErrorKind::Again, read)
}

/// At the timeout the error is of kind `late`.
pub(super) fn poll<T>(timeout: Option<Duration>, late: ErrorKind, mut read: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Deadline::after(timeout);
    loop {
        match read() {
            Err(error) if error.kind() == ErrorKind::Again && deadline.has_passed() => return Err(late.into()),
            Err(error) if error.kind() == ErrorKind::Again => std::thread::yield_now(),
            outcome => return outcome,
        }
    }
}

pub(super) fn check_has_descriptor(wait: WaitObject, kind: ErrorKind) -> Result<()> {
    let with_descriptor = [WaitObject::FD, WaitObject::UNSPEC, WaitObject::POLLFD, WaitObject::SET];
    if with_descriptor.contains(&wait) {
        return Ok(());
    }
    Err(Fault::value(kind, "wait_obj", wait, "has no descriptor").one_of(with_descriptor).into())
}

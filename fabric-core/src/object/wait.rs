//! The rules of wait objects, which queues and counters share.

use crate::{ErrorKind, Fault, Result, WaitObject};

const SUPPORTED: [WaitObject; 4] = [WaitObject::NONE, WaitObject::UNSPEC, WaitObject::FD, WaitObject::YIELD];

pub(super) fn unsupported(wait: WaitObject) -> Option<Fault> {
    let refuse = || Fault::value(ErrorKind::NotImplemented, "wait_obj", wait, "is not supported").one_of(SUPPORTED);
    (!SUPPORTED.contains(&wait)).then(refuse)
}

pub(super) fn check_can_block(wait: WaitObject) -> Result<()> {
    if wait != WaitObject::NONE {
        return Ok(());
    }
    let fault = Fault::value(ErrorKind::Invalid, "wait_obj", wait, "does not allow waiting");
    Err(fault.one_of(&SUPPORTED[1..]).remedy("open the object with a wait object").into())
}

pub(super) fn check_has_descriptor(wait: WaitObject, kind: ErrorKind) -> Result<()> {
    let with_descriptor = [WaitObject::FD, WaitObject::UNSPEC];
    if with_descriptor.contains(&wait) {
        return Ok(());
    }
    Err(Fault::value(kind, "wait_obj", wait, "has no descriptor").one_of(with_descriptor).into())
}

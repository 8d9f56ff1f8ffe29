use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix_futex_sync::Mutex;
use slab::Slab;

use super::wait;
use crate::lifecycle::{Hold, Node, Object, object};
use crate::provider::Waitable;
use crate::sync::{Deadline, wait_readable};
use crate::{ErrorKind, Fabric, Fault, Result, WaitObject, tolerance};

/// One sleep for many queues and counters. Each joins as it is opened, with [`WaitObject::SET`].
#[derive(Clone)]
pub struct WaitSet(Arc<Shared>);

struct Shared {
    members: Mutex<Slab<Arc<dyn Waitable + Send + Sync>>>,
    epoll: OwnedFd,
    wait: WaitObject,
    node: Node,
    _fabric: Hold<Fabric>,
}

object!(WaitSet);

impl WaitSet {
    pub(super) fn open(fabric: &Fabric, wait: WaitObject) -> Result<Self> {
        let kinds = [WaitObject::UNSPEC, WaitObject::FD, WaitObject::YIELD, WaitObject::POLLFD];
        if !kinds.contains(&wait) {
            let fault = Fault::value(ErrorKind::NotImplemented, "wait_obj", wait, "is not supported for a wait set");
            let fault = fault.one_of(kinds);
            match wait {
                WaitObject::MUTEX_COND => tolerance::check("fi_wait_open", fault, "only fi_wait can wait for it")?,
                _ => return Err(fault.into()),
            }
        }
        let epoll =
            crate::system::epoll().map_err(|error| Fault::system("cannot create an epoll descriptor", error))?;
        let node = fabric.node().child("wait set");
        Ok(Self(Arc::new(Shared { members: Mutex::default(), epoll, wait, _fabric: Hold::new(fabric, &node), node })))
    }

    /// How a thread can wait for it.
    pub fn wait_object(&self) -> WaitObject {
        self.0.wait
    }

    /// Waits until a member has something to read. The error is [`ErrorKind::TimedOut`] if none has in
    /// time, or a signal comes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let deadline = Deadline::after(timeout);
        loop {
            match self.arm() {
                Err(error) if error.kind() == ErrorKind::Again => return Ok(()),
                armed => armed.map_err(self.0.node.in_call("fi_wait"))?,
            }
            if deadline.has_passed() || !wait_readable(self.0.epoll.as_fd(), deadline) {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }

    /// A descriptor to sleep on, each time after [`try_wait`](Self::try_wait) has succeeded.
    pub fn descriptor(&self) -> Result<RawFd> {
        wait::check_has_descriptor(self.0.wait, ErrorKind::NoData).map_err(self.0.node.in_call("fi_control"))?;
        Ok(self.0.epoll.as_raw_fd())
    }

    /// Prepares for a sleep on the descriptor; [`ErrorKind::Again`] says to read the members first.
    pub fn try_wait(&self) -> Result<()> {
        let ready = wait::check_has_descriptor(self.0.wait, ErrorKind::Invalid).and_then(|()| self.arm());
        ready.map_err(self.0.node.in_call("fi_trywait"))
    }

    fn arm(&self) -> Result<()> {
        self.0.members.lock().iter().try_for_each(|(_, member)| member.try_wait())
    }

    pub(super) fn admit(&self, member: Arc<dyn Waitable + Send + Sync>, node: &Node) -> Result<Membership> {
        epoll::add(&self.0.epoll, descriptor_of(&*member)?, EventData::new_u64(0), EventFlags::IN)
            .map_err(|error| Fault::system("cannot watch a descriptor", error))?;
        Ok(Membership { place: self.0.members.lock().insert(member), set: Hold::new(self, node) })
    }
}

fn descriptor_of(member: &dyn Waitable) -> Result<BorrowedFd<'_>> {
    // SAFETY: a member's descriptor lasts as long as it does.
    member.descriptor().map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
}

/// An object's place in its wait set.
pub(super) struct Membership {
    set: Hold<WaitSet>,
    place: usize,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let member = self.set.0.members.lock().remove(self.place);
        // It can fail only for a descriptor that is not there.
        let _ = descriptor_of(&*member).map(|descriptor| epoll::delete(&self.set.0.epoll, descriptor));
    }
}

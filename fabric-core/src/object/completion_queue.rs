use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::wait;
use super::wait_set::Membership;
use crate::lifecycle::{Hold, Node, Object, object};
use crate::{
    Code, Domain, Entries, ErrorKind, Failure, Fault, Faults, QueueFlags, Result, WaitCondition, WaitObject, WaitSet,
    provider, tolerance,
};

/// How to open a completion queue: `fi_cq_attr`.
#[derive(Clone, Debug, Default)]
pub struct CqAttr {
    /// The least number of entries that it must hold; zero leaves it to the provider.
    pub size: usize,
    /// Modifies it.
    pub flags: QueueFlags,
    /// How a thread can wait for it.
    pub wait: WaitObject,
    /// The set that it joins under [`WaitObject::SET`].
    pub wait_set: Option<WaitSet>,
    /// What a blocking read would like to wait for. It may return with less.
    pub condition: WaitCondition,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// Where operations report that they have finished. Reading it moves its endpoints along.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Shared>);

struct Shared {
    inner: Arc<dyn provider::CompletionQueue>,
    wait: WaitObject,
    _membership: Option<Membership>,
    node: Node,
    domain: Hold<Domain>,
}

object!(CompletionQueue);

impl CompletionQueue {
    pub(super) fn open(domain: &Domain, attr: &CqAttr) -> Result<Self> {
        let mut faults = Faults::new();
        faults.add(tolerance::stray_flags("fi_cq_open", "flag", attr.flags, QueueFlags::AFFINITY, QueueFlags::PEER));
        faults.add(wait::unsupported(attr.wait, attr.wait_set.as_ref()));
        if attr.wait != WaitObject::NONE && attr.condition.name().is_none() {
            let fault = Fault::value(ErrorKind::Invalid, "wait_cond", attr.condition, "is unknown");
            faults.add(fault.one_of(WaitCondition::all()));
        }
        faults.into_result()?;
        let inner = domain.inner().open_completion_queue(&CqAttr {
            wait: wait::of_provider(attr.wait),
            flags: attr.flags & QueueFlags::AFFINITY,
            ..attr.clone()
        })?;
        let node = domain.node().child("completion queue");
        let _membership = wait::join(attr.wait, attr.wait_set.as_ref(), inner.clone(), &node)?;
        Ok(Self(Arc::new(Shared { inner, wait: attr.wait, _membership, domain: Hold::new(domain, &node), node })))
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// How a thread can wait for it.
    pub fn wait_object(&self) -> WaitObject {
        self.0.wait
    }

    /// Moves completions into `entries`, up to the first failure.
    ///
    /// The error is [`ErrorKind::Again`] if the queue is empty, and
    /// [`ErrorKind::FailureAvailable`] if [`read_failure`](Self::read_failure) must come first.
    #[inline]
    pub fn read(&self, entries: &mut Entries<'_>) -> Result<()> {
        self.0.inner.read(entries).map_err(self.0.node.in_call("fi_cq_read"))
    }

    /// As [`read`](Self::read), but waits for an entry, a [`signal`](Self::signal) or the timeout.
    pub fn read_blocking(&self, entries: &mut Entries<'_>, timeout: Option<Duration>) -> Result<()> {
        let read = match self.0.wait {
            WaitObject::NONE => wait::poll_queue("fi_cq_sread", timeout, || self.0.inner.read(entries)),
            _ => self.0.inner.read_blocking(entries, timeout),
        };
        read.map_err(self.0.node.in_call("fi_cq_sread"))
    }

    /// Takes the failure at the front; the error is [`ErrorKind::Again`] if there is none.
    pub fn read_failure(&self) -> Result<Failure> {
        self.0.inner.read_failure().map_err(self.0.node.in_call("fi_cq_readerr"))
    }

    /// Ends a blocking read: the one under way, or else the next.
    pub fn signal(&self) -> Result<()> {
        // Nobody can be blocked on a queue without a wait object. Mercury signals one all the same.
        let signaled = if self.0.wait == WaitObject::NONE { Ok(()) } else { self.0.inner.signal() };
        signaled.map_err(self.0.node.in_call("fi_cq_signal"))
    }

    /// A descriptor to sleep on, each time after [`try_wait`](Self::try_wait) has succeeded.
    pub fn descriptor(&self) -> Result<RawFd> {
        let descriptor =
            wait::check_has_descriptor(self.0.wait, ErrorKind::NoData).and_then(|()| self.0.inner.descriptor());
        descriptor.map_err(self.0.node.in_call("fi_control"))
    }

    /// Prepares for a sleep on the descriptor; [`ErrorKind::Again`] says to read first.
    pub fn try_wait(&self) -> Result<()> {
        let ready = wait::check_has_descriptor(self.0.wait, ErrorKind::Invalid).and_then(|()| self.0.inner.try_wait());
        ready.map_err(self.0.node.in_call("fi_trywait"))
    }

    pub(super) fn inner(&self) -> &Arc<dyn provider::CompletionQueue> {
        &self.0.inner
    }
}

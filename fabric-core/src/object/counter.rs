use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;

use super::wait;
use super::wait_set::Membership;
use crate::lifecycle::{Hold, Node, Object, object};

use crate::{
    Code, CounterEvents, Domain, ErrorKind, Fault, Faults, QueueFlags, Result, WaitObject, WaitSet, provider, tolerance,
};

/// How to open a counter: `fi_cntr_attr`.
#[derive(Clone, Debug, Default)]
pub struct CounterAttr {
    /// What it counts.
    pub events: CounterEvents,
    /// How a thread can wait for it.
    pub wait: WaitObject,
    /// The set that it joins under [`WaitObject::SET`].
    pub wait_set: Option<WaitSet>,
    /// None is defined.
    pub flags: QueueFlags,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// Counts finished operations. Reading it moves its endpoints along.
#[derive(Clone)]
pub struct Counter(Arc<Shared>);

struct Shared {
    inner: Arc<dyn provider::Counter>,
    wait: WaitObject,
    /// The successes and failures that are no news to a poll set.
    polled: Mutex<[u64; 2]>,
    _membership: Option<Membership>,
    node: Node,
    domain: Hold<Domain>,
}

object!(Counter);

impl Counter {
    pub(super) fn open(domain: &Domain, attr: &CounterAttr) -> Result<Self> {
        let mut faults = Faults::new();
        faults.add(tolerance::stray_flags("fi_cntr_open", "flag", attr.flags, QueueFlags::empty(), QueueFlags::PEER));
        faults.add(wait::unsupported(attr.wait, attr.wait_set.as_ref()));
        if attr.events.name().is_none() {
            faults.add(
                Fault::value(ErrorKind::Invalid, "events", attr.events, "is unknown").one_of(CounterEvents::all()),
            );
        }
        faults.into_result()?;
        let inner = domain.inner().open_counter(&CounterAttr {
            wait: wait::of_provider(attr.wait),
            flags: QueueFlags::empty(),
            ..attr.clone()
        })?;
        let node = domain.node().child("counter");
        let _membership = wait::join(attr.wait, attr.wait_set.as_ref(), inner.clone(), &node)?;
        Ok(Self(Arc::new(Shared {
            inner,
            wait: attr.wait,
            polled: Mutex::default(),
            _membership,
            domain: Hold::new(domain, &node),
            node,
        })))
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// How a thread can wait for it.
    pub fn wait_object(&self) -> WaitObject {
        self.0.wait
    }

    /// The number of successes.
    #[inline]
    pub fn read(&self) -> u64 {
        self.0.inner.read()
    }

    /// The number of failures.
    pub fn read_errors(&self) -> u64 {
        self.0.inner.read_errors()
    }

    /// The number of failures, without moving anything along.
    #[doc(hidden)]
    pub fn errors_so_far(&self) -> u64 {
        self.0.inner.errors_so_far()
    }

    /// Adds to the successes.
    pub fn add(&self, value: u64) -> Result<()> {
        self.0.inner.add(value).map_err(self.0.node.in_call("fi_cntr_add"))?;
        let [successes, _] = &mut *self.0.polled.lock();
        *successes = successes.wrapping_add(value);
        Ok(())
    }

    /// Adds to the failures.
    pub fn add_errors(&self, value: u64) -> Result<()> {
        self.0.inner.add_errors(value).map_err(self.0.node.in_call("fi_cntr_adderr"))
    }

    /// Replaces the successes.
    pub fn set(&self, value: u64) -> Result<()> {
        self.0.inner.set(value).map_err(self.0.node.in_call("fi_cntr_set"))?;
        self.0.polled.lock()[0] = value;
        Ok(())
    }

    /// Replaces the failures.
    pub fn set_errors(&self, value: u64) -> Result<()> {
        self.0.inner.set_errors(value).map_err(self.0.node.in_call("fi_cntr_seterr"))
    }

    /// Waits until the successes reach `threshold`. A change in the failures ends the wait with
    /// [`ErrorKind::FailureAvailable`], and the timeout with [`ErrorKind::TimedOut`].
    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let waited = if self.0.wait == WaitObject::NONE {
            let failures = self.read_errors();
            tolerance::check_extension("fi_cntr_wait", wait::no_wait_object(), wait::POLLS)
                .map_err(self.0.node.in_call("fi_cntr_wait"))?;
            wait::poll(timeout, ErrorKind::TimedOut, || match self.read() >= threshold {
                true => Ok(()),
                false if self.read_errors() == failures => Err(ErrorKind::Again.into()),
                false => Err(ErrorKind::FailureAvailable.into()),
            })
        } else {
            self.0.inner.wait(threshold, timeout)
        };
        waited.map_err(self.0.node.in_call("fi_cntr_wait"))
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

    /// Whether it has changed since this was last asked, other than by `add` and `set`.
    pub(super) fn take_news(&self) -> bool {
        let now = [self.read(), self.read_errors()];
        std::mem::replace(&mut *self.0.polled.lock(), now) != now
    }

    pub(super) fn inner(&self) -> &Arc<dyn provider::Counter> {
        &self.0.inner
    }
}

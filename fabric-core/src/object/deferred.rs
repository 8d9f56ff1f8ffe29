//! The domain's queue of work that waits for counters.

use crate::lifecycle::Object;
use crate::provider::{Trigger, Work};
use crate::{Context, Counter, Domain, Faults, Result};

/// The moment at which a counter reaches a value.
#[derive(Clone, Copy, Debug)]
pub struct Threshold<'a> {
    /// The counter.
    pub counter: &'a Counter,
    /// The value.
    pub value: u64,
}

/// What deferred work does to a counter's successes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterChange {
    /// Adds to them.
    Add(u64),
    /// Replaces them.
    Set(u64),
}

impl Domain {
    /// Changes `counter` once the successes and failures of another have together reached `threshold`.
    pub fn defer_change(
        &self,
        counter: &Counter,
        change: CounterChange,
        threshold: Threshold<'_>,
        id: Context,
    ) -> Result<()> {
        let defer = || {
            self.check_counters([counter])?;
            self.inner().defer_change(counter.inner().clone(), change, self.trigger(threshold, Some((id, None)))?)
        };
        defer().map_err(self.node().in_call("fi_control"))
    }

    /// Drops the deferred work `id`, which must not have started.
    pub fn cancel_work(&self, id: Context) -> Result<()> {
        self.inner().cancel_work(id).map_err(self.node().in_call("fi_control"))
    }

    /// Drops the deferred work that waits for `counter`, or all of it.
    pub fn flush_work(&self, counter: Option<&Counter>) -> Result<()> {
        let flush = |()| self.inner().flush_work(counter.map(|counter| counter.inner().clone()));
        self.check_counters(counter).and_then(flush).map_err(self.node().in_call("fi_control"))
    }

    /// The provider's form of a threshold, with the id and the completion counter of deferred work.
    pub(super) fn trigger(
        &self,
        threshold: Threshold<'_>,
        work: Option<(Context, Option<&Counter>)>,
    ) -> Result<Trigger> {
        self.check_counters(work.and_then(|(_, completion)| completion).into_iter().chain([threshold.counter]))?;
        let work =
            work.map(|(id, completion)| Work { id, completion: completion.map(|counter| counter.inner().clone()) });
        Ok(Trigger { counter: threshold.counter.inner().clone(), threshold: threshold.value, work })
    }

    fn check_counters<'a>(&self, counters: impl IntoIterator<Item = &'a Counter>) -> Result<()> {
        let mut faults = Faults::new();
        counters.into_iter().for_each(|counter| faults.add(self.foreign(counter.node(), counter.domain())));
        faults.into_result()
    }
}

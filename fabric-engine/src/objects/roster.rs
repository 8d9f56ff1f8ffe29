//! What a domain must know of its workers and counters.

use std::sync::{Arc, Weak};

use fabric_core::Result;
use fabric_core::sync::rank::{self, Mutex};

use super::counter::Counter;
use super::triggers::Triggers;
use super::worker::Worker;

/// Pairs a domain's workers with the counters that any of them may change: those of regions and of
/// deferred work. Reading such a counter must move them all along.
#[derive(Default)]
pub(super) struct Roster(Mutex<rank::Roster, Members>);

#[derive(Default)]
struct Members {
    /// Each with the number of its contexts that are in this domain.
    workers: Vec<(Arc<Worker>, usize)>,
    counters: Vec<Weak<Counter>>,
    /// Those of the counters that something has waited for. They can be reached while a counter closes.
    triggering: Vec<Weak<Triggers>>,
}

/// Counts a user out, and says whether it was the last.
pub(super) fn leaves(users: &mut usize) -> bool {
    *users -= 1;
    *users == 0
}

impl Roster {
    pub(super) fn add_worker(&self, worker: &Arc<Worker>) -> Result<()> {
        let mut members = self.0.lock();
        if let Some((_, users)) = members.workers.iter_mut().find(|(known, _)| Arc::ptr_eq(known, worker)) {
            *users += 1;
            return Ok(());
        }
        let counters: Vec<_> = members.counters.iter().filter_map(Weak::upgrade).collect();
        pair_all(&counters.iter().map(|counter| (counter, worker)).collect::<Vec<_>>())?;
        members.workers.push((worker.clone(), 1));
        Ok(())
    }

    pub(super) fn remove_worker(&self, worker: &Arc<Worker>) {
        let mut members = self.0.lock();
        if members.workers.extract_if(.., |(known, users)| Arc::ptr_eq(known, worker) && leaves(users)).count() > 0 {
            members.counters.iter().filter_map(Weak::upgrade).for_each(|counter| counter.detach(worker));
        }
    }

    pub(super) fn add_counter(&self, counter: &Arc<Counter>) -> Result<()> {
        let Members { workers, counters, .. } = &mut *self.0.lock();
        if !lists(counters, counter) {
            pair_all(&workers.iter().map(|(worker, _)| (counter, worker)).collect::<Vec<_>>())?;
            counters.push(Arc::downgrade(counter));
        }
        Ok(())
    }

    pub(super) fn add_triggering(&self, counter: &Arc<Counter>) {
        let triggering = &mut self.0.lock().triggering;
        if !lists(triggering, &counter.triggers) {
            triggering.push(Arc::downgrade(&counter.triggers));
        }
    }

    pub(super) fn triggering(&self) -> Vec<Arc<Triggers>> {
        self.0.lock().triggering.iter().filter_map(Weak::upgrade).collect()
    }
}

/// Also forgets those that have closed.
fn lists<T>(list: &mut Vec<Weak<T>>, wanted: &Arc<T>) -> bool {
    list.retain(|known| known.strong_count() > 0);
    list.iter().any(|known| known.as_ptr() == Arc::as_ptr(wanted))
}

/// Attaches every pair, or none.
fn pair_all(pairs: &[(&Arc<Counter>, &Arc<Worker>)]) -> Result<()> {
    pairs.iter().enumerate().try_for_each(|(done, (counter, worker))| {
        counter
            .attach(worker)
            .inspect_err(|_| pairs[..done].iter().for_each(|(counter, worker)| counter.detach(worker)))
    })
}

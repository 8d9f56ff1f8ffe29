//! What a domain must know of its hubs and counters.

use std::sync::{Arc, Weak};

use fabric_core::Result;
use parking_lot::Mutex;

use super::counter::Counter;
use super::hub::Hub;
use super::triggers::Triggers;

/// Pairs a domain's hubs with the counters that any of them may change: those of regions and of
/// deferred work. Reading such a counter must move them all along.
#[derive(Default)]
pub(super) struct Roster(Mutex<Members>);

#[derive(Default)]
struct Members {
    /// Each with the number of its stations that are in this domain.
    hubs: Vec<(Arc<Hub>, usize)>,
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
    pub(super) fn add_hub(&self, hub: &Arc<Hub>) -> Result<()> {
        let mut members = self.0.lock();
        if let Some((_, users)) = members.hubs.iter_mut().find(|(known, _)| Arc::ptr_eq(known, hub)) {
            *users += 1;
            return Ok(());
        }
        let counters: Vec<_> = members.counters.iter().filter_map(Weak::upgrade).collect();
        pair_all(&counters.iter().map(|counter| (counter, hub)).collect::<Vec<_>>())?;
        members.hubs.push((hub.clone(), 1));
        Ok(())
    }

    pub(super) fn remove_hub(&self, hub: &Arc<Hub>) {
        let mut members = self.0.lock();
        if members.hubs.extract_if(.., |(known, users)| Arc::ptr_eq(known, hub) && leaves(users)).count() > 0 {
            members.counters.iter().filter_map(Weak::upgrade).for_each(|counter| counter.detach(hub));
        }
    }

    pub(super) fn add_counter(&self, counter: &Arc<Counter>) -> Result<()> {
        let Members { hubs, counters, .. } = &mut *self.0.lock();
        if !lists(counters, counter) {
            pair_all(&hubs.iter().map(|(hub, _)| (counter, hub)).collect::<Vec<_>>())?;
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
fn pair_all(pairs: &[(&Arc<Counter>, &Arc<Hub>)]) -> Result<()> {
    pairs.iter().enumerate().try_for_each(|(done, (counter, hub))| {
        counter.attach(hub).inspect_err(|_| pairs[..done].iter().for_each(|(counter, hub)| counter.detach(hub)))
    })
}

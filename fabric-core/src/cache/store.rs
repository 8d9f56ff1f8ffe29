//! The cached registrations: finding, invalidating and evicting them.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::Statistics;
use super::watch::Watch;
use crate::Access;

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

#[derive(Default)]
pub(super) struct Counts {
    pub(super) hits: AtomicU64,
    pub(super) misses: AtomicU64,
    pub(super) evictions: AtomicU64,
    pub(super) invalidations: AtomicU64,
    registrations: AtomicU64,
    pinned_bytes: AtomicU64,
}

impl Counts {
    pub(super) fn read(&self) -> Statistics {
        Statistics {
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            evictions: self.evictions.load(Relaxed),
            invalidations: self.invalidations.load(Relaxed),
            registrations: self.registrations.load(Relaxed),
            pinned_bytes: self.pinned_bytes.load(Relaxed),
        }
    }
}

/// A registration. It is idle while only the store has it, and ends with its last holder.
pub(super) struct Entry {
    pub(super) pages: Range<usize>,
    pub(super) registration: Box<dyn Any + Send + Sync>,
    /// `None` if it is not to be cached.
    pub(super) watch: Option<Watch>,
    /// Whether it was used since eviction last passed it by.
    recent: AtomicBool,
    counts: &'static Counts,
}

impl Entry {
    pub(super) fn new(
        counts: &'static Counts,
        pages: Range<usize>,
        registration: impl Any + Send + Sync,
        watch: Option<Watch>,
    ) -> Arc<Self> {
        counts.registrations.fetch_add(1, Relaxed);
        counts.pinned_bytes.fetch_add(pages.len() as u64, Relaxed);
        Arc::new(Self { pages, registration: Box::new(registration), watch, recent: false.into(), counts })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.counts.registrations.fetch_sub(1, Relaxed);
        self.counts.pinned_bytes.fetch_sub(self.pages.len() as u64, Relaxed);
    }
}

/// A protection domain and an access.
type GroupKey = (u64, u64);

/// Without remote access no entry lies within another, so the last that starts at or before a
/// range is the only one that can cover it.
#[derive(Default)]
struct Group {
    /// A buffer is mostly used again whole, and finding that walks no tree.
    entries: HashMap<(usize, usize), Arc<Entry>>,
    spans: BTreeSet<(usize, usize)>,
    longest: usize,
}

/// What is taken out is handed to the caller, to be deregistered once the lock is released.
#[derive(Default)]
pub(super) struct Store {
    groups: BTreeMap<GroupKey, Group>,
    /// In the order in which eviction considers them. Some have left already.
    clock: VecDeque<(GroupKey, Weak<Entry>)>,
    pub(super) count: usize,
    pub(super) bytes: usize,
}

impl Store {
    /// An entry that serves this request and gives peers nothing beyond it.
    pub(super) fn find(&self, domain: u64, pages: &Range<usize>, access: Access) -> Option<Arc<Entry>> {
        let entry = self.groups.range((domain, 0)..=(domain, u64::MAX)).find_map(|(&(_, bits), group)| {
            let held = Access::from_bits_retain(bits);
            if !held.contains(access) || held & REMOTE != access & REMOTE {
                return None;
            }
            group.entries.get(&(pages.start, pages.end)).or_else(|| {
                let span = group.spans.range(..=(pages.start, usize::MAX)).next_back()?;
                group.entries.get(span).filter(|_| span.1 >= pages.end && !held.intersects(REMOTE))
            })
        })?;
        entry.recent.store(true, Relaxed);
        Some(entry.clone())
    }

    /// Adds an entry that [`find`](Self::find) does not make needless, in place of those within it.
    pub(super) fn insert(&mut self, domain: u64, access: Access, entry: Arc<Entry>, out: &mut Vec<Arc<Entry>>) {
        let (key, pages) = ((domain, access.bits()), entry.pages.clone());
        let group = self.groups.entry(key).or_default();
        group.longest = group.longest.max(pages.len());
        if !access.intersects(REMOTE) {
            let within =
                group.spans.range((pages.start, 0)..(pages.end, 0)).copied().filter(|span| span.1 <= pages.end);
            within.collect::<Vec<_>>().into_iter().for_each(|span| out.extend(self.remove(key, span)));
        }
        if self.clock.len() > 2 * self.count + 64 {
            let mut clock = std::mem::take(&mut self.clock);
            clock.retain(|(key, entry)| self.place_of(*key, entry, out).is_some());
            self.clock = clock;
        }
        (self.count, self.bytes) = (self.count + 1, self.bytes + pages.len());
        self.clock.push_back((key, Arc::downgrade(&entry)));
        let group = self.groups.entry(key).or_default();
        group.spans.insert((pages.start, pages.end));
        group.entries.insert((pages.start, pages.end), entry);
    }

    /// Takes out every entry that overlaps `changed`.
    pub(super) fn invalidate(&mut self, changed: &Range<usize>, out: &mut Vec<Arc<Entry>>) {
        let overlapping = self.groups.iter().flat_map(|(&key, group)| {
            let near = group
                .spans
                .range((changed.start.saturating_sub(group.longest), 0)..(changed.end.max(changed.start), 0));
            near.filter(|span| span.1 > changed.start).map(move |&span| (key, span))
        });
        overlapping.collect::<Vec<_>>().into_iter().for_each(|(key, span)| out.extend(self.remove(key, span)));
    }

    /// Takes out an idle entry, one that has not been used lately if there is one.
    pub(super) fn evict(&mut self, out: &mut Vec<Arc<Entry>>) -> bool {
        for _ in 0..2 * self.clock.len() {
            let Some((key, entry)) = self.clock.pop_front() else { break };
            let Some(span) = self.place_of(key, &entry, out) else { continue };
            let held = &self.groups[&key].entries[&span];
            if Arc::strong_count(held) == 1 && !held.recent.swap(false, Relaxed) {
                out.extend(self.remove(key, span));
                return true;
            }
            self.clock.push_back((key, entry));
        }
        false
    }

    pub(super) fn forget_domain(&mut self, domain: u64, out: &mut Vec<Arc<Entry>>) {
        let keys: Vec<_> = self.groups.keys().copied().filter(|key| key.0 == domain).collect();
        for entry in keys.iter().filter_map(|key| self.groups.remove(key)).flat_map(|group| group.entries.into_values())
        {
            (self.count, self.bytes) = (self.count - 1, self.bytes - entry.pages.len());
            out.push(entry);
        }
    }

    /// Where an entry of the clock is kept, if it still is.
    fn place_of(&self, key: GroupKey, entry: &Weak<Entry>, out: &mut Vec<Arc<Entry>>) -> Option<(usize, usize)> {
        let entry = entry.upgrade()?;
        let span = (entry.pages.start, entry.pages.end);
        if self
            .groups
            .get(&key)
            .and_then(|group| group.entries.get(&span))
            .is_some_and(|held| Arc::ptr_eq(held, &entry))
        {
            return Some(span);
        }
        // Its lease may end meanwhile, and leave this as its last holder.
        out.push(entry);
        None
    }

    fn remove(&mut self, key: GroupKey, span: (usize, usize)) -> Option<Arc<Entry>> {
        let group = self.groups.get_mut(&key)?;
        let entry = group.entries.remove(&span)?;
        group.spans.remove(&span);
        (self.count, self.bytes) = (self.count - 1, self.bytes - entry.pages.len());
        Some(entry)
    }
}

//! The cache of this process: its limits, its monitor, and what a fork does to it.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, RwLock, Weak};

use super::files::Files;
use super::guards::Guards;
use super::monitor::Monitor;
use super::obstacle::{Obstacle, Repeats};
use super::store::{Counts, Entry, Store};
use super::watch::{Verdict, Watch, errno};
use crate::settings::{Kind, Setting};
use crate::{Access, Faults, Result};

static MAX_COUNT: Setting = Setting::new(
    "FI_MR_CACHE_MAX_COUNT",
    Kind::Size,
    "The most registrations that are cached; 0 turns the cache off (default: 128k).",
);
static MAX_SIZE: Setting = Setting::new(
    "FI_MR_CACHE_MAX_SIZE",
    Kind::Size,
    "The most bytes that are cached; -1 is no limit (default: half of the memory, divided by the number of CPUs).",
);
static MONITOR: Setting = Setting::new(
    "FI_MR_CACHE_MONITOR",
    Kind::Text,
    "How the cache learns of changes to memory: userfaultfd (default), unguarded (the same, for a program that puts no guard region in a buffer), or disabled. memhooks and kdreg2 mean userfaultfd.",
);

#[derive(Clone, Copy, PartialEq)]
enum Monitoring {
    Full,
    Unguarded,
    Disabled,
}

pub(crate) static SETTINGS: [&Setting; 3] = [&MAX_COUNT, &MAX_SIZE, &MONITOR];

/// Set only by a test hook.
pub(super) static IGNORES_CHANGES: AtomicBool = AtomicBool::new(false);

/// A forked child starts afresh: what it inherited is its parent's, and is left alone.
static CURRENT: AtomicPtr<Cache> = AtomicPtr::new(std::ptr::null_mut());

/// The locks are the standard library's, which keep no state outside themselves for a fork to break.
pub(super) struct Cache {
    pub(super) counts: Counts,
    pub(super) domains: Mutex<Vec<(String, Weak<dyn Any + Send + Sync>)>>,
    store: RwLock<Store>,
    /// Started by the first miss.
    monitor: OnceLock<&'static Monitor>,
    /// The errno with which the system refused it for good.
    refusal: OnceLock<i32>,
    /// `None` if the user rules them out.
    guards: Option<Guards>,
    files: Files,
    repeats: Repeats,
    /// On older kernels a fork can leave the pinned pages with the child.
    forked: AtomicBool,
    max_count: usize,
    max_bytes: usize,
    has_chosen_size: bool,
}

impl Cache {
    pub(super) fn if_started() -> Option<&'static Self> {
        // SAFETY: it is null or a cache that is never freed.
        unsafe { CURRENT.load(SeqCst).as_ref() }
    }

    pub(super) fn of_this_process() -> Result<&'static Self> {
        static HANDLERS: Once = Once::new();
        if let Some(cache) = Self::if_started() {
            return Ok(cache);
        }
        let _no_fork = crate::fork::defer();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers only store to atomics and close a descriptor.
            _ = unsafe { libc::pthread_atfork(None, Some(after_fork_in_parent), Some(after_fork_in_child)) }
        });
        let cache: &'static mut Self = Box::leak(Box::new(Self::new()?));
        // If another thread was first, this one's is never used.
        let _ = CURRENT.compare_exchange(std::ptr::null_mut(), cache, SeqCst, SeqCst);
        Self::of_this_process()
    }

    fn new() -> Result<Self> {
        let mut faults = Faults::new();
        let [count, bytes] = [&MAX_COUNT, &MAX_SIZE].map(|limit| faults.absorb(limit.limit()).flatten());
        let monitors = [
            ("userfaultfd", Monitoring::Full),
            ("uffd", Monitoring::Full),
            ("unguarded", Monitoring::Unguarded),
            ("disabled", Monitoring::Disabled),
            ("memhooks", Monitoring::Full),
            ("kdreg2", Monitoring::Full),
        ];
        let monitoring = faults.absorb(MONITOR.choice(&monitors)).flatten().unwrap_or(Monitoring::Full);
        faults.into_result()?;
        Ok(Self {
            counts: Counts::default(),
            domains: Mutex::default(),
            store: RwLock::default(),
            monitor: OnceLock::new(),
            refusal: OnceLock::new(),
            guards: (monitoring == Monitoring::Full).then(Guards::default),
            files: Files::default(),
            repeats: Repeats::default(),
            forked: false.into(),
            max_count: if monitoring == Monitoring::Disabled { 0 } else { count.unwrap_or(128 << 10) as usize },
            max_bytes: bytes.map_or_else(share_of_memory, |bytes| bytes as usize),
            has_chosen_size: bytes.is_some(),
        })
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.max_count > 0
    }

    pub(super) fn find(&self, domain: u64, pages: &Range<usize>, access: Access) -> Option<Arc<Entry>> {
        let look_up = || {
            self.catch_up();
            self.store.read().unwrap_or_else(PoisonError::into_inner).find(domain, pages, access)
        };
        // The check brings in the events that were due, which may take the entry out.
        let is_kept = |entry: &Arc<Entry>| look_up().is_some_and(|kept| Arc::ptr_eq(&kept, entry));
        let entry = look_up().filter(|entry| self.is_unchanged(entry, pages) && is_kept(entry));
        if entry.is_some() { &self.counts.hits } else { &self.counts.misses }.fetch_add(1, Relaxed);
        entry
    }

    /// Looks for the changes that cause no event, and drops the entries that they concern.
    fn is_unchanged(&self, entry: &Entry, pages: &Range<usize>) -> bool {
        let (Some(monitor), Some(watch)) = (self.monitor(), &entry.watch) else { return false };
        let verdict = watch.check(monitor, self.guards(), pages, &entry.pages);
        if verdict == Verdict::Doubtful {
            self.note(Obstacle::Guards, pages);
        }
        if matches!(verdict, Verdict::Changed | Verdict::Doubtful) {
            self.invalidate(pages);
        }
        verdict == Verdict::Unchanged || IGNORES_CHANGES.load(Relaxed)
    }

    /// Starts watching `pages`, so that a registration of them may be cached.
    pub(super) fn watch(&self, pages: &Range<usize>) -> Result<Watch, Obstacle> {
        if !self.is_enabled() {
            return Err(Obstacle::Passing);
        }
        if pages.len() > self.max_bytes {
            return Err(if self.has_chosen_size { Obstacle::Passing } else { Obstacle::TooLarge });
        }
        let monitor = self.running_monitor().map_err(Obstacle::NoMonitor)?;
        let watch = Watch::start(monitor, &self.files, pages, |span| self.invalidate(span));
        // Events from before the watch must not take out the entry that follows.
        self.catch_up();
        watch
    }

    fn running_monitor(&self) -> Result<&'static Monitor, i32> {
        if let Some(&refusal) = self.refusal.get() {
            return Err(refusal);
        }
        let monitor = *self.monitor.get_or_init(Monitor::new);
        let prepare = || {
            if let Some(guards) = &self.guards {
                guards.try_out(monitor);
            }
        };
        match monitor.ensure_running(prepare).map_err(|error| errno(&error)) {
            Err(errno @ (libc::EPERM | libc::EACCES | libc::ENOSYS)) => Err(*self.refusal.get_or_init(|| errno)),
            started => started.map(|()| monitor),
        }
    }

    /// Counts a registration that `obstacle` keeps out of the cache.
    pub(super) fn note(&self, obstacle: Obstacle, pages: &Range<usize>) {
        if obstacle != Obstacle::Passing {
            self.repeats.note(obstacle, pages, self.counts.hits.load(Relaxed));
        }
    }

    /// The guard regions, if hits have to look out for them.
    pub(super) fn guards(&self) -> Option<&Guards> {
        self.guards.as_ref().filter(|guards| guards.are_silent())
    }

    pub(super) fn suspend(&self) {
        self.evict(usize::MAX);
        self.monitor().into_iter().for_each(Monitor::stop);
        self.catch_up();
    }

    /// Caches `entry`, if it is watched and evicting makes room for it.
    pub(super) fn keep(&self, domain: u64, access: Access, entry: &Arc<Entry>) {
        let Some(watch) = &entry.watch else { return };
        self.change(|store, out| {
            if store.find(domain, &entry.pages, access).is_some() {
                return;
            }
            while store.count >= self.max_count || store.bytes > self.max_bytes - entry.pages.len() {
                if !store.evict(out) {
                    return;
                }
                self.counts.evictions.fetch_add(1, Relaxed);
            }
            store.insert(domain, access, entry.clone(), out);
        });
        if self.guards().is_some() {
            watch.count_faults();
        }
    }

    /// Gives up stale registrations and up to `count` idle ones, and says how many went.
    pub(super) fn evict(&self, count: usize) -> usize {
        let stale = self.catch_up();
        let evicted = self.change(|store, out| (0..count).take_while(|_| store.evict(out)).count());
        self.counts.evictions.fetch_add(evicted as u64, Relaxed);
        stale + evicted
    }

    pub(super) fn forget_domain(&self, domain: u64) {
        // In a forked child the lock may have been held at the fork, and the entries are the parent's.
        if Self::if_started().is_some_and(|current| std::ptr::eq(current, self)) {
            self.change(|store, out| store.forget_domain(domain, out));
        }
    }

    /// Drops the entries whose pages have changed, and says how many there were.
    pub(super) fn catch_up(&self) -> usize {
        let Some(monitor) = self.monitor().filter(|monitor| monitor.has_news() || self.forked.load(SeqCst)) else {
            return 0;
        };
        self.change(|store, out| {
            let everything = self.forked.swap(false, SeqCst).then_some(0..usize::MAX);
            let changes = monitor.take_news().chain(everything).filter(|_| !IGNORES_CHANGES.load(Relaxed));
            changes.for_each(|changed| store.invalidate(&changed, out));
            self.counts.invalidations.fetch_add(out.len() as u64, Relaxed);
            out.len()
        })
    }

    fn invalidate(&self, changed: &Range<usize>) {
        if !IGNORES_CHANGES.load(Relaxed) {
            self.change(|store, out| {
                store.invalidate(changed, out);
                self.counts.invalidations.fetch_add(out.len() as u64, Relaxed);
            });
        }
    }

    pub(super) fn monitor(&self) -> Option<&'static Monitor> {
        self.monitor.get().copied()
    }

    /// Changes the store, and deregisters what that takes out once the lock is released.
    fn change<T>(&self, work: impl FnOnce(&mut Store, &mut Vec<Arc<Entry>>) -> T) -> T {
        let mut taken_out = Vec::new();
        let mut store = self.store.write().unwrap_or_else(PoisonError::into_inner);
        let outcome = work(&mut store, &mut taken_out);
        drop(store);
        outcome
    }
}

/// Every processor may run a process with a cache of its own.
fn share_of_memory() -> usize {
    // SAFETY: `sysconf` only reads.
    let [pages, processors] =
        [libc::_SC_PHYS_PAGES, libc::_SC_NPROCESSORS_ONLN].map(|name| unsafe { libc::sysconf(name) }.max(1) as usize);
    pages / 2 / processors * rustix::param::page_size()
}

extern "C" fn after_fork_in_parent() {
    Cache::if_started().into_iter().for_each(|cache| cache.forked.store(true, SeqCst));
}

extern "C" fn after_fork_in_child() {
    Cache::if_started().and_then(Cache::monitor).into_iter().for_each(Monitor::abandon);
    CURRENT.store(std::ptr::null_mut(), SeqCst);
}

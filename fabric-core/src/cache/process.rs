//! The cache of this process: its limits, its monitor, and what a fork does to it.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, RwLock, Weak};

use super::monitor::Monitor;
use super::store::{Counts, Entry, Store};
use crate::settings::{Kind, Setting};
use crate::{Access, Fault, Faults, Result, log};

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
    "How the cache learns of changes to memory: userfaultfd (default), or disabled. memhooks and kdreg2 mean userfaultfd.",
);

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
    /// Started by the first miss; `None` if nothing can be cached.
    monitor: OnceLock<Option<&'static Monitor>>,
    /// On older kernels a fork can leave the pinned pages with the child.
    forked: AtomicBool,
    max_count: usize,
    max_bytes: usize,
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
        let monitors =
            [("userfaultfd", true), ("uffd", true), ("disabled", false), ("memhooks", true), ("kdreg2", true)];
        let monitored = faults.absorb(MONITOR.choice(&monitors)).flatten().unwrap_or(true);
        faults.into_result()?;
        Ok(Self {
            counts: Counts::default(),
            domains: Mutex::default(),
            store: RwLock::default(),
            monitor: OnceLock::new(),
            forked: false.into(),
            max_count: if monitored { count.unwrap_or(128 << 10) as usize } else { 0 },
            max_bytes: bytes.map_or_else(share_of_memory, |bytes| bytes as usize),
        })
    }

    pub(super) fn find(&self, domain: u64, pages: &Range<usize>, access: Access) -> Option<Arc<Entry>> {
        let watched = self.monitor().is_some_and(Monitor::settle);
        self.catch_up();
        let entry = watched
            .then(|| self.store.read().unwrap_or_else(PoisonError::into_inner).find(domain, pages, access))
            .flatten();
        if entry.is_some() { &self.counts.hits } else { &self.counts.misses }.fetch_add(1, Relaxed);
        entry
    }

    /// Starts watching `pages`, and says whether a registration of them may be cached.
    pub(super) fn watch(&self, pages: &Range<usize>) -> bool {
        let start = || start_monitor().inspect_err(log::announce_once).ok();
        let fits = self.max_count > 0 && pages.len() <= self.max_bytes;
        fits && self
            .monitor
            .get_or_init(start)
            .is_some_and(|monitor| monitor.ensure_running().is_ok() && monitor.watch(pages))
    }

    pub(super) fn probe(&self) -> Result<bool> {
        if self.max_count > 0 && self.monitor().is_none() {
            start_monitor()?.stop();
        }
        Ok(self.max_count > 0)
    }

    pub(super) fn suspend(&self) {
        self.evict(usize::MAX);
        self.monitor().into_iter().for_each(Monitor::stop);
        self.catch_up();
    }

    /// Caches `entry`, if evicting makes room for it.
    pub(super) fn keep(&self, domain: u64, access: Access, entry: Arc<Entry>) {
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
            store.insert(domain, access, entry, out);
        });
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

    pub(super) fn monitor(&self) -> Option<&'static Monitor> {
        self.monitor.get().copied().flatten()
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

fn start_monitor() -> Result<&'static Monitor> {
    Monitor::start().map_err(|error| {
        Fault::system("registrations are not cached, because userfaultfd is not available", error)
            .remedy("allow the userfaultfd system call, or set FI_MR_CACHE_MONITOR=disabled to silence this")
            .into()
    })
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

//! The one registration cache of a process, for every provider that pins memory.
//!
//! It reserves nothing ahead, gives idle registrations up when a device runs out, and never serves
//! one whose pages have changed. `docs/cache.md` says how.

mod files;
mod guards;
mod mappings;
mod monitor;
mod obstacle;
mod process;
mod scratch;
mod store;
mod trial;
mod watch;

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use process::Cache;
pub(crate) use process::SETTINGS;
use store::Entry;
use watch::Watch;

use crate::{Access, Error, ErrorKind, Fault, Result};

/// What a provider registers memory with: one protection domain of one device.
pub trait Device: Send + Sync + 'static {
    /// A registration. Dropping it deregisters.
    type Registration: Send + Sync + 'static;

    /// Its name, for a refusal.
    fn describe(&self) -> String;

    /// Pins whole pages, or for [`ProtectionDomain::acquire_exact`] any bytes.
    ///
    /// # Safety
    ///
    /// The pages are mapped. They may be unmapped while the registration lasts, which is then not
    /// used again.
    unsafe fn register(&self, pages: Range<usize>, access: Access) -> Result<Self::Registration, Refusal>;
}

/// Why a device did not register.
#[derive(Clone, Debug)]
pub enum Refusal {
    /// It is out of something that other registrations hold, so evicting may help.
    Exhausted(Exhaustion),
    /// Anything else.
    Other(Error),
}

/// What a device has run out of.
#[derive(Clone, Debug)]
pub struct Exhaustion {
    /// The kind of error that it makes.
    pub kind: ErrorKind,
    /// The resource, in the plural: "memory descriptors".
    pub resource: String,
    /// How much of it there is.
    pub limit: u64,
    /// Who shares that limit: "node", or "process".
    pub scope: String,
}

/// A device as the cache knows it. Fabric domains that share one pin each buffer once.
pub struct ProtectionDomain<D> {
    device: D,
    id: u64,
    cache: &'static Cache,
}

impl<D: Device> ProtectionDomain<D> {
    /// The process's protection domain of this name, opened if nobody has it.
    pub fn shared(name: &str, open: impl FnOnce() -> Result<D>) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let cache = Cache::of_this_process()?;
        let mut domains = cache.domains.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        domains.retain(|(_, domain)| domain.strong_count() > 0);
        let mut named = domains.iter().filter(|(known, _)| known == name);
        if let Some(domain) = named.find_map(|(_, domain)| domain.upgrade()?.downcast().ok()) {
            return Ok(domain);
        }
        let domain = Arc::new(Self { device: open()?, id: NEXT_ID.fetch_add(1, Ordering::Relaxed), cache });
        domains.push((name.to_owned(), Arc::downgrade(&(domain.clone() as Arc<dyn Any + Send + Sync>))));
        Ok(domain)
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// A registration that covers `range`, from the cache if it can be. It stays registered after
    /// the lease, and so does any remote access to it.
    ///
    /// # Safety
    ///
    /// The memory is mapped, and stays so while the lease is used.
    pub unsafe fn acquire(&self, range: Range<usize>, access: Access) -> Result<Lease<D>> {
        let pages = whole_pages(range)?;
        if let Some(entry) = self.cache.find(self.id, &pages, access) {
            return Ok(Lease(entry, PhantomData));
        }
        // Watching starts before the pinning, so that no change can fall between them.
        let watch = self.cache.watch(&pages);
        let obstacle = watch.as_ref().err().copied();
        // SAFETY: the caller vouches for the memory.
        let lease = unsafe { self.pin(pages, access, watch.ok()) }?;
        match obstacle {
            None => self.cache.keep(self.id, access, &lease.0),
            Some(obstacle) => self.cache.note(obstacle, &lease.0.pages),
        }
        Ok(lease)
    }

    /// A registration of its own, which ends with the lease. Use it where the end of a region must
    /// end peers' access, and for memory that the library owns and keeps registered.
    ///
    /// # Safety
    ///
    /// As for [`acquire`](Self::acquire).
    pub unsafe fn acquire_exclusive(&self, range: Range<usize>, access: Access) -> Result<Lease<D>> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.pin(whole_pages(range)?, access, None) }
    }

    /// As [`acquire_exclusive`](Self::acquire_exclusive), of exactly these bytes. The device must take any range.
    ///
    /// # Safety
    ///
    /// As for [`acquire`](Self::acquire).
    pub unsafe fn acquire_exact(&self, range: Range<usize>, access: Access) -> Result<Lease<D>> {
        whole_pages(range.clone())?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.pin(range, access, None) }
    }

    unsafe fn pin(&self, pages: Range<usize>, access: Access, watch: Option<Watch>) -> Result<Lease<D>> {
        // SAFETY: the callers vouch for the memory.
        let register = || unsafe { self.device.register(pages.clone(), access) };
        match with_room(register, |refusal| matches!(refusal, Refusal::Exhausted(_))) {
            Ok(registration) => Ok(Lease(Entry::new(&self.cache.counts, pages, registration, watch), PhantomData)),
            Err(Refusal::Other(error)) => Err(error),
            Err(Refusal::Exhausted(exhaustion)) => Err(self.explain(&exhaustion, pages.len()).into()),
        }
    }

    fn explain(&self, Exhaustion { kind, resource, limit, scope }: &Exhaustion, len: usize) -> Fault {
        let Statistics { registrations, pinned_bytes, .. } = self.cache.counts.read();
        let reason = format!("cannot register {len} bytes: {} is out of {resource}", self.device.describe());
        Fault::new(*kind, reason)
            .accepted(format!("at most {limit} {resource} for each {scope}"))
            .cause(format!(
                "this process holds {registrations} registrations of {pinned_bytes} bytes, and none is idle"
            ))
            .remedy("close memory regions, or have fewer operations or processes at once")
    }
}

impl<D> Drop for ProtectionDomain<D> {
    fn drop(&mut self) {
        self.cache.forget_domain(self.id);
    }
}

fn whole_pages(range: Range<usize>) -> Result<Range<usize>> {
    let page = rustix::param::page_size();
    let end = range.end.max(range.start.saturating_add(1)).checked_next_multiple_of(page);
    let fault = || Fault::value(ErrorKind::Invalid, "len", range.len(), "runs past the end of memory");
    Ok(range.start / page * page..end.ok_or_else(fault)?)
}

/// The use of a registration, which cannot be evicted meanwhile.
pub struct Lease<D: Device>(Arc<Entry>, PhantomData<fn() -> D>);

impl<D: Device> Lease<D> {
    /// The pages that are registered, which may be more than were asked for.
    pub fn pages(&self) -> Range<usize> {
        self.0.pages.clone()
    }
}

impl<D: Device> Deref for Lease<D> {
    type Target = D::Registration;

    fn deref(&self) -> &D::Registration {
        self.0.registration.downcast_ref().expect("a protection domain's entries are its device's")
    }
}

impl<D: Device> Clone for Lease<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<D: Device> fmt::Debug for Lease<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({:#x?})", self.0.pages)
    }
}

/// What the cache has done since the process began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that an existing registration served.
    pub hits: u64,
    /// Requests that needed a new one.
    pub misses: u64,
    /// Idle registrations that were given up for room.
    pub evictions: u64,
    /// Registrations that were dropped because their pages changed.
    pub invalidations: u64,
    /// The registrations that exist now, cached or not.
    pub registrations: u64,
    /// Their bytes. Pages that two of them share count twice.
    pub pinned_bytes: u64,
}

/// Tries the cache, and gives what limits it here, or `None` if the settings turn it off. It fails
/// if they, or the system, do not let it work.
#[doc(hidden)]
pub fn probe() -> Result<Option<Vec<Fault>>> {
    let cache = Cache::of_this_process()?;
    cache.is_enabled().then(|| trial::run(cache)).transpose()
}

/// The statistics of this process. Asking does not start the cache.
pub fn statistics() -> Statistics {
    Cache::if_started().map_or_else(Statistics::default, |cache| {
        cache.catch_up();
        cache.counts.read()
    })
}

/// Runs `attempt`, which pins memory of its own. While it fails for `lack` of that, idle registrations give way.
pub fn with_room<T, E>(mut attempt: impl FnMut() -> Result<T, E>, lack: impl Fn(&E) -> bool) -> Result<T, E> {
    let mut batch = 1;
    loop {
        match attempt() {
            Err(error) if lack(&error) && Cache::if_started().is_some_and(|cache| cache.evict(batch) > 0) => batch *= 2,
            outcome => return outcome,
        }
    }
}

/// Gives up every idle registration.
pub fn flush() {
    Cache::if_started().into_iter().for_each(|cache| _ = cache.evict(usize::MAX));
}

/// Gives up every idle registration, and the monitor. The next miss starts that again.
pub(crate) fn suspend() {
    Cache::if_started().into_iter().for_each(Cache::suspend);
}

/// Whether the process holds the monitor's userfaultfd.
pub(crate) fn is_monitored() -> bool {
    Cache::if_started().and_then(Cache::monitor).is_some_and(|monitor| monitor.is_running())
}

/// Makes the cache ignore changes to memory from now on, so that a test can show that it would fail.
#[cfg(feature = "test-hooks")]
pub fn disable_invalidation() {
    process::IGNORES_CHANGES.store(true, Ordering::SeqCst);
}

/// Makes the monitor do without write protection from now on, as some kernels must.
#[cfg(feature = "test-hooks")]
pub fn disable_write_protection() {
    monitor::LACKS_WRITE_PROTECTION.store(true, Ordering::SeqCst);
}

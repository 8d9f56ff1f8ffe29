//! What users have reported of libfabric's start-up and cache, where no other test shows it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use fabric_core::cache::{self, Device, ProtectionDomain, Refusal};
use fabric_core::provider::{Fabric, Provider};
use fabric_core::{Access, ErrorKind, FabricAttr, Info, Query, Registry, Result};
use test_support::{run_isolated, run_isolated_with};

const LEN: usize = 64 << 10;

/// An allocator with one lock, as `malloc` has while it gives memory back to the system.
struct Lockable(AtomicBool);

#[global_allocator]
static HEAP: Lockable = Lockable(AtomicBool::new(false));

impl Lockable {
    fn wait(&self) {
        while self.0.load(SeqCst) {
            std::thread::yield_now();
        }
    }
}

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Lockable {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.wait();
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.wait();
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// A device whose registration of two pages meets another thread at its start and at its end.
struct Slow(Barrier);

impl Device for Slow {
    type Registration = Box<u8>;

    fn describe(&self) -> String {
        "the slow device".to_owned()
    }

    unsafe fn register(&self, pages: Range<usize>, _access: Access) -> Result<Box<u8>, Refusal> {
        if pages.len() > LEN {
            self.0.wait();
            self.0.wait();
        }
        Ok(Box::new(0))
    }
}

fn open() -> Arc<ProtectionDomain<Slow>> {
    ProtectionDomain::shared("slow", || Ok(Slow(Barrier::new(2)))).unwrap()
}

fn acquire(domain: &ProtectionDomain<Slow>, range: Range<usize>) {
    // SAFETY: the tests acquire only what they have mapped.
    unsafe { domain.acquire(range, Access::SEND) }.unwrap();
}

/// New memory that the cache holds.
fn cached(domain: &ProtectionDomain<Slow>, len: usize) -> usize {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_ANONYMOUS | libc::MAP_PRIVATE);
    // SAFETY: a new mapping disturbs nothing.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) } as usize;
    acquire(domain, start..start + len);
    start
}

#[test]
fn a_thread_that_holds_the_heaps_lock_can_unmap_cached_memory() {
    run_isolated(30, || {
        let domain = open();
        // More than the monitor remembers, so that its overflow is covered too.
        let buffers: Vec<_> = (0..2000).map(|_| cached(&domain, LEN)).collect();
        HEAP.0.store(true, SeqCst);
        // SAFETY: each is a mapping of the test's own.
        let failures = buffers.iter().filter(|&&buffer| unsafe { libc::munmap(buffer as _, LEN) } != 0).count();
        HEAP.0.store(false, SeqCst);
        assert_eq!((failures, cache::statistics().invalidations), (0, 2000));
    });
}

#[test]
fn libc_is_not_patched_and_a_raw_system_call_is_seen() {
    run_isolated(30, || {
        let code = || {
            [c"munmap", c"mmap", c"mremap", c"madvise", c"brk", c"sbrk", c"shmdt", c"free"].map(|name| {
                // SAFETY: libc has each of these functions, and its code can be read.
                unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<[u8; 16]>().read() }
            })
        };
        let (before, domain) = (code(), open());
        // SAFETY: the mapping is the test's own.
        assert_eq!(unsafe { libc::syscall(libc::SYS_munmap, cached(&domain, LEN), LEN) }, 0);
        assert_eq!((code(), cache::statistics().invalidations), (before, 1));
    });
}

#[test]
fn a_slow_registration_holds_up_no_other_thread() {
    run_isolated(30, || {
        let domain = open();
        let buffer = cached(&domain, LEN);
        std::thread::scope(|scope| {
            scope.spawn(|| cached(&domain, 2 * LEN));
            domain.device().0.wait();
            acquire(&domain, buffer..buffer + LEN);
            cached(&domain, LEN);
            domain.device().0.wait();
        });
        assert_eq!((cache::statistics().hits, cache::statistics().misses), (1, 3));
    });
}

/// A provider that counts how often it has looked for its devices.
struct Prober(&'static str, AtomicUsize);

impl Provider for Prober {
    fn name(&self) -> &str {
        self.0
    }

    fn offers(&self, _query: &Query<'_>) -> Result<Vec<Info>> {
        self.1.fetch_add(1, SeqCst);
        Ok(vec![Info::default()])
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Err(ErrorKind::NoDevice.into())
    }
}

#[test]
fn a_provider_that_is_not_asked_for_probes_nothing() {
    run_isolated_with(
        30,
        |command| _ = command.env("FI_PROVIDER", "^excluded"),
        || {
            let probers = ["wanted", "unnamed", "excluded"].map(|name| Arc::new(Prober(name, AtomicUsize::new(0))));
            let registry: Registry = probers.iter().map(|prober| prober.clone() as _).collect();
            let mut hints = Info::default();
            for (name, probes) in [(Some("wanted"), [1, 0, 0]), (None, [2, 1, 0])] {
                hints.fabric.prov_name = name.map(str::to_owned);
                registry.discover(&Query::from_hints(&hints)).unwrap();
                assert_eq!(probers.each_ref().map(|prober| prober.1.load(SeqCst)), probes);
            }
        },
    );
}

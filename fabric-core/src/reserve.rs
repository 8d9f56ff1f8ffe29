//! Memory for the time when the system has none: what is under way goes on, and new work is refused.

use std::alloc::{GlobalAlloc, Layout, System};

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::fork::Mutex;
use crate::{ErrorKind, Fault, Result};

/// Room for what is under way when memory runs out. It has no pages until it is used.
const MAX_LEN: usize = 64 << 20;
/// It takes at most this part of a limited address space.
const SHARE: u64 = 8;

/// New work is refused once this part of the reserve is in use, until the system has as much to give again.
const LOW_WATER_SHARE: usize = 16;

/// Where the reserve lies. The first allocation maps it, while there is room.
static START: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);
static IS_MAPPED: AtomicBool = AtomicBool::new(false);

fn low_water() -> usize {
    (LEN.load(Relaxed) / LOW_WATER_SHARE).max(1)
}

struct Heap {
    blocks: rlsf::Tlsf<'static, u32, u32, 24, 32>,
    is_untouched: bool,
    used: usize,
    largest_block: usize,
}

static HEAP: Mutex<Heap> =
    Mutex::new(Heap { blocks: rlsf::Tlsf::new(), is_untouched: false, used: 0, largest_block: 0 });
static IS_SHORT: AtomicBool = AtomicBool::new(false);

/// The system's allocator, with up to 64 MiB of address space behind it for when that fails.
///
/// Rust ends a process whose allocation fails. With this as its `#[global_allocator]`, as in
/// `libfabric.so.1`, calls are refused with [`ErrorKind::NoMemory`] instead.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reserve;

impl Reserve {
    /// Whether the system was out of memory at the last look.
    #[inline(always)]
    #[doc(hidden)]
    pub fn is_short() -> bool {
        IS_SHORT.load(Relaxed)
    }

    /// Refuses new work while the system is out of memory.
    #[inline(always)]
    #[doc(hidden)]
    pub fn check() -> Result<()> {
        if Self::is_short() { Self::look_again() } else { Ok(()) }
    }

    /// Whether work that is under way may take a little more, from the system or from the reserve.
    #[doc(hidden)]
    pub fn can_spare() -> bool {
        // The largest list may double, and has left its earlier blocks as holes.
        let has_room = |heap: &Heap| heap.used + 3 * heap.largest_block < LEN.load(Relaxed) / 8 * 7;
        Self::check().is_ok() || has_room(&HEAP.lock())
    }

    /// The fault of having no memory for `what`.
    #[doc(hidden)]
    pub fn refusal(what: &str) -> Fault {
        Fault::new(ErrorKind::NoMemory, format!("the system has no memory for {what}"))
            .remedy("free some, read the completion queues, or raise the limits (ulimit -v, ulimit -d)")
    }

    #[cold]
    fn look_again() -> Result<()> {
        let layout = Layout::array::<u8>(low_water()).expect("it is a part of the reserve");
        // SAFETY: the layout is not empty.
        let probe = NonNull::new(std::hint::black_box(unsafe { System.alloc(layout) }));
        // SAFETY: it has just been allocated so.
        unsafe { System.dealloc(probe.ok_or_else(|| Self::refusal("more work"))?.as_ptr(), layout) };
        IS_SHORT.store(false, Relaxed);
        Ok(())
    }

    #[inline(always)]
    fn owns(memory: *mut u8) -> bool {
        let len = LEN.load(Acquire);
        memory.addr().wrapping_sub(START.load(Relaxed)) < len
    }

    #[cold]
    fn map() {
        let mut heap = HEAP.lock();
        if IS_MAPPED.swap(true, Relaxed) {
            return;
        }
        let limits = [Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current);
        let len = limits.fold(MAX_LEN, |len, limit| len.min((limit / SHARE) as usize));
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an unused address.
        if let Ok(start) = unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), len, access, flags) } {
            START.store(start.expose_provenance(), Relaxed);
            LEN.store(len, Release);
            heap.is_untouched = true;
        }
    }

    #[cold]
    fn draw(layout: Layout) -> *mut u8 {
        let mut heap = HEAP.lock();
        if std::mem::take(&mut heap.is_untouched) {
            let start = std::ptr::with_exposed_provenance_mut(START.load(Relaxed));
            // SAFETY: this is the only reference that is ever made to the mapping, which stays.
            heap.blocks.insert_free_block(unsafe { std::slice::from_raw_parts_mut(start, LEN.load(Relaxed)) });
        }
        let Some(memory) = heap.blocks.allocate(layout) else { return std::ptr::null_mut() };
        (heap.used, heap.largest_block) = (heap.used + layout.size(), heap.largest_block.max(layout.size()));
        IS_SHORT.fetch_or(heap.used >= low_water(), Relaxed);
        memory.as_ptr()
    }

    /// # Safety
    ///
    /// [`draw`](Self::draw) gave `memory` for `layout`.
    #[cold]
    unsafe fn give_back(memory: *mut u8, layout: Layout) {
        let mut heap = HEAP.lock();
        // SAFETY: the caller vouches for it.
        unsafe { heap.blocks.deallocate(NonNull::new_unchecked(memory), layout.align()) };
        heap.used -= layout.size();
        IS_SHORT.fetch_and(heap.used >= low_water(), Relaxed);
    }
}

// SAFETY: each block comes from the system or the reserve, and its address tells where it goes back to.
unsafe impl GlobalAlloc for Reserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !IS_MAPPED.load(Relaxed) {
            Self::map();
        }
        // SAFETY: the contract is the same.
        let memory = unsafe { System.alloc(layout) };
        if memory.is_null() { Self::draw(layout) } else { memory }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same, and a block that is drawn has the layout's size.
        unsafe {
            let zeroed = || NonNull::new(Self::draw(layout)).inspect(|memory| memory.write_bytes(0, layout.size()));
            NonNull::new(System.alloc_zeroed(layout)).or_else(zeroed).map_or(std::ptr::null_mut(), NonNull::as_ptr)
        }
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: it goes back to where it came from.
        unsafe { if Self::owns(memory) { Self::give_back(memory, layout) } else { System.dealloc(memory, layout) } }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the contract is the same. After a failure the old block is still whole.
        unsafe {
            let mut moved =
                if Self::owns(memory) { std::ptr::null_mut() } else { System.realloc(memory, layout, size) };
            if moved.is_null() {
                moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(memory, layout.size().min(size));
                    self.dealloc(memory, layout);
                }
            }
            moved
        }
    }
}

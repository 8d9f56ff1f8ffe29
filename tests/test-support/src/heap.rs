//! An allocator that counts, for a test to make its `#[global_allocator]`, and blocks from `malloc`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

/// The system's allocator, with counts for the process and for each thread.
pub struct Counting;

/// What has been allocated, less what has been freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// What the blocks take from `malloc`, with its header and padding.
    pub bytes: isize,
    /// Their number.
    pub blocks: isize,
}

static BYTES: AtomicIsize = AtomicIsize::new(0);
static BLOCKS: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static HERE: Cell<Held> = const { Cell::new(Held { bytes: 0, blocks: 0 }) };
    static ALLOCATIONS_HERE: Cell<usize> = const { Cell::new(0) };
}

impl Counting {
    /// By the whole process.
    pub fn held() -> Held {
        Held { bytes: BYTES.load(Relaxed), blocks: BLOCKS.load(Relaxed) }
    }

    /// By this thread.
    pub fn held_here() -> Held {
        HERE.get()
    }

    /// How often this thread has allocated or moved a block.
    pub fn allocations_here() -> usize {
        ALLOCATIONS_HERE.get()
    }
}

fn count(size: usize, blocks: isize) {
    let bytes = blocks * (size + 8).next_multiple_of(16).max(32) as isize;
    BYTES.fetch_add(bytes, Relaxed);
    BLOCKS.fetch_add(blocks, Relaxed);
    HERE.set(Held { bytes: HERE.get().bytes + bytes, blocks: HERE.get().blocks + blocks });
    ALLOCATIONS_HERE.set(ALLOCATIONS_HERE.get() + usize::from(blocks > 0));
}

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(layout.size(), -1);
        count(size, 1);
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), -1);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// A block of `len` bytes, a multiple of the page size, for which `malloc` has made a mapping of its own.
///
/// # Panics
///
/// If `malloc` makes none.
pub fn mapped_block(len: usize) -> *mut u8 {
    // SAFETY: it has no precondition.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, len as i32 / 2) };
    // SAFETY: as above. Such a block comes once the heap has no room.
    let mut blocks = std::iter::repeat_with(|| unsafe { libc::malloc(len) }).take(1000);
    // SAFETY: the block came from `malloc`. Only one that is mapped is rounded up to whole pages.
    let is_mapped = |&block: &*mut _| unsafe { libc::malloc_usable_size(block) } > len + 2048;
    blocks.find(is_mapped).expect("malloc maps large blocks").cast()
}

//! The allocator, which counts for all but the stand-in.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::driver::IS_INSIDE;

thread_local!(pub static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

static BYTES: AtomicUsize = AtomicUsize::new(0);

/// What all threads have allocated and not freed.
pub fn bytes() -> usize {
    BYTES.load(Relaxed)
}

struct Counting;

/// A byte behind each block says whether it counts, since some leave the stand-in before they are freed.
fn marked(layout: Layout) -> Layout {
    layout.extend(Layout::new::<bool>()).unwrap().0
}

// SAFETY: it passes every call on, for a block that is one byte longer.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        let (block, counts) = (unsafe { System.alloc(marked(layout)) }, !IS_INSIDE.get());
        if !block.is_null() {
            ALLOCATIONS.set(ALLOCATIONS.get() + usize::from(counts));
            BYTES.fetch_add(layout.size() * usize::from(counts), Relaxed);
            // SAFETY: the block has that byte.
            unsafe { block.add(layout.size()).write(counts.into()) };
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made the block, and wrote that byte.
        unsafe {
            BYTES.fetch_sub(layout.size() * usize::from(block.add(layout.size()).read()), Relaxed);
            System.dealloc(block, marked(layout));
        }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

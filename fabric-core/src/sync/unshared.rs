//! Descriptors that a forked child does not keep alive.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// How many descriptors one block of flags covers.
const BLOCK_LEN: usize = 4096;

/// A flag for each descriptor from `first` on. The list is never shortened, so that a child can
/// walk it whatever its parent was doing.
struct Block {
    first: usize,
    words: [AtomicU64; BLOCK_LEN / 64],
    next: AtomicPtr<Block>,
}

static BLOCKS: AtomicPtr<Block> = AtomicPtr::new(std::ptr::null_mut());

/// In a forked child its number stands for something useless. So a socket's name is free again when
/// this process closes it, and its peer sees the end when this process dies.
#[derive(Debug)]
pub struct Unshared(OwnedFd, &'static AtomicU64);

fn blocks() -> impl Iterator<Item = &'static Block> {
    // SAFETY: each link is null or a block that is never freed.
    let follow = |link: &AtomicPtr<Block>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&BLOCKS), move |block| follow(&block.next))
}

impl Unshared {
    /// Keeps `descriptor` from the children that are forked from now on.
    pub fn new(descriptor: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only reads atomics and makes system calls.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_all)) });
        let number = descriptor.as_raw_fd() as usize;
        let first = number - number % BLOCK_LEN;
        let block = blocks().find(|block| block.first == first).unwrap_or_else(|| add_block(first));
        let word = &block.words[(number - first) / 64];
        word.fetch_or(1 << (number % 64), SeqCst);
        Self(descriptor, word)
    }
}

/// Two threads may each add one for the same descriptors, which does no harm.
fn add_block(first: usize) -> &'static Block {
    let words = [const { AtomicU64::new(0) }; _];
    let block: &'static Block = Box::leak(Box::new(Block { first, words, next: AtomicPtr::default() }));
    _ = BLOCKS.fetch_update(SeqCst, SeqCst, |next| {
        block.next.store(next, SeqCst);
        Some(std::ptr::from_ref(block).cast_mut())
    });
    block
}

extern "C" fn replace_all() {
    let is_flagged = |block: &Block, index: usize| block.words[index / 64].load(SeqCst) & 1 << (index % 64) != 0;
    let flagged = |block: &'static Block| {
        (0..BLOCK_LEN).filter(move |&index| is_flagged(block, index)).map(|index| (block.first + index) as i32)
    };
    let mut numbers = blocks().flat_map(flagged);
    let Some(first) = numbers.next() else { return };
    // SAFETY: each number is an `Unshared`'s, which goes on owning what takes its place. The child
    // has one thread, so nobody else opens a descriptor meanwhile.
    unsafe {
        // Closing first leaves room even in a full table.
        libc::close(first);
        let useless = libc::eventfd(0, libc::EFD_CLOEXEC);
        if useless != first {
            libc::dup3(useless, first, libc::O_CLOEXEC);
            libc::close(useless);
        }
        numbers.for_each(|number| _ = libc::dup3(first, number, libc::O_CLOEXEC));
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        self.1.fetch_and(!(1 << (self.0.as_raw_fd() % 64)), SeqCst);
    }
}

impl std::ops::Deref for Unshared {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        &self.0
    }
}

impl AsFd for Unshared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

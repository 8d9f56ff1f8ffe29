//! Descriptors that a forked child does not keep alive.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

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
pub struct Unshared(OwnedFd);

fn blocks() -> impl Iterator<Item = &'static Block> {
    // SAFETY: each link is null or a block that is never freed.
    let follow = |link: &AtomicPtr<Block>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&BLOCKS), move |block| follow(&block.next))
}

impl Unshared {
    /// Keeps `descriptor` from the children that are forked from now on.
    pub fn new(descriptor: OwnedFd) -> Self {
        let descriptor = crate::system::above_stdio(descriptor);
        flag(descriptor.as_raw_fd());
        Self(descriptor)
    }
}

fn flag(number: RawFd) {
    let number = number as usize;
    let first = number - number % BLOCK_LEN;
    let block = blocks().find(|block| block.first == first).unwrap_or_else(|| add_block(first));
    block.words[(number - first) / 64].fetch_or(1 << (number % 64), SeqCst);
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

/// The descriptors that are flagged.
pub(crate) fn numbers() -> impl Iterator<Item = RawFd> {
    let is_flagged = |block: &Block, index: usize| block.words[index / 64].load(SeqCst) & 1 << (index % 64) != 0;
    let flagged = move |block: &'static Block| {
        (0..BLOCK_LEN).filter(move |&index| is_flagged(block, index)).map(|index| (block.first + index) as RawFd)
    };
    blocks().flat_map(flagged)
}

/// In a forked child: puts `stand_in`, or else something useless, in the place of each.
pub(crate) fn replace_all(stand_in: Option<BorrowedFd<'_>>) {
    let mut numbers = numbers();
    let Some(first) = numbers.next() else { return };
    // SAFETY: each number is an `Unshared`'s, which goes on owning what takes its place. The child
    // has one thread, so nobody else opens a descriptor meanwhile.
    unsafe {
        // Closing first leaves room even in a full table.
        libc::close(first);
        let useless = stand_in.map_or_else(|| libc::eventfd(0, libc::EFD_CLOEXEC), |it| it.as_raw_fd());
        if useless != first {
            libc::dup3(useless, first, libc::O_CLOEXEC);
            if stand_in.is_none() {
                libc::close(useless);
            }
        }
        for number in numbers {
            libc::dup3(first, number, libc::O_CLOEXEC);
        }
    }
    // What stands in for them passes unchanged to this child's own children.
    for word in blocks().flat_map(|block| &block.words) {
        word.store(0, SeqCst);
    }
}

/// Puts `file` back at `number`, if the stand-in with this inode is still there.
pub(crate) fn restore(number: RawFd, stand_in: u64, file: OwnedFd) {
    // SAFETY: only an `Unshared` has the stand-in, and it goes on owning what takes its place. The kernel
    // refuses a number that has been closed.
    unsafe {
        if rustix::fs::fstat(BorrowedFd::borrow_raw(number)).is_ok_and(|status| status.st_ino == stand_in) {
            libc::dup3(file.as_raw_fd(), number, libc::O_CLOEXEC);
            flag(number);
        }
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        for block in blocks().filter(|block| block.first == number - number % BLOCK_LEN) {
            block.words[number % BLOCK_LEN / 64].fetch_and(!(1 << (number % 64)), SeqCst);
        }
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

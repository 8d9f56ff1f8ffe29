//! A page of the cache's own, on which it tries what the kernel does.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

pub(super) struct Scratch(*mut c_void);

impl Scratch {
    pub(super) fn new() -> io::Result<Self> {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: a new mapping replaces nothing.
        let scratch = Self(unsafe { mm::mmap_anonymous(std::ptr::null_mut(), page_size(), rights, flags) }?);
        // SAFETY: the page is this value's. Under `mlockall` it would refuse advice.
        _ = unsafe { mm::munlock(scratch.0, page_size()) };
        Ok(scratch)
    }

    pub(super) fn pages(&self) -> Range<usize> {
        self.0.expose_provenance()..self.0.addr() + page_size()
    }

    pub(super) fn advise(&self, advice: c_int) -> io::Result<()> {
        // SAFETY: the page is this value's, and nothing reads it.
        if unsafe { libc::madvise(self.0, page_size(), advice) } == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the page is this value's.
        _ = unsafe { mm::munmap(self.0, page_size()) };
    }
}

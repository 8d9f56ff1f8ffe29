//! Memory that a test can unmap and replace.

use std::ops::Range;

use fabric_core::IoVec;

pub struct Pages {
    pub base: *mut u8,
    pub len: usize,
}

impl Pages {
    pub fn filled(len: usize, byte: u8) -> Self {
        let pages = Self { base: map(std::ptr::null_mut(), len, 0), len };
        pages.fill(byte);
        pages
    }

    pub fn fill(&self, byte: u8) {
        // SAFETY: the mapping is this value's.
        unsafe { self.base.write_bytes(byte, self.len) };
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }.to_vec()
    }

    pub fn address(&self) -> usize {
        self.base.expose_provenance()
    }

    pub fn range(&self) -> Range<usize> {
        self.address()..self.address() + self.len
    }

    pub fn all(&self) -> IoVec {
        IoVec { base: self.base, len: self.len }
    }

    /// Puts fresh pages at the same address.
    pub fn replace(&self) {
        map(self.base, self.len, libc::MAP_FIXED);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        unsafe { libc::munmap(self.base.cast(), self.len) };
    }
}

pub fn map(at: *mut u8, len: usize, flags: i32) -> *mut u8 {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the tests name only addresses of their own.
    let base = unsafe { libc::mmap(at.cast(), len, access, flags, -1, 0) };
    assert_ne!(base, libc::MAP_FAILED);
    base.cast()
}

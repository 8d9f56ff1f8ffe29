//! `fi_info` on C's heap: making, copying and freeing it.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

use fabric_core::ErrorKind;

use super::reading::{fabric_attr_size, read_prefix};
use crate::{Abi, FI_DUP, fi_domain_attr, fi_ep_attr, fi_fabric_attr, fi_info, fi_rx_attr, fid_nic};

/// An entry and its five attribute structs, three names, two addresses and two keys. An adapter has fewer.
const MOST_BLOCKS: usize = 13;

/// Zeros after each struct. An entry may be given to a libfabric whose structs have grown beyond ours, which reads and
/// copies them whole.
const ROOM_TO_GROW: usize = 128;

/// Allocates the blocks of one entry or adapter: all of them, or in the end none.
#[derive(Default)]
pub(super) struct Heap {
    blocks: RefCell<[*mut c_void; MOST_BLOCKS]>,
    count: Cell<usize>,
    failed: Cell<bool>,
}

impl Heap {
    /// A copy of `len` bytes, followed by a zero in case C takes them for text. Null stays null.
    ///
    /// # Safety
    ///
    /// `start` is null or can be read for `len` bytes.
    unsafe fn copy<T>(&self, start: *const T, len: usize) -> *mut T {
        // SAFETY: the contract is the caller's.
        unsafe { self.copy_before_zeros(start, len, 1) }
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn copy_before_zeros<T>(&self, start: *const T, len: usize, zeros: usize) -> *mut T {
        if start.is_null() {
            return null_mut();
        }
        // SAFETY: `calloc` takes any size.
        let block = unsafe { libc::calloc(len.saturating_add(zeros), 1) };
        if block.is_null() {
            self.failed.set(true);
        } else {
            self.blocks.borrow_mut()[self.count.replace(self.count.get() + 1)] = block;
            // SAFETY: the caller vouches for the source, and the new block is longer.
            unsafe { block.copy_from_nonoverlapping(start.cast(), len) };
        }
        block.cast()
    }

    /// # Safety
    ///
    /// `text` is null or ends in a zero byte.
    pub(super) unsafe fn copy_text(&self, text: *const c_char) -> *mut c_char {
        // SAFETY: the caller vouches for the text.
        unsafe { self.copy(text, if text.is_null() { 0 } else { libc::strlen(text) }) }
    }

    /// A full-size copy of a struct of `size` bytes, in which `deepen` replaces the pointers.
    ///
    /// # Safety
    ///
    /// As for [`read_prefix`].
    pub(super) unsafe fn widen<T: Copy + Default>(
        &self,
        old: *const T,
        size: usize,
        deepen: impl FnOnce(T) -> T,
    ) -> *mut T {
        if old.is_null() {
            return null_mut();
        }
        // SAFETY: the contract is the caller's.
        self.value(deepen(unsafe { read_prefix(old, size) }))
    }

    pub(super) fn value<T: Copy>(&self, value: T) -> *mut T {
        // SAFETY: `value` is a whole `T`.
        unsafe { self.copy_before_zeros(&raw const value, size_of::<T>(), ROOM_TO_GROW) }
    }

    pub(super) fn bytes(&self, bytes: &[u8]) -> *mut u8 {
        // SAFETY: a slice can be read for its length.
        unsafe { self.copy(if bytes.is_empty() { null() } else { bytes.as_ptr() }, bytes.len()) }
    }

    pub(super) fn text(&self, text: Option<&str>) -> *mut c_char {
        // SAFETY: a string can be read for its length.
        text.map_or(null_mut(), |text| unsafe { self.copy(text.as_ptr(), text.len()) }.cast())
    }

    /// `entry` if every block was had. Otherwise null, with all of them freed.
    pub(super) fn finish<T>(self, entry: *mut T) -> *mut T {
        if !self.failed.get() {
            return entry;
        }
        for block in self.blocks.into_inner() {
            // SAFETY: each is null or from `calloc`, and nobody else has seen it.
            unsafe { libc::free(block) };
        }
        null_mut()
    }
}

/// A new entry of zeros with all five attribute structs, as `fi_allocinfo` gives; null when memory
/// runs out.
pub fn allocate_empty() -> *mut fi_info {
    super::allocate(&Default::default())
}

/// A full-size, deep copy of one entry, as `fi_dupinfo` gives; null when memory runs out.
///
/// `handle` and the pointers to an open domain or fabric are kept, `next` is not, and null
/// attribute pointers stay null. `nic` is copied if it can copy itself. A null `info` gives
/// [`allocate_empty`].
///
/// # Safety
///
/// `info` is null or [valid](super) for `abi`.
pub unsafe fn duplicate(info: *const fi_info, abi: Abi) -> *mut fi_info {
    if info.is_null() {
        return allocate_empty();
    }
    let heap = Heap::default();
    // SAFETY: a valid `fi_info` has what each of these copies asks of its part. The new entry is
    // ours alone, and valid.
    unsafe {
        let old = read_prefix(info, abi.info);
        let entry = heap.value(fi_info {
            next: null_mut(),
            src_addr: heap.copy(old.src_addr, old.src_addrlen),
            dest_addr: heap.copy(old.dest_addr, old.dest_addrlen),
            tx_attr: heap.widen(old.tx_attr, abi.tx_attr, |attr| attr),
            rx_attr: heap.widen(old.rx_attr, size_of::<fi_rx_attr>(), |attr| attr),
            ep_attr: heap.widen(old.ep_attr, abi.ep_attr, |attr| fi_ep_attr {
                auth_key: heap.copy(attr.auth_key, attr.auth_key_size),
                ..attr
            }),
            domain_attr: heap.widen(old.domain_attr, abi.domain_attr, |attr| fi_domain_attr {
                name: heap.copy_text(attr.name),
                auth_key: heap.copy(attr.auth_key, attr.auth_key_size),
                ..attr
            }),
            fabric_attr: heap.widen(old.fabric_attr, fabric_attr_size(abi), |attr| fi_fabric_attr {
                name: heap.copy_text(attr.name),
                prov_name: heap.copy_text(attr.prov_name),
                ..attr
            }),
            nic: null_mut(),
            ..old
        });
        if !heap.failed.get() && !duplicate_nic(old.nic, &raw mut (*entry).nic) {
            heap.failed.set(true);
        }
        heap.finish(entry)
    }
}

/// False if the adapter tried to copy itself and failed.
///
/// # Safety
///
/// `nic` is null or an open object, and `copy` can be written.
unsafe fn duplicate_nic(nic: *mut fid_nic, copy: *mut *mut fid_nic) -> bool {
    // SAFETY: an open object's table is null or has the first three calls.
    unsafe {
        if nic.is_null() || (*nic).fid.ops.is_null() {
            return true;
        }
        let status = (*(*nic).fid.ops).control.map_or(0, |it| it(nic.cast(), FI_DUP, copy.cast()));
        status == 0 || status == -ErrorKind::NotImplemented.errno()
    }
}

/// Frees a whole list, as `fi_freeinfo` does.
///
/// # Safety
///
/// Each entry is [valid](super) for [`Abi::V1_2`] or a later one.
/// It and all that it owns are blocks of C's heap that nothing uses afterwards.
pub unsafe fn free(mut info: *mut fi_info) {
    // SAFETY: the caller gives up each block, and each is read before it is freed.
    unsafe {
        let release = |blocks: &[*mut c_void]| blocks.iter().for_each(|&block| libc::free(block));
        while let Some(&entry) = info.as_ref() {
            // These two have grown, so only the fields are read.
            let (endpoint, domain) = (entry.ep_attr, entry.domain_attr);
            if !endpoint.is_null() {
                release(&[(*endpoint).auth_key.cast(), endpoint.cast()]);
            }
            if !domain.is_null() {
                release(&[(*domain).name.cast(), (*domain).auth_key.cast(), domain.cast()]);
            }
            if let Some(&attr) = entry.fabric_attr.as_ref() {
                release(&[attr.name.cast(), attr.prov_name.cast(), entry.fabric_attr.cast()]);
            }
            if !entry.nic.is_null()
                && !(*entry.nic).fid.ops.is_null()
                && let Some(close) = (*(*entry.nic).fid.ops).close
            {
                close(entry.nic.cast());
            }
            release(&[entry.src_addr, entry.dest_addr, entry.tx_attr.cast(), entry.rx_attr.cast()]);
            release(&[info.cast()]);
            info = entry.next;
        }
    }
}

//! What an error entry has beyond its fields: the text behind its `prov_errno`, and its `err_data`.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fabric_core::{Error, Version};

use crate::arguments::{self, c_string};

/// How many of the latest failures a queue can explain in full.
const KEPT: usize = 64;

/// A `prov_errno` is the error code in these bits, and above them the number of its explanation.
const CODE_BITS: u32 = 10;

#[derive(Default)]
pub(crate) struct Explanations {
    texts: Mutex<VecDeque<(c_int, CString)>>,
    /// The latest `err_data` that had no buffer of the program's to go to.
    data: Mutex<Vec<u8>>,
}

impl Explanations {
    /// Keeps the text of `error`, and gives the `prov_errno` that finds it.
    pub(crate) fn keep(&self, error: &Error) -> c_int {
        if error.is_bare() {
            return error.errno();
        }
        let mut kept = lock(&self.texts);
        let number = kept.back().map_or(0, |(last, _)| last >> CODE_BITS) % (c_int::MAX >> CODE_BITS) + 1;
        if kept.len() == KEPT {
            kept.pop_front();
        }
        let prov_errno = number << CODE_BITS | error.errno();
        kept.push_back((prov_errno, c_string(error)));
        prov_errno
    }

    /// Copies the text of `prov_errno` to `buf` as far as it fits, and returns whichever is whole.
    ///
    /// # Safety
    ///
    /// `buf` is null or has room for `len` bytes.
    pub(crate) unsafe fn give_text(&self, prov_errno: c_int, buf: *mut c_char, len: usize) -> *const c_char {
        let kept = lock(&self.texts);
        let text = kept.iter().find(|(known, _)| *known == prov_errno).map(|(_, text)| text.as_ptr());
        let text = text.unwrap_or_else(|| crate::exports::strerror(prov_errno.saturating_abs() % (1 << CODE_BITS)));
        // SAFETY: both kinds of text are strings, and the caller vouches for the buffer.
        unsafe {
            let bytes = CStr::from_ptr(text).to_bytes();
            arguments::write_text(bytes, buf, len);
            if buf.is_null() || len <= bytes.len() { text } else { buf }
        }
    }

    /// The `err_data` and `err_data_size` that give `data` to a program which passed those in `given`.
    /// Programs leave them unset, so nothing is written through them unless there is data.
    ///
    /// # Safety
    ///
    /// If there is data and the size is not zero, the pointer has room for that size.
    pub(crate) unsafe fn give_data(
        &self,
        data: &[u8],
        given: (*mut c_void, usize),
        api: Version,
    ) -> (*mut c_void, usize) {
        let (buf, room) = given;
        if room > 0 && !buf.is_null() && api >= Version::new(1, 5) {
            // SAFETY: the caller vouches for the room.
            data.iter().take(room).enumerate().for_each(|(at, &byte)| unsafe { buf.cast::<u8>().add(at).write(byte) });
            return (buf, data.len().min(room));
        }
        let mut kept = lock(&self.data);
        data.clone_into(&mut kept);
        (if data.is_empty() { std::ptr::null_mut() } else { kept.as_mut_ptr().cast() }, data.len())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

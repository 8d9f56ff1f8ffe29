//! Strings that C borrows, kept for the thread that asked.
//!
//! A `thread_local!` would do, but glibc ends a process that has no memory to note its destructor.

use std::ffi::{CString, c_char, c_void};
use std::sync::OnceLock;

/// Each thread's last `N`, the latest first.
pub(crate) struct ThreadTexts<const N: usize>(OnceLock<Option<libc::pthread_key_t>>);

type Texts<const N: usize> = [CString; N];

impl<const N: usize> ThreadTexts<N> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Keeps `text` for `N - 1` further calls by this thread. If the system cannot, the result is empty.
    pub(crate) fn keep(&self, text: CString) -> *const c_char {
        // SAFETY: only this thread uses its texts, and only within these methods.
        if let Some(texts) = unsafe { self.of_this_thread().as_mut() } {
            texts.rotate_right(1);
            texts[0] = text;
        }
        self.latest()
    }

    pub(crate) fn latest(&self) -> *const c_char {
        // SAFETY: as in `keep`.
        unsafe { self.of_this_thread().as_ref() }.map_or(c"".as_ptr(), |texts| texts[0].as_ptr())
    }

    fn of_this_thread(&self) -> *mut Texts<N> {
        unsafe extern "C" fn free<const N: usize>(texts: *mut c_void) {
            // SAFETY: the key's values are such boxes, and each is passed here once.
            drop(unsafe { Box::from_raw(texts.cast::<Texts<N>>()) });
        }
        let create = || {
            let mut key = 0;
            // SAFETY: the library is never unloaded, so the destructor stays.
            (unsafe { libc::pthread_key_create(&raw mut key, Some(free::<N>)) } == 0).then_some(key)
        };
        let no_fork = fabric_core::fork::defer();
        let key = *self.0.get_or_init(create);
        drop(no_fork);
        let Some(key) = key else { return std::ptr::null_mut() };
        // SAFETY: the key exists, and a box that it does not take is freed here.
        unsafe {
            if libc::pthread_getspecific(key).is_null() {
                let texts = Box::<Texts<N>>::into_raw(Box::new(std::array::from_fn(|_| CString::default()))).cast();
                if libc::pthread_setspecific(key, texts) != 0 {
                    free::<N>(texts);
                }
            }
            libc::pthread_getspecific(key).cast()
        }
    }
}

//! libibverbs' objects as owned values. Each keeps what it was made from alive.

mod adapter;
mod events;
mod inventory;
mod memory;
mod pair;
mod queues;
mod window;

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub(crate) use adapter::Adapter;
pub(crate) use events::{Notice, Subscription};
use fabric_core::{Fault, Result, cache};
pub(crate) use inventory::{Context, query_ports};
pub use memory::lock_limit;
pub(crate) use memory::{LOCAL_READ, LOCAL_WRITE, Lease, Pinner, Protection, Slots};
pub(crate) use pair::{AddressHandle, QueuePair, Shape};
pub(crate) use queues::{Channel, CompletionQueue, Completions, ReceiveRing, SharedQueue};
use rustix::io::Errno;
pub(crate) use window::Window;

type Destroy<T> = unsafe extern "C" fn(*mut T) -> i32;

/// A C object, and the function that ends it.
pub(crate) struct Owned<T> {
    raw: NonNull<T>,
    destroy: Destroy<T>,
    /// A forked child shares the device's descriptor, and would destroy its parent's object.
    process: u32,
}

// SAFETY: libibverbs may be called from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what `create` returns. Null gives its `errno`, or `EINVAL` if the driver has set none, as bnxt_re does.
    ///
    /// # Safety
    ///
    /// `create` gives null, or a live object that nobody else will destroy.
    pub unsafe fn new(create: impl FnOnce() -> *mut T, destroy: Destroy<T>) -> io::Result<Self> {
        // SAFETY: it is this thread's.
        unsafe { *libc::__errno_location() = libc::EINVAL };
        let raw = NonNull::new(create()).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy, process: std::process::id() })
    }

    /// As [`new`](Self::new), for a queue. Most drivers pin those, so the cache gives way while the error is one of `lacks`.
    ///
    /// # Safety
    ///
    /// As for `new`.
    pub unsafe fn pinned(mut create: impl FnMut() -> *mut T, destroy: Destroy<T>, lacks: &[i32]) -> io::Result<Self> {
        let is_lack = |error: &io::Error| error.raw_os_error().is_some_and(|it| lacks.contains(&it));
        // SAFETY: the caller's promise is the one that is needed.
        cache::with_room(|| unsafe { Self::new(&mut create, destroy) }, is_lack)
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the object is live, and is not used again. It can fail only on a dead device.
            unsafe { (self.destroy)(self.raw.as_ptr()) };
        }
    }
}

/// Most calls return their `errno`, and some drivers' return -1 and set it.
pub(crate) fn errno_of(returned: i32) -> i32 {
    if returned == -1 { io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) } else { returned.abs() }
}

#[inline(always)]
fn succeeded(returned: i32) -> io::Result<()> {
    if returned == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno_of(returned))) }
}

/// Where rdma-core may not open a device's node, it waits 5 s for udev and then loses the reason.
pub(crate) fn check_permission(node: &str) -> io::Result<()> {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    match accessat(CWD, format!("/dev/infiniband/{node}"), Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS) {
        Err(errno @ (Errno::ACCESS | Errno::PERM)) if !node.is_empty() => Err(errno.into()),
        _ => Ok(()),
    }
}

pub(crate) fn make_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    let set = rustix::fs::fcntl_getfl(descriptor)
        .and_then(|flags| rustix::fs::fcntl_setfl(descriptor, flags | rustix::fs::OFlags::NONBLOCK));
    Ok(set.map_err(|errno| Fault::system("cannot make an event channel non-blocking", errno))?)
}

/// The refusal to create `what`. Queues are pinned, so running out of memory is mostly the limit on that.
fn creation_fault(what: impl std::fmt::Display, device: &str, error: io::Error) -> Fault {
    let limit = lock_limit().filter(|_| matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)));
    let fault = Fault::system(format!("{device} cannot create {what}"), error);
    match limit {
        Some(limit) => fault.remedy(format!("raise the memlock limit (ulimit -l), which is {limit} bytes")),
        None => fault,
    }
}

//! Owning one of the library's objects, and calling through its tables.

use std::any::Any;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use fabric_abi::fid;
use fabric_core::{ErrorKind, Fault, Result, log};

use crate::api::Api;
use crate::domain::Scope;

/// The function in a table of calls, if there is one.
macro_rules! entry {
    ($table:expr, $name:ident) => {{
        let table = $table;
        if table.is_null() { None } else { (*table).$name }
    }};
}

/// Calls through a table. The status is `-FI_ENOSYS` if the function is absent.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match entry!($table, $name) {
            Some(function) => function($($argument),*) as isize,
            None => -(libc::ENOSYS as isize),
        }
    };
}

/// An open object, which begins with a `fid`. Its owner closes it.
pub struct Fid<T>(NonNull<T>);

// SAFETY: libfabric ties no object to a thread, and `Scope` keeps apart the calls that must be.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// Runs `open`, which stores the new object and returns a status.
    pub fn open(api: &Api, call: &'static str, open: impl FnOnce(*mut *mut T) -> isize) -> Result<Self> {
        let mut object = null_mut();
        api.check(call, open(&raw mut object))?;
        let nothing = || api.fault(ErrorKind::Other.errno(), format!("{call} succeeded without an object"));
        Ok(Self(NonNull::new(object).ok_or_else(nothing)?))
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// `fi_close`. A drop has nobody to return an error to, so it is also announced.
    ///
    /// # Safety
    ///
    /// No call that conflicts with it is under way, and none is made on the object afterwards.
    pub unsafe fn close(&self, api: &Api) -> bool {
        let object = self.as_ptr().cast::<fid>();
        // SAFETY: the object is open until this call.
        let status = unsafe { call!((*object).ops, close(object)) };
        api.check("fi_close", status).inspect_err(|error| log::announce(error)).is_ok()
    }
}

/// An object of a domain, closed on drop.
pub struct Object<T> {
    fid: Fid<T>,
    pub scope: Arc<Scope>,
    touches_memory: bool,
}

impl<T> Object<T> {
    /// Runs `open` as [`Fid::open`] does, kept apart from the domain's other calls.
    pub fn open(scope: &Arc<Scope>, call: &'static str, open: impl FnOnce(*mut *mut T) -> isize) -> Result<Self> {
        let fid = Fid::open(scope.api, call, |out| scope.serially(|| open(out)))?;
        Ok(Self { fid, scope: scope.clone(), touches_memory: false })
    }

    /// Marks an object after whose drop the caller frees memory that it could reach.
    pub fn touching_memory(mut self) -> Self {
        self.touches_memory = true;
        self
    }

    /// The object, to pass to a call on another one of its domain.
    pub fn as_fid(&self) -> *mut fid {
        self.fid.as_ptr().cast()
    }

    /// Runs `work` on the open object, kept apart from the domain's other calls where that is needed.
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(*mut T) -> R) -> R {
        self.scope.serially(|| work(self.fid.as_ptr()))
    }

    /// As [`with`](Self::with), for `work` that returns the status of `call`.
    #[inline]
    pub fn call(&self, call: &'static str, work: impl FnOnce(*mut T) -> isize) -> Result<usize> {
        self.scope.api.check(call, self.with(work))
    }

    /// `fi_control`.
    ///
    /// # Safety
    ///
    /// `argument` is what `command` takes.
    pub unsafe fn control<A>(&self, call: &'static str, command: libc::c_int, argument: *mut A) -> Result<()> {
        let object = self.as_fid();
        // SAFETY: the object is open, and the caller vouches for the argument.
        self.call(call, |_| unsafe { call!((*object).ops, control(object, command, argument.cast())) }).map(drop)
    }

    /// `fi_ep_bind` and `fi_mr_bind`.
    ///
    /// # Safety
    ///
    /// `other` is an open object of this domain, and stays open for as long as this one uses it.
    pub unsafe fn bind(&self, call: &'static str, other: *mut fid, flags: u64) -> Result<()> {
        let object = self.as_fid();
        // SAFETY: both objects are open.
        self.call(call, |_| unsafe { call!((*object).ops, bind(object, other, flags)) }).map(drop)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use, and the scope keeps it apart from other calls.
        let closed = self.scope.serially(|| unsafe { self.fid.close(self.scope.api) });
        if !closed && self.touches_memory {
            log::announce("aborting: the library may still reach memory that is about to be freed");
            std::process::abort();
        }
    }
}

/// One of this crate's objects, from behind its trait.
pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(|| Fault::new(ErrorKind::WrongDomain, "the object is another provider's").into())
}

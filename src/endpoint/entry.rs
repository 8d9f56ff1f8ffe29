//! What the entry points of all transfers share.

use std::ffi::c_void;

use fabric_abi::fid_ep;
use fabric_core::{FlagSet, OpFlags};

use super::triggered::Work;

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub(super) enum Flags<'a> {
    /// The endpoint's defaults, with these.
    Default(OpFlags),
    /// The call's own argument.
    Given(u64),
    /// It is an inject call, with these.
    Inject(OpFlags),
    /// It is deferred work, with these.
    Deferred(u64, &'a Work<'a>),
}

impl<'a> Flags<'a> {
    pub(super) const DEFAULT: Self = Self::Default(OpFlags::empty());
    pub(super) const DEFAULT_WITH_DATA: Self = Self::Default(OpFlags::REMOTE_CQ_DATA);
    pub(super) const INJECT: Self = Self::Inject(OpFlags::empty());
    pub(super) const INJECT_WITH_DATA: Self = Self::Inject(OpFlags::REMOTE_CQ_DATA);

    #[inline(always)]
    pub(super) fn resolve(self, defaults: impl FnOnce() -> OpFlags) -> OpFlags {
        match self {
            Self::Default(extra) => defaults() | extra,
            Self::Given(flags) => OpFlags::from_raw(flags),
            Self::Inject(flags) => flags,
            Self::Deferred(flags, _) => OpFlags::from_raw(flags) | OpFlags::TRIGGER,
        }
    }

    #[inline(always)]
    pub(super) fn work(self) -> Option<&'a Work<'a>> {
        if let Self::Deferred(_, work) = self { Some(work) } else { None }
    }

    #[inline(always)]
    pub(super) fn is_inject(self) -> bool {
        matches!(self, Self::Inject(_))
    }
}

/// Declares entry points that differ only in how they spell one request.
macro_rules! entries {
    ($($entry:ident = $call:literal ($($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        unsafe extern "C" fn $entry($($argument: $type),*) -> isize {
            // SAFETY: the call came through an endpoint's table, with the pointers that its manual
            // page describes; that includes buffers which last until the operation completes.
            $crate::boundary::transfer($call, #[inline(always)] || unsafe { $body }.map(|()| 0))
        }
    )*};
}

pub(super) use entries;

pub(super) type Ep = *mut fid_ep;
pub(super) type Source = *const c_void;
pub(super) type Pointer = *mut c_void;
pub(super) type Descriptors = *mut *mut c_void;
pub(super) const NULL: Pointer = std::ptr::null_mut();

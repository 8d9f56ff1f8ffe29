//! An object as C holds it: its `fid_*` struct, followed by the Rust object.

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;
use std::os::fd::RawFd;

use fabric_abi::{FI_GETWAIT, FI_GETWAITOBJ, fi_ops, fi_wait_pollfd, fid};
use fabric_core::{Error, ErrorKind, Fault, Result, WaitObject};

use crate::arguments;
use crate::boundary::{absent_feature, call, probe};

/// A kind of object that C can hold.
pub(crate) trait Object: Display + Sized + 'static {
    /// The struct that C sees. It starts with a `fid`.
    type Public;
    const CLASS: usize;
    /// Further classes that objects of this type can have.
    const OTHER_CLASSES: &'static [usize] = &[];
    /// The kind, for a refusal: "an endpoint".
    const NAME: &'static str;
    /// The calls that every object has.
    const OPS: fi_ops = fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close::<Self>),
        bind: Some(bind::<Self>),
        control: Some(control::<Self>),
        ops_open: Some(open_ops::<Self>),
        tostr: Some(describe::<Self>),
        ops_set: Some(set_ops),
    };

    fn check_close(&self) -> Result<()>;

    /// Binds `other`.
    ///
    /// # Safety
    ///
    /// `other` is an open object.
    unsafe fn bind(&self, _other: *mut fid, _flags: u64) -> Result<()> {
        Err(absent_feature(format_args!("way to bind anything to {}", Self::NAME)).during("fi_bind", self))
    }

    /// The table of a provider's own operations that has this name.
    fn provider_ops(&self, _name: &str) -> Option<*mut c_void> {
        None
    }

    /// Carries out a command of `fi_control`, inside a [`call`] or a [`probe`]; `None` if it is not one of this object's.
    ///
    /// # Safety
    ///
    /// `argument` is null or what the command takes.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Option<c_int> {
        None
    }
}

#[repr(C)]
pub(crate) struct Handle<T: Object> {
    public: T::Public,
    object: T,
}

impl<T: Object> Handle<T> {
    /// Gives `object` to C, inside the struct that `public` makes around its `fid`.
    pub(crate) fn publish(object: T, context: *mut c_void, public: impl FnOnce(fid) -> T::Public) -> *mut T::Public {
        let ops: &'static fi_ops = const { &T::OPS };
        let public = public(fid { fclass: T::CLASS, context, ops: std::ptr::from_ref(ops).cast_mut() });
        let handle = Box::into_raw(Box::new(Self { public, object }));
        handle.expose_provenance();
        handle.cast()
    }

    /// What C knows `object` by, which is inside a handle.
    pub(crate) fn fid_of(object: &T) -> *mut fid {
        std::ptr::with_exposed_provenance_mut(std::ptr::from_ref(object).addr() - std::mem::offset_of!(Self, object))
    }

    /// The object behind a pointer that came through its own table of operations.
    ///
    /// # Safety
    ///
    /// `public` is from [`publish`](Self::publish) for this type, and stays open for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn get<'a, P>(public: *const P) -> &'a T {
        // SAFETY: the caller vouches for it. C may write to its own part, which is not borrowed.
        unsafe { &(*public.cast::<Self>()).object }
    }

    /// The object behind `other`, if it is of this kind.
    ///
    /// # Safety
    ///
    /// `other` is an object that stays open for `'a`.
    pub(crate) unsafe fn downcast<'a>(other: *const fid) -> Option<&'a T> {
        // SAFETY: every object starts with a `fid`, and the class of one of this library's tells its type.
        unsafe {
            let is_of_class = (*other).fclass == T::CLASS || T::OTHER_CLASSES.contains(&(*other).fclass);
            (is_of_class && is_ours(other)).then(|| Self::get(other))
        }
    }

    /// As [`downcast`](Self::downcast), for an argument that may be null and must be of this kind.
    pub(crate) unsafe fn checked<'a>(name: &str, other: *const fid) -> Result<&'a T> {
        // SAFETY: the caller vouches for it.
        unsafe { Self::downcast(arguments::present(name, other)?).ok_or_else(|| wrong_class(name, other, T::NAME)) }
    }
}

/// # Safety
///
/// `other` is an open object.
pub(crate) unsafe fn wrong_class(name: &str, other: *const fid, accepted: &str) -> Error {
    // SAFETY: the caller vouches for it.
    let (class, is_ours) = unsafe { (crate::text::class_name((*other).fclass), is_ours(other)) };
    match rfabric::upstream::loaded().filter(|_| !is_ours) {
        Some(library) => {
            Fault::value(ErrorKind::Invalid, name, class, format!("is not rfabric's, and may be from {library:?}"))
                .accepted(format!("{accepted} of the same provider"))
        }
        None => Fault::value(ErrorKind::Invalid, name, class, "is the wrong kind of object").accepted(accepted),
    }
    .into()
}

/// Whether `object` is a [`Handle`], and not another libfabric's.
///
/// # Safety
///
/// `object` is open.
pub(crate) unsafe fn is_ours(object: *const fid) -> bool {
    // SAFETY: an open object's table is null, or has the size that it starts with.
    unsafe {
        let ops = (*object).ops;
        !ops.is_null()
            && (*ops).size == size_of::<fi_ops>()
            && (*ops).ops_set.is_some_and(|it| it as usize == set_ops as *const () as usize)
    }
}

/// Its address marks this library's objects, so there must be only one copy of it.
#[inline(never)]
extern "C" fn set_ops(_: *mut fid, _: *const c_char, _: u64, _: *mut c_void, _: *mut c_void) -> c_int {
    probe("fi_set_ops", || Err(absent_feature("operations that can be replaced")))
}

/// The commands of an object that can be waited for.
///
/// # Safety
///
/// As for [`Object::control`].
pub(crate) unsafe fn wait_control(
    command: c_int,
    argument: *mut c_void,
    wait: WaitObject,
    descriptor: impl FnOnce() -> Result<RawFd>,
) -> Option<c_int> {
    let value = match command {
        FI_GETWAIT if wait == WaitObject::POLLFD => {
            // SAFETY: that is what the command takes for such an object.
            return Some(unsafe { list_descriptor(argument.cast(), descriptor) });
        }
        FI_GETWAIT => descriptor(),
        FI_GETWAITOBJ if wait == WaitObject::UNSPEC => Ok(WaitObject::FD.0 as c_int),
        FI_GETWAITOBJ => Ok(wait.0 as c_int),
        _ => return None,
    };
    Some(probe("fi_control", || {
        // SAFETY: both commands take a pointer to an int.
        unsafe { arguments::output("arg", argument)?.cast().write(value?) };
        Ok(0)
    }))
}

/// Gives the one descriptor as a list, which never changes.
///
/// # Safety
///
/// `list` is null or valid, with room for as many entries as it says.
unsafe fn list_descriptor(list: *mut fi_wait_pollfd, descriptor: impl FnOnce() -> Result<RawFd>) -> c_int {
    // SAFETY: the caller vouches for it.
    probe("fi_control", || unsafe {
        let list = arguments::output("arg", list)?.as_mut();
        list.change_index = 1;
        arguments::check_room("nfds", std::mem::replace(&mut list.nfds, 1), 1)?;
        arguments::output("fd", list.fd)?.write(libc::pollfd { fd: descriptor()?, events: libc::POLLIN, revents: 0 });
        Ok(0)
    })
}

unsafe extern "C" fn close<T: Object>(this: *mut fid) -> c_int {
    // SAFETY: the call came through this type's table, and C does not use an object that it closed.
    // Programs close in any order, and ignore what upstream refuses in silence.
    probe("fi_close", || unsafe {
        Handle::<T>::get(this).check_close()?;
        drop(Box::from_raw(this.cast::<Handle<T>>()));
        Ok(0)
    })
}

unsafe extern "C" fn bind<T: Object>(this: *mut fid, other: *mut fid, flags: u64) -> c_int {
    let name = match T::CLASS {
        fabric_abi::FI_CLASS_EP => "fi_ep_bind",
        fabric_abi::FI_CLASS_PEP => "fi_pep_bind",
        fabric_abi::FI_CLASS_MR => "fi_mr_bind",
        fabric_abi::FI_CLASS_AV => "fi_av_bind",
        fabric_abi::FI_CLASS_DOMAIN => "fi_domain_bind",
        _ => "fi_bind",
    };
    // SAFETY: the call came through this type's table.
    call(name, || unsafe { Handle::<T>::get(this).bind(arguments::output("fid", other)?.as_ptr(), flags) }.map(|()| 0))
}

unsafe extern "C" fn control<T: Object>(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the call came through this type's table.
    let object = unsafe { Handle::<T>::get(this) };
    let unknown = || {
        let name = crate::text::command_name(command);
        Err(Error::from(Fault::value(ErrorKind::NotImplemented, "command", name, "is not supported"))
            .during("fi_control", object))
    };
    // SAFETY: the argument is what the command takes.
    unsafe { object.control(command, argument) }.unwrap_or_else(|| probe("fi_control", unknown))
}

unsafe extern "C" fn open_ops<T: Object>(
    this: *mut fid,
    name: *const c_char,
    _flags: u64,
    ops: *mut *mut c_void,
    _context: *mut c_void,
) -> c_int {
    // SAFETY: the call came through this type's table, with a string and a place for a pointer.
    probe("fi_open_ops", || unsafe {
        let (object, name) = (Handle::<T>::get(this), arguments::lossy(name).unwrap_or_default());
        let absent =
            || absent_feature(format_args!("interface \"{name}\" for this object")).during("fi_open_ops", object);
        let table = object.provider_ops(&name).ok_or_else(absent)?;
        arguments::output("ops", ops)?.write(table);
        Ok(0)
    })
}

unsafe extern "C" fn describe<T: Object>(this: *const fid, buf: *mut c_char, len: usize) -> c_int {
    // SAFETY: the call came through this type's table, with a buffer of that length.
    call("fi_tostr", || unsafe {
        arguments::write_text(format!("fid: {this:p} # {}\n", Handle::<T>::get(this)).as_bytes(), buf, len);
        Ok(0)
    })
}

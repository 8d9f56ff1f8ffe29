//! `fid_eq`. The subject of each event is the address of its object's `fid`.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::ptr::null_mut;

use fabric_abi::{
    FI_AV_COMPLETE, FI_CLASS_EQ, FI_CONNECTED, FI_CONNREQ, FI_SHUTDOWN, fi_eq_attr, fi_eq_cm_entry, fi_eq_entry,
    fi_eq_err_entry, fi_ops_eq, fid, fid_eq, fid_fabric, info,
};
use fabric_core::{
    Context, EqAttr, ErrorKind, Event, EventFailure, EventQueue, Fabric, FlagSet, OpFlags, QueueFlags, Result,
    WaitObject,
};

use crate::boundary::{Voice, call, opening, refuse, transfer};
use crate::explanations::Explanations;
use crate::handle::{Handle, Object, wait_control};
use crate::{arguments, cancellation};

pub(crate) struct Events {
    pub(crate) inner: EventQueue,
    explanations: Explanations,
}

impl fmt::Display for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Object for Events {
    type Public = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;
    const NAME: &'static str = "an event queue";

    fn check_close(&self) -> Result<()> {
        self.inner.check_close()
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        // SAFETY: the caller vouches for the argument.
        unsafe { wait_control(command, argument, self.inner.wait_object(), || self.inner.descriptor()) }
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: cancellable!(sread(_, _, _, _, _, _)),
    strerror: Some(strerror),
};

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    opening("fi_eq_open", || unsafe {
        let (given, out) = (arguments::required("attr", attr)?, arguments::output("eq", out)?);
        let wait_set = crate::sets::named_wait_set(given.wait_obj, given.wait_set)?;
        let attr = EqAttr {
            flags: QueueFlags::from_raw(given.flags),
            wait: WaitObject(given.wait_obj),
            wait_set,
            _non_exhaustive: Default::default(),
        };
        let inner = Handle::<Fabric>::get(fabric).open_event_queue(&attr)?;
        let queue = Events { inner, explanations: Explanations::default() };
        out.write(Handle::publish(queue, context, |fid| fid_eq { fid, ops: (&raw const OPS).cast_mut() }));
        Ok(0)
    })
}

fn peeks(flags: u64) -> Result<bool> {
    Ok(!arguments::known_flags("fi_eq_read", flags, OpFlags::PEEK, OpFlags::empty())?.is_empty())
}

/// Whether a read with these arguments removes an event, if it has room for it. Connection data
/// needs none: it is cut short.
fn takes(buf: *mut c_void, len: usize, flags: u64) -> Result<impl Fn(&Event) -> Result<bool>> {
    let (peek, room) = (peeks(flags)?, if buf.is_null() { 0 } else { len });
    Ok(move |event: &Event| {
        let needed = match event {
            Event::Written { bytes, .. } => bytes.len(),
            Event::Inserted { .. } => size_of::<fi_eq_entry>(),
            _ => size_of::<fi_eq_cm_entry>(),
        };
        arguments::check_room("len", room, needed).map(|_| !peek)
    })
}

/// An entry made of these words and these bytes.
fn entry<const N: usize>(words: [usize; N], data: &[u8]) -> Vec<u8> {
    [words.map(usize::to_ne_bytes).as_flattened(), data].concat()
}

/// Hands an event to C, and returns its length.
///
/// # Safety
///
/// `code` is null or can be written, and so is `buf` for `len` bytes.
unsafe fn give(event: Event, code: *mut u32, buf: *mut c_void, len: usize) -> Result<usize> {
    let (kind, bytes) = match event {
        Event::Requested { subject, request, data } => {
            let info = crate::listener::describe(subject, request)?;
            (FI_CONNREQ, entry([subject.0, info.expose_provenance()], &data))
        }
        Event::Connected { subject, data } => (FI_CONNECTED, entry([subject.0, 0], &data)),
        Event::Shutdown { subject } => (FI_SHUTDOWN, entry([subject.0, 0], &[])),
        Event::Inserted { subject, context, count } => (FI_AV_COMPLETE, entry([subject.0, context.0, count], &[])),
        Event::Written { code, bytes } => (code, bytes),
        other => unreachable!("{other:?} has no form in C"),
    };
    // SAFETY: the caller vouches for both.
    unsafe {
        code.as_mut().into_iter().for_each(|code| *code = kind);
        arguments::write_sized(&bytes, buf, &mut { len }).map(|room| room.min(bytes.len()))
    }
}

unsafe extern "C" fn read(this: *mut fid_eq, code: *mut u32, buf: *mut c_void, len: usize, flags: u64) -> isize {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    transfer("fi_eq_read", || unsafe {
        give(Handle::<Events>::get(this).inner.read_if(takes(buf, len, flags)?)?, code, buf, len)
    })
}

unsafe extern "C-unwind" fn sread(
    this: *mut fid_eq,
    code: *mut u32,
    buf: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the pointers are as fi_eq(3) describes them, and this frame has nothing to drop.
    unsafe {
        let queue = &Handle::<Events>::get(this).inner;
        cancellation::in_slices(timeout, ErrorKind::Again, |slice| {
            transfer("fi_eq_sread", || {
                give(queue.read_blocking_if(takes(buf, len, flags)?, Some(slice))?, code, buf, len)
            })
        })
    }
}

unsafe extern "C" fn readerr(this: *mut fid_eq, out: *mut fi_eq_err_entry, flags: u64) -> isize {
    // SAFETY: the entry can be written, as far as its API version has it. An endpoint's failures are
    // withdrawn when it closes, so its `fid` is there while one is looked at.
    call("fi_eq_readerr", || unsafe {
        let (queue, peek) = (Handle::<Events>::get(this), peeks(flags)?);
        let (out, api) = (arguments::output("buf", out)?.as_ptr(), queue.inner.fabric().attr().api_version);
        let (EventFailure { subject, data, error, .. }, (context, index)) =
            queue.inner.read_failure_with(peek, |it| {
                let own =
                    || Context::from(it.subject.as_ptr().cast::<fid>().as_ref().map_or(null_mut(), |fid| fid.context));
                (it.clone(), it.insertion.unwrap_or_else(|| (own(), 0)))
            })?;
        let size = fabric_abi::eq_err_entry_size(api.0);
        let (given, fid) = (info::read_prefix(out, size), subject.as_ptr().cast::<fid>());
        let (err_data, err_data_size) = queue.explanations.give_data(&data, (given.err_data, given.err_data_size), api);
        let (err, prov_errno) = (error.errno(), queue.explanations.keep(&error));
        let entry = fi_eq_err_entry {
            fid,
            context: context.as_ptr(),
            data: index as u64,
            err,
            prov_errno,
            err_data,
            err_data_size,
        };
        out.cast::<u8>().copy_from_nonoverlapping((&raw const entry).cast(), size);
        // Clients call again and again until their server is up.
        refuse(error, Voice::Quiet);
        Ok(size)
    })
}

unsafe extern "C" fn write(this: *mut fid_eq, code: u32, buf: *const c_void, len: usize, flags: u64) -> isize {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    call("fi_eq_write", || unsafe {
        arguments::unused_flags("fi_eq_write", flags)?;
        Handle::<Events>::get(this).inner.write(code, arguments::array("buf", buf.cast(), len)?).map(|()| len)
    })
}

unsafe extern "C" fn strerror(
    this: *mut fid_eq,
    prov_errno: c_int,
    _data: *const c_void,
    buf: *mut c_char,
    len: usize,
) -> *const c_char {
    // SAFETY: the call came through this type's table, and the buffer is null or has that length.
    unsafe { Handle::<Events>::get(this).explanations.give_text(prov_errno, buf, len) }
}

//! `fid_cq`.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use fabric_abi::{
    FI_CLASS_CQ, FI_CQ_FORMAT_CONTEXT, FI_CQ_FORMAT_DATA, FI_CQ_FORMAT_MSG, FI_CQ_FORMAT_TAGGED, FI_CQ_FORMAT_UNSPEC,
    cq_err_entry_size, fi_addr_t, fi_cq_attr, fi_cq_data_entry, fi_cq_entry, fi_cq_err_entry, fi_cq_msg_entry,
    fi_cq_tagged_entry, fi_ops_cq, fid_cq, fid_domain, info,
};
use fabric_core::{
    Address, CompletionQueue, CqAttr, Domain, Entries, Error, ErrorKind, Failure, Fault, FlagSet, QueueFlags, Result,
    WaitCondition, WaitObject,
};

use crate::boundary::{Voice, call, opening, refuse, transfer};
use crate::explanations::Explanations;
use crate::handle::{Handle, Object, wait_control};
use crate::{arguments, cancellation};

pub(crate) struct Queue {
    pub(crate) inner: CompletionQueue,
    /// The size of an entry in the queue's format.
    stride: usize,
    explanations: Explanations,
    /// The queue's own account of signals cannot tell a read that one came between two of its slices.
    signals: AtomicU64,
    is_signaled: AtomicBool,
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Object for Queue {
    type Public = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;
    const NAME: &'static str = "a completion queue";

    fn check_close(&self) -> Result<()> {
        self.inner.check_close()
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        // SAFETY: the caller vouches for the argument.
        unsafe { wait_control(command, argument, self.inner.wait_object(), || self.inner.descriptor()) }
    }
}

impl Queue {
    /// # Safety
    ///
    /// `buf` has room for `count` entries for `'a`, and so has `sources` unless it is null.
    #[inline(always)]
    unsafe fn entries<'a>(&self, buf: *mut c_void, count: usize, sources: *mut fi_addr_t) -> Result<Entries<'a>> {
        if count > 0 {
            arguments::output("buf", buf)?;
        }
        // SAFETY: the stride is that of a format, and the caller vouches for the room.
        Ok(unsafe { Entries::from_raw(buf.cast(), self.stride, count, sources.cast()) })
    }

    /// # Safety
    ///
    /// As for [`entries`](Self::entries).
    #[inline(always)]
    unsafe fn read(&self, buf: *mut c_void, count: usize, sources: *mut fi_addr_t) -> Result<usize> {
        // SAFETY: the caller's promise is the one that is needed.
        let mut entries = unsafe { self.entries(buf, count, sources) }?;
        self.inner.read(&mut entries).map(|()| entries.len())
    }
}

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: cancellable!(sread(_, _, _, _, _)),
    sreadfrom: cancellable!(sreadfrom(_, _, _, _, _, _)),
    signal: Some(signal),
    strerror: Some(strerror),
    export_xpu: absent!(call, "fi_cq_export_xpu", "objects for an accelerator (FI_XPU)", A B C),
};

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_cq(3) describes them.
    opening("fi_cq_open", || unsafe {
        let domain = Handle::<Domain>::get(domain);
        let (given, out) = (*arguments::required("attr", attr)?, arguments::output("cq", out)?);
        arguments::no_xpu(given.flags)?;
        let stride = match given.format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            other => {
                let fault =
                    Fault::value(ErrorKind::Invalid, "format", other, "is unknown").one_of(crate::text::CQ_FORMATS);
                return Err(Error::from(fault).during("fi_cq_open", domain));
            }
        };
        let inner = domain.open_completion_queue(&CqAttr {
            size: given.size,
            flags: QueueFlags::from_raw(given.flags),
            wait: WaitObject(given.wait_obj),
            wait_set: crate::sets::named_wait_set(given.wait_obj, given.wait_set)?,
            condition: WaitCondition(given.wait_cond),
            _non_exhaustive: Default::default(),
        })?;
        if given.format == FI_CQ_FORMAT_UNSPEC {
            (*attr).format = FI_CQ_FORMAT_CONTEXT;
        }
        let queue = Queue {
            inner,
            stride,
            explanations: Explanations::default(),
            signals: 0.into(),
            is_signaled: false.into(),
        };
        out.write(Handle::publish(queue, context, |fid| fid_cq { fid, ops: (&raw const OPS).cast_mut() }));
        Ok(0)
    })
}

unsafe extern "C" fn read(this: *mut fid_cq, buf: *mut c_void, count: usize) -> isize {
    // SAFETY: the pointers are as fi_cq(3) describes them.
    transfer("fi_cq_read", || unsafe { Handle::<Queue>::get(this).read(buf, count, std::ptr::null_mut()) })
}

unsafe extern "C" fn readfrom(this: *mut fid_cq, buf: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: the pointers are as fi_cq(3) describes them.
    transfer("fi_cq_read", || unsafe { Handle::<Queue>::get(this).read(buf, count, sources) })
}

unsafe extern "C-unwind" fn sread(
    this: *mut fid_cq,
    buf: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the arguments are the same.
    unsafe { sreadfrom(this, buf, count, std::ptr::null_mut(), condition, timeout) }
}

unsafe extern "C-unwind" fn sreadfrom(
    this: *mut fid_cq,
    buf: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the pointers are as fi_cq(3) describes them, and this frame has nothing to drop.
    unsafe {
        let queue = Handle::<Queue>::get(this);
        let (signals, was_signaled) = (queue.signals.load(SeqCst), queue.is_signaled.load(SeqCst));
        let is_signaled = || was_signaled || queue.signals.load(SeqCst) != signals;
        let status = cancellation::in_slices(timeout, ErrorKind::Again, |slice| {
            transfer("fi_cq_sread", || {
                let mut entries = queue.entries(buf, count, sources)?;
                let slice = if is_signaled() { Duration::ZERO } else { slice };
                queue.inner.read_blocking(&mut entries, Some(slice)).map(|()| entries.len())
            })
        });
        if status < 0 && is_signaled() {
            queue.is_signaled.store(false, SeqCst);
        }
        status
    }
}

unsafe extern "C" fn readerr(this: *mut fid_cq, out: *mut fi_cq_err_entry, flags: u64) -> isize {
    // SAFETY: the entry has at least the fields of the API version that the program asked for.
    call("fi_cq_readerr", || unsafe {
        let (queue, out) = (Handle::<Queue>::get(this), arguments::output("buf", out)?.as_ptr());
        arguments::unused_flags("fi_cq_readerr", flags).map_err(|error| error.during("fi_cq_readerr", queue))?;
        let Failure { completion, overflow, source, stranger, error } = queue.inner.read_failure()?;
        let api = queue.inner.domain().fabric().attr().api_version;
        let (size, stranger) = (cq_err_entry_size(api.0), stranger.as_deref().map_or(&[][..], Address::as_bytes));
        let given = info::read_prefix(out, size);
        let (err_data, err_data_size) =
            queue.explanations.give_data(stranger, (given.err_data, given.err_data_size), api);
        let entry = fi_cq_err_entry {
            op_context: completion.context.as_ptr(),
            flags: completion.flags.bits(),
            len: completion.len,
            buf: std::ptr::with_exposed_provenance_mut(completion.buffer),
            data: completion.data,
            tag: completion.tag,
            olen: overflow,
            err: error.errno(),
            prov_errno: queue.explanations.keep(&error),
            err_data,
            err_data_size,
            src_addr: source.0,
        };
        out.cast::<u8>().copy_from_nonoverlapping((&raw const entry).cast(), size);
        if !error.is_bare() {
            // MPI makes truncation an error of its own, which programs may expect.
            let voice = if error.kind() == ErrorKind::Truncated { Voice::Quiet } else { Voice::Loud };
            refuse(error, voice);
        }
        Ok(1)
    })
}

unsafe extern "C" fn signal(this: *mut fid_cq) -> c_int {
    // SAFETY: the call came through this type's table.
    let queue = unsafe { Handle::<Queue>::get(this) };
    queue.is_signaled.store(true, SeqCst);
    queue.signals.fetch_add(1, SeqCst);
    transfer("fi_cq_signal", || queue.inner.signal().map(|()| 0))
}

unsafe extern "C" fn strerror(
    this: *mut fid_cq,
    prov_errno: c_int,
    _data: *const c_void,
    buf: *mut c_char,
    len: usize,
) -> *const c_char {
    // SAFETY: the call came through this type's table, and the buffer is null or has that length.
    unsafe { Handle::<Queue>::get(this).explanations.give_text(prov_errno, buf, len) }
}

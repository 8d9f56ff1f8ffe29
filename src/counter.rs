//! `fid_cntr`.

use std::ffi::{c_int, c_void};

use fabric_abi::{FI_CLASS_CNTR, FI_GETOPSFLAG, FI_SETOPSFLAG, fi_cntr_attr, fi_ops_cntr, fid_cntr, fid_domain};
use fabric_core::{Counter, CounterAttr, CounterEvents, Domain, ErrorKind, FlagSet, QueueFlags, Result, WaitObject};

use crate::boundary::{call, opening, transfer};
use crate::handle::{Handle, Object, wait_control};
use crate::{arguments, cancellation};

impl Object for Counter {
    type Public = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;
    const NAME: &'static str = "a counter";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        let flags = argument.cast::<u64>();
        // SAFETY: the caller vouches for the argument. The manual defines no flag for a counter.
        unsafe {
            match command {
                FI_GETOPSFLAG => {
                    Some(call("fi_control", || arguments::output("arg", flags).map(|out| out.write(0)).map(|()| 0)))
                }
                FI_SETOPSFLAG => Some(call("fi_control", || {
                    arguments::unused_flags("fi_control", *arguments::required("arg", flags)?).map(|()| 0)
                })),
                _ => wait_control(command, argument, self.wait_object(), || self.descriptor()),
            }
        }
    }
}

macro_rules! reader {
    ($call:literal, $method:ident) => {{
        unsafe extern "C" fn entry(this: *mut fid_cntr) -> u64 {
            let mut value = 0;
            let _: c_int = transfer($call, || {
                // SAFETY: the call came through this type's table.
                value = unsafe { Handle::<Counter>::get(this) }.$method();
                Ok(0)
            });
            value
        }
        Some(entry)
    }};
}

macro_rules! writer {
    ($call:literal, $method:ident) => {{
        unsafe extern "C" fn entry(this: *mut fid_cntr, value: u64) -> c_int {
            // SAFETY: the call came through this type's table.
            transfer($call, || unsafe { Handle::<Counter>::get(this) }.$method(value).map(|()| 0))
        }
        Some(entry)
    }};
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: reader!("fi_cntr_read", read),
    readerr: reader!("fi_cntr_readerr", read_errors),
    add: writer!("fi_cntr_add", add),
    set: writer!("fi_cntr_set", set),
    wait: cancellable!(wait(_, _, _)),
    adderr: writer!("fi_cntr_adderr", add_errors),
    seterr: writer!("fi_cntr_seterr", set_errors),
    export_xpu: absent!(call, "fi_cntr_export_xpu", "objects for an accelerator (FI_XPU)", A B C),
};

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_cntr(3) describes them.
    opening("fi_cntr_open", || unsafe {
        let (given, out) = (attr.as_ref().copied().unwrap_or_default(), arguments::output("cntr", out)?);
        arguments::no_xpu(given.flags)?;
        let attr = CounterAttr {
            events: CounterEvents(given.events),
            wait: WaitObject(given.wait_obj),
            wait_set: crate::sets::named_wait_set(given.wait_obj, given.wait_set)?,
            flags: QueueFlags::from_raw(given.flags),
            _non_exhaustive: Default::default(),
        };
        let counter = Handle::<Domain>::get(domain).open_counter(&attr)?;
        out.write(Handle::publish(counter, context, |fid| fid_cntr { fid, ops: (&raw const OPS).cast_mut() }));
        Ok(0)
    })
}

unsafe extern "C-unwind" fn wait(this: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: the call came through this type's table, and this frame has nothing to drop.
    unsafe {
        let counter = Handle::<Counter>::get(this);
        let failures = counter.errors_so_far();
        let wait = |slice| match counter.errors_so_far() == failures {
            true => counter.wait(threshold, Some(slice)).map(|()| 0),
            false => Err(ErrorKind::FailureAvailable.into()),
        };
        cancellation::in_slices(timeout, ErrorKind::TimedOut, |slice| transfer("fi_cntr_wait", || wait(slice))) as c_int
    }
}

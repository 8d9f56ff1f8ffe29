//! `fid_ep`: its life, its options and its name. Each kind of transfer has a file of its own.

mod atomic;
mod message;
mod rma;

use std::ffi::{c_int, c_void};

use fabric_abi::{
    FI_CLASS_EP, FI_ENABLE, FI_GETOPSFLAG, FI_OPT_ENDPOINT, FI_SETOPSFLAG, fi_info, fi_ops_cm, fi_ops_collective,
    fi_ops_ep, fid, fid_domain, fid_ep,
};
use fabric_core::{
    AddressVector, BindFlags, Counter, Domain, Endpoint, EndpointOption, Error, ErrorKind, EventQueue, Fault, FlagSet,
    OpFlags, Result,
};

use crate::arguments::{self, no_flags};
use crate::boundary::{call, opening, probe};
use crate::completion_queue::Queue;
use crate::handle::{Handle, Object, wrong_class};

impl Object for Endpoint {
    type Public = fid_ep;
    const CLASS: usize = FI_CLASS_EP;
    const NAME: &'static str = "an endpoint";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        let flags = BindFlags::from_raw(flags);
        let accepted = "an address vector, a completion queue, a counter or an event queue";
        // SAFETY: the caller vouches for it.
        unsafe {
            (Handle::<Queue>::downcast(other).map(|queue| self.bind_completion_queue(&queue.inner, flags)))
                .or_else(|| {
                    Handle::<AddressVector>::downcast(other).map(|vector| self.bind_address_vector(vector, flags))
                })
                .or_else(|| Handle::<Counter>::downcast(other).map(|counter| self.bind_counter(counter, flags)))
                .or_else(|| Handle::<EventQueue>::downcast(other).map(|queue| self.bind_event_queue(queue, flags)))
                .unwrap_or_else(|| Err(wrong_class("fid", other, accepted).during("fi_ep_bind", self)))
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        Some(match command {
            FI_ENABLE => call("fi_enable", || self.enable().map(|()| 0)),
            // SAFETY: both commands take a pointer to flags.
            FI_GETOPSFLAG | FI_SETOPSFLAG => call("fi_control", || unsafe {
                default_flags(self, command, arguments::output("arg", argument)?.cast().as_mut()).map(|()| 0)
            }),
            _ => return None,
        })
    }
}

/// Reads or replaces the default flags of the direction that `flags` names.
fn default_flags(endpoint: &Endpoint, command: c_int, flags: &mut u64) -> Result<()> {
    let directions = BindFlags::TRANSMIT | BindFlags::RECV;
    let (direction, rest) = (BindFlags::from_raw(*flags) & directions, OpFlags::from_raw(*flags & !directions.bits()));
    match (command, direction) {
        (FI_GETOPSFLAG, BindFlags::TRANSMIT) => *flags = endpoint.transmit_flags().bits(),
        (FI_GETOPSFLAG, BindFlags::RECV) => *flags = endpoint.receive_flags().bits(),
        (_, BindFlags::TRANSMIT) => endpoint.set_transmit_flags(rest)?,
        (_, BindFlags::RECV) => endpoint.set_receive_flags(rest)?,
        _ => {
            let fault =
                Fault::flags(ErrorKind::Invalid, "flags", BindFlags::from_raw(*flags), "must name one direction");
            return Err(Error::from(fault.accepted("FI_TRANSMIT or FI_RECV, not both")).during("fi_control", endpoint));
        }
    }
    Ok(())
}

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: absent!(probe, "fi_tx_context", "scalable endpoints", A B C D E),
    rx_ctx: absent!(probe, "fi_rx_context", "scalable endpoints", A B C D E),
    rx_size_left: absent!(probe, "fi_rx_size_left", "count of free receive slots", A),
    tx_size_left: absent!(probe, "fi_tx_size_left", "count of free transmit slots", A),
};

static CONNECTION_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: absent!(probe, "fi_setname", "way to rename an endpoint", A B C),
    getname: Some(getname),
    getpeer: absent!(call, "fi_getpeer", "connected endpoints", A B C),
    connect: absent!(call, "fi_connect", "connected endpoints", A B C D),
    listen: absent!(call, "fi_listen", "connected endpoints", A),
    accept: absent!(call, "fi_accept", "connected endpoints", A B C),
    reject: absent!(call, "fi_reject", "connected endpoints", A B C D),
    shutdown: absent!(probe, "fi_shutdown", "connected endpoints", A B),
    join: absent!(call, "fi_join", "multicast", A B C D E),
};

static COLLECTIVE_OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: absent!(call, "fi_barrier", "collectives", A B C),
    broadcast: absent!(call, "fi_broadcast", "collectives", A B C D E F G H I),
    alltoall: absent!(call, "fi_alltoall", "collectives", A B C D E F G H I J),
    allreduce: absent!(call, "fi_allreduce", "collectives", A B C D E F G H I J K),
    allgather: absent!(call, "fi_allgather", "collectives", A B C D E F G H I J),
    reduce_scatter: absent!(call, "fi_reduce_scatter", "collectives", A B C D E F G H I J K),
    reduce: absent!(call, "fi_reduce", "collectives", A B C D E F G H I J K L),
    scatter: absent!(call, "fi_scatter", "collectives", A B C D E F G H I J K),
    gather: absent!(call, "fi_gather", "collectives", A B C D E F G H I J K),
    msg: absent!(call, "fi_collective", "collectives", A B C D E F),
    barrier2: absent!(call, "fi_barrier2", "collectives", A B C D),
};

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are the same.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub(crate) unsafe extern "C" fn open_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    opening("fi_endpoint", || unsafe {
        no_flags(flags)?;
        let (domain, out) = (Handle::<Domain>::get(domain), arguments::output("ep", out)?);
        let endpoint = domain.open_endpoint(&crate::fabric::read_info(domain.fabric(), info)?)?;
        out.write(Handle::publish(endpoint, context, |fid| fid_ep {
            fid,
            ops: (&raw const OPS).cast_mut(),
            cm: (&raw const CONNECTION_OPS).cast_mut(),
            msg: (&raw const message::UNTAGGED_OPS).cast_mut(),
            rma: (&raw const rma::OPS).cast_mut(),
            tagged: (&raw const message::TAGGED_OPS).cast_mut(),
            atomic: (&raw const atomic::OPS).cast_mut(),
            collective: (&raw const COLLECTIVE_OPS).cast_mut(),
        }));
        Ok(0)
    })
}

unsafe extern "C" fn cancel(this: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the call came through this type's table.
    call("fi_cancel", || unsafe { Handle::<Endpoint>::get(this) }.cancel(context.into()).map(|()| 0))
}

unsafe extern "C" fn getname(this: *mut fid, buf: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    probe("fi_getname", || unsafe {
        let address = Handle::<Endpoint>::get(this).address()?;
        arguments::check_room(
            "addrlen",
            arguments::write_sized(address.as_bytes(), buf, len)?,
            address.as_bytes().len(),
        )
    })
}

fn option_of(level: c_int, name: c_int) -> Result<EndpointOption> {
    let fault = || Fault::value(ErrorKind::NoSuchOption, "level", level, "is unknown").accepted("FI_OPT_ENDPOINT");
    if level == FI_OPT_ENDPOINT { Ok(EndpointOption(name as u32)) } else { Err(fault().into()) }
}

unsafe extern "C" fn getopt(this: *mut fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    probe("fi_getopt", || unsafe {
        let option = option_of(level, name)?;
        // Both supported architectures are little-endian, so a narrower type is a prefix.
        let bytes = Handle::<Endpoint>::get(this).option(option)?.to_le_bytes();
        arguments::check_room("optlen", arguments::write_sized(&bytes[..option.c_size()], value, len)?, option.c_size())
    })
}

unsafe extern "C" fn setopt(this: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    probe("fi_setopt", || unsafe {
        let (endpoint, option) = (Handle::<Endpoint>::get(this), option_of(level, name)?);
        if fabric_core::Code::name(option).is_some() && len != option.c_size() {
            let fault = Fault::value(ErrorKind::Invalid, "optlen", len, format!("is not the size of {option}"));
            return Err(Error::from(fault.accepted(option.c_size())).during("fi_setopt", endpoint));
        }
        let mut bytes = [0; size_of::<usize>()];
        let given = arguments::array("optval", value.cast::<u8>(), len.min(bytes.len()))?;
        bytes[..given.len()].copy_from_slice(given);
        endpoint.set_option(option, usize::from_le_bytes(bytes)).map(|()| 0)
    })
}

/// Where a call's flags come from.
#[derive(Clone, Copy)]
enum Flags {
    /// The endpoint's defaults, with these.
    Default(OpFlags),
    /// The call's own argument.
    Given(u64),
    /// It is an inject call, with these.
    Inject(OpFlags),
}

impl Flags {
    const DEFAULT: Self = Self::Default(OpFlags::empty());
    const DEFAULT_WITH_DATA: Self = Self::Default(OpFlags::REMOTE_CQ_DATA);
    const INJECT: Self = Self::Inject(OpFlags::empty());
    const INJECT_WITH_DATA: Self = Self::Inject(OpFlags::REMOTE_CQ_DATA);

    #[inline(always)]
    fn resolve(self, defaults: impl FnOnce() -> OpFlags) -> OpFlags {
        match self {
            Self::Default(extra) => defaults() | extra,
            Self::Given(flags) => OpFlags::from_raw(flags),
            Self::Inject(flags) => flags,
        }
    }

    #[inline(always)]
    fn is_inject(self) -> bool {
        matches!(self, Self::Inject(_))
    }
}

/// Declares entry points that differ only in how they spell one request.
macro_rules! entries {
    ($($entry:ident = $call:literal ($($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        unsafe extern "C" fn $entry($($argument: $type),*) -> isize {
            // SAFETY: the call came through an endpoint's table, with the pointers that its manual
            // page describes; that includes buffers which last until the operation completes.
            $crate::boundary::call($call, #[inline(always)] || unsafe { $body }.map(|()| 0))
        }
    )*};
}

use entries;

type Ep = *mut fid_ep;
type Source = *const c_void;
type Pointer = *mut c_void;
type Descriptors = *mut *mut c_void;
const NULL: Pointer = std::ptr::null_mut();

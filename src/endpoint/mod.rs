//! `fid_ep`: its life and its options. Each kind of transfer has a file of its own.

mod atomic;
pub(crate) mod connection;
pub(crate) mod contexts;
mod entry;
mod message;
mod rma;
pub(crate) mod triggered;

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use entry::{Descriptors, Ep, Flags, NULL, Pointer, Source, entries};
use fabric_abi::{
    FI_ALIAS, FI_CLASS_EP, FI_CLASS_RX_CTX, FI_CLASS_SEP, FI_CLASS_SRX_CTX, FI_CLASS_STX_CTX, FI_CLASS_TX_CTX,
    FI_ENABLE, FI_GETOPSFLAG, FI_OPT_ENDPOINT, FI_SETOPSFLAG, fi_alias, fi_info, fi_ops_collective, fi_ops_ep, fid,
    fid_domain, fid_ep,
};
use fabric_core::{
    Alias, BindFlags, ConnectionRequest, Counter, Direction, Domain, Endpoint, EndpointOption, EndpointType, Error,
    ErrorKind, Fault, FlagSet, OpFlags, Result, Role, tolerance,
};

use crate::address_vector::Vector;
use crate::arguments::{self, no_flags};
use crate::boundary::{call, opening, probe, transfer};
use crate::completion_queue::Queue;
use crate::event_queue::Events;
use crate::handle::{Handle, Object, wrong_class};
use crate::listener::{self, Origin};

/// An endpoint, a context or an alias.
pub(crate) struct Portal {
    pub(crate) inner: Endpoint,
    /// The flags of calls that take none, by direction.
    defaults: [AtomicU64; 2],
    alias: Option<Alias>,
    /// The request that it was opened from, and that request's handle.
    request: Option<(usize, ConnectionRequest)>,
}

impl Portal {
    fn new(inner: Endpoint) -> Self {
        let defaults = [inner.info().tx.op_flags, inner.info().rx.op_flags].map(|flags| flags.bits().into());
        Self { inner, defaults, alias: None, request: None }
    }

    fn publish(self, context: *mut c_void) -> *mut fid_ep {
        let fclass = match self.inner.role() {
            Role::Scalable => FI_CLASS_SEP,
            Role::Transmit => FI_CLASS_TX_CTX,
            Role::Receive => FI_CLASS_RX_CTX,
            Role::SharedTransmit => FI_CLASS_STX_CTX,
            Role::SharedReceive => FI_CLASS_SRX_CTX,
            _ => FI_CLASS_EP,
        };
        Handle::publish(self, context, |fid| fid_ep {
            fid: fid { fclass, ..fid },
            ops: (&raw const OPS).cast_mut(),
            cm: (&raw const connection::OPS).cast_mut(),
            msg: (&raw const message::UNTAGGED_OPS).cast_mut(),
            rma: (&raw const rma::OPS).cast_mut(),
            tagged: (&raw const message::TAGGED_OPS).cast_mut(),
            atomic: (&raw const atomic::OPS).cast_mut(),
            collective: (&raw const COLLECTIVE_OPS).cast_mut(),
        })
    }

    #[inline(always)]
    fn default_flags(&self, direction: Direction) -> OpFlags {
        OpFlags::from_raw(self.defaults[direction as usize].load(Relaxed))
    }

    /// Replaces the default flags of the direction that `flags` names.
    fn set_default_flags(&self, flags: u64) -> Result<()> {
        let (direction, flags) = split_direction(flags)?;
        let given = OpFlags::from_raw(flags);
        if given.contains(OpFlags::TRIGGER) {
            self.inner.check_can_trigger()?;
        }
        let kept = tolerance::default_flags("fi_control", "flag", direction, given - OpFlags::TRIGGER)?;
        self.defaults[direction as usize].store((kept | given & OpFlags::TRIGGER).bits(), Relaxed);
        Ok(())
    }

    fn open_alias(&self, flags: u64) -> Result<*mut fid_ep> {
        let defaults = self.defaults.each_ref().map(|flags| flags.load(Relaxed).into());
        let alias = Self { inner: self.inner.clone(), defaults, alias: Some(self.inner.alias()), request: None };
        alias.set_default_flags(flags)?;
        // SAFETY: this object is inside its handle.
        Ok(alias.publish(unsafe { (*Handle::fid_of(self)).context }))
    }

    fn forget_request(&self) {
        self.request.iter().for_each(|(handle, request)| listener::forget(*handle, request));
    }
}

impl Drop for Portal {
    fn drop(&mut self) {
        self.forget_request();
    }
}

impl fmt::Display for Portal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Object for Portal {
    type Public = fid_ep;
    const CLASS: usize = FI_CLASS_EP;
    const OTHER_CLASSES: &'static [usize] =
        &[FI_CLASS_SEP, FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_STX_CTX, FI_CLASS_SRX_CTX];
    const NAME: &'static str = "an endpoint";

    fn check_close(&self) -> Result<()> {
        if self.alias.is_some() { Ok(()) } else { self.inner.check_close() }
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        let (this, flags) = (&self.inner, BindFlags::from_raw(flags));
        let accepted = "an address vector, a completion queue, a counter, an event queue or a shared context";
        if self.alias.is_some() {
            // Events would name the alias, which may close first.
            let fault = Fault::new(ErrorKind::Invalid, "it is an alias").remedy("bind to the endpoint itself");
            return Err(Error::from(fault).during("fi_ep_bind", self));
        }
        let subject = Handle::fid_of(self).into();
        // SAFETY: the caller vouches for it.
        unsafe {
            (Handle::<Queue>::downcast(other).map(|queue| this.bind_completion_queue(&queue.inner, flags)))
                .or_else(|| {
                    Handle::<Vector>::downcast(other).map(|vector| this.bind_address_vector(&vector.inner, flags))
                })
                .or_else(|| Handle::<Counter>::downcast(other).map(|counter| this.bind_counter(counter, flags)))
                .or_else(|| {
                    Handle::<Events>::downcast(other).map(|queue| this.bind_event_queue(&queue.inner, flags, subject))
                })
                .or_else(|| {
                    Handle::<Self>::downcast(other).map(|context| this.bind_shared_context(&context.inner, flags))
                })
                .unwrap_or_else(|| Err(wrong_class("fid", other, accepted).during("fi_ep_bind", self)))
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        let run = |name, work: &dyn Fn() -> Result<()>| {
            call(name, || work().map(|()| 0).map_err(|error| error.during(name, self)))
        };
        // SAFETY: an alias takes its own struct, and the next two a pointer to flags.
        unsafe {
            let flags = || arguments::output("arg", argument.cast::<u64>());
            Some(match command {
                FI_ENABLE => run("fi_enable", &|| self.inner.enable()),
                FI_ALIAS => run("fi_ep_alias", &|| {
                    let alias = arguments::required("arg", argument.cast::<fi_alias>())?;
                    arguments::output("alias_ep", alias.fid)?.write(self.open_alias(alias.flags)?.cast());
                    Ok(())
                }),
                FI_GETOPSFLAG => run("fi_control", &|| {
                    flags()?.write(self.default_flags(split_direction(flags()?.read())?.0).bits());
                    Ok(())
                }),
                FI_SETOPSFLAG => run("fi_control", &|| self.set_default_flags(flags()?.read())),
                _ => return None,
            })
        }
    }
}

/// The direction that `flags` name, and the rest of them.
fn split_direction(flags: u64) -> Result<(Direction, u64)> {
    let (given, directions) = (BindFlags::from_raw(flags), BindFlags::TRANSMIT | BindFlags::RECV);
    let direction = match given & directions {
        BindFlags::TRANSMIT => Direction::Transmit,
        BindFlags::RECV => Direction::Receive,
        _ => {
            let fault = Fault::flags(ErrorKind::Invalid, "flags", given, "must name one direction");
            return Err(fault.accepted("FI_TRANSMIT or FI_RECV, not both").into());
        }
    };
    Ok((direction, flags & !directions.bits()))
}

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: Some(contexts::open_transmit),
    rx_ctx: Some(contexts::open_receive),
    rx_size_left: absent!(probe, "fi_rx_size_left", "count of free receive slots", A),
    tx_size_left: absent!(probe, "fi_tx_size_left", "count of free transmit slots", A),
    export_xpu: absent!(call, "fi_ep_export_xpu", "objects for an accelerator (FI_XPU)", A B C),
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
        arguments::no_xpu(flags)?;
        no_flags(flags)?;
        let (domain, out) = (Handle::<Domain>::get(domain), arguments::output("ep", out)?);
        let (described, handle) = (crate::fabric::read_info(domain.fabric(), info)?, (*info).handle);
        let has_origin = described.endpoint.kind == EndpointType::MSG && !handle.is_null();
        let portal = match has_origin.then(|| listener::origin(handle)).transpose()? {
            None => Portal::new(domain.open_endpoint(&described)?),
            Some(Origin::Listener(listener)) => Portal::new(domain.open_from_listener(&described, &listener)?),
            Some(Origin::Request(request)) => {
                let mut portal = Portal::new(domain.open_from_request(&described, &request)?);
                portal.request = Some((handle.addr(), request));
                portal
            }
        };
        out.write(portal.publish(context));
        Ok(0)
    })
}

unsafe extern "C" fn cancel(this: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the call came through this type's table.
    transfer("fi_cancel", || unsafe { Handle::<Portal>::get(this) }.inner.cancel(context.into()).map(|()| 0))
}

/// # Safety
///
/// `len` is null or valid, and `buf` is null or can be written for `*len` bytes.
pub(crate) unsafe fn give_option(
    option: EndpointOption,
    value: usize,
    buf: *mut c_void,
    len: *mut usize,
) -> Result<usize> {
    // Both supported architectures are little-endian, so a narrower type is a prefix.
    let bytes = &value.to_le_bytes()[..option.c_size()];
    // SAFETY: the caller vouches for both.
    arguments::check_room("optlen", unsafe { arguments::write_sized(bytes, buf, len) }?, bytes.len())
}

pub(crate) fn option_of(level: c_int, name: c_int) -> Result<EndpointOption> {
    let fault = || Fault::value(ErrorKind::NoSuchOption, "level", level, "is unknown").accepted("FI_OPT_ENDPOINT");
    if level == FI_OPT_ENDPOINT { Ok(EndpointOption(name as u32)) } else { Err(fault().into()) }
}

unsafe extern "C" fn getopt(this: *mut fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    probe("fi_getopt", || unsafe {
        let option = option_of(level, name)?;
        give_option(option, Handle::<Portal>::get(this).inner.option(option)?, value, len)
    })
}

unsafe extern "C" fn setopt(this: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    probe("fi_setopt", || unsafe {
        let (endpoint, option) = (&Handle::<Portal>::get(this).inner, option_of(level, name)?);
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

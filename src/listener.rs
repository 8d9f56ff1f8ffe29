//! `fid_pep`, and the handles of its requests.
//!
//! An `fi_info` keeps its `handle` long after that has been used, so none is followed before it has
//! been found among those that are open.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fmt;

use fabric_abi::{
    FI_BACKLOG, FI_CLASS_CONNREQ, FI_CLASS_PEP, fi_info, fi_ops, fi_ops_cm, fi_ops_ep, fid, fid_fabric, fid_pep, info,
};
use fabric_core::fork::{Mutex, MutexGuard};
use fabric_core::{ConnectionRequest, Context, EndpointOption, Error, ErrorKind, Fabric, Fault, Listener, Result};

use crate::arguments;
use crate::boundary::{call, opening, probe};
use crate::endpoint::connection::{give_address, read_name};
use crate::event_queue::Events;
use crate::handle::{Handle, Object};

/// What the `handle` of an `fi_info` can be.
#[derive(Clone)]
pub(crate) enum Origin {
    Listener(Listener),
    Request(ConnectionRequest),
}

/// By the address of the `fid`: what it is, the passive endpoint that it goes with, and a request's `fid`.
type Origins = BTreeMap<usize, (Origin, usize, Option<RequestFid>)>;

struct RequestFid(#[expect(dead_code, reason = "C has the pointer")] Box<fid>);

// SAFETY: its pointers are null or to a static table.
unsafe impl Send for RequestFid {}

fn origins() -> MutexGuard<'static, Origins> {
    static ORIGINS: Mutex<Origins> = Mutex::new(BTreeMap::new());
    ORIGINS.lock()
}

pub(crate) fn origin(handle: *mut fid) -> Result<Origin> {
    origins().get(&handle.addr()).map(|(origin, ..)| origin.clone()).ok_or_else(|| {
        let fault = Fault::value(ErrorKind::Invalid, "handle", format!("{handle:p}"), "is not open");
        fault.accepted("a request that has not been accepted or rejected, or a passive endpoint").into()
    })
}

/// Frees the handle of a request that needs none any more.
pub(crate) fn forget(handle: usize, request: &ConnectionRequest) {
    let mut origins = origins();
    let is_still_its = matches!(origins.get(&handle), Some((Origin::Request(known), ..)) if known == request);
    let forgotten = is_still_its.then(|| origins.remove(&handle));
    drop((origins, forgotten));
}

/// The `fi_info` of an `FI_CONNREQ` event, which the program frees.
pub(crate) fn describe(listener: Context, request: ConnectionRequest) -> Result<*mut fi_info> {
    // SAFETY: a new entry is null or valid.
    let described = unsafe { info::allocate(request.info()).as_mut() };
    let described = described.ok_or_else(|| Fault::new(ErrorKind::NoMemory, "there is no memory for the request"))?;
    let mut handle =
        Box::new(fid { fclass: FI_CLASS_CONNREQ, ops: (&raw const REQUEST_OPS).cast_mut(), ..fid::default() });
    described.handle = &raw mut *handle;
    origins().insert(described.handle.addr(), (Origin::Request(request), listener.0, Some(RequestFid(handle))));
    Ok(described)
}

pub(crate) struct Passive(Listener);

impl fmt::Display for Passive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Drop for Passive {
    fn drop(&mut self) {
        let this = Handle::fid_of(self).addr();
        let mut origins = origins();
        let handles: Vec<_> = origins.iter().filter(|(_, (_, of, _))| *of == this).map(|(&handle, _)| handle).collect();
        let forgotten: Vec<_> = handles.iter().map(|handle| origins.remove(handle)).collect();
        drop((origins, forgotten));
    }
}

impl Object for Passive {
    type Public = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;
    const NAME: &'static str = "a passive endpoint";

    fn check_close(&self) -> Result<()> {
        self.0.check_close()
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: the caller vouches for it.
        let queue = arguments::unused_flags("fi_pep_bind", flags)
            .and_then(|()| unsafe { Handle::<Events>::checked("fid", other) });
        let queue = queue.map_err(|error| error.during("fi_pep_bind", self))?;
        self.0.bind_event_queue(&queue.inner, Handle::fid_of(self).into())
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        let set_backlog = || {
            // SAFETY: the command takes a pointer to an int.
            let backlog = *unsafe { arguments::required("arg", argument.cast::<c_int>()) }?;
            let fault = || Fault::value(ErrorKind::Invalid, "backlog", backlog, "is too small").accepted("at least 1");
            self.0
                .set_backlog(usize::try_from(backlog).ok().filter(|&backlog| backlog > 0).ok_or_else(fault)?)
                .map(|()| 0)
        };
        (command == FI_BACKLOG).then(|| call("fi_control", set_backlog))
    }
}

static REQUEST_OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close_request),
    bind: absent!(call, "fi_bind", "way to bind anything to a request", A B C),
    control: absent!(probe, "fi_control", "commands for a request", A B C),
    ops_open: absent!(probe, "fi_open_ops", "interfaces for a request", A B C D E),
    tostr: absent!(probe, "fi_tostr", "text for a request", A B C),
    ops_set: absent!(probe, "fi_set_ops", "operations that can be replaced", A B C D E),
};

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: absent!(call, "fi_cancel", "transfers on a passive endpoint", A B),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: absent!(call, "fi_tx_context", "contexts of a passive endpoint", A B C D E),
    rx_ctx: absent!(call, "fi_rx_context", "contexts of a passive endpoint", A B C D E),
    rx_size_left: absent!(probe, "fi_rx_size_left", "count of free receive slots", A),
    tx_size_left: absent!(probe, "fi_tx_size_left", "count of free transmit slots", A),
    export_xpu: absent!(call, "fi_ep_export_xpu", "objects for an accelerator (FI_XPU)", A B C),
};

static CONNECTION_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: absent!(call, "fi_getpeer", "peer for a passive endpoint", A B C),
    connect: absent!(call, "fi_connect", "way to connect a passive endpoint", A B C D),
    listen: Some(listen),
    accept: absent!(call, "fi_accept", "way to accept on the passive endpoint itself", A B C),
    reject: Some(reject),
    shutdown: absent!(call, "fi_shutdown", "way to shut a passive endpoint down", A B),
    join: absent!(call, "fi_join", "multicast", A B C D E),
};

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    opening("fi_passive_ep", || unsafe {
        let (fabric, out) = (Handle::<Fabric>::get(fabric), arguments::output("pep", out)?);
        let listener = fabric.open_listener(&crate::fabric::read_info(fabric, info)?)?;
        let (ops, cm) = ((&raw const OPS).cast_mut(), (&raw const CONNECTION_OPS).cast_mut());
        let handle = Handle::publish(Passive(listener.clone()), context, |fid| fid_pep { fid, ops, cm });
        origins().insert(handle.addr(), (Origin::Listener(listener), handle.addr(), None));
        out.write(handle);
        Ok(0)
    })
}

unsafe extern "C" fn setname(this: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    call("fi_setname", || unsafe {
        let Passive(listener) = Handle::get(this);
        listener.rename(&read_name(listener.info(), name, len)?).map(|()| 0)
    })
}

unsafe extern "C" fn getname(this: *mut fid, buf: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    probe("fi_getname", || unsafe { give_address(&Handle::<Passive>::get(this).0.address()?, buf, len) })
}

unsafe extern "C" fn listen(this: *mut fid_pep) -> c_int {
    // SAFETY: the call came through this type's table.
    call("fi_listen", || unsafe { Handle::<Passive>::get(this) }.0.listen().map(|()| 0))
}

unsafe extern "C" fn reject(_this: *mut fid_pep, handle: *mut fid, data: *const c_void, len: usize) -> c_int {
    call("fi_reject", || {
        let Origin::Request(request) = origin(handle)? else {
            return Err(Fault::value(ErrorKind::Invalid, "handle", "FI_CLASS_PEP", "is no request").into());
        };
        // SAFETY: the data has that length.
        request.reject(unsafe { arguments::array("param", data.cast(), len) }?)?;
        forget(handle.addr(), &request);
        Ok(0)
    })
}

extern "C" fn close_request(this: *mut fid) -> c_int {
    call("fi_close", || {
        if let Origin::Request(request) = origin(this)? {
            forget(this.addr(), &request);
        }
        Ok(0)
    })
}

fn only_option(this: &Passive, call: &'static str, option: EndpointOption) -> Error {
    let fault = Fault::value(ErrorKind::NoSuchOption, "optname", option, "is not supported here");
    Error::from(fault.accepted("FI_OPT_CM_DATA_SIZE, which can only be read")).during(call, this)
}

unsafe extern "C" fn getopt(this: *mut fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    probe("fi_getopt", || unsafe {
        let this = Handle::<Passive>::get(this);
        match crate::endpoint::option_of(level, name)? {
            option @ EndpointOption::CM_DATA_SIZE => {
                crate::endpoint::give_option(option, this.0.data_limit()?, value, len)
            }
            other => Err(only_option(this, "fi_getopt", other)),
        }
    })
}

unsafe extern "C" fn setopt(this: *mut fid, level: c_int, name: c_int, _value: *const c_void, _len: usize) -> c_int {
    probe("fi_setopt", || {
        // SAFETY: the call came through this type's table.
        Err(only_option(unsafe { Handle::get(this) }, "fi_setopt", crate::endpoint::option_of(level, name)?))
    })
}

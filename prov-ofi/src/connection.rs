//! Passive endpoints and their requests.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_abi::{FI_BACKLOG, FI_OPT_ENDPOINT, fid, fid_pep};
use fabric_core::Error;
use fabric_core::provider::{self, Origin, Reporter};
use fabric_core::{Address, AddressFormat, EndpointOption, ErrorKind, Fault, Info, Result};
use rustix_futex_sync::Mutex;

use crate::address_room;
use crate::api::InfoList;
use crate::domain::OpenFabric;
use crate::events::Events;
use crate::object::{Fid, downcast};

pub struct Listener(Arc<Passive>);

/// It stays open until its requests have been answered.
pub struct Passive {
    fid: Fid<fid_pep>,
    events: Events,
    format: AddressFormat,
    fabric: Arc<OpenFabric>,
    _opened_with: InfoList,
}

struct Request {
    /// What the library described it with. Its handle is good until it has been answered.
    unanswered: Mutex<Option<InfoList>>,
    passive: Arc<Passive>,
}

impl Listener {
    pub fn open(fabric: &Arc<OpenFabric>, info: &Info) -> Result<Self> {
        let (c_info, events, of) =
            (fabric.api.to_c(&fabric.api.restore(info))?, Events::open(fabric, None)?, fabric.fid.as_ptr());
        let fid = Fid::open(fabric.api, "fi_passive_ep", |out| {
            let _control = fabric.control.lock();
            // SAFETY: the fabric is open, and the endpoint keeps the entry.
            unsafe { call!((*of).ops, passive_ep(of, c_info.first, out, null_mut())) }
        })?;
        let passive = Passive { fid, events, format: info.addr_format, fabric: fabric.clone(), _opened_with: c_info };
        // SAFETY: both are open, and the queue closes second.
        passive.call("fi_pep_bind", |pep| unsafe {
            call!((*pep).fid.ops, bind(pep.cast(), passive.events.as_fid(), 0))
        })?;
        Ok(Self(Arc::new(passive)))
    }
}

impl Passive {
    fn call(&self, call: &'static str, work: impl FnOnce(*mut fid_pep) -> isize) -> Result<usize> {
        let _control = self.fabric.control.lock();
        self.fabric.api.check(call, work(self.fid.as_ptr()))
    }

    fn data_limit(&self) -> Result<usize> {
        let (mut limit, mut len, name) = (0, size_of::<usize>(), EndpointOption::CM_DATA_SIZE.0.cast_signed());
        let to = (&raw mut limit).cast();
        // SAFETY: the endpoint is open, and the limit has room for `len` bytes.
        self.call("fi_getopt", |pep| unsafe {
            call!((*pep).ops, getopt(pep.cast(), FI_OPT_ENDPOINT, name, to, &mut len))
        })?;
        Ok(limit)
    }
}

impl provider::Listener for Listener {
    fn address(&self) -> Result<Address> {
        address_room::fetch(self.0.format, |room, len| {
            // SAFETY: the endpoint is open, and `len` is the size of the room.
            self.0.call("fi_getname", |pep| unsafe { call!((*pep).cm, getname(pep.cast(), room, len)) })
        })
    }

    fn rename(&self, address: &Address) -> Result<()> {
        address_room::lend(address, |name| {
            // SAFETY: the endpoint is open, and the name has that length.
            self.0
                .call("fi_setname", |pep| unsafe {
                    call!((*pep).cm, setname(pep.cast(), name, address.as_bytes().len()))
                })
                .map(drop)
        })
    }

    fn data_limit(&self) -> Result<usize> {
        self.0.data_limit()
    }

    fn set_backlog(&self, backlog: usize) -> Result<()> {
        let mut backlog = c_int::try_from(backlog).unwrap_or(c_int::MAX);
        let argument = (&raw mut backlog).cast();
        // SAFETY: the endpoint is open, and this command reads one `int`.
        self.0
            .call("fi_control", |pep| unsafe { call!((*pep).fid.ops, control(pep.cast(), FI_BACKLOG, argument)) })
            .map(drop)
    }

    fn listen(&self, events: Reporter) -> Result<()> {
        self.0.events.set_audience(self.0.fid.as_ptr().cast(), Some((events, Some(self.0.clone()))));
        // SAFETY: the endpoint is open.
        self.0.call("fi_listen", |pep| unsafe { call!((*pep).cm, listen(pep)) })?;
        self.0.events.prompt();
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.events.set_audience(self.0.fid.as_ptr().cast(), None);
    }
}

impl Drop for Passive {
    fn drop(&mut self) {
        let _control = self.fabric.control.lock();
        // SAFETY: this is its last use, and the lock keeps its queue from being read meanwhile.
        unsafe { self.fid.close(self.fabric.api) };
    }
}

/// Reports the request that `list` describes, and that reads as `info`. One that does not is rejected.
pub fn announce(passive: &Arc<Passive>, events: &Reporter, list: InfoList, info: Result<Vec<Info>>, data: Vec<u8>) {
    let request =
        Request { unanswered: Mutex::new(Some(list).filter(|list| !list.first.is_null())), passive: passive.clone() };
    if let Some(info) = info.into_iter().flatten().next() {
        events.requested(Box::new(request), info, data, passive.data_limit().unwrap_or(0));
    }
}

/// Runs `open` with what `fi_info::handle` must be for an endpoint of this origin in `fabric`.
pub fn with_handle<R>(origin: Origin<'_>, fabric: &OpenFabric, open: impl FnOnce(*mut fid) -> Result<R>) -> Result<R> {
    // A provider takes any handle for one of its own.
    let check = |passive: &Passive| {
        let is_own = std::ptr::eq(passive.fabric.api, fabric.api) && passive.fabric.provider == fabric.provider;
        is_own
            .then_some(())
            .ok_or_else(|| Error::from(Fault::new(ErrorKind::WrongDomain, "the listener is another provider's")))
    };
    match origin {
        Origin::Listener(listener) => {
            let passive = &downcast::<Listener>(listener)?.0;
            check(passive).and_then(|()| open(passive.fid.as_ptr().cast()))
        }
        Origin::Request(request) => {
            let request = downcast::<Request>(request)?;
            check(&request.passive).and_then(|()| request.answer(open))
        }
    }
}

impl Request {
    fn answer<R>(&self, answer: impl FnOnce(*mut fid) -> Result<R>) -> Result<R> {
        let mut unanswered = self.unanswered.lock();
        let answered = || Fault::new(ErrorKind::BadState, "the request has already been taken or answered");
        // SAFETY: the list is not empty.
        let outcome = answer(unsafe { (*unanswered.as_ref().ok_or_else(answered)?.first).handle })?;
        *unanswered = None;
        Ok(outcome)
    }
}

impl provider::Request for Request {
    fn reject(&self, data: &[u8]) -> Result<()> {
        self.answer(|handle| {
            // SAFETY: the endpoint is open, the handle has not been answered, and the data has that length.
            let reject =
                |pep: *mut fid_pep| unsafe { call!((*pep).cm, reject(pep, handle, data.as_ptr().cast(), data.len())) };
            self.passive.call("fi_reject", reject).map(drop)
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // It fails for a request that needs no answer any more.
        let _ = provider::Request::reject(self, &[]);
    }
}

//! Endpoints, and what all of their transfers have in common.

mod setup;

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use fabric_abi::{FI_OPT_ENDPOINT, fi_context2, fid_ep};
use fabric_core::provider::{self, Bindings, Trigger};
use fabric_core::{
    Address, AddressFormat, Atomic, Buffers, Context, Descriptor, Direction, EndpointOption, ErrorKind, Fault, Info,
    Message, Mode, OpFlags, Receive, Result, Rma, Role, Transfer,
};
use rustix_futex_sync::Mutex;

use crate::api::{self, InfoList};
use crate::events::Events;
use crate::loans::{Borrower, Loans};
use crate::queue::Queue;
use crate::{address_room, deferred, transfer};
use setup::Bindable;

/// The object comes first, so that it closes before what it uses.
pub struct Endpoint {
    pub object: Arc<Bindable>,
    role: Role,
    /// The scalable endpoint of a context.
    parent: Option<Arc<Bindable>>,
    format: AddressFormat,
    /// The supplied modes that are in force.
    duties: Mode,
    needs_descriptors: bool,
    pub borrower: Arc<Borrower>,
    events: OnceLock<Arc<Events>>,
    /// The counters that its operations have waited for, which the library may still look at.
    pub triggering: Mutex<Vec<Arc<dyn provider::Counter>>>,
    /// For transmitting and for receiving.
    routes: OnceLock<[Option<Route>; 2]>,
    _opened_with: InfoList,
}

/// Where one direction reports.
pub struct Route {
    /// A shared receive context reports to the queues of many endpoints.
    queue: Option<Arc<Queue>>,
    pub selective: bool,
}

/// What the call that posts an operation is given.
pub struct Posting<'a, L> {
    pub ep: *mut fid_ep,
    pub lists: &'a L,
    pub context: *mut c_void,
    pub flags: u64,
}

impl Route {
    pub fn loans(&self) -> Result<&Arc<Loans>> {
        let fault = || {
            Fault::new(ErrorKind::Unsupported, "this receive needs scratch space, which a shared context cannot lend")
        };
        self.queue
            .as_ref()
            .map(|queue| &queue.loans)
            .ok_or_else(|| fault().remedy("post it to an endpoint of its own").into())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        deferred::forget(self);
        self.events.get().into_iter().for_each(|events| events.set_audience(self.object.as_fid(), None));
    }
}

impl Endpoint {
    /// A `fid_stx` has only its `fid`.
    fn check_has_calls(&self) -> Result<()> {
        if self.role == Role::SharedTransmit {
            Err(provider::lacks("calls on a shared transmit context"))
        } else {
            Ok(())
        }
    }

    fn change_connection(&self, call: &'static str, work: impl FnOnce(*mut fid_ep) -> isize) -> Result<()> {
        self.object.call(call, work)?;
        self.events.get().into_iter().for_each(|events| events.prompt());
        Ok(())
    }

    #[inline]
    pub fn route(&self, direction: Direction) -> Result<&Route> {
        let route = self.routes.get().and_then(|routes| routes[direction as usize].as_ref());
        route.ok_or_else(|| Fault::new(ErrorKind::NoCompletionQueue, "no completion queue is bound for this").into())
    }

    /// Under `FI_MR_LOCAL` the library follows each descriptor without looking.
    #[inline]
    pub fn check_registered(&self, buffers: &Buffers<'_>) -> Result<()> {
        let is_bare = |&index: &usize| buffers.segments()[index].len > 0 && buffers.descriptor(index) == Descriptor(0);
        match self.needs_descriptors.then(|| (0..buffers.segments().len()).find(is_bare)).flatten() {
            None => Ok(()),
            Some(index) => Err(Fault::value(ErrorKind::Invalid, format!("desc[{index}]"), "NULL", "names no region")
                .accepted("the descriptor of a region that holds the segment, as FI_MR_LOCAL requires")
                .into()),
        }
    }

    /// Posts an operation through `post`, which returns the status of `call`, lending it what it needs.
    #[inline]
    pub fn post<L: Send + Sync + 'static>(
        &self,
        call: &'static str,
        route: &Route,
        (context, flags): (Context, OpFlags),
        lists: L,
        post: impl FnOnce(Posting<'_, L>) -> isize,
    ) -> Result<()> {
        let run = |lists: &L, context: Context, flags: OpFlags| {
            self.object.call(call, |ep| post(Posting { ep, lists, context: context.as_ptr(), flags: flags.bits() }))
        };
        if flags.contains(OpFlags::TRIGGER) {
            // The context is already a loan's.
            let lists = Arc::new(lists);
            route.loans()?.keep(context, lists.clone());
            return run(&lists, context, flags).map(drop);
        }
        let reports_unasked = !route.selective && !flags.contains(OpFlags::COMPLETION);
        if self.duties.is_empty() && !flags.contains(OpFlags::CLAIM) && !reports_unasked {
            return run(&lists, context, flags).map(drop);
        }

        let (loans, lists) = (route.loans()?, Arc::new(lists));
        let kept = self.duties.contains(Mode::ASYNC_IOV).then(|| lists.clone() as _);
        let scratch = loans.lend(&self.borrower, context, flags, kept, size_of::<fi_context2>())?;
        run(&lists, scratch, flags | OpFlags::COMPLETION).map(drop).inspect_err(|_| loans.take_back(scratch))
    }
}

// SAFETY: the library is given exactly the caller's buffers, and fi_msg(3) and its kin make the same
// promises. Dropping it is `fi_close`; if that fails, the process ends.
unsafe impl provider::Endpoint for Endpoint {
    fn address(&self) -> Result<Address> {
        address_room::fetch(self.format, |room, len| {
            // SAFETY: the endpoint is open, and `len` is the size of the room.
            self.object.call("fi_getname", |ep| unsafe { call!((*ep).cm, getname(ep.cast(), room, len)) })
        })
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        self.bind_and_enable(bindings)
    }

    fn open_context(&self, direction: Direction, index: usize, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(self.open_own_context(direction, index, info)?))
    }

    fn rename(&self, address: &Address) -> Result<()> {
        address_room::lend(address, |name| {
            // SAFETY: the endpoint is open, and the name has that length.
            self.object
                .call("fi_setname", |ep| unsafe { call!((*ep).cm, setname(ep.cast(), name, address.as_bytes().len())) })
                .map(drop)
        })
    }

    fn connect(&self, address: &Address, data: &[u8]) -> Result<()> {
        address_room::lend(address, |to| {
            // SAFETY: the endpoint is open, the room is as long as any address, and the data has that length.
            self.change_connection("fi_connect", |ep| unsafe {
                call!((*ep).cm, connect(ep, to, data.as_ptr().cast(), data.len()))
            })
        })
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        // SAFETY: the endpoint is open, and the data has that length.
        self.change_connection("fi_accept", |ep| unsafe {
            call!((*ep).cm, accept(ep, data.as_ptr().cast(), data.len()))
        })
    }

    fn shutdown(&self) -> Result<()> {
        // SAFETY: the endpoint is open.
        self.change_connection("fi_shutdown", |ep| unsafe { call!((*ep).cm, shutdown(ep, 0)) })
    }

    fn peer(&self) -> Result<Address> {
        address_room::fetch(self.format, |room, len| {
            // SAFETY: the endpoint is open, and `len` is the size of the room.
            self.object.call("fi_getpeer", |ep| unsafe { call!((*ep).cm, getpeer(ep, room, len)) })
        })
    }

    unsafe fn defer(&self, transfer: &Transfer<'_>, trigger: Trigger) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { deferred::put_off(self, transfer, trigger) }
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        self.check_has_calls()?;
        let (mut value, mut len) = (OptionValue { size: 0 }, option.c_size());
        let (name, to) = (option.0.cast_signed(), (&raw mut value).cast());
        // SAFETY: the endpoint is open, and the value has room for `len` bytes.
        let get = |ep: *mut fid_ep| unsafe { call!((*ep).ops, getopt(ep.cast(), FI_OPT_ENDPOINT, name, to, &mut len)) };
        self.object.call("fi_getopt", get)?;
        Ok(Some(value.get(option)))
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        self.check_has_calls()?;
        let (value, len) = (OptionValue::new(option, value)?, option.c_size());
        let (name, from) = (option.0.cast_signed(), (&raw const value).cast());
        // SAFETY: the endpoint is open, and the value has `len` bytes.
        let set = |ep: *mut fid_ep| unsafe { call!((*ep).ops, setopt(ep.cast(), FI_OPT_ENDPOINT, name, from, len)) };
        self.object.call("fi_setopt", set).map(|_| true)
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { transfer::send(self, message) }
    }

    unsafe fn receive(&self, receive: &Receive<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { transfer::receive(self, receive) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { transfer::read(self, rma) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { transfer::write(self, rma) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { transfer::atomic(self, atomic) }
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.check_has_calls()?;
        let status = self.object.with(|ep| {
            // SAFETY: the endpoint is open, and a library that follows contexts is given only scratch space.
            let cancel = |context: Context| unsafe { call!((*ep).ops, cancel(ep.cast(), context.as_ptr())) };
            let mut routes = self.routes.get().into_iter().flatten().flatten().rev();
            let lent = routes.find_map(|route| route.loans().ok()?.with_pending(&self.borrower, context, cancel));
            lent.unwrap_or_else(|| if self.duties.is_empty() { cancel(context) } else { 0 })
        });
        // The trait counts finding nothing as success.
        if api::is(status, ErrorKind::NotFound) {
            return Ok(());
        }
        self.object.scope.api.check("fi_cancel", status).map(drop)
    }
}

/// An option in the type that C gives it.
#[repr(C)]
union OptionValue {
    flag: u8,
    int: c_int,
    size: usize,
}

impl OptionValue {
    fn new(option: EndpointOption, value: usize) -> Result<Self> {
        let mut c_value = Self { size: 0 };
        match option.c_size() {
            1 => c_value.flag = (value != 0).into(),
            4 => {
                let too_large = |_| Fault::value(ErrorKind::Invalid, option, value, "is too large").accepted("an int");
                c_value.int = value.try_into().map_err(too_large)?;
            }
            _ => c_value.size = value,
        }
        Ok(c_value)
    }

    fn get(&self, option: EndpointOption) -> usize {
        // SAFETY: every value starts with all of its bytes zero, and any bytes are a number.
        unsafe {
            match option.c_size() {
                1 => self.flag.into(),
                4 => self.int as usize,
                _ => self.size,
            }
        }
    }
}

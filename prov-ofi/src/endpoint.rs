//! Endpoints: setting one up, and what all of its transfers have in common.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use fabric_abi::{FI_ENABLE, FI_OPT_ENDPOINT, fid_ep};
use fabric_core::provider::{self, Bindings, QueueBinding};
use fabric_core::{
    Address, AddressFormat, Atomic, BindFlags, Buffers, Context, Descriptor, EndpointOption, ErrorKind, Fault, Info,
    Message, Mode, MrMode, OpFlags, Receive, Result, Rma,
};
use parking_lot::Mutex;

use crate::address_vector::{self, AddressVector};
use crate::api::{self, InfoList};
use crate::counter::Counter;
use crate::domain::Scope;
use crate::loans::Borrower;
use crate::object::{Object, downcast};
use crate::queue::Queue;
use crate::{modes, transfer};

/// The object comes first, so that it closes before what it uses.
pub struct Endpoint {
    pub object: Object<fid_ep>,
    format: AddressFormat,
    /// The supplied modes that are in force.
    duties: Mode,
    needs_descriptors: bool,
    borrower: Arc<Borrower>,
    /// The addresses and flags of what is bound so far: a repeated enable must not bind it again.
    bound: Mutex<Vec<(usize, BindFlags)>>,
    /// For transmitting and for receiving.
    routes: OnceLock<[Option<Route>; 2]>,
    _opened_with: InfoList,
}

/// Where one direction reports.
pub struct Route {
    queue: Arc<Queue>,
    pub selective: bool,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Transmit,
    Receive,
}

/// What the call that posts an operation is given.
pub struct Posting<'a, L> {
    pub ep: *mut fid_ep,
    pub lists: &'a L,
    pub context: *mut c_void,
    pub flags: u64,
}

impl Endpoint {
    pub fn open(scope: &Arc<Scope>, info: &Info) -> Result<Self> {
        let info = scope.api.restore(info);
        let (c_info, domain) = (scope.api.to_c(&info)?, scope.domain());
        // SAFETY: the domain is open, and the endpoint keeps the entry.
        let open = |out| unsafe { call!((*domain).ops, endpoint(domain, c_info.first, out, null_mut())) };
        Ok(Self {
            object: Object::open(scope, "fi_endpoint", open)?.touching_memory(),
            format: info.addr_format,
            duties: (modes::in_force(&info) | modes::in_force(&scope.info)) & modes::SUPPLIED,
            needs_descriptors: info.domain.mr_mode.contains(MrMode::LOCAL) || info.mode.contains(Mode::LOCAL_MR),
            borrower: Borrower::new(info.tx.size.saturating_add(info.rx.size)),
            bound: Mutex::default(),
            routes: OnceLock::new(),
            _opened_with: c_info,
        })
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
        let reports_unasked = !route.selective && !flags.contains(OpFlags::COMPLETION);
        if self.duties.is_empty() && !flags.contains(OpFlags::CLAIM) && !reports_unasked {
            return run(&lists, context, flags).map(drop);
        }

        let (loans, lists) = (&route.queue.loans, Arc::new(lists));
        let kept = self.duties.contains(Mode::ASYNC_IOV).then(|| lists.clone() as _);
        let scratch = loans.lend(&self.borrower, context, flags, kept)?;
        run(&lists, scratch, flags | OpFlags::COMPLETION).map(drop).inspect_err(|_| loans.take_back(scratch))
    }

    fn bind_once<T>(&self, other: &Object<T>, flags: BindFlags) -> Result<()> {
        let (mut bound, binding) = (self.bound.lock(), (other.as_fid().addr(), flags));
        if !bound.contains(&binding) {
            // SAFETY: the core binds objects of one domain, and keeps them for as long as the endpoint.
            unsafe { self.object.bind("fi_ep_bind", other.as_fid(), flags.bits()) }?;
            bound.push(binding);
        }
        Ok(())
    }

    fn bind_queue(&self, binding: Option<&QueueBinding>, mut flags: BindFlags) -> Result<Option<Route>> {
        let Some(QueueBinding { queue, selective }) = binding.cloned() else { return Ok(None) };
        flags.set(BindFlags::SELECTIVE_COMPLETION, selective);
        self.bind_once(&downcast::<Queue>(&*queue)?.object, flags)?;
        Ok(Arc::downcast(queue).ok().map(|queue| Route { queue, selective }))
    }
}

// SAFETY: the library is given exactly the caller's buffers, and fi_msg(3) and its kin make the same
// promises. Dropping it is `fi_close`; if that fails, the process ends.
unsafe impl provider::Endpoint for Endpoint {
    fn address(&self) -> Result<Address> {
        address_vector::fetch(self.format, |room, len| {
            // SAFETY: the endpoint is open, and `len` is the size of the room.
            self.object.call("fi_getname", |ep| unsafe { call!((*ep).cm, getname(ep.cast(), room, len)) })
        })
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        if let Some(vector) = &bindings.address_vector {
            self.bind_once(&downcast::<AddressVector>(&**vector)?.0, BindFlags::empty())?;
        }
        let routes = [
            self.bind_queue(bindings.transmit.as_ref(), BindFlags::TRANSMIT)?,
            self.bind_queue(bindings.receive.as_ref(), BindFlags::RECV)?,
        ];
        for (counter, flags) in &bindings.counters {
            self.bind_once(&downcast::<Counter>(&**counter)?.object, *flags)?;
        }
        // SAFETY: this command takes no argument.
        unsafe { self.object.control("fi_enable", FI_ENABLE, null_mut::<()>()) }?;
        self.routes.get_or_init(|| routes);
        Ok(())
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        let (mut value, mut len) = (OptionValue { size: 0 }, option.c_size());
        let (name, to) = (option.0.cast_signed(), (&raw mut value).cast());
        // SAFETY: the endpoint is open, and the value has room for `len` bytes.
        let get = |ep: *mut fid_ep| unsafe { call!((*ep).ops, getopt(ep.cast(), FI_OPT_ENDPOINT, name, to, &mut len)) };
        self.object.call("fi_getopt", get)?;
        Ok(Some(value.get(option)))
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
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
        let status = self.object.with(|ep| {
            // SAFETY: the endpoint is open, and a library that follows contexts is given only scratch space.
            let cancel = |context: Context| unsafe { call!((*ep).ops, cancel(ep.cast(), context.as_ptr())) };
            if self.duties.is_empty() {
                return cancel(context);
            }
            let mut routes = self.routes.get().into_iter().flatten().flatten().rev();
            routes.find_map(|route| route.queue.loans.with_pending(&self.borrower, context, cancel)).unwrap_or(0)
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

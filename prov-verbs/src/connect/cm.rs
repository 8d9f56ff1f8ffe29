//! librdmacm's objects as owned values. The queue pairs are not its, so that every transition is ours.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut, without_provenance_mut};
use std::sync::Arc;

use fabric_core::{Address, AddressFormat, Fault, Result};
use zerocopy::IntoBytes;

use super::{Call, Hello};
use crate::device::{Context, Owned, check_permission, make_nonblocking};
use crate::sys::*;

const ROUTE_MILLISECONDS: i32 = 5000;

/// The kernel lowers it to its own limit.
const BACKLOG: i32 = 4096;

/// An event channel.
pub(crate) struct Cm {
    table: &'static CmTable,
    channel: NonNull<rdma_event_channel>,
}

// SAFETY: librdmacm may be called from any thread.
unsafe impl Send for Cm {}
// SAFETY: as above.
unsafe impl Sync for Cm {}

/// An event that has been acknowledged.
pub(super) struct CmEvent {
    pub call: Call,
    pub kind: u32,
    pub status: i32,
    pub private_data: Vec<u8>,
    /// The identifier that a request has brought.
    pub newcomer: Option<Id>,
}

fn outcome(returned: i32) -> io::Result<()> {
    if returned == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn raw(socket: SocketAddr) -> sockaddr {
    let (address, mut raw) = (Address::from(socket), sockaddr::default());
    raw.0[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
    raw
}

impl Cm {
    pub fn new(table: &'static CmTable) -> Result<Arc<Self>> {
        // SAFETY: it has no precondition.
        let create =
            |()| NonNull::new(unsafe { (table.rdma_create_event_channel)() }).ok_or_else(io::Error::last_os_error);
        let channel = check_permission("rdma_cm").and_then(create).map_err(|error| {
            let fault = Fault::system("cannot open /dev/infiniband/rdma_cm", error);
            fault.remedy("load the module rdma_ucm, and give this user access")
        })?;
        let cm = Self { table, channel };
        make_nonblocking(cm.as_fd())?;
        Ok(Arc::new(cm))
    }

    pub(super) fn create(self: &Arc<Self>, call: Call) -> io::Result<Id> {
        let (mut id, context) = (null_mut(), without_provenance_mut(call.0 as usize));
        // SAFETY: the identifier keeps the channel.
        unsafe {
            outcome((self.table.rdma_create_id)(self.channel.as_ptr(), &mut id, context, RDMA_PS_TCP))?;
            Ok(Id { raw: Owned::new(id, self.table.rdma_destroy_id)?, cm: self.clone() })
        }
    }

    /// The device and port that `address` belongs to.
    pub fn port_of(self: &Arc<Self>, address: IpAddr) -> Option<(String, u8)> {
        let id = self.create(Call(0)).ok()?;
        id.bind((address, 0).into()).ok()?;
        // SAFETY: the identifier is live, and its context is open if it has one.
        unsafe {
            let (context, port) = ((*id.raw.as_ptr()).verbs, (*id.raw.as_ptr()).port_num);
            (!context.is_null()).then(|| (Context::name_of(context), port))
        }
    }

    /// A request's identifier becomes that of `unused`.
    pub(super) fn next(self: &Arc<Self>, unused: Call) -> Option<CmEvent> {
        let mut raw = null_mut();
        // SAFETY: the event, its identifier and its data last until it is acknowledged. A request's
        // identifier is then the caller's.
        unsafe {
            outcome((self.table.rdma_get_cm_event)(self.channel.as_ptr(), &mut raw)).ok()?;
            let rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let data = (!param.private_data.is_null())
                .then(|| std::slice::from_raw_parts(param.private_data.cast::<u8>(), param.private_data_len.into()));
            let private_data = data.unwrap_or_default().to_vec();
            let is_request = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
            if is_request {
                (*id).context = without_provenance_mut(unused.0 as usize);
            }
            let call = Call((*id).context.addr() as u64);
            (self.table.rdma_ack_cm_event)(raw);
            let newcomer = is_request.then(|| Owned::new(id, self.table.rdma_destroy_id).ok()).flatten();
            Some(CmEvent {
                call,
                kind,
                status,
                private_data,
                newcomer: newcomer.map(|raw| Id { raw, cm: self.clone() }),
            })
        }
    }
}

impl AsFd for Cm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while the channel is.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }
}

impl Drop for Cm {
    fn drop(&mut self) {
        // SAFETY: no identifier is left. It only closes the descriptor, so a forked child may do it too.
        unsafe { (self.table.rdma_destroy_event_channel)(self.channel.as_ptr()) };
    }
}

/// A listener or a connection. Dropping it rejects or disconnects.
pub(super) struct Id {
    raw: Owned<rdma_cm_id>,
    cm: Arc<Cm>,
}

/// In each method the identifier is live, and the library copies what it is given.
impl Id {
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_bind_addr)(self.raw.as_ptr(), &mut raw(address)) })
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_listen)(self.raw.as_ptr(), BACKLOG) })
    }

    /// Its own address, and the peer's.
    pub fn ends(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: see above.
        let route = unsafe { &(*self.raw.as_ptr()).route };
        [&route.src_addr, &route.dst_addr].map(|bytes| Address::new(AddressFormat::SOCKADDR, bytes).as_socket())
    }

    pub fn resolve_address(&self, from: IpAddr, to: SocketAddr, milliseconds: i32) -> io::Result<()> {
        let (mut from, mut to) = (raw((from, 0).into()), raw(to));
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_resolve_addr)(self.raw.as_ptr(), &mut from, &mut to, milliseconds) })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_resolve_route)(self.raw.as_ptr(), ROUTE_MILLISECONDS) })
    }

    /// What rdma_cm would give a queue pair on its way to `qp_state`.
    pub fn attributes(&self, qp_state: u32) -> io::Result<ibv_qp_attr> {
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_init_qp_attr)(self.raw.as_ptr(), &mut attr, &mut 0) }).map(|()| attr)
    }

    pub fn connect(&self, hello: &Hello) -> io::Result<()> {
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_connect)(self.raw.as_ptr(), &mut parameters(hello)) })
    }

    pub fn accept(&self, hello: &Hello) -> io::Result<()> {
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_accept)(self.raw.as_ptr(), &mut parameters(hello)) })
    }

    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: see above.
        outcome(unsafe { (self.cm.table.rdma_establish)(self.raw.as_ptr()) })
    }

    /// If it fails, the drop rejects with no reason.
    pub fn reject(self, reason: &[u8]) {
        // SAFETY: see above.
        unsafe { (self.cm.table.rdma_reject)(self.raw.as_ptr(), reason.as_ptr().cast(), reason.len() as u8) };
    }
}

/// The counts that rdma_cm passes on are not used: each side takes its own from the hellos.
fn parameters(hello: &Hello) -> rdma_conn_param {
    rdma_conn_param {
        private_data: hello.as_bytes().as_ptr().cast(),
        private_data_len: size_of::<Hello>() as u8,
        srq: 1,
        qp_num: hello.qp_num.get(),
        ..Default::default()
    }
}

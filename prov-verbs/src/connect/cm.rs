//! The kernel's rdma_cm as owned values. The queue pairs are not its, so that every transition is ours.
//!
//! librdmacm is not used: it opens each device for itself and never closes it, which no checkpoint allows.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use fabric_core::sync::Unshared;
use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Result, log};
use rustix::fs::{Mode, OFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{CmId, Setup};
use crate::sys::*;
use crate::{Port, proxy};

const NODE: &str = "/dev/infiniband/rdma_cm";

const ABI_VERSION: &str = "/sys/class/misc/rdma_cm/abi_version";

const ROUTE_MILLISECONDS: u32 = 5000;

/// The kernel lowers it to its own limit.
const BACKLOG: u32 = 4096;

/// An event channel.
pub(crate) struct Cm {
    /// A child that kept it would keep peers from hearing of this process's death.
    file: Unshared,
    /// Only this process has identifiers to destroy.
    process: u32,
}

pub(crate) struct CmEvent {
    pub cm_id: CmId,
    pub kind: u32,
    pub status: i32,
    pub private_data: Vec<u8>,
}

/// Where rdma_cm has put an address.
pub(crate) struct Binding(rdma_ucm_query_route_resp);

impl Binding {
    /// The virtual functions of a card may share a GUID, but not a GID.
    pub fn is_to(&self, port: &Port) -> bool {
        let has_gid = port.gids.iter().any(|gid| gid.value.octets() == self.0.ib_route[0].sgid);
        has_gid && (port.guid, port.number) == (u64::from_be(self.0.node_guid), self.0.port_num)
    }
}

fn padded<const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn raw(socket: SocketAddr) -> [u8; 28] {
    padded(Address::from(socket).as_bytes())
}

/// No call returns this error, and without its events an endpoint would wait in silence.
fn warn_of_credentials(cmd: u32, error: &io::Error) {
    if cmd == RDMA_USER_CM_CMD_GET_EVENT && error.raw_os_error() == Some(libc::EACCES) {
        let fault = Fault::new(ErrorKind::Io, "verbs cannot connect: rdma_cm refuses this thread")
            .cause("it does not share the credentials of the thread that opened the endpoint, as after setuid");
        log::announce_once(&fault.into());
    }
}

/// A container may hide the file, and the version has not changed since Linux 2.6.22.
fn check_abi(stated: Option<&str>) -> Result<()> {
    match stated.map(str::trim).filter(|stated| stated.parse() != Ok(RDMA_USER_CM_ABI_VERSION)) {
        Some(stated) => {
            let fault = Fault::value(ErrorKind::Unsupported, "rdma_cm's ABI version", stated, "is not known");
            Err(fault.accepted(RDMA_USER_CM_ABI_VERSION).into())
        }
        None => Ok(()),
    }
}

impl Cm {
    pub fn new() -> Result<Arc<Self>> {
        check_abi(std::fs::read_to_string(ABI_VERSION).ok().as_deref()).inspect_err(log::announce_once)?;
        let file = proxy::open(|| {
            Ok(rustix::fs::open(NODE, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?)
        });
        let file = file.map_err(|error| {
            Fault::system(format!("cannot open {NODE}"), error)
                .remedy("load the module rdma_ucm, and give this user access")
        })?;
        Ok(Arc::new(Self { file: Unshared::new(file), process: std::process::id() }))
    }

    /// Gives a command. `build` is told the address at which the kernel is to write the response.
    ///
    /// # Safety
    ///
    /// The command and `R` are those of `cmd`, and the kernel writes at no other address that the command holds.
    unsafe fn ask<C, R>(&self, cmd: u32, build: impl FnOnce(u64) -> C) -> io::Result<R>
    where
        C: IntoBytes + Immutable,
        R: FromBytes,
    {
        let mut response = R::new_zeroed();
        let header = rdma_ucm_cmd_hdr { cmd, in_: size_of::<C>() as u16, out: size_of::<R>() as u16 };
        let message = [header.as_bytes(), build((&raw mut response).expose_provenance() as u64).as_bytes()].concat();
        // SAFETY: the kernel reads the message, and writes nothing but the response, of which any bytes are valid.
        let write = || match unsafe { libc::write(self.file.as_raw_fd(), message.as_ptr().cast(), message.len()) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        };
        proxy::run(write).map(|()| response).inspect_err(|error| warn_of_credentials(cmd, error))
    }

    pub(super) fn create(self: &Arc<Self>, cm_id: CmId) -> io::Result<Id> {
        let (ps, qp_type) = (RDMA_PS_TCP as u16, IBV_QPT_RC as u8);
        let command = |response| rdma_ucm_create_id { uid: cm_id.0, response, ps, qp_type, reserved: [0; 5] };
        // SAFETY: the response is the identifier's number.
        let id = unsafe { self.ask(RDMA_USER_CM_CMD_CREATE_ID, command) }?;
        Ok(Id { id, cm_id, cm: self.clone() })
    }

    /// `None` if `address` belongs to no port.
    pub fn binding_of(self: &Arc<Self>, address: IpAddr) -> Option<Binding> {
        let id = self.create(CmId(0)).ok()?;
        id.bind((address, 0).into()).and_then(|()| id.query()).ok().map(Binding)
    }

    /// A request brings an identifier, which becomes that of `unused`.
    pub(super) fn next(self: &Arc<Self>, unused: CmId) -> Option<(CmEvent, Option<Id>)> {
        // SAFETY: the types are the command's.
        let response =
            unsafe { self.ask(RDMA_USER_CM_CMD_GET_EVENT, |response| rdma_ucm_get_event { response }) }.ok()?;
        let (event, newcomer) = read_event(&response, unused);
        Some((event, newcomer.map(|id| Id { id, cm_id: unused, cm: self.clone() })))
    }
}

/// Also gives the number of the identifier that a request has brought.
pub(crate) fn read_event(response: &rdma_ucm_event_resp, unused: CmId) -> (CmEvent, Option<u32>) {
    let rdma_ucm_event_resp { uid, id, event: kind, status, ref param, .. } = *response;
    let newcomer = (kind == RDMA_CM_EVENT_CONNECT_REQUEST).then_some(id);
    let cm_id = if newcomer.is_some() { unused } else { CmId(uid) };
    let private_data = param.private_data[..param.private_data_len.into()].to_vec();
    (CmEvent { cm_id, kind, status: status as i32, private_data }, newcomer)
}

impl AsFd for Cm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A listener or a connection. Dropping it rejects or disconnects, and discards its events.
pub(super) struct Id {
    id: u32,
    cm_id: CmId,
    cm: Arc<Cm>,
}

impl Id {
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let command = |response| rdma_ucm_bind_ip { response, addr: raw(address), id: self.id };
        // SAFETY: the type is the command's, which has no response.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_BIND_IP, command) }
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the type is the command's, which has no response.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_LISTEN, |_| rdma_ucm_listen { id: self.id, backlog: BACKLOG }) }
    }

    fn query(&self) -> io::Result<rdma_ucm_query_route_resp> {
        let command = |response| rdma_ucm_query { response, id: self.id, option: 0 };
        // SAFETY: the types are the command's.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_QUERY_ROUTE, command) }
    }

    /// Its own address, and the peer's if it has one.
    pub fn ends(&self) -> io::Result<[Option<SocketAddr>; 2]> {
        let route = self.query()?;
        Ok([route.src_addr, route.dst_addr].map(|bytes| Address::new(AddressFormat::SOCKADDR, &bytes).as_socket()))
    }

    pub fn resolve_address(&self, from: IpAddr, to: SocketAddr, timeout_ms: u32) -> io::Result<()> {
        let command =
            rdma_ucm_resolve_ip { src_addr: raw((from, 0).into()), dst_addr: raw(to), id: self.id, timeout_ms };
        // SAFETY: the type is the command's, which has no response.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_RESOLVE_IP, |_| command) }
    }

    /// Before the route is resolved, so that the kernel chooses the service level that goes with it.
    pub fn set_traffic_class(&self, class: u8) -> io::Result<()> {
        let (optval, level, optname) =
            ((&raw const class).expose_provenance() as u64, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS);
        let command = rdma_ucm_set_option { optval, id: self.id, level, optname, optlen: 1 };
        // SAFETY: the type is the command's, which has no response and only reads the value.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_SET_OPTION, |_| command) }
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        let command = rdma_ucm_resolve_route { id: self.id, timeout_ms: ROUTE_MILLISECONDS };
        // SAFETY: the type is the command's, which has no response.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_RESOLVE_ROUTE, |_| command) }
    }

    /// What rdma_cm would give a queue pair on its way to `qp_state`.
    fn attributes(&self, qp_state: u32) -> io::Result<ib_uverbs_qp_attr> {
        let command = |response| rdma_ucm_init_qp_attr { response, id: self.id, qp_state };
        // SAFETY: the types are the command's.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_INIT_QP_ATTR, command) }
    }

    /// The way to the peer, and the code of its MTU.
    pub fn route(&self) -> io::Result<(ibv_ah_attr, u32)> {
        let attr = self.attributes(IBV_QPS_RTR)?;
        let ib_uverbs_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num, .. } = attr.ah_attr;
        let ib_uverbs_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = grh;
        let grh = ibv_global_route { dgid: ibv_gid { raw: dgid }, flow_label, sgid_index, hop_limit, traffic_class };
        Ok((ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }, attr.path_mtu))
    }

    pub fn pkey_index(&self) -> io::Result<u16> {
        Ok(self.attributes(IBV_QPS_INIT)?.pkey_index)
    }

    pub fn connect(&self, setup: &Setup) -> io::Result<()> {
        let command = rdma_ucm_connect { conn_param: parameters(setup), id: self.id, _rest: [0; 3] };
        // SAFETY: the type is the command's, which has no response.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_CONNECT, |_| command) }
    }

    pub fn accept(&self, setup: &Setup) -> io::Result<()> {
        self.answer(parameters(setup))
    }

    /// The caller's answer to an acceptance.
    pub fn establish(&self) -> io::Result<()> {
        self.answer(FromZeros::new_zeroed())
    }

    fn answer(&self, conn_param: rdma_ucm_conn_param) -> io::Result<()> {
        let command = rdma_ucm_accept { uid: self.cm_id.0, conn_param, id: self.id, _rest: [0; 3] };
        // SAFETY: the type is the command's, which has no response.
        unsafe { self.cm.ask(RDMA_USER_CM_CMD_ACCEPT, |_| command) }
    }

    /// If it fails, the drop rejects with no reason.
    pub fn reject(self, reason: &[u8]) {
        let (private_data, private_data_len) = (padded(reason), reason.len() as u8);
        let command = rdma_ucm_reject { id: self.id, private_data_len, _reason: [0; 3], private_data };
        // SAFETY: the type is the command's, which has no response.
        let _: io::Result<()> = unsafe { self.cm.ask(RDMA_USER_CM_CMD_REJECT, |_| command) };
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.cm.process == std::process::id() {
            let command = |response| rdma_ucm_destroy_id { response, id: self.id, reserved: 0 };
            // SAFETY: the response is a count of events.
            let _: io::Result<u32> = unsafe { self.cm.ask(RDMA_USER_CM_CMD_DESTROY_ID, command) };
        }
    }
}

/// The counts that rdma_cm passes on are not used: each side takes its own from the set-up messages.
fn parameters(setup: &Setup) -> rdma_ucm_conn_param {
    rdma_ucm_conn_param {
        private_data: padded(setup.as_bytes()),
        private_data_len: size_of::<Setup>() as u8,
        srq: 1,
        qp_num: setup.qp_num.get(),
        valid: 1,
        ..FromZeros::new_zeroed()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn another_abi_version_is_refused_by_name() {
        assert!(super::check_abi(Some("4\n")).and(super::check_abi(None)).is_ok());
        assert!(super::check_abi(Some("5\n")).unwrap_err().to_string().contains("ABI version 5 is not known"));
    }
}

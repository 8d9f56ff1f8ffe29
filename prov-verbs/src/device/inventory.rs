//! Finding and opening devices, and asking them about their ports.

use std::ffi::CStr;
use std::io;
use std::ptr::null_mut;

use fabric_core::{ErrorKind, Fault, Result};

use super::{Owned, check_permission, succeeded};
use crate::sys::*;
use crate::{Gid, GidKind, Limits, LinkLayer, Mtu, Port, proxy};

/// An open device.
pub(crate) struct Context {
    pub table: &'static VerbsTable,
    pub name: String,
    pub(super) raw: Owned<ibv_context>,
}

impl Context {
    /// Opens each device that is `wanted`, by name.
    pub fn open_each(table: &'static VerbsTable, mut wanted: impl FnMut(&str) -> bool) -> Result<Vec<Result<Self>>> {
        let mut count = 0;
        // SAFETY: it has no precondition.
        let list = unsafe { (table.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            return match io::Error::last_os_error() {
                // The kernel has no RDMA subsystem.
                error if error.raw_os_error() == Some(libc::ENOSYS) => Ok(Vec::new()),
                error => Err(Fault::system("cannot list the RDMA devices", error).into()),
            };
        }
        // SAFETY: the list has `count` devices until it is freed, which those that were opened survive.
        unsafe {
            let devices = std::slice::from_raw_parts(list, count.max(0) as usize);
            let chosen = devices.iter().filter(|&&device| wanted(&device_name(device)));
            let opened = chosen.map(|&device| Self::open(table, device)).collect();
            (table.ibv_free_device_list)(list);
            Ok(opened)
        }
    }

    unsafe fn open(table: &'static VerbsTable, device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the caller vouches for the device.
        let (name, transport) = unsafe { (device_name(device), (*device).transport_type) };
        if transport != IBV_TRANSPORT_IB {
            let fault = Fault::new(ErrorKind::Unsupported, format!("{name} is neither InfiniBand nor RoCE"));
            return Err(fault.into());
        }
        // SAFETY: as above, and the name ends in a zero.
        let opened = unsafe {
            let node = CStr::from_ptr((&raw const (*device).dev_name).cast()).to_string_lossy();
            check_permission(&node)
                .and_then(|()| proxy::open(|| Owned::new(|| (table.ibv_open_device)(device), table.ibv_close_device)))
        };
        match opened {
            Ok(raw) => Ok(Self { table, name, raw }),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let fault = Fault::system(format!("there is no permission to open {name}"), error);
                Err(fault.remedy("give this user read and write access to /dev/infiniband/uverbs*").into())
            }
            Err(error) => Err(Fault::system(format!("cannot open {name}"), error).into()),
        }
    }

    pub fn ports(&self) -> Result<Vec<Port>> {
        // SAFETY: the context is open.
        unsafe { query_ports(self.table, self.raw.as_ptr()) }
    }

    pub fn port(&self, number: u8) -> Result<Port> {
        let missing = || Fault::new(ErrorKind::NoDevice, format!("{} has no port {number}", self.name)).into();
        self.ports()?.into_iter().find(|port| port.number == number).ok_or_else(missing)
    }

    pub(super) fn attributes(&self) -> Result<ibv_device_attr> {
        // SAFETY: the context is open.
        unsafe { query_device(self.table, self.raw.as_ptr()) }
    }

    /// No query tells that, and qedr has none. A failure for any other reason counts as a yes.
    pub fn has_datagrams(&self) -> bool {
        let (table, context) = (self.table, self.raw.as_ptr());
        // SAFETY: the context is open, and each object ends before those that it was made from.
        let attempt = || unsafe {
            let pd = Owned::new(|| (table.ibv_alloc_pd)(context), table.ibv_dealloc_pd).ok()?;
            let cq = Owned::new(|| (table.ibv_create_cq)(context, 2, null_mut(), null_mut(), 0), table.ibv_destroy_cq)
                .ok()?;
            let cap =
                ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
            let (send_cq, recv_cq) = (cq.as_ptr(), cq.as_ptr());
            let mut attr = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_UD, ..Default::default() };
            let pair = Owned::new(|| (table.ibv_create_qp)(pd.as_ptr(), &mut attr), table.ibv_destroy_qp);
            pair.err()?.raw_os_error()
        };
        !matches!(attempt(), Some(libc::EOPNOTSUPP | libc::EINVAL))
    }

    pub(super) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table does not change.
        unsafe { &(*self.raw.as_ptr()).ops }
    }

    /// The library's words for the status of a completion.
    pub fn status_text(&self, status: u32) -> String {
        // SAFETY: it gives a static string for any value.
        unsafe { CStr::from_ptr((self.table.ibv_wc_status_str)(status)) }.to_string_lossy().into_owned()
    }

    /// # Safety
    ///
    /// The context is open.
    pub unsafe fn name_of(context: *mut ibv_context) -> String {
        // SAFETY: an open context keeps its device.
        unsafe { device_name((*context).device) }
    }
}

unsafe fn device_name(device: *mut ibv_device) -> String {
    // SAFETY: the caller vouches for the device, whose name ends in a zero.
    unsafe { CStr::from_ptr((&raw const (*device).name).cast()) }.to_string_lossy().into_owned()
}

/// # Safety
///
/// As for [`query_ports`].
unsafe fn query_device(table: &VerbsTable, context: *mut ibv_context) -> Result<ibv_device_attr> {
    // SAFETY: the caller vouches for the context, and zeros are valid attributes.
    unsafe {
        let mut device = std::mem::zeroed();
        let explain = |error| Fault::system(format!("cannot query the limits of {}", Context::name_of(context)), error);
        succeeded((table.ibv_query_device)(context, &mut device)).map_err(explain)?;
        Ok(device)
    }
}

/// Every port of a device. There is at least one.
///
/// # Safety
///
/// `context` is open, and of the library of `table`.
pub(crate) unsafe fn query_ports(table: &VerbsTable, context: *mut ibv_context) -> Result<Vec<Port>> {
    // SAFETY: the caller vouches for the context.
    let (name, device) = unsafe { (Context::name_of(context), query_device(table, context)?) };
    let failed = |what: &str, error| Fault::system(format!("cannot query {what} of {name}"), error);

    let mut attrs = vec![ibv_port_attr::default(); device.phys_port_cnt.max(1).into()];
    for (attr, number) in attrs.iter_mut().zip(1..=u8::MAX) {
        // SAFETY: as above.
        succeeded(unsafe { (table.ibv_query_port)(context, number, attr) }).map_err(|error| failed("a port", error))?;
    }
    let room = attrs.iter().map(|attr| attr.gid_tbl_len.max(1) as usize).sum();
    let mut gids = vec![ibv_gid_entry::default(); room];
    // SAFETY: as above, and the room is as stated.
    let found =
        unsafe { (table._ibv_query_gid_table)(context, gids.as_mut_ptr(), room, 0, size_of::<ibv_gid_entry>()) };
    let negative = |_| failed("the GID table", io::Error::from_raw_os_error(-found as i32));
    gids.truncate(usize::try_from(found).map_err(negative)?);

    let port = |(attr, number): (&ibv_port_attr, u8)| Port {
        device: name.clone(),
        guid: u64::from_be(device.node_guid),
        limits: limits(&device),
        number,
        state: attr.state,
        link_layer: LinkLayer::from_code(attr.link_layer),
        mtu: Mtu::from_code(attr.active_mtu).unwrap_or(Mtu::MIN),
        lid: attr.lid,
        needs_global_route: attr.link_layer == IBV_LINK_LAYER_ETHERNET || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
        gids: gids.iter().filter(|entry| entry.port_num == u32::from(number)).map(gid).collect(),
        pkeys: attr.pkey_tbl_len,
        max_message: attr.max_msg_sz,
    };
    Ok(attrs.iter().zip(1..=u8::MAX).map(port).collect())
}

fn limits(device: &ibv_device_attr) -> Limits {
    let count = |value: i32| value.max(0) as u32;
    // To rdma_cm, 255 means "the most".
    let depth = |value: i32| value.clamp(0, 254) as u8;
    Limits {
        ports: device.phys_port_cnt,
        queue_len: count(device.max_qp_wr),
        shared_queue_len: if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 },
        completions: count(device.max_cqe),
        segments: count(device.max_sge),
        initiator_depth: depth(device.max_qp_init_rd_atom),
        responder_depth: depth(device.max_qp_rd_atom),
        regions: count(device.max_mr),
        has_global_atomics: device.atomic_cap == IBV_ATOMIC_GLOB,
    }
}

fn gid(entry: &ibv_gid_entry) -> Gid {
    let kind = match entry.gid_type {
        IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        _ => GidKind::InfiniBand,
    };
    Gid { index: entry.gid_index, value: entry.gid.raw.into(), kind }
}

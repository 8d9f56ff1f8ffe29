//! From Rust to C, always at today's size.

use std::ffi::c_int;
use std::ptr::null_mut;

use fabric_core::{Address, DomainAttr, EndpointAttr, FabricAttr, Info, RxAttr, TxAttr};

use super::heap::Heap;
use crate::{fi_domain_attr, fi_ep_attr, fi_fabric_attr, fi_info, fi_rx_attr, fi_tx_attr};

/// A new entry that says what `info` says, or null when memory runs out.
///
/// Each struct, name, address and key is a block of C's heap, because C programs free and replace
/// them one by one. [`free`](super::free) releases them all.
pub fn allocate(info: &Info) -> *mut fi_info {
    let heap = Heap::default();
    let [source, destination] =
        [&info.source, &info.destination].map(|it| it.as_ref().map_or(&[][..], Address::as_bytes));
    let entry = heap.value(fi_info {
        next: null_mut(),
        caps: info.caps.bits(),
        mode: info.mode.bits(),
        addr_format: info.addr_format.0,
        src_addrlen: source.len(),
        dest_addrlen: destination.len(),
        src_addr: heap.bytes(source).cast(),
        dest_addr: heap.bytes(destination).cast(),
        handle: null_mut(),
        tx_attr: heap.value(tx_attr(&info.tx)),
        rx_attr: heap.value(rx_attr(&info.rx)),
        ep_attr: heap.value(ep_attr(&heap, &info.endpoint)),
        domain_attr: heap.value(domain_attr(&heap, &info.domain)),
        fabric_attr: heap.value(fabric_attr(&heap, &info.fabric)),
        nic: null_mut(),
    });
    let entry = heap.finish(entry);
    if let Some(nic) = info.nic.as_deref().filter(|_| !entry.is_null()) {
        // SAFETY: the entry is whole, and nobody else has seen it.
        unsafe {
            (*entry).nic = super::nic::allocate(nic);
            if (*entry).nic.is_null() {
                super::free(entry);
                return null_mut();
            }
        }
    }
    entry
}

/// C reads as many bytes as the size says, so a key that is present decides it.
fn key_size(key: &[u8], stated: usize) -> usize {
    if key.is_empty() { stated } else { key.len() }
}

fn tx_attr(attr: &TxAttr) -> fi_tx_attr {
    fi_tx_attr {
        caps: attr.caps.bits(),
        mode: attr.mode.bits(),
        op_flags: attr.op_flags.bits(),
        msg_order: attr.msg_order.bits(),
        comp_order: attr.comp_order.bits(),
        inject_size: attr.inject_size,
        size: attr.size,
        iov_limit: attr.iov_limit,
        rma_iov_limit: attr.rma_iov_limit,
        tclass: attr.tclass,
    }
}

fn rx_attr(attr: &RxAttr) -> fi_rx_attr {
    fi_rx_attr {
        caps: attr.caps.bits(),
        mode: attr.mode.bits(),
        op_flags: attr.op_flags.bits(),
        msg_order: attr.msg_order.bits(),
        comp_order: attr.comp_order.bits(),
        total_buffered_recv: attr.total_buffered_recv,
        size: attr.size,
        iov_limit: attr.iov_limit,
    }
}

fn ep_attr(heap: &Heap, attr: &EndpointAttr) -> fi_ep_attr {
    fi_ep_attr {
        type_: attr.kind.0,
        protocol: attr.protocol.0,
        protocol_version: attr.protocol_version,
        max_msg_size: attr.max_msg_size,
        msg_prefix_size: attr.msg_prefix_size,
        max_order_raw_size: attr.max_order_raw_size,
        max_order_war_size: attr.max_order_war_size,
        max_order_waw_size: attr.max_order_waw_size,
        mem_tag_format: attr.mem_tag_format,
        tx_ctx_cnt: attr.tx_ctx_cnt,
        rx_ctx_cnt: attr.rx_ctx_cnt,
        auth_key_size: key_size(&attr.auth_key, attr.auth_key_size),
        auth_key: heap.bytes(&attr.auth_key),
        xpu_ctx: null_mut(),
    }
}

fn domain_attr(heap: &Heap, attr: &DomainAttr) -> fi_domain_attr {
    fi_domain_attr {
        domain: null_mut(),
        name: heap.text(attr.name.as_deref()),
        threading: attr.threading.0,
        control_progress: attr.control_progress.0,
        progress: attr.data_progress.0,
        resource_mgmt: attr.resource_mgmt.0,
        av_type: attr.av_type.0,
        mr_mode: attr.mr_mode.bits() as c_int,
        mr_key_size: attr.mr_key_size,
        cq_data_size: attr.cq_data_size,
        cq_cnt: attr.cq_cnt,
        ep_cnt: attr.ep_cnt,
        tx_ctx_cnt: attr.tx_ctx_cnt,
        rx_ctx_cnt: attr.rx_ctx_cnt,
        max_ep_tx_ctx: attr.max_ep_tx_ctx,
        max_ep_rx_ctx: attr.max_ep_rx_ctx,
        max_ep_stx_ctx: attr.max_ep_stx_ctx,
        max_ep_srx_ctx: attr.max_ep_srx_ctx,
        cntr_cnt: attr.cntr_cnt,
        mr_iov_limit: attr.mr_iov_limit,
        caps: attr.caps.bits(),
        mode: attr.mode.bits(),
        auth_key: heap.bytes(&attr.auth_key),
        auth_key_size: key_size(&attr.auth_key, attr.auth_key_size),
        max_err_data: attr.max_err_data,
        mr_cnt: attr.mr_cnt,
        tclass: attr.tclass,
        max_ep_auth_key: attr.max_ep_auth_key,
        max_group_id: attr.max_group_id,
        max_cntr_value: attr.max_cntr_value,
        max_err_cntr_value: attr.max_err_cntr_value,
        max_xpu_ctx_cnt: 0,
    }
}

fn fabric_attr(heap: &Heap, attr: &FabricAttr) -> fi_fabric_attr {
    fi_fabric_attr {
        fabric: null_mut(),
        name: heap.text(attr.name.as_deref()),
        prov_name: heap.text(attr.prov_name.as_deref()),
        prov_version: attr.prov_version.0,
        api_version: attr.api_version.0,
    }
}

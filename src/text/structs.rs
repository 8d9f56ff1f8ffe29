//! C's structs as YAML.

use std::ffi::{c_char, c_uint, c_void};
use std::fmt::{Display, Write};

use fabric_abi::{self as abi, info::read_prefix};
use fabric_core::{
    Access, AddressFormat, AvFlags, AvType, Caps, CounterEvents, EndpointType, FlagSet, Mode, MrMode, OpFlags, Order,
    Printable, Progress, Protocol, QueueFlags, ResourceManagement, Threading, Version, WaitCondition, WaitObject,
};

use super::{code, flags, names};
use crate::address_vector::read_address;

#[derive(Default)]
pub(super) struct Yaml {
    text: String,
    depth: usize,
}

/// Writes fields under their own names, as they display.
macro_rules! plain {
    ($yaml:ident, $from:ident: $($field:ident),*) => {{ $($yaml.line(stringify!($field), $from.$field);)* }};
}

fn list<F: FlagSet>(bits: u64) -> String {
    format!("[ {} ]", flags::<F>(bits))
}

fn pointer<T>(pointer: *const T) -> String {
    if pointer.is_null() { "(nil)".to_owned() } else { format!("{pointer:p}") }
}

fn hex(number: impl Into<u64>) -> String {
    format!("{:#x}", number.into())
}

fn contexts(count: usize) -> String {
    if count == abi::FI_SHARED_CONTEXT { "FI_SHARED_CONTEXT".to_owned() } else { count.to_string() }
}

/// # Safety
///
/// `text` is null or a string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    let text = unsafe { crate::arguments::lossy(text) };
    text.map_or("(null)".to_owned(), |text| Printable(&text).to_string())
}

/// Each unsafe method takes a pointer that is null or valid, with all that it points to.
impl Yaml {
    pub(super) unsafe fn of_struct(data: *const c_void, kind: c_uint) -> Option<String> {
        let mut yaml = Self::default();
        // SAFETY: the caller vouches that the data is of this kind.
        unsafe {
            match kind {
                abi::FI_TYPE_INFO => yaml.info(data.cast()),
                abi::FI_TYPE_TX_ATTR => yaml.transmit(data.cast()),
                abi::FI_TYPE_RX_ATTR => yaml.receive(data.cast()),
                abi::FI_TYPE_EP_ATTR => yaml.endpoint(data.cast()),
                abi::FI_TYPE_DOMAIN_ATTR => yaml.domain(data.cast()),
                abi::FI_TYPE_FABRIC_ATTR => yaml.fabric(data.cast()),
                abi::FI_TYPE_AV_ATTR => yaml.address_vector(data.cast()),
                abi::FI_TYPE_CQ_ATTR => yaml.completion_queue(data.cast()),
                abi::FI_TYPE_CNTR_ATTR => yaml.counter(data.cast()),
                // Programs make these two themselves, so only the fields that every one has are shown. The
                // parts of an info have grown too, but the library allocates those at their full size.
                abi::FI_TYPE_MR_ATTR => {
                    yaml.region(&read_prefix(data.cast(), abi::mr_attr_size(Version::new(1, 10).0)))
                }
                abi::FI_TYPE_CQ_ERR_ENTRY => {
                    yaml.failure(&read_prefix(data.cast(), abi::cq_err_entry_size(Version::new(1, 5).0)))
                }
                abi::FI_TYPE_FID => yaml.object("fid", data.cast()),
                _ => return None,
            }
        }
        Some(yaml.text)
    }

    fn line(&mut self, key: &str, value: impl Display) {
        let _ = writeln!(self.text, "{:indent$}{key}: {value}", "", indent = 4 * self.depth);
    }

    unsafe fn block<T>(&mut self, name: &str, data: *const T, fields: impl FnOnce(&mut Self, &T)) {
        // SAFETY: the caller vouches for it.
        let Some(data) = (unsafe { data.as_ref() }) else { return self.line(name, "(null)") };
        let _ = writeln!(self.text, "{:indent$}{name}:", "", indent = 4 * self.depth);
        self.depth += 1;
        fields(self, data);
        self.depth -= 1;
    }

    unsafe fn object(&mut self, key: &str, object: *const abi::fid) {
        // SAFETY: the caller vouches for it.
        match unsafe { abi::info::nic_text(object) } {
            Some(text) => self.text += &text,
            None => self.line(key, pointer(object)),
        }
    }

    unsafe fn info(&mut self, info: *const abi::fi_info) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_info", info, |yaml, info| {
                yaml.line("caps", list::<Caps>(info.caps));
                yaml.line("mode", list::<Mode>(info.mode));
                yaml.line("addr_format", code::<AddressFormat>(info.addr_format));
                plain!(yaml, info: src_addrlen, dest_addrlen);
                for (key, bytes, len) in
                    [("src_addr", info.src_addr, info.src_addrlen), ("dest_addr", info.dest_addr, info.dest_addrlen)]
                {
                    let address = (!bytes.is_null()).then(|| {
                        // Its family, or a missing zero byte, may claim more than its length.
                        let (mut padded, len) =
                            ([0; fabric_core::Address::MAX_LEN + 1], len.min(fabric_core::Address::MAX_LEN));
                        padded.as_mut_ptr().copy_from_nonoverlapping(bytes.cast::<u8>(), len);
                        read_address(AddressFormat(info.addr_format), padded.as_ptr(), Some(len)).ok()
                    });
                    yaml.line(key, address.flatten().map_or("(null)".to_owned(), |address| address.to_string()));
                }
                yaml.line("handle", pointer(info.handle));
                yaml.transmit(info.tx_attr);
                yaml.receive(info.rx_attr);
                yaml.endpoint(info.ep_attr);
                yaml.domain(info.domain_attr);
                yaml.fabric(info.fabric_attr);
                yaml.object("nic", info.nic.cast());
            });
        }
    }

    fn context(&mut self, [caps, mode, op_flags, msg_order]: [u64; 4]) {
        self.line("caps", list::<Caps>(caps));
        self.line("mode", list::<Mode>(mode));
        self.line("op_flags", list::<OpFlags>(op_flags));
        self.line("msg_order", list::<Order>(msg_order));
    }

    unsafe fn transmit(&mut self, attr: *const abi::fi_tx_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_tx_attr", attr, |yaml, attr| {
                yaml.context([attr.caps, attr.mode, attr.op_flags, attr.msg_order]);
                plain!(yaml, attr: inject_size, size, iov_limit, rma_iov_limit);
                yaml.line("tclass", hex(attr.tclass));
            });
        }
    }

    unsafe fn receive(&mut self, attr: *const abi::fi_rx_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_rx_attr", attr, |yaml, attr| {
                yaml.context([attr.caps, attr.mode, attr.op_flags, attr.msg_order]);
                plain!(yaml, attr: size, iov_limit);
            });
        }
    }

    unsafe fn endpoint(&mut self, attr: *const abi::fi_ep_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_ep_attr", attr, |yaml, attr| {
                yaml.line("type", code::<EndpointType>(attr.type_));
                yaml.line("protocol", code::<Protocol>(attr.protocol));
                plain!(yaml, attr: protocol_version, max_msg_size, msg_prefix_size);
                plain!(yaml, attr: max_order_raw_size, max_order_war_size, max_order_waw_size);
                yaml.line("mem_tag_format", format!("{:#018x}", attr.mem_tag_format));
                yaml.line("tx_ctx_cnt", contexts(attr.tx_ctx_cnt));
                yaml.line("rx_ctx_cnt", contexts(attr.rx_ctx_cnt));
                plain!(yaml, attr: auth_key_size);
            });
        }
    }

    unsafe fn domain(&mut self, attr: *const abi::fi_domain_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_domain_attr", attr, |yaml, attr| {
                yaml.line("domain", pointer(attr.domain));
                yaml.line("name", string(attr.name));
                yaml.line("threading", code::<Threading>(attr.threading));
                yaml.line("progress", code::<Progress>(attr.progress));
                yaml.line("resource_mgmt", code::<ResourceManagement>(attr.resource_mgmt));
                yaml.line("av_type", code::<AvType>(attr.av_type));
                yaml.line("mr_mode", list::<MrMode>(attr.mr_mode as u32 as u64));
                plain!(yaml, attr: mr_key_size, cq_data_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx);
                plain!(yaml, attr: max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt, mr_iov_limit);
                yaml.line("caps", list::<Caps>(attr.caps));
                yaml.line("mode", list::<Mode>(attr.mode));
                plain!(yaml, attr: auth_key_size, max_err_data, mr_cnt);
                yaml.line("tclass", hex(attr.tclass));
                plain!(yaml, attr: max_ep_auth_key, max_group_id, max_cntr_value, max_err_cntr_value);
            });
        }
    }

    unsafe fn fabric(&mut self, attr: *const abi::fi_fabric_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_fabric_attr", attr, |yaml, attr| {
                yaml.line("name", string(attr.name));
                yaml.line("prov_name", string(attr.prov_name));
                yaml.line("prov_version", Version(attr.prov_version));
                yaml.line("api_version", Version(attr.api_version));
            });
        }
    }

    unsafe fn address_vector(&mut self, attr: *const abi::fi_av_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_av_attr", attr, |yaml, attr| {
                yaml.line("type", code::<AvType>(attr.type_));
                plain!(yaml, attr: count, ep_per_node);
                yaml.line("name", string(attr.name));
                yaml.line("flags", list::<AvFlags>(attr.flags));
            });
        }
    }

    unsafe fn completion_queue(&mut self, attr: *const abi::fi_cq_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_cq_attr", attr, |yaml, attr| {
                plain!(yaml, attr: size);
                yaml.line("flags", list::<QueueFlags>(attr.flags));
                yaml.line("format", names::cq_format_name(attr.format));
                yaml.line("wait_obj", code::<WaitObject>(attr.wait_obj));
                plain!(yaml, attr: signaling_vector);
                yaml.line("wait_cond", code::<WaitCondition>(attr.wait_cond));
            });
        }
    }

    unsafe fn counter(&mut self, attr: *const abi::fi_cntr_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_cntr_attr", attr, |yaml, attr| {
                yaml.line("events", code::<CounterEvents>(attr.events));
                yaml.line("wait_obj", code::<WaitObject>(attr.wait_obj));
                yaml.line("flags", hex(attr.flags));
            });
        }
    }

    unsafe fn region(&mut self, attr: *const abi::fi_mr_attr) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_mr_attr", attr, |yaml, attr| {
                yaml.line("mr_iov", pointer(attr.mr_iov));
                plain!(yaml, attr: iov_count);
                yaml.line("access", list::<Access>(attr.access));
                yaml.line("offset", hex(attr.offset));
                yaml.line("requested_key", hex(attr.requested_key));
                yaml.line("context", pointer(attr.context));
                plain!(yaml, attr: auth_key_size);
                yaml.line("iface", names::hmem_name(attr.iface));
            });
        }
    }

    unsafe fn failure(&mut self, entry: *const abi::fi_cq_err_entry) {
        // SAFETY: the caller vouches for it.
        unsafe {
            self.block("fi_cq_err_entry", entry, |yaml, entry| {
                yaml.line("op_context", pointer(entry.op_context));
                yaml.line("flags", hex(entry.flags));
                plain!(yaml, entry: len);
                yaml.line("buf", pointer(entry.buf));
                plain!(yaml, entry: data);
                yaml.line("tag", hex(entry.tag));
                plain!(yaml, entry: olen, err, prov_errno);
                yaml.line("err_data", pointer(entry.err_data));
                plain!(yaml, entry: err_data_size);
            });
        }
    }
}

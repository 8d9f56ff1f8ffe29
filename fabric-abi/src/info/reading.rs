//! From C to Rust, touching only the bytes that the caller's ABI has.

use std::ffi::c_char;
use std::mem::offset_of;

use fabric_core::{
    Address, Code, DomainAttr, EndpointAttr, ErrorKind, FabricAttr, Fault, Faults, FlagSet, Info, Result, RxAttr,
    TxAttr, Version,
};

use crate::{Abi, fi_domain_attr, fi_ep_attr, fi_fabric_attr, fi_info, fi_rx_attr, fi_tx_attr};

/// The most bytes in the name of a domain, a fabric or a provider.
pub const MAX_NAME_LEN: usize = 4096;

/// The most bytes in an authorization key.
pub const MAX_AUTH_KEY_LEN: usize = 4096;

/// Today's struct from the first `size` bytes of an older one. The rest is zero, as is all of it
/// when `old` is null.
///
/// # Safety
///
/// `old` is null or can be read for `size` bytes, which end where a field of `T` ends.
pub unsafe fn read_prefix<T: Copy + Default>(old: *const T, size: usize) -> T {
    let mut whole = T::default();
    if !old.is_null() {
        let size = size.min(size_of::<T>());
        // SAFETY: the caller vouches for `old`, and `whole` is a separate, whole `T`.
        unsafe { (&raw mut whole).cast::<u8>().copy_from_nonoverlapping(old.cast(), size) };
    }
    whole
}

/// ABI 1.0 had padding, of any value, where `api_version` now is.
pub(super) fn fabric_attr_size(abi: Abi) -> usize {
    if abi == Abi::V1_0 { offset_of!(fi_fabric_attr, api_version) } else { size_of::<fi_fabric_attr>() }
}

/// The UTF-8 text of at most [`MAX_NAME_LEN`] bytes at `name`. A refusal calls it `field`.
///
/// # Safety
///
/// `name` is null or ends in a zero byte.
pub unsafe fn read_name(field: &str, name: *const c_char) -> Result<Option<String>> {
    if name.is_null() {
        return Ok(None);
    }
    // SAFETY: `strnlen` stops at the zero byte, and the slice ends before it.
    let bytes = unsafe { std::slice::from_raw_parts(name.cast(), libc::strnlen(name, MAX_NAME_LEN + 1)) };
    let refuse = |shown: &[u8], reason| {
        let shown = format!("\"{}\"", shown.escape_ascii());
        Fault::value(ErrorKind::Invalid, field, shown, reason)
            .accepted(format!("UTF-8 text of at most {MAX_NAME_LEN} bytes"))
    };
    if bytes.len() > MAX_NAME_LEN {
        return Err(refuse(&bytes[..32], "(and so on) is too long").into());
    }
    Ok(Some(str::from_utf8(bytes).map_err(|_| refuse(bytes, "is not UTF-8"))?.to_owned()))
}

/// A null pointer means no bytes, whatever the length: that may be a request or `FI_AV_AUTH_KEY`.
///
/// # Safety
///
/// `start` is null or can be read for `len` bytes.
unsafe fn read_bytes(len_field: &str, start: *const u8, len: usize, limit: usize) -> Result<Vec<u8>> {
    if start.is_null() {
        return Ok(Vec::new());
    }
    match Fault::above_limit(ErrorKind::Invalid, len_field, len, limit) {
        Some(fault) => Err(fault.into()),
        // SAFETY: the caller vouches for the bytes.
        None => Ok(unsafe { std::slice::from_raw_parts(start, len) }.to_vec()),
    }
}

/// Reads one entry, without `next`, `handle`, `nic` and the pointers to an open domain or fabric.
///
/// A null attribute pointer reads as zeros. The error lists every name, address and key that is
/// beyond [`MAX_NAME_LEN`], [`Address::MAX_LEN`] or [`MAX_AUTH_KEY_LEN`].
///
/// # Safety
///
/// `info` is null, which reads as zeros, or [valid](super) for `abi`.
pub unsafe fn read(info: *const fi_info, abi: Abi) -> Result<Info> {
    let mut faults = Faults::new();
    // SAFETY: a valid `fi_info` has what each of these readers asks of its part.
    let info = unsafe {
        let c = read_prefix(info, abi.info);
        let addr_format = Code::from_raw(c.addr_format);
        let mut address = |len_field, start, len| {
            let bytes = faults.absorb(read_bytes(len_field, start, len, Address::MAX_LEN))?;
            (!bytes.is_empty()).then(|| Address::new(addr_format, &bytes))
        };
        Info {
            caps: FlagSet::from_raw(c.caps),
            mode: FlagSet::from_raw(c.mode),
            addr_format,
            source: address("src_addrlen", c.src_addr.cast(), c.src_addrlen),
            destination: address("dest_addrlen", c.dest_addr.cast(), c.dest_addrlen),
            tx: read_tx_attr(c.tx_attr, abi),
            rx: read_rx_attr(c.rx_attr),
            endpoint: faults.absorb(read_ep_attr(c.ep_attr, abi)).unwrap_or_default(),
            domain: faults.absorb(read_domain_attr(c.domain_attr, abi)).unwrap_or_default(),
            fabric: faults.absorb(read_fabric_attr(c.fabric_attr, abi)).unwrap_or_default(),
            nic: None,
            protection: Default::default(),
            rails: None,
            _non_exhaustive: Default::default(),
        }
    };
    faults.into_result().map(|()| info)
}

/// Reads the attributes of a transmit context.
///
/// # Safety
///
/// `attr` is null, which reads as zeros, or [valid](super) for `abi`.
pub unsafe fn read_tx_attr(attr: *const fi_tx_attr, abi: Abi) -> TxAttr {
    // SAFETY: the caller vouches for this many bytes.
    let c = unsafe { read_prefix(attr, abi.tx_attr) };
    TxAttr {
        caps: FlagSet::from_raw(c.caps),
        mode: FlagSet::from_raw(c.mode),
        op_flags: FlagSet::from_raw(c.op_flags),
        msg_order: FlagSet::from_raw(c.msg_order),
        comp_order: FlagSet::from_raw(c.comp_order),
        inject_size: c.inject_size,
        size: c.size,
        iov_limit: c.iov_limit,
        rma_iov_limit: c.rma_iov_limit,
        tclass: c.tclass,
        _non_exhaustive: Default::default(),
    }
}

/// Reads the attributes of a receive context, which are the same in every ABI.
///
/// # Safety
///
/// `attr` is null, which reads as zeros, or can be read.
pub unsafe fn read_rx_attr(attr: *const fi_rx_attr) -> RxAttr {
    // SAFETY: the caller vouches for the whole struct.
    let c = unsafe { read_prefix(attr, size_of::<fi_rx_attr>()) };
    RxAttr {
        caps: FlagSet::from_raw(c.caps),
        mode: FlagSet::from_raw(c.mode),
        op_flags: FlagSet::from_raw(c.op_flags),
        msg_order: FlagSet::from_raw(c.msg_order),
        comp_order: FlagSet::from_raw(c.comp_order),
        total_buffered_recv: c.total_buffered_recv,
        size: c.size,
        iov_limit: c.iov_limit,
        _non_exhaustive: Default::default(),
    }
}

/// Reads the attributes of an endpoint.
///
/// # Safety
///
/// `attr` is null, which reads as zeros, or [valid](super) for `abi`.
pub unsafe fn read_ep_attr(attr: *const fi_ep_attr, abi: Abi) -> Result<EndpointAttr> {
    // SAFETY: the caller vouches for this many bytes, and for the key.
    let (c, auth_key) = unsafe {
        let c = read_prefix(attr, abi.ep_attr);
        (c, read_bytes("ep_attr.auth_key_size", c.auth_key, c.auth_key_size, MAX_AUTH_KEY_LEN)?)
    };
    Ok(EndpointAttr {
        kind: Code::from_raw(c.type_),
        protocol: Code::from_raw(c.protocol),
        protocol_version: c.protocol_version,
        max_msg_size: c.max_msg_size,
        msg_prefix_size: c.msg_prefix_size,
        max_order_raw_size: c.max_order_raw_size,
        max_order_war_size: c.max_order_war_size,
        max_order_waw_size: c.max_order_waw_size,
        mem_tag_format: c.mem_tag_format,
        tx_ctx_cnt: c.tx_ctx_cnt,
        rx_ctx_cnt: c.rx_ctx_cnt,
        auth_key_size: c.auth_key_size,
        auth_key,
        _non_exhaustive: Default::default(),
    })
}

/// Reads the attributes of a domain, without the pointer to an open one.
///
/// # Safety
///
/// `attr` is null, which reads as zeros, or [valid](super) for `abi`.
pub unsafe fn read_domain_attr(attr: *const fi_domain_attr, abi: Abi) -> Result<DomainAttr> {
    let mut faults = Faults::new();
    // SAFETY: the caller vouches for this many bytes, and for the name and the key.
    let (c, name, auth_key) = unsafe {
        let c = read_prefix(attr, abi.domain_attr);
        let name = read_name("domain_attr.name", c.name);
        let key = read_bytes("domain_attr.auth_key_size", c.auth_key, c.auth_key_size, MAX_AUTH_KEY_LEN);
        (c, faults.absorb(name), faults.absorb(key))
    };
    faults.into_result()?;
    Ok(DomainAttr {
        name: name.flatten(),
        threading: Code::from_raw(c.threading),
        control_progress: Code::from_raw(c.control_progress),
        data_progress: Code::from_raw(c.progress),
        resource_mgmt: Code::from_raw(c.resource_mgmt),
        av_type: Code::from_raw(c.av_type),
        mr_mode: FlagSet::from_raw(c.mr_mode.cast_unsigned().into()),
        mr_key_size: c.mr_key_size,
        cq_data_size: c.cq_data_size,
        cq_cnt: c.cq_cnt,
        ep_cnt: c.ep_cnt,
        tx_ctx_cnt: c.tx_ctx_cnt,
        rx_ctx_cnt: c.rx_ctx_cnt,
        max_ep_tx_ctx: c.max_ep_tx_ctx,
        max_ep_rx_ctx: c.max_ep_rx_ctx,
        max_ep_stx_ctx: c.max_ep_stx_ctx,
        max_ep_srx_ctx: c.max_ep_srx_ctx,
        cntr_cnt: c.cntr_cnt,
        mr_iov_limit: c.mr_iov_limit,
        caps: FlagSet::from_raw(c.caps),
        mode: FlagSet::from_raw(c.mode),
        auth_key: auth_key.unwrap_or_default(),
        auth_key_size: c.auth_key_size,
        max_err_data: c.max_err_data,
        mr_cnt: c.mr_cnt,
        tclass: c.tclass,
        max_ep_auth_key: c.max_ep_auth_key,
        max_group_id: c.max_group_id,
        max_cntr_value: c.max_cntr_value,
        max_err_cntr_value: c.max_err_cntr_value,
        _non_exhaustive: Default::default(),
    })
}

/// Reads the attributes of a fabric, without the pointer to an open one.
///
/// # Safety
///
/// `attr` is null, which reads as zeros, or [valid](super) for `abi`.
pub unsafe fn read_fabric_attr(attr: *const fi_fabric_attr, abi: Abi) -> Result<FabricAttr> {
    let mut faults = Faults::new();
    // SAFETY: the caller vouches for this many bytes, and for both names.
    let attr = unsafe {
        let c = read_prefix(attr, fabric_attr_size(abi));
        FabricAttr {
            name: faults.absorb(read_name("fabric_attr.name", c.name)).flatten(),
            prov_name: faults.absorb(read_name("fabric_attr.prov_name", c.prov_name)).flatten(),
            prov_version: Version(c.prov_version),
            api_version: Version(c.api_version),
            _non_exhaustive: Default::default(),
        }
    };
    faults.into_result().map(|()| attr)
}

//! `fi_info` and everything that hangs from it.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::{fid, fid_domain, fid_fabric, fid_xpu_ctx};

c_items! {
    /// A value of `fi_bus_attr::bus_type`.
    const c_uint {
        FI_BUS_UNKNOWN = 0,
        FI_BUS_PCI = 1,
    }

    /// A value of `fi_link_attr::state`.
    const c_uint {
        FI_LINK_UNKNOWN = 0,
        FI_LINK_DOWN = 1,
        FI_LINK_UP = 2,
    }

    /// The context count that asks for a shared context.
    const usize {
        FI_SHARED_CONTEXT = usize::MAX,
    }

    /// The customary size of a buffer for an address.
    const usize {
        FI_NAME_MAX = 64,
    }

    /// One way to use a provider, in a linked list: `fi_getinfo(3)`.
    struct fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: *mut c_void,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: *mut fid_nic,
    }

    /// Attributes of a transmit context: `fi_endpoint(3)`.
    struct fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }

    /// Attributes of a receive context: `fi_endpoint(3)`.
    struct fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }

    /// Attributes of an endpoint: `fi_endpoint(3)`.
    struct fi_ep_attr {
        type_: c_uint,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: *mut u8,
        xpu_ctx: *mut fid_xpu_ctx,
    }

    /// Attributes of a domain: `fi_domain(3)`. `progress` is also `data_progress`.
    struct fi_domain_attr {
        domain: *mut fid_domain,
        name: *mut c_char,
        threading: c_uint,
        control_progress: c_uint,
        progress: c_uint,
        resource_mgmt: c_uint,
        av_type: c_uint,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: *mut u8,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
        tclass: u32,
        max_ep_auth_key: usize,
        max_group_id: u32,
        max_cntr_value: u64,
        max_err_cntr_value: u64,
        max_xpu_ctx_cnt: usize,
    }

    /// Attributes of a fabric: `fi_fabric(3)`.
    struct fi_fabric_attr {
        fabric: *mut fid_fabric,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: u32,
        api_version: u32,
    }

    /// A network adapter: `fi_nic(3)`.
    struct fid_nic {
        fid: fid,
        device_attr: *mut fi_device_attr,
        bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr,
        prov_attr: *mut c_void,
    }

    /// An adapter's make and model: `fi_nic(3)`.
    struct fi_device_attr {
        name: *mut c_char,
        device_id: *mut c_char,
        device_version: *mut c_char,
        vendor_id: *mut c_char,
        driver: *mut c_char,
        firmware: *mut c_char,
    }

    /// Where an adapter is plugged in: `fi_nic(3)`.
    struct fi_bus_attr {
        bus_type: c_uint,
        attr: fi_pci_attr,
    }

    /// A PCI address: `fi_nic(3)`.
    struct fi_pci_attr {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }

    /// An adapter's link: `fi_nic(3)`.
    struct fi_link_attr {
        address: *mut c_char,
        mtu: usize,
        speed: usize,
        state: c_uint,
        network_type: *mut c_char,
    }
}

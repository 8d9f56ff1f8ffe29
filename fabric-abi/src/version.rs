//! How much of each struct a program built against an older libfabric has.
//!
//! Structs only ever grow at the end, so an old struct is a prefix of today's.

use std::mem::offset_of;

use crate::{fi_cq_err_entry, fi_domain_attr, fi_ep_attr, fi_info, fi_mr_attr, fi_tx_attr};

/// The sizes in bytes of `fi_info` and its attributes under one `FABRIC_x.y` symbol version.
///
/// `fi_rx_attr` and `fi_fabric_attr` have one size in all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abi {
    /// Of `fi_info`.
    pub info: usize,
    /// Of `fi_tx_attr`.
    pub tx_attr: usize,
    /// Of `fi_ep_attr`.
    pub ep_attr: usize,
    /// Of `fi_domain_attr`.
    pub domain_attr: usize,
}

impl Abi {
    /// libfabric 1.0 to 1.4.
    pub const V1_0: Self = Self {
        ep_attr: offset_of!(fi_ep_attr, auth_key_size),
        domain_attr: offset_of!(fi_domain_attr, cntr_cnt),
        ..Self::V1_1
    };
    /// libfabric 1.5 and 1.6.
    pub const V1_1: Self = Self { info: offset_of!(fi_info, nic), ..Self::V1_2 };
    /// libfabric 1.7 and 1.8.
    pub const V1_2: Self =
        Self { tx_attr: offset_of!(fi_tx_attr, tclass), domain_attr: offset_of!(fi_domain_attr, tclass), ..Self::V1_3 };
    /// libfabric 1.9 to 1.19.
    pub const V1_3: Self = Self { domain_attr: offset_of!(fi_domain_attr, max_ep_auth_key), ..Self::V1_7 };
    /// libfabric 1.20 to 1.22.
    pub const V1_7: Self = Self { domain_attr: offset_of!(fi_domain_attr, max_group_id), ..Self::V1_8 };
    /// libfabric 2.0 to 2.4.
    pub const V1_8: Self = Self { domain_attr: offset_of!(fi_domain_attr, max_cntr_value), ..Self::V1_9 };
    /// libfabric 2.5 and 2.6.
    pub const V1_9: Self = Self {
        ep_attr: offset_of!(fi_ep_attr, xpu_ctx),
        domain_attr: offset_of!(fi_domain_attr, max_xpu_ctx_cnt),
        ..Self::V1_10
    };
    /// libfabric's main branch after 2.6: the structs as this crate declares them.
    pub const V1_10: Self = Self {
        info: size_of::<fi_info>(),
        tx_attr: size_of::<fi_tx_attr>(),
        ep_attr: size_of::<fi_ep_attr>(),
        domain_attr: size_of::<fi_domain_attr>(),
    };

    /// The ABI of the symbol version `FABRIC_1.minor`.
    pub const fn of_symbol_version(minor: u8) -> Self {
        match minor {
            0 => Self::V1_0,
            1 => Self::V1_1,
            2 => Self::V1_2,
            3..=6 => Self::V1_3,
            7 => Self::V1_7,
            8 => Self::V1_8,
            9 => Self::V1_9,
            _ => Self::V1_10,
        }
    }

    /// The ABI of the libfabric whose `fi_version` returns `version`.
    pub const fn of_release(version: u32) -> Self {
        match major_minor(version) {
            (0, _) | (1, ..5) => Self::V1_0,
            (1, ..7) => Self::V1_1,
            (1, ..9) => Self::V1_2,
            (1, ..20) => Self::V1_3,
            (1, _) => Self::V1_7,
            (2, ..5) => Self::V1_8,
            _ => Self::V1_9,
        }
    }
}

const fn major_minor(api_version: u32) -> (u32, u32) {
    (api_version >> 16, api_version & 0xffff)
}

/// How many bytes of `fi_cq_err_entry` a caller that requested `api_version` is sure to have.
pub const fn cq_err_entry_size(api_version: u32) -> usize {
    match major_minor(api_version) {
        (0, _) | (1, ..5) => offset_of!(fi_cq_err_entry, err_data_size),
        (1, ..20) => offset_of!(fi_cq_err_entry, src_addr),
        _ => size_of::<fi_cq_err_entry>(),
    }
}

/// How many bytes of `fi_eq_err_entry` a caller that requested `api_version` is sure to have.
pub const fn eq_err_entry_size(api_version: u32) -> usize {
    match major_minor(api_version) {
        (0, _) | (1, ..5) => offset_of!(crate::fi_eq_err_entry, err_data_size),
        _ => size_of::<crate::fi_eq_err_entry>(),
    }
}

/// How many bytes of `fi_mr_attr` a caller that requested `api_version` is sure to have.
pub const fn mr_attr_size(api_version: u32) -> usize {
    match major_minor(api_version) {
        (0, _) | (1, ..5) => offset_of!(fi_mr_attr, auth_key_size),
        (1, ..10) => offset_of!(fi_mr_attr, iface),
        (1, ..19) => offset_of!(fi_mr_attr, hmem_data),
        (1, ..22) => offset_of!(fi_mr_attr, page_size),
        (1, _) => offset_of!(fi_mr_attr, base_mr),
        _ => size_of::<fi_mr_attr>(),
    }
}

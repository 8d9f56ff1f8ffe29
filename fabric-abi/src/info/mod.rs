//! Conversions between C's `fi_info` and [`Info`](fabric_core::Info).
//!
//! An `fi_info` is *valid* for an [`Abi`](crate::Abi) when it and each attribute struct that it
//! points to has at least that ABI's size, each name is null or ends in a zero byte, each address
//! and key is null or as long as its length field says, and `nic` is null or an open object.

mod heap;
mod hints;
mod nic;
mod reading;
mod writing;

pub use heap::{allocate_empty, duplicate, free};
pub use hints::Hints;
pub use nic::nic_text;
pub use reading::{
    MAX_AUTH_KEY_LEN, MAX_NAME_LEN, read, read_domain_attr, read_ep_attr, read_fabric_attr, read_name, read_prefix,
    read_rx_attr, read_tx_attr,
};
pub use writing::allocate;

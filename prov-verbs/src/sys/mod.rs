//! The C interface of libibverbs and librdmacm, under its C names, and the loading of both.
//!
//! `tests/headers.rs` holds every layout, constant and signature to the real headers.
#![allow(non_camel_case_types, missing_docs, reason = "rdma-core's manual pages document these names")]

mod attributes;
mod constants;
mod functions;
mod load;
mod objects;
mod work;

pub use attributes::*;
pub use constants::*;
pub use functions::{CmTable, VerbsTable, sockaddr};
pub use objects::*;
pub use work::*;

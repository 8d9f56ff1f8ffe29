//! The C interface of libibverbs and of the kernel's rdma_cm, under their C names, and the loading of the former.
//!
//! `tests/headers.rs` holds every layout, constant and signature to the real headers.
#![allow(non_camel_case_types, missing_docs, reason = "rdma-core's manual pages document these names")]

mod attributes;
mod cm;
mod constants;
mod functions;
mod load;
mod objects;
mod work;

pub use attributes::*;
pub use cm::*;
pub use constants::*;
pub use functions::VerbsTable;
pub use objects::*;
pub use work::*;

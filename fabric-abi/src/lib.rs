//! libfabric's C ABI as `repr(C)` types, under their C names: that of 2.6, and what `FABRIC_1.10` appends to it.
//!
//! Every struct is `Copy`, and its `Default` is all zeros. A C enum is a `c_uint`, a field named
//! `type` is `type_`, and a union whose members fit one scalar is that scalar. The fields mean what
//! the manual page named on each struct says.
//!
//! The constants here are those that exist only at the C boundary. Flags, error numbers and the
//! other enums are in `fabric-core`.

#![allow(non_camel_case_types)]

#[macro_use]
#[doc(hidden)]
pub mod declare;

mod address_vector;
mod atomic;
mod attributes;
mod collective;
mod domain;
mod endpoint;
pub mod info;
mod logging;
mod memory;
mod message;
mod object;
mod queue;
mod rma;
mod trigger;
mod version;
mod xpu;

pub use address_vector::*;
pub use atomic::*;
pub use attributes::*;
pub use collective::*;
pub use domain::*;
pub use endpoint::*;
pub use libc::iovec;
pub use logging::*;
pub use memory::*;
pub use message::*;
pub use object::*;
pub use queue::*;
pub use rma::*;
pub use trigger::*;
pub use version::*;
pub use xpu::*;

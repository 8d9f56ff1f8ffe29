//! libfabric, written anew in Rust.

mod providers;

pub use providers::{register, registry};

//! `libfabric.so.1`: libfabric's C API over rfabric. It translates calls and does nothing else.
//!
//! Every function here that C can call has the contract of its manual page: each pointer is valid
//! for what the page says, or null. A null that the page does not allow is refused by name.

#[macro_use]
mod boundary;
#[macro_use]
mod cancellation;

mod address_vector;
mod arguments;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
mod event_queue;
mod explanations;
mod exports;
mod fabric;
mod gni;
mod handle;
mod listener;
mod providers;
mod region;
mod sets;
mod stack;
mod text;
mod thread_texts;
mod upstream;

#[global_allocator]
static ALLOCATOR: fabric_core::Reserve = fabric_core::Reserve;

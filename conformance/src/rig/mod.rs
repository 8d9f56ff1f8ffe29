//! What cases work with. Every helper panics when the provider does not do as asked.

mod connection;
mod memory;
mod op;
mod side;
mod target;

pub(crate) use memory::{Memory, UNTOUCHED, pattern};
pub(crate) use side::{Side, optional};
pub(crate) use target::Target;

/// Unwraps the result of a call that the manual says must succeed.
pub(crate) trait Must<T> {
    fn must(self) -> T;
}

impl<T> Must<T> for fabric_core::Result<T> {
    #[track_caller]
    fn must(self) -> T {
        match self {
            Ok(value) => value,
            Err(error) => panic!("{error}"),
        }
    }
}

/// The error of a call that the manual says must fail.
#[track_caller]
pub(crate) fn refusal<T>(result: fabric_core::Result<T>) -> fabric_core::Error {
    match result {
        Ok(_) => panic!("the call was accepted"),
        Err(error) => error,
    }
}

//! The simulated device: what Cray's uGNI library and an Aries NIC do, with their sizes, limits and
//! return codes. It knows nothing of libfabric's objects or of the engine.
//!
//! - A [`Node`] has budgets that its processes share.
//! - A [`Registration`] pins pages, and the device reaches them only through its [`MemoryHandle`].
//! - A [`Nic`] connects to others, sends short messages into mailboxes, and posts transactions.
//!   A thread of its own answers the peers' transactions, so the target need not call anything.

mod amo;
mod channel;
mod connections;
mod dma;
mod faults;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod greeting;
mod mailbox;
mod memory;
mod nic;
mod node;
mod packet;
mod post;
mod process;
mod queue;
mod responder;
mod socket;
mod target;
mod timing;

use std::fmt;

pub use amo::{Amo, AmoCommand};
use fabric_core::{ErrorKind, Fault};
pub use faults::{FaultPlan, Injector};
pub use greeting::Objection;
pub use mailbox::{MAX_CREDITS, MAX_SMSG_LEN, MailboxShape};
pub use memory::{MemoryHandle, PAGE_LEN, Registration, Rights, atomic_unit, unpinned_registrations};
pub use nic::{Connection, Credentials, Name, News, Nic, NicAttr};
pub use node::{Claim, Limits, Node, Resource, Scope, Shortage};
pub use post::{GET_ALIGNMENT, Local, Path, Post, Transfer};
pub use process::{close_if_idle, is_open};
pub use timing::Timing;

macro_rules! returns {
    ($($variant:ident = $code:literal, $name:literal, $kind:ident;)*) => {
        /// What uGNI returns instead of `GNI_RC_SUCCESS`: `gni_return_t`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Return {
            $(#[doc = concat!("`GNI_RC_", $name, "`.")] $variant = $code,)*
        }

        impl Return {
            /// The return of a code, unless that is success or unknown.
            pub fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }

            /// What libfabric's gni provider makes of it.
            pub fn kind(self) -> ErrorKind {
                match self { $(Self::$variant => ErrorKind::$kind,)* }
            }
        }

        impl fmt::Display for Return {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => concat!("GNI_RC_", $name),)* })
            }
        }
    };
}

returns! {
    NotDone = 1, "NOT_DONE", Again;
    InvalidParam = 2, "INVALID_PARAM", Invalid;
    ErrorResource = 3, "ERROR_RESOURCE", Busy;
    Timeout = 4, "TIMEOUT", TimedOut;
    PermissionError = 5, "PERMISSION_ERROR", AccessDenied;
    DescriptorError = 6, "DESCRIPTOR_ERROR", Other;
    AlignmentError = 7, "ALIGNMENT_ERROR", Invalid;
    InvalidState = 8, "INVALID_STATE", BadState;
    NoMatch = 9, "NO_MATCH", Invalid;
    SizeError = 10, "SIZE_ERROR", TooSmall;
    TransactionError = 11, "TRANSACTION_ERROR", Canceled;
    IllegalOp = 12, "ILLEGAL_OP", Unsupported;
    ErrorNoMem = 13, "ERROR_NOMEM", NoMemory;
}

impl Return {
    /// A fault that `reason` describes, with this as its cause.
    pub fn because(self, reason: impl fmt::Display) -> Fault {
        Fault::new(self.kind(), reason).cause(format_args!("the simulated device returned {self}"))
    }
}

/// Why the device would not set something up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A budget is spent: [`Return::ErrorResource`].
    Short(Shortage),
    /// The [`FaultPlan`] said so. It too reads as [`Return::ErrorResource`].
    Injected {
        /// The plan's seed.
        seed: u64,
    },
    /// A bad argument, or the host refused.
    Other(Box<Fault>),
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Other(Box::new(fault))
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Short(shortage) => shortage.into(),
            Refusal::Injected { seed } => {
                Return::ErrorResource.because(format_args!("a registration was refused by injection, with seed {seed}"))
            }
            Refusal::Other(fault) => *fault,
        }
    }
}

//! Whom an endpoint admits, and whether it encrypts.

use crate::settings::{Kind, Setting};
use crate::{ErrorKind, Fault, Result};

pub(crate) static PUBLIC: Setting = Setting::new(
    "FI_RFABRIC_PUBLIC",
    Kind::Boolean,
    "Let anyone who can reach an endpoint's port use it, unless it has an auth_key or FI_RFABRIC_KEY is set (default: no).",
);

pub(crate) static ENCRYPT: Setting = Setting::new(
    "FI_RFABRIC_ENCRYPT",
    Kind::Boolean,
    "Encrypt and authenticate all that leaves the host, and refuse peers that do not (default: no).",
);

/// Whom an endpoint admits, and whether it encrypts. C has only the environment variables for these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Protection {
    /// It admits anyone, as with `FI_RFABRIC_PUBLIC`.
    pub is_public: bool,
    /// It encrypts, as with `FI_RFABRIC_ENCRYPT`.
    pub encrypts: bool,
}

impl Protection {
    /// Adds what the environment variables ask for.
    pub fn with_settings(self) -> Result<Self> {
        let [is_public, encrypts] = [PUBLIC.boolean()?, ENCRYPT.boolean()?].map(Option::unwrap_or_default);
        if (self.is_public || is_public) && (self.encrypts || encrypts) {
            let reason = format!("{} cannot tell a peer from an impostor under {}", ENCRYPT.name, PUBLIC.name);
            let fault = Fault::new(ErrorKind::Invalid, reason).remedy("ask for only one of the two");
            return Err(fault.into());
        }
        Ok(Self { is_public: self.is_public || is_public, encrypts: self.encrypts || encrypts })
    }

    /// The refusal of something that would leave the host as it is.
    #[doc(hidden)]
    pub fn cannot_encrypt(kind: ErrorKind, what: &str) -> Fault {
        Fault::new(kind, format!("{} is asked for, and {what} cannot be encrypted", ENCRYPT.name))
            .remedy("use a reliable endpoint of auto, tcp or shm")
    }
}

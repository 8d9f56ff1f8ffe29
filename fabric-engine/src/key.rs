//! The secret that an endpoint shares with the only peers that may reach it.

use std::fmt;

use fabric_core::settings::KEY;
use fabric_core::{ErrorKind, Fault, Info, Result, log};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The most bytes in a key.
pub(crate) const MAX_KEY_LEN: usize = 4096;

/// The length of a [`Key::seal`].
pub(crate) const SEAL_LEN: usize = 32;

/// An endpoint's `auth_key`, ready for HMAC-SHA-256.
///
/// With one, every hello is sealed, and each side's seal covers a fresh nonce of the other's.
#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    /// The endpoint's key, or else its domain's, or else that of `FI_RFABRIC_KEY`.
    pub(crate) fn of(info: &Info) -> Result<Option<Self>> {
        let attributes = [("ep_attr", &info.endpoint.auth_key), ("domain_attr", &info.domain.auth_key)];
        let given = attributes.into_iter().find(|(_, key)| !key.is_empty());
        let given = given.map(|(part, key)| (format!("{part}.auth_key"), key.clone()));
        let Some((name, bytes)) = given.or_else(|| KEY.bytes().map(|key| (KEY.name.to_owned(), key))) else {
            return Ok(None);
        };
        if bytes.len() > MAX_KEY_LEN {
            let fault = Fault::new(ErrorKind::Invalid, format!("{name} has {} bytes", bytes.len()));
            return Err(fault.accepted(format!("at most {MAX_KEY_LEN}")).into());
        }
        Ok(Some(Self::new(&bytes)))
    }

    /// Whether the application has set a key, in place of the variable.
    pub(crate) fn is_given(info: &Info) -> bool {
        !(info.endpoint.auth_key.is_empty() && info.domain.auth_key.is_empty())
    }

    /// Refuses the key of an endpoint whose datagrams are bare, and so cannot be told from a stranger's.
    pub(crate) fn check_absent(info: &Info, carrier: &str) -> Result<()> {
        let refusal = |name| {
            Fault::new(ErrorKind::Unsupported, format!("{name} cannot protect datagrams over {carrier}"))
                .remedy("use a reliable endpoint")
        };
        if Self::is_given(info) {
            return Err(refusal("an auth_key").into());
        }
        // The variable may be meant for the program's other endpoints.
        if KEY.bytes().is_some() {
            log::announce_once(&refusal(KEY.name).into());
        }
        Ok(())
    }

    /// The key that has these bytes.
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    /// What only a holder of the key can say of `bytes`. It is worthless for another `purpose`.
    pub(crate) fn seal(&self, purpose: &str, bytes: &[u8]) -> [u8; SEAL_LEN] {
        self.digest(purpose, bytes).finalize().into_bytes().into()
    }

    /// Whether `seal` is that of `bytes`. The time taken tells nothing.
    pub(crate) fn has_sealed(&self, purpose: &str, bytes: &[u8], seal: &[u8]) -> bool {
        self.digest(purpose, bytes).verify_slice(seal).is_ok()
    }

    /// What ends the operations bound for a peer whose key differs, or that has none.
    pub(crate) fn mismatch(peer: impl fmt::Display) -> Fault {
        Fault::new(ErrorKind::AccessDenied, format!("the peer at {peer} does not have the same key as this endpoint"))
            .remedy(format!("give both the same auth_key or {}, or neither any", KEY.name))
    }

    fn digest(&self, purpose: &str, bytes: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(purpose).chain_update([0]).chain_update(bytes)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.has_sealed("comparison", &[], &other.seal("comparison", &[]))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_holds_only_for_its_key_purpose_and_bytes() {
        let (key, other) = (Key::new(b"one"), Key::new(b"two"));
        let seal = key.seal("hello", b"bytes");
        assert!(key.has_sealed("hello", b"bytes", &seal));
        assert!(!other.has_sealed("hello", b"bytes", &seal));
        assert!(!key.has_sealed("hell", b"obytes", &seal) && !key.has_sealed("hello", b"bytez", &seal));
        assert!(!key.has_sealed("hello", b"bytes", &seal[..31]) && !key.has_sealed("hello", b"bytes", &[]));
    }
}

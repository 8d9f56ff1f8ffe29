//! The secrets by which an endpoint tells its peers from strangers.

use std::fmt;
use std::time::{Duration, Instant};

use fabric_core::key_file::KeyFile;
use fabric_core::settings::KEY;
use fabric_core::{Address, ErrorKind, Fault, Info, Protection, Result, Secret, log};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::host;

/// The most bytes in a key.
pub(crate) const MAX_KEY_LEN: usize = 4096;

/// The length of a [`Key::seal`].
pub(crate) const SEAL_LEN: usize = 32;

/// For how long the key file is not read again. So a new key counts at once, and a flood of callers costs no reads.
const FILE_AGE: Duration = Duration::from_secs(1);

/// A key that is ready for HMAC-SHA-256.
#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

/// What the application has asked for.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Policy {
    /// The endpoint's `auth_key`, or else its domain's, or else `FI_RFABRIC_KEY`.
    pub(crate) key: Option<Key>,
    pub(crate) protection: Protection,
}

/// All that one endpoint seals and checks its hellos with.
#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) policy: Policy,
    /// That of its address. One that is no IP address has none, and its carrier admits only its own user.
    pub(crate) secret: Option<Secret>,
    /// By the [clock](host::wall_time) that hosts share.
    pub(crate) made_at: u64,
    file: Option<KeyFile>,
    /// What the file held, and when.
    loaded: Option<(Instant, Option<Key>)>,
}

impl Policy {
    pub(crate) fn of(info: &Info) -> Result<Self> {
        let attributes = [("ep_attr", &info.endpoint.auth_key), ("domain_attr", &info.domain.auth_key)];
        let given = attributes.into_iter().find(|(_, key)| !key.is_empty());
        let given = given.map(|(part, key)| (format!("{part}.auth_key"), key.clone()));
        let given = given.or_else(|| KEY.bytes().map(|key| (KEY.name.to_owned(), key)));
        if let Some((name, bytes)) = given.as_ref().filter(|(_, bytes)| bytes.len() > MAX_KEY_LEN) {
            let fault = Fault::new(ErrorKind::Invalid, format!("{name} has {} bytes", bytes.len()));
            return Err(fault.accepted(format!("at most {MAX_KEY_LEN}")).into());
        }
        Ok(Self { key: given.map(|(_, bytes)| Key::new(&bytes)), protection: info.protection.with_settings()? })
    }

    /// Whether the application has set a key, in place of the variable.
    pub(crate) fn has_own_key(info: &Info) -> bool {
        !(info.endpoint.auth_key.is_empty() && info.domain.auth_key.is_empty())
    }

    /// That of an endpoint whose datagrams are bare, and so cannot be told from a stranger's.
    pub(crate) fn for_datagrams(info: &Info, carrier: &str) -> Result<Self> {
        let refusal = |name| {
            Fault::new(ErrorKind::Unsupported, format!("{name} cannot protect datagrams over {carrier}"))
                .remedy("use a reliable endpoint")
        };
        if Self::has_own_key(info) {
            return Err(refusal("an auth_key").into());
        }
        if info.protection.with_settings()?.encrypts {
            return Err(Protection::cannot_encrypt(ErrorKind::Unsupported, &format!("datagrams over {carrier}")).into());
        }
        // The variable may be meant for the program's other endpoints.
        if KEY.bytes().is_some() {
            log::announce_once(&refusal(KEY.name).into());
        }
        Ok(Self::default())
    }
}

impl Keys {
    /// For an endpoint at `address` that takes calls there. It has no address if its datagrams are bare.
    pub(crate) fn new(policy: Policy, address: Option<&Address>) -> Self {
        let has_defaults = address.and_then(Address::as_socket).is_some() && host::has_default_keys();
        let secret = has_defaults.then(|| Secret::new(host::nonce()));
        let file = (has_defaults && policy.key.is_none()).then(KeyFile::locate);
        Self { policy, secret, made_at: host::wall_time(), file, loaded: None }
    }

    /// Whether it admits callers whose seals it cannot check.
    pub(crate) fn is_public(&self) -> bool {
        self.policy.protection.is_public && self.file.is_some()
    }

    /// Whether it seals nothing, and admits all who do not either.
    pub(crate) fn is_keyless(&self) -> bool {
        self.policy.key.is_none() && self.secret.is_none()
    }

    /// Whether it deals with a service that proves nothing, and sends first injects before any proof.
    pub(crate) fn is_trusting(&self) -> bool {
        self.policy.key.is_none() && !self.policy.protection.encrypts
    }

    /// What `fi_getname` carries. A public endpoint's callers need none, and so find its successor too.
    pub(crate) fn shown_secret(&self) -> Option<Secret> {
        self.secret.filter(|_| !self.is_public())
    }

    /// The key for calls to the endpoint that has `secret`. Beside a key that was set, it only says who is meant.
    pub(crate) fn by_secret(&self, secret: Secret) -> Key {
        let bytes = secret.to_bytes();
        self.policy.key.as_ref().map_or_else(|| Key::new(&bytes), |key| key.derive("endpoint", &bytes))
    }

    /// What admits one identity, and tells nothing of the secret.
    pub(crate) fn token(&self, identity: u64) -> Option<Secret> {
        let seal = self.by_secret(self.secret?).seal("token", &identity.to_le_bytes());
        Some(Secret::new(u64::from_le_bytes(*seal.first_chunk()?)))
    }

    /// The key that was set, or else the user's. A job whose addresses have secrets never asks, and so touches no file.
    pub(crate) fn shared(&mut self, now: Instant) -> Option<Key> {
        let Some(file) = &mut self.file else { return self.policy.key.clone() };
        if file.is_another_users() {
            // A server that has dropped its rights keeps the key that it had.
            if let Some((_, Some(key))) = &self.loaded {
                return Some(key.clone());
            }
            *file = KeyFile::locate();
        }
        if self.loaded.as_ref().is_none_or(|(at, _)| now >= *at + FILE_AGE) {
            let read = if host::is_simulated() { Ok(Vec::new()) } else { file.load().map(|(_, key)| key) };
            // So does one that has changed its root, or has no more file descriptors.
            let former = self.loaded.take().and_then(|(_, key)| key);
            if let (Err(error), None, false) = (&read, &former, self.is_public()) {
                log::announce_once(error);
            }
            self.loaded = Some((now, read.map(|key| Key::new(&key)).ok().or(former)));
        }
        self.loaded.as_ref()?.1.clone()
    }

    /// What ends the operations bound for a peer whose key differs, or that has none.
    pub(crate) fn mismatch(&self, peer: &Address, had_secret: bool) -> Fault {
        let remedy = match self.file {
            None => format!("give both the same auth_key or {}, or neither any", KEY.name),
            Some(_) if had_secret => format!(
                "its address is that of an earlier endpoint: insert the new one, or clear sin_zero in one that the \
                program has built; or give both the same key with `rfabric key` or {}",
                KEY.name
            ),
            Some(_) => format!(
                "pass on the address from fi_getname unchanged, or give both the same key with `rfabric key` or {}; \
                a service for everyone sets FI_RFABRIC_PUBLIC=1",
                KEY.name
            ),
        };
        Fault::new(ErrorKind::AccessDenied, format!("the peer at {peer} does not have the same key as this endpoint"))
            .remedy(remedy)
    }
}

impl Key {
    /// The key that has these bytes.
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    /// Another key, which only a holder of this one can make from `bytes`.
    pub(crate) fn derive(&self, purpose: &str, bytes: &[u8]) -> Self {
        Self::new(&self.seal(purpose, bytes))
    }

    /// What only a holder of the key can say of `bytes`. It is worthless for another `purpose`.
    pub(crate) fn seal(&self, purpose: &str, bytes: &[u8]) -> [u8; SEAL_LEN] {
        self.digest(purpose, bytes).finalize().into_bytes().into()
    }

    /// Whether `seal` is that of `bytes`. The time taken tells nothing.
    pub(crate) fn has_sealed(&self, purpose: &str, bytes: &[u8], seal: &[u8]) -> bool {
        self.digest(purpose, bytes).verify_slice(seal).is_ok()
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

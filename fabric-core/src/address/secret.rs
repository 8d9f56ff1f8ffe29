//! The secret that an endpoint's IP address carries, in bytes that do not affect a connection.

use std::fmt;
use std::net::Ipv6Addr;

use super::{Address, IPV4_LEN};

/// Seven random bytes, and one that tells them from what a program has left uninitialized.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret([u8; 8]);

impl Secret {
    /// The one that has 56 bits of `random`.
    pub fn new(random: u64) -> Self {
        let mut bytes = random.to_le_bytes();
        bytes[7] = bytes[..7].iter().fold(0xa5, |check, byte| check ^ byte);
        Self(bytes)
    }

    /// `None` if the bytes are no secret's. Zeros are not.
    pub fn from_bytes(bytes: [u8; 8]) -> Option<Self> {
        Some(Self::new(u64::from_le_bytes(bytes))).filter(|secret| secret.0 == bytes)
    }

    /// What [`from_bytes`](Self::from_bytes) takes.
    pub fn to_bytes(self) -> [u8; 8] {
        self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Address {
    /// The text that it prints as, and then its secret if it has one. That parses back to an address which admits
    /// whoever has it, so it is not for logs.
    pub fn to_string_with_secret(&self) -> String {
        match self.secret() {
            Some(secret) => format!("{self}#{:016x}", u64::from_be_bytes(secret.0)),
            None => self.to_string(),
        }
    }

    /// The same address with no secret. Only a key admits a caller that has this one.
    #[must_use]
    pub fn without_secret(&self) -> Self {
        self.clone().with_secret(None)
    }

    #[doc(hidden)]
    pub fn secret(&self) -> Option<Secret> {
        let [first, second] = self.secret_places()?.map(|at| self.bytes[at..].first_chunk::<4>().copied());
        Secret::from_bytes([first?, second?].as_flattened().try_into().ok()?)
    }

    /// An address that has no room for it stays as it is.
    #[doc(hidden)]
    #[must_use]
    pub fn with_secret(mut self, secret: Option<Secret>) -> Self {
        if let Some(places) = self.secret_places().filter(|_| secret.is_some() || self.secret().is_some()) {
            for (at, half) in places.into_iter().zip(secret.map_or([0; 8], Secret::to_bytes).chunks(4)) {
                self.bytes[at..][..4].copy_from_slice(half);
            }
        }
        self
    }

    /// Where its two halves lie: in `sin_zero`, or in the flow label and a scope that means nothing.
    fn secret_places(&self) -> Option<[usize; 2]> {
        let bytes = self.socket_bytes()?;
        if bytes.len() == IPV4_LEN {
            return Some([8, 12]);
        }
        let ip = Ipv6Addr::from(*bytes[8..].first_chunk::<16>()?);
        (!ip.is_unicast_link_local() && !ip.is_multicast()).then_some([4, 24])
    }
}

/// Reads what follows the `#`.
pub(super) fn parse(digits: &str) -> Option<Secret> {
    Secret::from_bytes(u64::from_str_radix(digits, 16).ok()?.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_secret_changes_neither_what_an_address_names_nor_how_it_prints() {
        for text in ["fi_sockaddr_in://192.0.2.1:7471", "fi_sockaddr_in6://[2001:db8::1]:7471"] {
            let (plain, secret) = (text.parse::<Address>().unwrap(), Some(Secret::new(0x1122_3344_5566_7788)));
            let whole = plain.clone().with_secret(secret);
            assert_eq!((whole.secret(), plain.secret(), whole.as_socket()), (secret, None, plain.as_socket()));
            assert_eq!(
                (format!("{whole} {whole:?}"), whole.as_bytes().len()),
                (format!("{text} {text}"), plain.as_bytes().len())
            );
            assert!(HashSet::from([plain.clone()]).contains(&whole));
            assert_eq!(whole.without_secret().as_bytes(), plain.as_bytes());
            assert_eq!(whole.to_string_with_secret().parse::<Address>().unwrap().as_bytes(), whole.as_bytes());
        }
    }

    #[test]
    fn an_address_that_needs_its_scope_has_none() {
        let plain: Address = "fi_sockaddr_in6://[fe80::1%2]:9".parse().unwrap();
        assert_eq!(plain.clone().with_secret(Some(Secret::new(1))).as_bytes(), plain.as_bytes());
    }

    #[test]
    fn a_mistyped_one_is_refused_and_not_repeated() {
        let error = "fi_sockaddr_in://192.0.2.1:7471#0123456789abcdef".parse::<Address>().unwrap_err().to_string();
        assert!(error.contains("192.0.2.1") && !error.contains("0123456789"), "{error}");
    }
}

//! Names of endpoints, and the numbers that an address vector gives them.

mod gni;
mod parse;
mod secret;

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use smallvec::SmallVec;

pub use self::secret::Secret;
use crate::{AddressFormat, Printable};

const IPV4_LEN: usize = size_of::<libc::sockaddr_in>();
const IPV6_LEN: usize = size_of::<libc::sockaddr_in6>();

/// A peer's number in an address vector: `fi_addr_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Addr(pub u64);

impl Addr {
    /// Any peer, in a receive; an unknown one, in a completion.
    pub const UNSPEC: Self = Self(u64::MAX);

    /// Names one receive context of a scalable peer: `fi_rx_addr`. `bits` is the address vector's
    /// [`rx_ctx_bits`](crate::AvAttr::rx_ctx_bits).
    #[must_use]
    pub fn at_context(self, index: usize, bits: u32) -> Self {
        Self(self.0 | (index as u64).checked_shl(u64::BITS.saturating_sub(bits)).unwrap_or(0))
    }

    /// Undoes [`at_context`](Self::at_context).
    pub fn split_context(self, bits: u32) -> (Self, usize) {
        let index = self.0.checked_shr(u64::BITS.saturating_sub(bits)).unwrap_or(0);
        (Self(self.0 & u64::MAX.checked_shr(bits).unwrap_or(0)), index as usize)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::UNSPEC { f.write_str("FI_ADDR_UNSPEC") } else { self.0.fmt(f) }
    }
}

/// The name of an endpoint, as peers exchange it. It prints as text that parses back.
///
/// `192.0.2.1:7471`, `[::1]:7471` and `host:7471` parse too. A host's name is looked up, which blocks; serde takes none.
///
/// An endpoint's own IP address also carries a secret, which admits whoever has it. Its bytes, serde and
/// [`to_string_with_secret`](Self::to_string_with_secret) keep that; printing and comparing leave it out.
#[derive(Clone)]
pub struct Address {
    format: AddressFormat,
    bytes: SmallVec<[u8; 32]>,
}

impl Address {
    /// The longest address, in bytes.
    pub const MAX_LEN: usize = 1024;

    /// The address that `bytes` hold in `format`.
    pub fn new(format: AddressFormat, bytes: &[u8]) -> Self {
        Self { format, bytes: bytes.into() }
    }

    /// An address in [`AddressFormat::STR`].
    pub fn from_text(text: &str) -> Self {
        Self { format: AddressFormat::STR, bytes: text.bytes().chain([0]).collect() }
    }

    /// How the bytes are laid out.
    pub fn format(&self) -> AddressFormat {
        self.format
    }

    /// The bytes, as C sees them.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The text up to the zero byte, if the format is [`AddressFormat::STR`].
    pub fn as_text(&self) -> Option<&str> {
        let text = self.bytes.split(|&byte| byte == 0).next().filter(|_| self.format == AddressFormat::STR)?;
        std::str::from_utf8(text).ok()
    }

    /// The IP address and port, if this is one.
    pub fn as_socket(&self) -> Option<SocketAddr> {
        let bytes = self.socket_bytes()?;
        let port = u16::from_be_bytes([bytes[2], bytes[3]]);
        Some(if bytes.len() == IPV4_LEN {
            SocketAddrV4::new(Ipv4Addr::from(*bytes[4..].first_chunk::<4>()?), port).into()
        } else {
            let scope = if self.secret().is_some() { 0 } else { u32::from_ne_bytes(*bytes.last_chunk()?) };
            SocketAddrV6::new(Ipv6Addr::from(*bytes[8..].first_chunk::<16>()?), port, 0, scope).into()
        })
    }

    fn socket_bytes(&self) -> Option<&[u8]> {
        if self.format != AddressFormat::UNSPEC && !AddressFormat::SOCKADDR.includes(self.format) {
            return None;
        }
        self.bytes.get(..Self::socket_len(*self.bytes.first_chunk()?)?)
    }

    fn naming_bytes(&self) -> Cow<'_, [u8]> {
        if self.secret().is_some() { self.without_secret().bytes.to_vec().into() } else { self.bytes[..].into() }
    }

    /// The length of the IP socket address that starts with `family`.
    #[doc(hidden)]
    pub fn socket_len(family: [u8; 2]) -> Option<usize> {
        match i32::from(u16::from_ne_bytes(family)) {
            libc::AF_INET => Some(IPV4_LEN),
            libc::AF_INET6 => Some(IPV6_LEN),
            _ => None,
        }
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.format == other.format && self.naming_bytes() == other.naming_bytes()
    }
}

impl Eq for Address {}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.format, self.naming_bytes()).hash(state);
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        let mut bytes = [0; IPV6_LEN];
        bytes[2..4].copy_from_slice(&socket.port().to_be_bytes());
        let (format, family, len) = match socket {
            SocketAddr::V4(v4) => {
                bytes[4..8].copy_from_slice(&v4.ip().octets());
                (AddressFormat::SOCKADDR_IN, libc::AF_INET, IPV4_LEN)
            }
            SocketAddr::V6(v6) => {
                bytes[8..24].copy_from_slice(&v6.ip().octets());
                bytes[24..].copy_from_slice(&v6.scope_id().to_ne_bytes());
                (AddressFormat::SOCKADDR_IN6, libc::AF_INET6, IPV6_LEN)
            }
        };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        Self::new(format, &bytes[..len])
    }
}

impl From<SocketAddrV4> for Address {
    fn from(socket: SocketAddrV4) -> Self {
        SocketAddr::from(socket).into()
    }
}

impl From<SocketAddrV6> for Address {
    fn from(socket: SocketAddrV6) -> Self {
        SocketAddr::from(socket).into()
    }
}

impl<I: Into<IpAddr>> From<(I, u16)> for Address {
    fn from(socket: (I, u16)) -> Self {
        SocketAddr::from(socket).into()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.as_socket(), self.as_text()) {
            (Some(SocketAddr::V4(socket)), _) => write!(f, "fi_sockaddr_in://{socket}"),
            (Some(SocketAddr::V6(socket)), _) => write!(f, "fi_sockaddr_in6://{socket}"),
            (None, Some(text)) => Printable(text).fmt(f),
            (None, None) => {
                if let Some(text) = gni::print(self) {
                    return f.write_str(&text);
                }
                write!(f, "fi_addr://{}/", self.format.0)?;
                self.bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Address {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string_with_secret())
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Address {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse_without_lookup(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn text_parses_back() {
        for text in [
            "fi_sockaddr_in://10.1.2.3:7471",
            "fi_sockaddr_in6://[fe80::1%2]:9",
            "fi_shm://a",
            "fi_addr://6/00ff",
            "fi_addr_gni://0001:0x00000003:0x00008001:01:0x008001:0x44710000:00",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!(" FI_SOCKADDR://10.1.2.3 ".parse::<Address>().unwrap().to_string(), "fi_sockaddr_in://10.1.2.3:0");
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in
            ["", "host", "fi_sockaddr_in://[::1]:1", "fi_sockaddr_in://1.2.3.4:70000", "fi_addr://6/0", "a://\0"]
        {
            assert_eq!(text.parse::<Address>().unwrap_err().kind(), ErrorKind::Invalid, "{text:?}");
        }
    }

    #[test]
    fn a_short_socket_address_is_none() {
        let whole = Address::from("[::1]:5".parse::<SocketAddr>().unwrap());
        assert_eq!(Address::new(AddressFormat::SOCKADDR, &whole.as_bytes()[..16]).as_socket(), None);
    }
}

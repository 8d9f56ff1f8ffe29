//! The bytes on a connection: one hello each way, then a stretch of that direction's stream of frames.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use fabric_engine::checkpoint::Lineage;
use fabric_engine::transport::MAX_HEADER_LEN;
use fabric_engine::{Key, SEAL_LEN};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"rfabric\0";
const VERSION: u16 = 1;

/// How libfabric's tcp provider starts: its header's version, then a request, an answer or a refusal.
const LIBFABRIC_OPENINGS: [[u8; 2]; 3] = [[3, 0], [3, 1], [3, 6]];

pub(crate) const HELLO_LEN: usize = size_of::<RawHello>();
pub(crate) const SEALED_HELLO_LEN: usize = HELLO_LEN + SEAL_LEN;
/// In the role of a hello that a seal follows.
const SEALED: u16 = 0x100;
const PURPOSE: &str = "rfabric tcp hello";
pub(crate) const PREFIX_LEN: usize = 16;
const MAX_PAYLOAD_LEN: u64 = (1 << 48) - 1;

/// Why bytes from outside cannot be taken. It reads as the rest of a sentence about the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    Foreign,
    Libfabric,
    Version(u16),
    Malformed(&'static str),
    /// It has another key, or only one of the two has any.
    Key,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("does not speak rfabric's tcp protocol"),
            Self::Libfabric => f.write_str("speaks libfabric's tcp protocol, and both ends must use rfabric"),
            Self::Version(theirs) => {
                write!(f, "speaks version {theirs} of rfabric's tcp protocol, and this library version {VERSION}")
            }
            Self::Key => f.write_str("does not have the same key as this endpoint"),
            Self::Malformed(what) => write!(f, "sent {what}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Call = 1,
    Answer = 2,
    /// The session that was called for does not exist here.
    Refusal = 3,
    /// The sender is being suspended, and will call when it has resumed. Nothing follows.
    Pause = 4,
    /// The receiver was restored to a state older than the sender has seen.
    Outdated = 5,
    /// The caller has another key or version. It is never sealed, which would give a stranger a sample.
    Unwelcome = 6,
}

/// What each side says first. Addresses travel without a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub role: Role,
    /// Counts a session's connections: a later one replaces an earlier.
    pub generation: u32,
    /// The listening addresses of the sender and of the receiver.
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The sender's name for the session, and the receiver's, or 0 while that is unknown.
    pub from_nonce: u64,
    pub to_nonce: u64,
    /// The offset in the sender's stream of the byte that follows.
    pub start: u64,
    /// How much the sender has of the receiver's stream.
    pub received: u64,
    pub lineage: Lineage,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    magic: [u8; 8],
    version: U16,
    role: U16,
    generation: U32,
    from_nonce: U64,
    to_nonce: U64,
    start: U64,
    received: U64,
    from: RawAddress,
    to: RawAddress,
    lineage: Lineage,
}

/// IPv4 is mapped into IPv6.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawAddress {
    ip: [u8; 16],
    port: U16,
}

impl RawAddress {
    fn new(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port().into() }
    }

    fn read(&self) -> Result<SocketAddr, Violation> {
        let ip = Ipv6Addr::from(self.ip).to_canonical();
        if self.port == 0 || ip.is_unspecified() || ip.is_multicast() {
            return Err(Violation::Malformed("a hello with an address that names no endpoint"));
        }
        Ok((ip, self.port.get()).into())
    }
}

impl Hello {
    pub fn encode(&self, key: Option<&Key>) -> Vec<u8> {
        let key = key.filter(|_| self.role != Role::Unwelcome);
        let raw = RawHello {
            magic: MAGIC,
            version: VERSION.into(),
            role: (self.role as u16 | key.map_or(0, |_| SEALED)).into(),
            generation: self.generation.into(),
            from_nonce: self.from_nonce.into(),
            to_nonce: self.to_nonce.into(),
            start: self.start.into(),
            received: self.received.into(),
            from: RawAddress::new(self.from),
            to: RawAddress::new(self.to),
            lineage: self.lineage,
        };
        raw.as_bytes()
            .iter()
            .copied()
            .chain(key.into_iter().flat_map(|key| key.seal(PURPOSE, raw.as_bytes())))
            .collect()
    }

    /// The length of the hello that starts with `bytes`, as far as they tell.
    pub fn len(bytes: &[u8]) -> usize {
        let is_sealed = RawHello::read_from_prefix(bytes).is_ok_and(|(raw, _)| raw.role.get() & SEALED != 0);
        if is_sealed { SEALED_HELLO_LEN } else { HELLO_LEN }
    }

    /// `None` asks for more bytes. A stranger is known by its first few.
    pub fn decode(bytes: &[u8], key: Option<&Key>) -> Result<Option<Self>, Violation> {
        if LIBFABRIC_OPENINGS.iter().any(|opening| bytes.starts_with(opening)) {
            return Err(Violation::Libfabric);
        }
        if bytes.iter().zip(MAGIC).any(|(&byte, expected)| byte != expected) {
            return Err(Violation::Foreign);
        }
        match bytes.get(MAGIC.len()..).and_then(<[u8]>::first_chunk).copied().map(u16::from_le_bytes) {
            None | Some(VERSION) => {}
            Some(version) => return Err(Violation::Version(version)),
        }
        let Some(Ok((raw, seal))) = bytes.get(..Self::len(bytes)).map(RawHello::read_from_prefix) else {
            return Ok(None);
        };
        let is_welcome = key.map_or(seal.is_empty(), |key| key.has_sealed(PURPOSE, raw.as_bytes(), seal));
        if !is_welcome || raw.role == Role::Unwelcome as u16 {
            return Err(Violation::Key);
        }
        let roles = [Role::Call, Role::Answer, Role::Refusal, Role::Pause, Role::Outdated];
        let role = roles.into_iter().find(|&role| raw.role.get() & !SEALED == role as u16);
        let role = role.ok_or(Violation::Malformed("a hello of an unknown kind"))?;
        if raw.from_nonce == 0 && !matches!(role, Role::Refusal | Role::Outdated) {
            return Err(Violation::Malformed("a hello without a session"));
        }
        Ok(Some(Self {
            role,
            generation: raw.generation.get(),
            from: raw.from.read()?,
            to: raw.to.read()?,
            from_nonce: raw.from_nonce.get(),
            to_nonce: raw.to_nonce.get(),
            start: raw.start.get(),
            received: raw.received.get(),
            lineage: raw.lineage,
        }))
    }

    /// Tells a caller at `to`, of whatever version, that it has no session here.
    pub fn refusal(role: Role, from: SocketAddr, to: SocketAddr) -> Self {
        let lineage = Lineage::default();
        Self { role, generation: 0, from, to, from_nonce: 0, to_nonce: 0, start: 0, received: 0, lineage }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// One of the engine's frames.
    Copied = 1,
    /// The same, and its sender waits for the acknowledgement.
    Lent = 2,
    /// Nothing but the prefix.
    Ack = 3,
    /// The end of the stream: the endpoint has closed.
    Goodbye = 4,
}

/// An acknowledgement of nothing, which goes before a large frame to move its payload along.
///
/// Some AMD processors copy several times slower between addresses that lie 1 to 31 bytes apart within their pages.
/// The kernel often starts a write on a fresh page, and a caller's large buffer starts 0 or 16 bytes into one.
pub(crate) static SPACER: [u8; PREFIX_LEN] = (Kind::Ack as u128).to_le_bytes();

/// What precedes the header and the payload of each frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Prefix {
    pub kind: Kind,
    pub header_len: usize,
    pub payload_len: usize,
    /// How much the sender had of the opposite stream.
    pub ack: u64,
}

impl Prefix {
    #[inline(always)]
    pub fn encode(self) -> [u8; PREFIX_LEN] {
        debug_assert!(self.header_len <= MAX_HEADER_LEN && self.payload_len as u64 <= MAX_PAYLOAD_LEN);
        let shape = self.kind as u64 | (self.header_len as u64) << 8 | (self.payload_len as u64) << 16;
        (u128::from(shape) | u128::from(self.ack) << 64).to_le_bytes()
    }

    #[inline(always)]
    pub fn decode(bytes: &[u8; PREFIX_LEN]) -> Result<Self, Violation> {
        let word = u128::from_le_bytes(*bytes);
        let (shape, ack) = (word as u64, (word >> 64) as u64);
        let kind = match (shape as u8, shape >> 8) {
            (1, _) => Kind::Copied,
            (2, _) => Kind::Lent,
            (3, 0) => Kind::Ack,
            (4, 0) => Kind::Goodbye,
            _ => return Err(Violation::Malformed("a frame of an unknown kind")),
        };
        match (usize::from((shape >> 8) as u8), usize::try_from(shape >> 16)) {
            (header_len @ ..=MAX_HEADER_LEN, Ok(payload_len)) => Ok(Self { kind, header_len, payload_len, ack }),
            _ => Err(Violation::Malformed("a frame that is too long")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spacer_acknowledges_nothing() {
        assert_eq!(Prefix::decode(&SPACER), Ok(Prefix { kind: Kind::Ack, header_len: 0, payload_len: 0, ack: 0 }));
    }
}

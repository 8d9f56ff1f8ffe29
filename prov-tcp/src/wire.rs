//! The bytes on a connection: each way a preamble, and then frames.

use std::fmt;

use fabric_engine::carrier::{MAX_HEADER_LEN, MAX_WORKERS};

const MAGIC: &[u8] = b"rfabric\0";
const VERSION: u16 = 2;

/// The magic and the version, which every version starts with.
pub(crate) const PREAMBLE: [u8; 10] = *b"rfabric\0\x02\0";

/// A call to a further worker at an address has this bit and the worker's number in place of the first byte.
const FOR_WORKER: u8 = 0x80;

pub(crate) fn first_byte_for(worker: u8) -> u8 {
    if worker == 0 { PREAMBLE[0] } else { FOR_WORKER | worker }
}

/// The worker that a connection is for, if it starts with `byte` and that is not the first.
pub(crate) fn worker_called(byte: u8) -> Option<u8> {
    byte.checked_sub(FOR_WORKER).filter(|worker| (1..MAX_WORKERS).contains(worker))
}

/// How libfabric's tcp provider starts: its header's version, then a request, an answer or a refusal.
const LIBFABRIC_OPENINGS: [[u8; 2]; 3] = [[3, 0], [3, 1], [3, 6]];

pub(crate) const PREFIX_LEN: usize = 16;
const MAX_PAYLOAD_LEN: u64 = (1 << 48) - 1;

/// Why bytes from outside cannot be taken. It reads as the rest of a sentence about the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    Foreign,
    Libfabric,
    Version(u16),
    Malformed(&'static str),
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("does not speak rfabric's tcp protocol"),
            Self::Libfabric => f.write_str("speaks libfabric's tcp protocol, and both ends must use rfabric"),
            Self::Version(theirs) => {
                write!(f, "speaks version {theirs} of rfabric's tcp protocol, and this library version {VERSION}")
            }
            Self::Malformed(what) => write!(f, "sent {what}"),
        }
    }
}

/// What follows the preamble that `bytes` start with. `None` asks for more. A stranger is known by its first few.
pub(crate) fn strip_preamble(bytes: &[u8]) -> Result<Option<&[u8]>, Violation> {
    if LIBFABRIC_OPENINGS.iter().any(|opening| bytes.starts_with(opening)) {
        return Err(Violation::Libfabric);
    }
    let skipped = usize::from(bytes.first().is_some_and(|&byte| worker_called(byte).is_some()));
    if bytes.len() > 1 && bytes.iter().zip(MAGIC).skip(skipped).any(|(byte, expected)| byte != expected) {
        return Err(Violation::Foreign);
    }
    let Some((version, rest)) = bytes.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk) else { return Ok(None) };
    match u16::from_le_bytes(*version) {
        VERSION => Ok(Some(rest)),
        version => Err(Violation::Version(version)),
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
    /// As `Lent`, but the engine's answer is going to carry the acknowledgement.
    Answered = 4,
}

impl Kind {
    /// Whether the payload lies in its sender's memory until it is acknowledged.
    #[inline(always)]
    pub fn is_lent(self) -> bool {
        matches!(self, Self::Lent | Self::Answered)
    }
}

/// An acknowledgement of nothing.
pub(crate) const EMPTY_ACK: [u8; PREFIX_LEN] = (Kind::Ack as u128).to_le_bytes();

/// What goes before a large frame to move its payload along.
///
/// Some AMD processors copy several times slower between addresses that lie 1 to 31 bytes apart within their pages.
/// The kernel often starts a write on a fresh page, and a caller's large buffer starts up to 128 bytes into one.
pub(crate) static SPACER: [[u8; PREFIX_LEN]; 8] = [EMPTY_ACK; 8];

/// What precedes the header and the payload of each frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Prefix {
    pub kind: Kind,
    pub header_len: usize,
    pub payload_len: usize,
    /// Where the last whole frame that the sender had of the opposite stream ends.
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
            (4, _) => Kind::Answered,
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
    fn a_preamble_is_read_once_it_is_whole() {
        for cut in 0..PREAMBLE.len() {
            assert_eq!(strip_preamble(&PREAMBLE[..cut]), Ok(None));
        }
        assert_eq!(strip_preamble(&[&PREAMBLE[..], b"next"].concat()), Ok(Some(&b"next"[..])));
    }

    #[test]
    fn a_spacer_acknowledges_nothing() {
        let nothing = Ok(Prefix { kind: Kind::Ack, header_len: 0, payload_len: 0, ack: 0 });
        assert_eq!(SPACER.each_ref().map(Prefix::decode), [nothing; 8]);
    }

    #[test]
    fn a_spacer_keeps_a_payload_clear_of_where_buffers_start() {
        let (short_header_len, last_buffer_start, slow_distance) = (16, 128, 31);
        assert!(size_of_val(&SPACER) + PREFIX_LEN + short_header_len > last_buffer_start + slow_distance);
    }
}

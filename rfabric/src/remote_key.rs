//! What a peer needs in order to reach a region.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::str::FromStr;

use fabric_core::{Error, ErrorKind, Fault, RemoteSpan, Result};

use crate::wording::Called;

/// Names a [`Region`](crate::Region), or a part of one, to peers. Whoever has it has the region's
/// rights, so send it only to those who should.
///
/// ```
/// let key: rfabric::RemoteKey = "rkey://2a/1000/64".parse()?;
/// assert_eq!(key.slice(16..32).to_string(), "rkey://2a/1010/16");
/// assert_eq!(rfabric::RemoteKey::from_bytes(key.to_bytes()), key);
/// # Ok::<(), rfabric::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteKey {
    key: u64,
    address: u64,
    len: u64,
}

impl RemoteKey {
    /// The key of `len` bytes that a peer, perhaps one written in C, calls `address` under `key`.
    pub fn new(key: u64, address: u64, len: u64) -> Self {
        Self { key, address, len }
    }

    /// The number of bytes that it names.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it names no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The part in `range`, cut short where this one ends. An access that does not fit is refused
    /// when it is posted.
    #[must_use]
    pub fn slice(self, range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        let (start, end) = (start.min(self.len), end.min(self.len));
        Self { address: self.address.wrapping_add(start), len: end.saturating_sub(start), ..self }
    }

    /// Its form in a message.
    pub fn to_bytes(self) -> [u8; 24] {
        zerocopy::transmute!([self.key, self.address, self.len].map(u64::to_le))
    }

    /// The key that [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: [u8; 24]) -> Self {
        let words: [u64; 3] = zerocopy::transmute!(bytes);
        let [key, address, len] = words.map(u64::from_le);
        Self { key, address, len }
    }

    /// Its first `len` bytes, if it has that many.
    #[inline]
    pub(crate) fn span(self, len: usize) -> Result<RemoteSpan> {
        match Fault::above_limit(ErrorKind::AccessDenied, "the length of the access", len as u64, self.len) {
            None => Ok(RemoteSpan { address: self.address, len, key: self.key }),
            Some(fault) => Err(fault.remedy("stay within the remote key").into()),
        }
    }
}

impl fmt::Display for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rkey://{:x}/{:x}/{}", self.key, self.address, self.len)
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for RemoteKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let lower = text.trim().to_ascii_lowercase();
            let [key, address, len] = lower.strip_prefix("rkey://")?.split('/').collect::<Vec<_>>().try_into().ok()?;
            Some(Self::new(
                u64::from_str_radix(key, 16).ok()?,
                u64::from_str_radix(address, 16).ok()?,
                len.parse().ok()?,
            ))
        };
        let fault = || Fault::value(ErrorKind::Invalid, "remote key", format!("\"{text}\""), "cannot be read");
        parse()
            .ok_or_else(|| fault().accepted("rkey://KEY/ADDRESS/LENGTH, the first two in hexadecimal").into())
            .called("parse")
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for RemoteKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for RemoteKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

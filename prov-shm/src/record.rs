//! What the records of a ring say.

use fabric_engine::carrier::{INLINE_HEADER_LEN, INLINE_PAYLOAD_LEN, MAX_HEADER_LEN, SMALL_PAYLOAD_LEN};

/// The size of a cache line, and the unit of a ring.
pub(crate) const LINE: usize = 64;

/// The header follows the stamp.
pub(crate) const HEADER_OFFSET: usize = size_of::<u64>();

/// A longer payload starts on a line of its own, where it is copied faster.
const UNALIGNED_MAX: usize = 256;

/// A whole frame.
pub(crate) const FRAME: u32 = 1;
/// The header of a frame, with the length of its payload as eight bytes of body.
pub(crate) const BEGIN: u32 = 2;
/// The next part of that payload.
pub(crate) const CHUNK: u32 = 3;
/// The stream goes on in the lane's other ring.
pub(crate) const SWITCH: u32 = 4;
/// As `BEGIN`, with an rkey after the length. The receiver may read the payload from the sender, who writes the rest.
pub(crate) const OFFER: u32 = 5;

/// The kind and the sizes of a record: its label, unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub kind: u32,
    pub header_len: usize,
    pub body_len: usize,
}

const _: () = assert!(HEADER_OFFSET + INLINE_HEADER_LEN + INLINE_PAYLOAD_LEN <= LINE);
const _: () = assert!(MAX_HEADER_LEN < 1 << 8 && SMALL_PAYLOAD_LEN < 1 << 20);

impl Record {
    #[inline(always)]
    pub fn from_label(label: u32) -> Self {
        Self { kind: label & 0xf, header_len: (label >> 4 & 0xff) as usize, body_len: (label >> 12) as usize }
    }

    #[inline(always)]
    pub fn label(self) -> u32 {
        self.kind | (self.header_len as u32) << 4 | (self.body_len as u32) << 12
    }

    #[inline(always)]
    pub fn body_offset(self) -> usize {
        let header_end = HEADER_OFFSET + self.header_len;
        if self.body_len > UNALIGNED_MAX { header_end.next_multiple_of(LINE) } else { header_end }
    }

    /// A frame with a plain message's header that fits one line.
    #[inline(always)]
    pub fn inline(body_len: usize) -> Self {
        Self { kind: FRAME, header_len: INLINE_HEADER_LEN, body_len }
    }

    /// The record of `label`, if that is [`inline`](Self::inline).
    #[inline(always)]
    pub fn if_inline(label: u64) -> Option<Self> {
        let body_len = (label ^ u64::from(Self::inline(0).label())).rotate_right(12);
        (body_len <= INLINE_PAYLOAD_LEN as u64).then_some(Self::inline(body_len as usize))
    }

    #[inline(always)]
    pub fn lines(self) -> usize {
        (self.body_offset() + self.body_len).div_ceil(LINE)
    }
}

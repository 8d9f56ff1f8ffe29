//! What one send holds. Its immediate data says which kind it is.

use fabric_engine::carrier::{MAX_HEADER_LEN, SMALL_PAYLOAD_LEN};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The size of a send or receive buffer.
pub(super) const SLOT_LEN: usize = (MAX_HEADER_LEN + SMALL_PAYLOAD_LEN).next_multiple_of(64);

/// Counts of frames wrap here, far above the number that can be on their way.
pub(super) const COUNT_MASK: u32 = (1 << 13) - 1;

/// A header and its whole payload.
pub(super) const WHOLE: u8 = 0;
/// A header, the payload's length in eight bytes, and its first part.
pub(super) const BEGIN: u8 = 1;
/// The next part of a payload.
pub(super) const MORE: u8 = 2;
/// A [`LaneEnd`] for one-sided accesses, which asks for a responder.
pub(super) const LANE_REQUEST: u8 = 3;
/// The responder's [`LaneEnd`], or zeros if there is none.
pub(super) const LANE_ANSWER: u8 = 4;
/// Nothing but its stamp. It takes no credit.
pub(super) const CREDIT: u8 = 5;
/// Nothing but an event, which wakes the receiver's progress thread.
pub(super) const WAKE: u8 = 6;
/// How many more receives a responder has for immediates. With 0 it asks for some instead.
pub(super) const RECEIVES: u8 = 7;

#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub kind: u8,
    pub header_len: usize,
    /// How many of the peer's frames the sender's engine has had.
    pub delivered: u32,
    /// How many sends the peer may have posted in all, modulo 256.
    pub limit: u8,
}

impl Stamp {
    #[inline(always)]
    pub fn pack(self) -> u32 {
        (self.delivered << 19 | u32::from(self.limit) << 11 | (self.header_len as u32) << 3 | u32::from(self.kind))
            .to_be()
    }

    #[inline(always)]
    pub fn unpack(immediate: u32) -> Self {
        let word = u32::from_be(immediate);
        Self {
            kind: word as u8 & 7,
            header_len: (word >> 3) as u8 as usize,
            delivered: word >> 19,
            limit: (word >> 11) as u8,
        }
    }
}

/// What a send has brought.
pub(crate) enum Part<'a> {
    Whole { header: &'a [u8], payload: &'a [u8] },
    Begin { header: &'a [u8], total: usize, first: &'a [u8] },
    More(&'a [u8]),
    LaneRequest(LaneEnd),
    LaneAnswer(LaneEnd),
    Receives(u32),
    Nothing,
}

impl<'a> Part<'a> {
    /// `None` if it is malformed, or out of turn where `due` bytes of a frame are still to come.
    #[inline(always)]
    pub fn read(stamp: Stamp, bytes: &'a [u8], due: usize) -> Option<Self> {
        let (header, rest) = bytes.split_at_checked(stamp.header_len).filter(|_| stamp.header_len <= MAX_HEADER_LEN)?;
        match (stamp.kind, due) {
            (WHOLE, 0) => Some(Self::Whole { header, payload: rest }),
            (BEGIN, 0) => {
                let (total, first) = rest.split_first_chunk()?;
                let total = usize::try_from(u64::from_le_bytes(*total)).ok()?;
                (total > SMALL_PAYLOAD_LEN && (1..=total).contains(&first.len())).then_some(Self::Begin {
                    header,
                    total,
                    first,
                })
            }
            (MORE, _) => (1..=due).contains(&rest.len()).then_some(Self::More(rest)),
            (LANE_REQUEST, _) => LaneEnd::read_from_bytes(header).ok().map(Self::LaneRequest),
            (LANE_ANSWER, _) => LaneEnd::read_from_bytes(header).ok().map(Self::LaneAnswer),
            (RECEIVES, _) => U32::read_from_bytes(header).ok().map(|count| Self::Receives(count.get())),
            (CREDIT | WAKE, _) => bytes.is_empty().then_some(Self::Nothing),
            _ => None,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub(crate) struct LaneEnd {
    pub qp_num: U32,
    pub psn: U32,
    /// A responder's byte that means nothing. A read of it returns only when earlier writes are in memory.
    pub flush_address: U64,
    pub flush_rkey: U32,
}

/// Where a message lies that its receiver may read.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub(super) struct Exposure {
    pub address: U64,
    pub len: U64,
    pub rkey: U32,
}

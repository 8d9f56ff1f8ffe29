//! What two NICs say to each other: a greeting each, then requests that are answered in order. A
//! packet of one byte only wakes its receiver.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most data in one packet.
pub(super) const PIECE_LEN: usize = 32 << 10;

/// The most that unanswered requests may [`cost`], so that a socket always has room for them and for
/// the replies to the peer's.
pub(super) const WINDOW: usize = 4 * cost(PIECE_LEN);

pub(super) const MAX_PACKET_LEN: usize = size_of::<Request>() + PIECE_LEN;

pub(super) const fn cost(len: usize) -> usize {
    len + 2048
}

pub(super) const PUT: u8 = 1;
pub(super) const GET: u8 = 2;
pub(super) const AMO: u8 = 3;
pub(super) const FETCHING_AMO: u8 = 4;
pub(super) const REPLY: u8 = 0x80;

/// One piece of a transaction. The bytes of a put follow.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Request {
    pub kind: u8,
    pub command: u8,
    pub len: u16,
    /// The bytes from here to the transaction's end. All must be allowed, so that none is moved otherwise.
    pub remaining: u32,
    pub handle: u64,
    pub address: u64,
    pub operands: [u64; 2],
}

/// [`REPLY`] and a return code. What was read follows.
pub(super) type Reply = [u8; 4];

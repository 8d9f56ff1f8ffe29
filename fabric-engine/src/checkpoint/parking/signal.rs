//! The frames by which two sides part and meet again. The engine never sees them.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::checkpoint::Lineage;

/// No header of the engine's starts so.
const MARK: u8 = 0xff;

bitflags::bitflags! {
    /// Kinds of signal. Those that are owed together go in this order.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Kinds: u8 {
        /// The receiver was restored to a state older than the sender has seen.
        const OUTDATED = 1;
        /// The sender has no such parting as the receiver wants to end.
        const UNKNOWN = 2;
        /// The first word of one that has been resumed, for the sake of its lineage.
        const HELLO = 4;
        /// The sender is ready for frames, and sends its own once it has heard the same.
        const RESUME = 8;
        /// The sender has had the receiver's `PAUSE`, and so every frame.
        const HEARD = 16;
        /// The sender's last frame has gone, and it touches the receiver's memory no more.
        const PAUSE = 32;
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Signal {
    mark: u8,
    kind: u8,
    /// Whether the sender is being suspended, as against answering one that is.
    is_leaving: u8,
    /// How often the two have parted.
    pub term: U32,
    /// The receiver's life as the sender knows it, or 0.
    pub to_life: U64,
    pub lineage: Lineage,
}

#[inline(always)]
pub(super) fn is_signal(header: &[u8]) -> bool {
    header.first() == Some(&MARK)
}

impl Signal {
    pub fn new(kind: Kinds, is_leaving: bool, term: u32, to_life: u64, lineage: Lineage) -> Self {
        Self {
            mark: MARK,
            kind: kind.bits(),
            is_leaving: is_leaving.into(),
            term: term.into(),
            to_life: to_life.into(),
            lineage,
        }
    }

    pub fn kind(&self) -> Kinds {
        Kinds::from_bits_retain(self.kind)
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving != 0
    }
}

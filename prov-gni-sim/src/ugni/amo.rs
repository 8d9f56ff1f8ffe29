//! The atomic memory operations of an Aries: one element of 32 or 64 bits.

use super::Return;

/// What is done to the element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum AmoCommand {
    /// Nothing: for fetching.
    Read,
    /// Adds integers, wrapping.
    Add,
    /// Keeps the smaller signed integer.
    Min,
    /// Keeps the larger signed integer.
    Max,
    /// Adds floats. The 64-bit form is broken in the hardware, and refused.
    FloatAdd,
    /// Keeps the smaller float.
    FloatMin,
    /// Keeps the larger float.
    FloatMax,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// And with the first operand, then exclusive or with the second. Plain and masked swaps are this.
    AndXor,
    /// Stores the second operand if the element has the bits of the first.
    CompareSwap,
}

impl AmoCommand {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        use AmoCommand::*;
        let all = [Read, Add, Min, Max, FloatAdd, FloatMin, FloatMax, And, Or, Xor, AndXor, CompareSwap];
        all.into_iter().find(|&command| command as u8 == code)
    }
}

/// One atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amo {
    /// What is done.
    pub command: AmoCommand,
    /// The size of the element: 4 or 8.
    pub len: usize,
    /// The bits of the operands. An element of 4 bytes uses the low halves.
    pub operands: [u64; 2],
}

impl Amo {
    /// Whether the device can do it to an element at `address`.
    pub fn check(&self, address: u64) -> Result<(), Return> {
        match (self.command, self.len) {
            (AmoCommand::FloatAdd, 8) => Err(Return::IllegalOp),
            (_, 4 | 8) if address.is_multiple_of(self.len as u64) => Ok(()),
            (_, 4 | 8) => Err(Return::AlignmentError),
            _ => Err(Return::InvalidParam),
        }
    }

    pub(super) fn writes(&self) -> bool {
        self.command != AmoCommand::Read
    }

    /// Changes an element of the checked size in place.
    pub(super) fn apply(&self, element: &mut [u8]) {
        macro_rules! step {
            ($bytes:expr, $word:ty, $signed:ty, $float:ty) => {{
                let (old, [first, second]) = (<$word>::from_ne_bytes(*$bytes), self.operands.map(|bits| bits as $word));
                let float = <$float>::from_bits;
                let first_if = |replaces: bool| if replaces { first } else { old };
                let new = match self.command {
                    AmoCommand::Read => old,
                    AmoCommand::Add => old.wrapping_add(first),
                    AmoCommand::Min => first_if((first as $signed) < old as $signed),
                    AmoCommand::Max => first_if(first as $signed > old as $signed),
                    AmoCommand::FloatAdd => (float(old) + float(first)).to_bits(),
                    AmoCommand::FloatMin => first_if(float(first) < float(old)),
                    AmoCommand::FloatMax => first_if(float(first) > float(old)),
                    AmoCommand::And => old & first,
                    AmoCommand::Or => old | first,
                    AmoCommand::Xor => old ^ first,
                    AmoCommand::AndXor => (old & first) ^ second,
                    AmoCommand::CompareSwap if old == first => second,
                    AmoCommand::CompareSwap => old,
                };
                *$bytes = new.to_ne_bytes();
            }};
        }
        if let Some(bytes) = element.first_chunk_mut::<8>() {
            step!(bytes, u64, i64, f64);
        } else if let Some(bytes) = element.first_chunk_mut::<4>() {
            step!(bytes, u32, i32, f32);
        }
    }
}

//! Which of libfabric's atomic operations an Aries has, and the command for each.

use fabric_core::{AtomicOp as Op, Datatype as Type};
use fabric_engine::carrier::DeviceAtomic;

use crate::ugni::{Amo, AmoCommand as Command};

pub(super) fn translate(atomic: &DeviceAtomic<'_>) -> Option<Amo> {
    let signed = matches!(atomic.datatype, Type::INT32 | Type::INT64);
    let integer = signed || matches!(atomic.datatype, Type::UINT32 | Type::UINT64);
    let float = matches!(atomic.datatype, Type::FLOAT | Type::DOUBLE);
    let len = atomic.datatype.size().filter(|_| integer || float)?;
    let [operand, compare] = [atomic.operand, atomic.compare].map(|bytes| match bytes.first_chunk() {
        Some(&word) => u64::from_ne_bytes(word),
        None => bytes.first_chunk().map_or(0, |&half| u32::from_ne_bytes(half).into()),
    });
    // The device compares bits, which is not how zero and NaN compare.
    let value = if len == 4 { f32::from_bits(compare as u32).into() } else { f64::from_bits(compare) };
    let compares_by_bits = integer || value.abs() > 0.0;
    let (command, operands) = match atomic.op {
        Op::READ => (Command::Read, [0, 0]),
        Op::WRITE => (Command::AndXor, [0, operand]),
        Op::MSWAP => (Command::AndXor, [!compare, operand & compare]),
        Op::CSWAP if compares_by_bits => (Command::CompareSwap, [compare, operand]),
        Op::SUM if integer => (Command::Add, [operand, 0]),
        Op::SUM if atomic.datatype == Type::FLOAT => (Command::FloatAdd, [operand, 0]),
        Op::MIN if signed => (Command::Min, [operand, 0]),
        Op::MAX if signed => (Command::Max, [operand, 0]),
        Op::MIN if float => (Command::FloatMin, [operand, 0]),
        Op::MAX if float => (Command::FloatMax, [operand, 0]),
        Op::BOR => (Command::Or, [operand, 0]),
        Op::BAND => (Command::And, [operand, 0]),
        Op::BXOR => (Command::Xor, [operand, 0]),
        _ => return None,
    };
    Some(Amo { command, len, operands })
}

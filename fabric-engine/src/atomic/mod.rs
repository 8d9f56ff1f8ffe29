//! Atomic operations on local memory, for every datatype.

mod number;

use std::cmp::Ordering::{Equal, Greater, Less};
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use fabric_core::{AtomicOp, Code, Datatype, ErrorKind, Fault, Result};
use number::{Complex, LongDouble, Number};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::fence;

use crate::offer::INJECT_LEN;

/// Works out one element's new value in place, from its operand and the value to compare with.
type Step = fn(AtomicOp, &mut [u8], &[u8], &[u8]);

/// How to do one operation to elements of one datatype.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    op: AtomicOp,
    step: Step,
    /// The size of an element.
    pub(crate) size: usize,
}

impl Arithmetic {
    pub(crate) fn new(datatype: Datatype, op: AtomicOp) -> Result<Self> {
        match step_of(datatype).zip(datatype.size()).filter(|_| is_defined(datatype, op)) {
            Some((step, size)) => Ok(Self { op, step, size }),
            None => {
                let fault = Fault::value(ErrorKind::Unsupported, "op", op, format!("is not defined for {datatype}"));
                Err(fault.one_of(AtomicOp::all().filter(|&op| is_defined(datatype, op))).into())
            }
        }
    }

    /// The most elements in one operation.
    pub(crate) fn max_count(&self) -> usize {
        INJECT_LEN / self.size
    }

    /// Works on one element atomically, and leaves its former value in `old`.
    ///
    /// # Safety
    ///
    /// `target` can be read for one element, and written unless the operation is a read.
    pub(crate) unsafe fn apply(&self, target: *mut u8, operand: &[u8], compare: &[u8], old: &mut [u8]) {
        macro_rules! exchange {
            ($atomic:ty, $word:ty) => {{
                // SAFETY: the element is aligned, and the caller vouches for it.
                let cell = unsafe { <$atomic>::from_ptr(target.cast()) };
                let update = |current: $word| {
                    let mut bytes = current.to_ne_bytes();
                    (self.step)(self.op, &mut bytes, operand, compare);
                    Some(<$word>::from_ne_bytes(bytes)).filter(|&new| new != current)
                };
                // Only a relaxed load is allowed on memory that may be read-only.
                let (Ok(former) | Err(former)) = cell.fetch_update(Release, Relaxed, update);
                fence(Acquire);
                old.copy_from_slice(&former.to_ne_bytes());
            }};
        }
        // The processor's own atomics also hold against other processes that share the memory.
        match (self.size, target.addr().is_multiple_of(self.size)) {
            (1, _) => exchange!(AtomicU8, u8),
            (2, true) => exchange!(AtomicU16, u16),
            (4, true) => exchange!(AtomicU32, u32),
            (8, true) => exchange!(AtomicU64, u64),
            (size, _) => {
                static WIDE: fabric_core::fork::Mutex<()> = fabric_core::fork::Mutex::new(());
                let _alone = WIDE.lock();
                let new = &mut [0; 32][..size];
                // SAFETY: the caller vouches for the element, and a read changes nothing.
                unsafe {
                    target.copy_to_nonoverlapping(new.as_mut_ptr(), size);
                    old.copy_from_slice(new);
                    (self.step)(self.op, new, operand, compare);
                    if new != old {
                        target.copy_from_nonoverlapping(new.as_ptr(), size);
                    }
                }
            }
        }
    }
}

fn is_defined(datatype: Datatype, op: AtomicOp) -> bool {
    use {AtomicOp as Op, Datatype as Type};
    let integer = datatype.0 <= Type::UINT64.0 || matches!(datatype, Type::INT128 | Type::UINT128);
    let complex = matches!(datatype, Type::FLOAT_COMPLEX | Type::DOUBLE_COMPLEX | Type::LONG_DOUBLE_COMPLEX);
    match op {
        Op::BOR | Op::BAND | Op::BXOR | Op::MSWAP => integer,
        Op::MIN | Op::MAX | Op::CSWAP_LE | Op::CSWAP_LT | Op::CSWAP_GE | Op::CSWAP_GT => !complex,
        _ => op.name().is_some(),
    }
}

fn step_of(datatype: Datatype) -> Option<Step> {
    Some(match datatype {
        Datatype::INT8 => step::<i8>,
        Datatype::UINT8 => step::<u8>,
        Datatype::INT16 => step::<i16>,
        Datatype::UINT16 => step::<u16>,
        Datatype::INT32 => step::<i32>,
        Datatype::UINT32 => step::<u32>,
        Datatype::INT64 => step::<i64>,
        Datatype::UINT64 => step::<u64>,
        Datatype::INT128 => step::<i128>,
        Datatype::UINT128 => step::<u128>,
        Datatype::FLOAT => step::<f32>,
        Datatype::DOUBLE => step::<f64>,
        Datatype::LONG_DOUBLE => step::<LongDouble>,
        Datatype::FLOAT_COMPLEX => step::<Complex<f32>>,
        Datatype::DOUBLE_COMPLEX => step::<Complex<f64>>,
        Datatype::LONG_DOUBLE_COMPLEX => step::<Complex<LongDouble>>,
        Datatype::FLOAT16 => step::<half::f16>,
        Datatype::BFLOAT16 => step::<half::bf16>,
        Datatype::FLOAT8_E4M3 => step::<float8::F8E4M3>,
        Datatype::FLOAT8_E5M2 => step::<float8::F8E5M2>,
        _ => return None,
    })
}

fn step<T: Number>(op: AtomicOp, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    if op == AtomicOp::READ {
        return;
    }
    let (old, given) = (T::load(target), T::load(operand));
    let order = || T::load(compare).compare(old);
    let mut bitwise = |combine: &dyn Fn(u8, usize) -> u8| {
        target.iter_mut().enumerate().for_each(|(index, byte)| *byte = combine(*byte, index));
        None
    };
    let given_if = |condition: bool| condition.then_some(given);
    let new = match op {
        AtomicOp::MIN => given_if(given.compare(old) == Some(Less)),
        AtomicOp::MAX => given_if(given.compare(old) == Some(Greater)),
        AtomicOp::SUM => Some(old.sum(given)),
        AtomicOp::DIFF => Some(old.difference(given)),
        AtomicOp::PROD => Some(old.product(given)),
        AtomicOp::LOR => Some(T::from_bool(old.is_true() || given.is_true())),
        AtomicOp::LAND => Some(T::from_bool(old.is_true() && given.is_true())),
        AtomicOp::LXOR => Some(T::from_bool(old.is_true() != given.is_true())),
        AtomicOp::BOR => bitwise(&|byte, index| byte | operand[index]),
        AtomicOp::BAND => bitwise(&|byte, index| byte & operand[index]),
        AtomicOp::BXOR => bitwise(&|byte, index| byte ^ operand[index]),
        AtomicOp::MSWAP => bitwise(&|byte, index| operand[index] & compare[index] | byte & !compare[index]),
        AtomicOp::CSWAP => given_if(order() == Some(Equal)),
        AtomicOp::CSWAP_NE => given_if(order() != Some(Equal)),
        AtomicOp::CSWAP_LE => given_if(matches!(order(), Some(Less | Equal))),
        AtomicOp::CSWAP_LT => given_if(order() == Some(Less)),
        AtomicOp::CSWAP_GE => given_if(matches!(order(), Some(Greater | Equal))),
        AtomicOp::CSWAP_GT => given_if(order() == Some(Greater)),
        _ => Some(given),
    };
    if let Some(new) = new {
        new.store(target);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The target's bytes after the operation, done at an aligned and at an odd address.
    fn outcome(datatype: Datatype, op: AtomicOp, target: &[u8], operand: &[u8], compare: &[u8]) -> Vec<u8> {
        let arithmetic = Arithmetic::new(datatype, op).unwrap();
        let [aligned, odd] = [0, 1].map(|shift| {
            let mut memory = [0u128; 3];
            let element = &mut zerocopy::IntoBytes::as_mut_bytes(&mut memory)[shift..][..target.len()];
            element.copy_from_slice(target);
            let mut old = vec![0; target.len()];
            // SAFETY: the element is borrowed for the call.
            unsafe { arithmetic.apply(element.as_mut_ptr(), operand, compare, &mut old) };
            assert_eq!(old, target);
            element.to_vec()
        });
        assert_eq!(aligned, odd);
        aligned
    }

    fn bytes<T: Number>(values: &[T]) -> Vec<u8> {
        let mut bytes = vec![0; size_of_val(values)];
        values.iter().zip(bytes.chunks_mut(size_of::<T>())).for_each(|(value, bytes)| value.store(bytes));
        bytes
    }

    #[test]
    fn integers_follow_the_manual() {
        use AtomicOp as Op;
        #[rustfmt::skip]
        let expected = [
            (Op::MIN, -3), (Op::MAX, 6), (Op::SUM, 3), (Op::DIFF, 9), (Op::PROD, -18), (Op::LOR, 1), (Op::LAND, 1),
            (Op::LXOR, 0), (Op::BOR, -1), (Op::BAND, 4), (Op::BXOR, -5), (Op::READ, 6), (Op::WRITE, -3), (Op::CSWAP, 6),
            (Op::CSWAP_NE, -3), (Op::CSWAP_LE, -3), (Op::CSWAP_LT, -3), (Op::CSWAP_GE, 6), (Op::CSWAP_GT, 6), (Op::MSWAP, 5),
        ];
        for (op, result) in expected {
            let got = outcome(Datatype::INT32, op, &bytes(&[6]), &bytes(&[-3]), &bytes(&[3]));
            assert_eq!(got, bytes::<i32>(&[result]), "{op}");
        }
    }

    #[test]
    fn wide_and_narrow_floats_multiply() {
        let long = |parts: [f64; 2]| bytes(&parts.map(LongDouble::new));
        let product = outcome(Datatype::LONG_DOUBLE_COMPLEX, AtomicOp::PROD, &long([1., 2.]), &long([3., 4.]), &[]);
        assert_eq!(product, long([-5., 10.]));
        assert_eq!(outcome(Datatype::FLOAT8_E4M3, AtomicOp::PROD, &[0x40], &[0x44], &[]), [0x4c], "2 * 3");
        let half = |value| bytes(&[half::f16::from_f32(value)]);
        assert_eq!(outcome(Datatype::FLOAT16, AtomicOp::PROD, &half(1.5), &half(-4.), &[]), half(-6.));
    }

    #[test]
    fn not_a_number_equals_nothing() {
        let (nan, one) = (bytes(&[f64::NAN]), bytes(&[1f64]));
        assert_eq!(outcome(Datatype::DOUBLE, AtomicOp::CSWAP, &nan, &one, &nan), nan);
        assert_eq!(outcome(Datatype::DOUBLE, AtomicOp::CSWAP_NE, &nan, &one, &nan), one);
    }

    #[test]
    fn an_undefined_pair_is_refused_with_what_is_defined() {
        let error = Arithmetic::new(Datatype::FLOAT, AtomicOp::BOR).err().unwrap().to_string();
        assert!(error.starts_with("op FI_BOR is not defined for FI_FLOAT") && error.contains("FI_SUM"), "{error}");
    }
}

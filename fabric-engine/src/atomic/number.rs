//! The arithmetic of each datatype, over its bytes.

use std::cmp::Ordering;
use std::ffi::{c_char, c_int};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

pub(super) trait Number: Copy {
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    fn from_bool(truth: bool) -> Self;
    fn sum(self, other: Self) -> Self;
    fn difference(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn compare(self, other: Self) -> Option<Ordering>;

    fn is_true(self) -> bool {
        self.compare(Self::from_bool(false)) != Some(Ordering::Equal)
    }
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes[index])
}

macro_rules! native {
    ($($number:ty),* => $sum:path, $difference:path, $product:path) => {$(
        impl Number for $number {
            fn load(bytes: &[u8]) -> Self { Self::from_ne_bytes(array(bytes)) }
            fn store(self, bytes: &mut [u8]) { bytes.copy_from_slice(&self.to_ne_bytes()) }
            fn from_bool(truth: bool) -> Self { Self::from(truth) }
            fn sum(self, other: Self) -> Self { $sum(self, other) }
            fn difference(self, other: Self) -> Self { $difference(self, other) }
            fn product(self, other: Self) -> Self { $product(self, other) }
            fn compare(self, other: Self) -> Option<Ordering> { self.partial_cmp(&other) }
        }
    )*};
}

native!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128 => Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
native!(f32, f64 => std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

macro_rules! narrow_float {
    ($($number:ty: $bits:ty),*) => {$(
        impl Number for $number {
            fn load(bytes: &[u8]) -> Self { Self::from_bits(<$bits>::load(bytes)) }
            fn store(self, bytes: &mut [u8]) { self.to_bits().store(bytes) }
            fn from_bool(truth: bool) -> Self { Self::from_f32(truth.into()) }
            fn sum(self, other: Self) -> Self { Self::from_f32(self.to_f32() + other.to_f32()) }
            fn difference(self, other: Self) -> Self { Self::from_f32(self.to_f32() - other.to_f32()) }
            fn product(self, other: Self) -> Self { Self::from_f32(self.to_f32() * other.to_f32()) }
            fn compare(self, other: Self) -> Option<Ordering> { self.to_f32().partial_cmp(&other.to_f32()) }
        }
    )*};
}

narrow_float!(f16: u16, bf16: u16, F8E4M3: u8, F8E5M2: u8);

/// C's `long double`.
#[derive(Clone, Copy)]
pub(super) struct LongDouble([u8; 16]);

// SAFETY: these match long_double.c, whose functions touch only the 16 bytes of each reference.
unsafe extern "C" {
    safe fn rfabric_long_double_combine(result: &mut [u8; 16], a: &[u8; 16], operation: c_char, b: &[u8; 16]);
    safe fn rfabric_long_double_compare(a: &[u8; 16], b: &[u8; 16]) -> c_int;
    safe fn rfabric_long_double_from(result: &mut [u8; 16], value: f64);
}

impl LongDouble {
    pub(super) fn new(value: f64) -> Self {
        let mut result = [0; 16];
        rfabric_long_double_from(&mut result, value);
        Self(result)
    }

    fn combine(self, operation: u8, other: Self) -> Self {
        let mut result = [0; 16];
        rfabric_long_double_combine(&mut result, &self.0, operation as c_char, &other.0);
        Self(result)
    }
}

impl Number for LongDouble {
    fn load(bytes: &[u8]) -> Self {
        Self(array(bytes))
    }

    fn store(self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.0);
    }

    fn from_bool(truth: bool) -> Self {
        Self::new(truth.into())
    }

    fn sum(self, other: Self) -> Self {
        self.combine(b'+', other)
    }

    fn difference(self, other: Self) -> Self {
        self.combine(b'-', other)
    }

    fn product(self, other: Self) -> Self {
        self.combine(b'*', other)
    }

    fn compare(self, other: Self) -> Option<Ordering> {
        Some(rfabric_long_double_compare(&self.0, &other.0)).filter(|&order| order != 2).map(|order| order.cmp(&0))
    }
}

/// A real and an imaginary part.
#[derive(Clone, Copy)]
pub(super) struct Complex<T>(T, T);

impl<T: Number> Number for Complex<T> {
    fn load(bytes: &[u8]) -> Self {
        let (real, imaginary) = bytes.split_at(size_of::<T>());
        Self(T::load(real), T::load(imaginary))
    }

    fn store(self, bytes: &mut [u8]) {
        let (real, imaginary) = bytes.split_at_mut(size_of::<T>());
        self.0.store(real);
        self.1.store(imaginary);
    }

    fn from_bool(truth: bool) -> Self {
        Self(T::from_bool(truth), T::from_bool(false))
    }

    fn sum(self, other: Self) -> Self {
        Self(self.0.sum(other.0), self.1.sum(other.1))
    }

    fn difference(self, other: Self) -> Self {
        Self(self.0.difference(other.0), self.1.difference(other.1))
    }

    fn product(self, other: Self) -> Self {
        let real = self.0.product(other.0).difference(self.1.product(other.1));
        Self(real, self.0.product(other.1).sum(self.1.product(other.0)))
    }

    fn compare(self, other: Self) -> Option<Ordering> {
        let equal = Some(Ordering::Equal);
        equal.filter(|_| self.0.compare(other.0) == equal && self.1.compare(other.1) == equal)
    }
}

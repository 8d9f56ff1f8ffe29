//! Memory for transfers. It is never freed, so no mistake of a provider or a case can outlive it.

use std::ops::Range;
use std::sync::LazyLock;

use fabric_core::{Descriptor, IoVec};

/// What memory holds before a transfer, and what surrounds it.
pub(crate) const UNTOUCHED: u8 = 0xa5;

const GUARD: usize = 64;

/// Bytes that differ with the seed, and do not repeat at any power of two.
pub(crate) fn pattern(len: usize, seed: usize) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..PERIOD as u64).map(|n| ((n * n + n).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
    });
    let mut bytes = Vec::with_capacity(len);
    let mut start = seed.wrapping_mul(7919) % PERIOD;
    while bytes.len() < len {
        bytes.extend_from_slice(&NOISE[start..PERIOD.min(start + len - bytes.len())]);
        start = 0;
    }
    bytes
}

#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) span: IoVec,
    pub(crate) descriptor: Descriptor,
    /// Whether guard bytes lie on both sides.
    guarded: bool,
}

impl Memory {
    /// Untouched memory, aligned for any atomic element.
    pub(super) fn new(len: usize) -> Self {
        let whole = vec![UNTOUCHED; len + 3 * GUARD].leak().as_mut_ptr();
        let base = whole.wrapping_add(GUARD + whole.align_offset(GUARD));
        Self { span: IoVec { base, len }, descriptor: Descriptor::default(), guarded: true }
    }

    pub(crate) fn len(self) -> usize {
        self.span.len
    }

    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        Self {
            span: IoVec { base: self.span.base.wrapping_add(range.start), len: range.len() },
            guarded: false,
            ..self
        }
    }

    /// It in `count` parts of different lengths.
    pub(crate) fn split(self, count: usize) -> Vec<Self> {
        let edge = |index: usize| self.len() * index * index / (count * count);
        (0..count).map(|index| self.part(edge(index)..edge(index + 1))).collect()
    }

    pub(crate) fn set(self, bytes: &[u8]) -> Self {
        assert_eq!(bytes.len(), self.len());
        // SAFETY: the memory is never freed, and no reference to it exists.
        unsafe { self.span.base.copy_from(bytes.as_ptr(), bytes.len()) };
        self
    }

    pub(crate) fn bytes(self) -> Vec<u8> {
        self.around(0)
    }

    /// Its first eight bytes as a number.
    pub(crate) fn word(self) -> u64 {
        self.part(0..8).bytes().try_into().map_or(0, u64::from_ne_bytes)
    }

    /// Asserts that it holds `expected` and after that is untouched, and that nothing around it changed.
    #[track_caller]
    pub(crate) fn holds(self, expected: &[u8]) {
        let margin = if self.guarded { GUARD } else { 0 };
        let found = self.around(margin);
        let mut wanted = vec![UNTOUCHED; found.len()];
        wanted[margin..][..expected.len()].copy_from_slice(expected);
        if found != wanted {
            let at = found.iter().zip(&wanted).position(|(found, wanted)| found != wanted).unwrap_or(0);
            let (offset, len) = (at as isize - margin as isize, expected.len());
            panic!("after a transfer of {len} bytes, byte {offset} is {:#04x} and not {:#04x}", found[at], wanted[at]);
        }
    }

    #[track_caller]
    pub(crate) fn holds_pattern(self, seed: usize) {
        self.holds(&pattern(self.len(), seed));
    }

    fn around(self, margin: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.len() + 2 * margin];
        // SAFETY: the memory and its guards are never freed.
        unsafe { self.span.base.sub(margin).copy_to(bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }
}

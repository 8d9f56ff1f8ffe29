//! Frames: a short header and a payload, neither of which a carrier interprets.

use fabric_core::IoVec;

/// The longest header. The header of a usual message has 24 bytes.
pub const MAX_HEADER_LEN: usize = 160;

/// The most segments in a payload.
pub const MAX_SEGMENTS: usize = 8;

/// A payload up to this size can always be copied, and is always delivered whole.
pub const SMALL_PAYLOAD_LEN: usize = 8192;

/// The highest [`Properties::eager_max`](super::Properties::eager_max).
pub const MAX_EAGER_LEN: usize = 512 << 10;

/// The length of an [`Inline`] frame's header.
pub const INLINE_HEADER_LEN: usize = 24;
/// The longest payload of an [`Inline`] frame.
pub const INLINE_PAYLOAD_LEN: usize = crate::memory::SHORT_LEN;

/// The bytes of a frame after its header.
#[derive(Clone, Copy, Debug, Default)]
pub struct Payload<'a> {
    /// At most [`MAX_SEGMENTS`] stretches, of which some may be empty and null. The list lasts only
    /// for the call.
    pub segments: &'a [IoVec],
    /// The sum of their lengths.
    pub len: usize,
}

impl Payload<'_> {
    /// The payload's bytes.
    ///
    /// # Safety
    ///
    /// The segments can be read.
    pub unsafe fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        // SAFETY: the caller vouches for the segments.
        unsafe { crate::memory::gather(self.segments, &mut bytes) };
        bytes
    }

    /// Copies the payload to `destination`.
    ///
    /// # Safety
    ///
    /// The segments can be read, and `destination` can be written for `len` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(&self, mut destination: *mut u8) {
        for segment in self.segments {
            // SAFETY: the lengths add up to `len`, for which the caller vouches.
            unsafe {
                crate::memory::copy(segment.base, destination, segment.len);
                destination = destination.add(segment.len);
            }
        }
    }
}

/// A frame so short that every instruction on its way counts.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a> {
    header: [u64; INLINE_HEADER_LEN / 8],
    payload: &'a [u8],
}

impl<'a> Inline<'a> {
    /// The frame whose header has the bytes of these words, if the payload is short enough.
    #[inline(always)]
    pub fn new(header: [u64; INLINE_HEADER_LEN / 8], payload: &'a [u8]) -> Option<Self> {
        (payload.len() <= INLINE_PAYLOAD_LEN).then_some(Self { header, payload })
    }

    /// The header and the payload.
    #[inline(always)]
    pub fn parts(&self) -> (&[u8], &'a [u8]) {
        (zerocopy::IntoBytes::as_bytes(&self.header), self.payload)
    }

    /// At most [`INLINE_PAYLOAD_LEN`].
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.payload.len()
    }

    /// Copies the header, and the payload right after it.
    ///
    /// # Safety
    ///
    /// `destination` can be written for both.
    #[inline(always)]
    pub unsafe fn copy_to(&self, destination: *mut u8) {
        // SAFETY: the caller vouches for the destination, and `new` checked the length.
        unsafe {
            crate::memory::copy_short(self.payload.as_ptr(), destination.add(INLINE_HEADER_LEN), self.payload.len());
            destination.cast::<[u64; INLINE_HEADER_LEN / 8]>().write_unaligned(self.header);
        }
    }
}

//! The numbers at which the protocol changes its ways. A test can bring them within reach of a short run.

/// Counts and bytes.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// What keeping a message costs beyond its payload.
    pub overhead: usize,
    /// An endpoint withholds credit while it keeps more than this in unexpected messages.
    pub unexpected: usize,
    /// The latest peers to fail are kept, for the status and for what they may still have on its way.
    pub remembered: u32,
    /// The fewest comings and goings of peers between two sweeps.
    pub sweep_interval: usize,
    /// The most that waits, as injects, for the first contact with a peer. Each counts 128 bytes more than it has.
    pub first_injects: usize,
    /// A larger payload is striped where there are several rails. It is at least a small payload's length.
    pub striped: usize,
}

#[cfg(feature = "test-hooks")]
thread_local!(static OF_THIS_THREAD: std::cell::Cell<Thresholds> = const { std::cell::Cell::new(Thresholds::USUAL) });

impl Thresholds {
    /// Those of every build that is not a test's.
    pub const USUAL: Self = Self {
        overhead: 128,
        unexpected: 32 << 20,
        remembered: 64,
        sweep_interval: 64,
        first_injects: 256 << 10,
        striped: 256 << 10,
    };

    #[inline(always)]
    pub(super) fn get() -> Self {
        #[cfg(feature = "test-hooks")]
        return OF_THIS_THREAD.get();
        #[cfg(not(feature = "test-hooks"))]
        Self::USUAL
    }

    /// Makes them those of the endpoints that this thread steps. None may be open.
    #[cfg(feature = "test-hooks")]
    pub fn set(self) {
        OF_THIS_THREAD.set(self);
    }
}

//! Seeded faults.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How often each kind of fault strikes, from 0 (never) to 1 (at every chance).
///
/// Whether the n-th chance of one kind strikes depends on the seed and on nothing else, so a run
/// that makes the same calls meets the same faults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FaultPlan {
    /// Chooses the faults.
    pub seed: u64,
    /// A transaction or a short message is lost, with no effect at its target.
    pub transaction_errors: f64,
    /// A mailbox that has credits seems to have none. It never strikes twice running.
    pub exhausted_credits: f64,
    /// A completion queue loses an event, and reports an overrun.
    pub queue_overruns: f64,
    /// A registration is refused as if memory descriptors had run out.
    pub refused_registrations: f64,
}

/// Deals out the faults of a plan.
#[derive(Debug, Default)]
pub struct Injector {
    plan: FaultPlan,
    chances: [AtomicU64; 5],
}

impl Injector {
    /// Starts at the plan's beginning.
    pub fn new(plan: FaultPlan) -> Self {
        Self { plan, ..Self::default() }
    }

    pub(super) fn seed(&self) -> u64 {
        self.plan.seed
    }

    pub(super) fn loses_transaction(&self) -> bool {
        self.strikes(0, self.plan.transaction_errors)
    }

    /// These are counted apart, because the clock decides when the engine's acknowledgements go.
    pub(super) fn loses_short_message(&self) -> bool {
        self.strikes(4, self.plan.transaction_errors)
    }

    pub(super) fn hides_credits(&self) -> bool {
        self.strikes(1, self.plan.exhausted_credits)
    }

    pub(super) fn overruns_queue(&self) -> bool {
        self.strikes(2, self.plan.queue_overruns)
    }

    pub(super) fn refuses_registration(&self) -> bool {
        self.strikes(3, self.plan.refused_registrations)
    }

    fn strikes(&self, kind: usize, rate: f64) -> bool {
        rate > 0.0 && {
            let draw = mix(mix(mix(self.plan.seed) ^ kind as u64) ^ self.chances[kind].fetch_add(1, Relaxed));
            ((draw >> 11) as f64) < rate * (1u64 << 53) as f64
        }
    }
}

/// One step of SplitMix64. It is spelled out so that no dependency's release can change a seed's faults.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

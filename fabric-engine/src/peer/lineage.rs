//! Telling that a peer was restored to a state older than this side has seen.
//!
//! Each resumption starts an *era*, with a number and a random mark. Two copies that start from one
//! image draw different marks, so a peer that has met one of them knows the other for outdated.

use std::fmt::Display;

use fabric_core::{ErrorKind, Fault};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// One endpoint's own past.
#[derive(Debug)]
pub(super) struct History {
    life: u64,
    era: u32,
    mark: u64,
    /// The last era in which it forgot a peer.
    forgot_in: u32,
}

/// What an endpoint says of its past whenever it calls or answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Lineage {
    life: U64,
    mark: U64,
    era: U32,
    /// The last earlier era in which it spoke to this peer.
    spoke_in: U32,
}

/// What one side remembers of a peer's past. It outlasts the peer's failure.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Acquaintance {
    seen: Lineage,
    /// The last two of this side's eras in which it spoke to the peer, the later first.
    spoke_in: [u32; 2],
    has_spoken: bool,
}

impl History {
    /// The past of the endpoint with this identity, which has just been opened.
    pub(super) fn new(life: u64) -> Self {
        Self { life, era: 0, mark: 0, forgot_in: 0 }
    }

    /// Starts an era.
    pub(super) fn advance(&mut self, mark: u64) {
        (self.mark, self.era) = (mark, self.era.saturating_add(1));
    }

    /// Notes that an [`Acquaintance`] has been dropped. Its peer may come back, and remember this side.
    pub(super) fn forget_one(&mut self) {
        self.forgot_in = self.era;
    }

    /// One that has not cannot be outdated, whatever a peer says.
    pub(super) fn has_resumed(&self) -> bool {
        self.era > 0
    }
}

impl Lineage {
    /// How often the peer has resumed.
    pub(super) fn era(&self) -> u32 {
        self.era.get()
    }

    /// What ends the operations bound for an outdated peer.
    pub(super) fn refusal(address: impl Display) -> Fault {
        let reason = format!("the peer at {address} was restored to a state older than this process has seen");
        Fault::new(ErrorKind::ConnectionAborted, reason)
    }
}

impl Acquaintance {
    /// What to tell the peer now.
    pub(super) fn present(&mut self, own: &History) -> Lineage {
        if !std::mem::replace(&mut self.has_spoken, true) {
            // It may be one that was forgotten, and that was spoken to in any era until then.
            self.spoke_in = [own.forgot_in, own.forgot_in.saturating_sub(1)];
        }
        if self.spoke_in[0] != own.era {
            self.spoke_in = [own.era, self.spoke_in[0]];
        }
        Lineage { life: own.life.into(), mark: own.mark.into(), era: own.era.into(), spoke_in: self.spoke_in[1].into() }
    }

    /// Whether this was said in an earlier era than the last that was heard of.
    pub(super) fn has_seen_beyond(&self, said: &Lineage) -> bool {
        self.seen.life == said.life && said.era() < self.seen.era()
    }

    /// Whether the speaker lacks an era in which this side has met it.
    pub(super) fn finds_outdated(&self, said: &Lineage) -> bool {
        let is_same_era = (said.era, said.mark) == (self.seen.era, self.seen.mark);
        let follows = self.seen.era() < said.era() && self.seen.era() <= said.spoke_in.get();
        self.seen.life == said.life && !is_same_era && !follows
    }

    /// Remembers a lineage that is not outdated.
    pub(super) fn note(&mut self, said: &Lineage) {
        self.seen = *said;
    }
}

#[cfg(test)]
mod tests {
    use fabric_core::system::nonce;

    use super::*;

    /// A process with one peer, as an image would hold it.
    struct Image(History, Acquaintance);

    impl Image {
        fn restore(&self) -> Self {
            let mut history = History { ..self.0 };
            history.advance(nonce());
            Self(history, self.1)
        }

        fn is_taken_by(&mut self, peer: &mut Acquaintance) -> bool {
            let said = self.1.present(&self.0);
            !peer.finds_outdated(&said) && {
                peer.note(&said);
                true
            }
        }
    }

    #[test]
    fn one_line_of_descent_is_taken_whichever_of_its_calls_are_heard() {
        for heard in 0..1u32 << 10 {
            let (mut process, mut peer) =
                (Image(History::new(nonce()), Acquaintance::default()), Acquaintance::default());
            for era in 0..5 {
                match heard >> (2 * era) & 3 {
                    0 => {}
                    1 => _ = process.1.present(&process.0),
                    _ => assert!(process.is_taken_by(&mut peer) && process.is_taken_by(&mut peer)),
                }
                process = process.restore();
            }
        }
    }

    #[test]
    fn a_peer_that_was_forgotten_still_takes_this_side() {
        for (before, after) in [(0, 0), (0, 2), (2, 0), (1, 1)] {
            let rest = |image: Image, count| (0..count).fold(image, |image, _| image.restore());
            let (process, mut peer) = (Image(History::new(nonce()), Acquaintance::default()), Acquaintance::default());
            let mut process = rest(process, 2);
            assert!(process.is_taken_by(&mut peer));
            let mut process = rest(process, before);
            process.1 = Acquaintance::default();
            process.0.forget_one();
            assert!(rest(process, after).is_taken_by(&mut peer));
        }
    }

    #[test]
    fn a_second_copy_is_outdated_once_the_peer_has_met_the_first() {
        for (first_rests, second_rests) in [(0, 0), (0, 2), (2, 0)] {
            let (image, mut peer) = (Image(History::new(nonce()), Acquaintance::default()), Acquaintance::default());
            let copy = |rests| (0..rests).fold(image.restore(), |copy, _| copy.restore());
            assert!(copy(first_rests).is_taken_by(&mut peer));
            assert!(!copy(second_rests).is_taken_by(&mut peer));
            assert!(Image(History::new(nonce()), Acquaintance::default()).is_taken_by(&mut peer));
        }
    }
}

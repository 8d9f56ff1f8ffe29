//! Credits, which keep a sender within the receive buffers that its peer has for it.
//!
//! Each send takes one, and every send's stamp returns what its sender has received. Where nothing flows back, a
//! `CREDIT` message does that. The receiver has one more buffer for those, so only one is ever on its way. A sender's
//! last credit is kept for waking a receiver that does not poll.

use super::wire::{self, Stamp};

/// The fewest credits with which data can flow.
pub(super) const LEAST_WINDOW: u8 = 2;
/// Counts are compared modulo 256.
pub(super) const MOST_WINDOW: u8 = 127;

/// Both directions of one connection.
#[derive(Default)]
pub(super) struct Credit {
    used: u8,
    pub limit: u8,

    /// How many frames the engine has had.
    pub delivered: u32,
    received: u8,
    granted: u8,
    /// How far ahead of `received` a grant is.
    pub window: u8,
    /// How many more arrivals show that the peer has had the last `CREDIT`.
    unseen: u8,
    /// Whether a `CREDIT` is due.
    pub is_owed: bool,
}

impl Credit {
    pub fn new(window: u8) -> Self {
        Self { granted: window, window, ..Self::default() }
    }

    #[inline(always)]
    fn left(&self) -> i8 {
        self.limit.wrapping_sub(self.used) as i8
    }

    #[inline(always)]
    pub fn can_send(&self) -> bool {
        self.left() > 1
    }

    pub fn can_wake(&self) -> bool {
        self.left() > 0
    }

    /// Lets one more send go, which at worst waits for a buffer.
    pub fn overdraw(&mut self) {
        if !self.can_send() {
            self.limit = self.used.wrapping_add(2);
        }
    }

    /// How many more sends the peer may post.
    pub fn outstanding(&self) -> u8 {
        (self.granted.wrapping_sub(self.received) as i8).max(0) as u8
    }

    /// The immediate data of the next send.
    #[inline(always)]
    pub fn stamp(&mut self, kind: u8, header_len: usize) -> u32 {
        if kind == wire::CREDIT {
            // After a window has shrunk, the peer may send less than it had been granted.
            self.unseen = self.outstanding().min(self.window - 1);
        } else {
            self.used = self.used.wrapping_add(1);
        }
        (self.granted, self.is_owed) = (self.received.wrapping_add(self.window), false);
        Stamp { kind, header_len, delivered: self.delivered & wire::COUNT_MASK, limit: self.granted }.pack()
    }

    /// Counts an arrival, and says whether that has made a `CREDIT` due.
    #[inline(always)]
    pub fn take(&mut self, stamp: Stamp) -> bool {
        self.limit = stamp.limit;
        if stamp.kind == wire::CREDIT {
            return false;
        }
        (self.received, self.unseen) = (self.received.wrapping_add(1), self.unseen.saturating_sub(1));
        self.outstanding() <= self.window / 2 && self.unseen == 0 && !std::mem::replace(&mut self.is_owed, true)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_sender_gets_credit_after_its_window_has_shrunk() {
        let (mut sender, mut receiver) = (Credit { limit: 100, ..Credit::new(4) }, Credit::new(100));
        receiver.window = 4;
        for _ in 0..3 {
            sender.take(Stamp::unpack(receiver.stamp(wire::CREDIT, 0)));
            while sender.can_send() {
                receiver.take(Stamp::unpack(sender.stamp(wire::WHOLE, 0)));
            }
            assert!(receiver.is_owed);
        }
    }

    /// Both sides send whenever they may and read at random, so every order of crossing messages comes up.
    #[test]
    fn no_more_is_on_its_way_than_the_receiver_has_buffers_and_neither_side_starves() {
        for (window, senders) in [LEAST_WINDOW, 3, 4, 15, MOST_WINDOW].into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
            let mut sides = [(); 2].map(|()| Credit { limit: window, ..Credit::new(window) });
            let (mut wires, mut sent, mut random) = ([VecDeque::new(), VecDeque::new()], [0; 2], 1u64);
            for _ in 0..100_000 {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let (at, action) = ((random >> 40) as usize % 2, (random >> 50) % 3);
                let side = &mut sides[at];
                match action {
                    0 if at < senders && side.can_send() => {
                        wires[1 - at].push_back(side.stamp(wire::WHOLE, 0));
                        sent[at] += 1;
                    }
                    1 if side.is_owed => wires[1 - at].push_back(side.stamp(wire::CREDIT, 0)),
                    2 => _ = wires[at].pop_front().map(|stamp| side.take(Stamp::unpack(stamp))),
                    _ => {}
                }
                assert!(wires.iter().all(|wire| wire.len() <= usize::from(window) + 1), "window {window}");
            }
            assert!(sent[..senders].iter().all(|&sent| sent > 3000), "window {window}: {sent:?}");
        }
    }
}

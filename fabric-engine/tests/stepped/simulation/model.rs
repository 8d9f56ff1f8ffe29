//! What the manual promises of a job, checked against all that its processes saw.

use std::collections::{HashMap, HashSet};

use fabric_core::{Completion, CompletionFlags, ErrorKind, OpFlags};

use crate::node::{Outcome, pattern};
use crate::wire::COPY_MAX;
use crate::world::Ending;

pub const SLOT_KEY: u64 = 1;
pub const COUNTER_KEY: u64 = 2;

/// Each node has a slot of each length to itself, in every node's region.
pub const SLOTS: [usize; 2] = [24, COPY_MAX + 500];

pub fn slot_address(owner: usize, slot: usize) -> usize {
    owner * SLOTS.iter().sum::<usize>() + SLOTS[..slot].iter().sum::<usize>()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Send {
        tag: u64,
        len: usize,
        level: OpFlags,
    },
    Receive {
        from: Option<usize>,
        tag: Option<u64>,
    },
    Write(usize),
    Read(usize),
    Increment,
    /// An access with a wrong key, or beyond the region.
    Trespass,
}

/// An operation. Its place in the model's list seeds its bytes, and goes with a message as its CQ data.
#[derive(Debug)]
pub struct Entry {
    pub life: usize,
    /// The number that its node knows it by.
    pub operation: usize,
    pub to: usize,
    /// The life that had the address `to` at the call.
    pub target: Option<usize>,
    pub act: Act,
    /// Its connection was broken at the call, or broke later.
    pub is_hurt: bool,
}

#[derive(Default)]
struct Life {
    at: usize,
    /// Set if it ended before the job did.
    ending: Option<Ending>,
    buffers: Vec<Vec<u8>>,
    outcomes: HashMap<usize, Outcome>,
    counter: u64,
}

/// How often each thing happened, which shows that the checks have had something to check.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    operations: usize,
    failed: usize,
    received: usize,
    received_after_closing: usize,
    reads_checked: usize,
    resets: usize,
    deaths: usize,
    pub suspensions: usize,
}

impl Tally {
    fn counts(&mut self) -> [&mut usize; 8] {
        let Self { operations, failed, received, received_after_closing, reads_checked, resets, deaths, suspensions } =
            self;
        [operations, failed, received, received_after_closing, reads_checked, resets, deaths, suspensions]
    }

    pub fn has_all_kinds(mut self) -> bool {
        self.counts().iter().all(|count| **count > 100)
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, mut other: Self) {
        self.counts().into_iter().zip(other.counts()).for_each(|(sum, count)| *sum += *count);
    }
}

pub struct Model {
    pub nodes: usize,
    pub entries: Vec<Entry>,
    /// The life at each address.
    pub living: Vec<Option<usize>>,
    lives: Vec<Life>,
    pub is_over: bool,
    pub tally: Tally,
}

fn completion_of(outcome: &Outcome) -> &Completion {
    outcome.as_ref().unwrap_or_else(|failure| &failure.completion)
}

/// Whether a receive has met a message, whatever became of that.
pub fn is_receipt(outcome: &Outcome) -> bool {
    completion_of(outcome).flags.contains(CompletionFlags::RECV | CompletionFlags::REMOTE_CQ_DATA)
}

impl Model {
    pub fn new(nodes: usize) -> Self {
        let (entries, lives, tally) = Default::default();
        Self { nodes, entries, living: vec![None; nodes], lives, is_over: false, tally }
    }

    pub fn begin_life(&mut self, at: usize) -> usize {
        self.lives.push(Life { at, ..Life::default() });
        *self.living[at].insert(self.lives.len() - 1)
    }

    pub fn end_life(
        &mut self,
        life: usize,
        ending: Ending,
        buffers: Vec<Vec<u8>>,
        outcomes: HashMap<usize, Outcome>,
        counter: u64,
    ) {
        let (at, ending) = (self.lives[life].at, Some(ending).filter(|_| !self.is_over));
        (self.lives[life], self.living[at]) = (Life { at, ending, buffers, outcomes, counter }, None);
        self.tally.deaths += usize::from(ending.is_some());
    }

    /// The connection between two addresses has been reset.
    pub fn hurt(&mut self, a: usize, b: usize) {
        self.tally.resets += 1;
        for entry in &mut self.entries {
            entry.is_hurt |= a != b && [(a, b), (b, a)].contains(&(self.lives[entry.life].at, entry.to));
        }
    }

    pub fn sent_to(&self, life: usize) -> usize {
        self.entries.iter().filter(|entry| entry.target == Some(life) && matches!(entry.act, Act::Send { .. })).count()
    }

    fn outcome(&self, entry: &Entry) -> Option<&Outcome> {
        self.lives[entry.life].outcomes.get(&entry.operation)
    }

    fn has_succeeded(&self, entry: &Entry) -> bool {
        self.outcome(entry).is_some_and(Result::is_ok)
    }

    fn buffer(&self, entry: &Entry) -> &[u8] {
        &self.lives[entry.life].buffers[entry.operation]
    }

    fn target_survived(&self, entry: &Entry) -> bool {
        entry.target.is_some_and(|target| self.lives[target].ending.is_none())
    }

    pub fn check(mut self) -> Tally {
        self.tally.operations = self.entries.len();
        self.check_failures();
        let takers = self.check_receipts();
        self.check_deliveries(&takers);
        self.check_order(&takers);
        self.check_reads();
        self.check_counters();
        self.tally
    }

    /// An operation fails only for a fault of its own pair, and then names the peer.
    fn check_failures(&mut self) {
        for entry in self.entries.iter().filter(|entry| !matches!(entry.act, Act::Receive { .. })) {
            match self.lives[entry.life].outcomes.get(&entry.operation) {
                Some(Ok(_)) => {
                    // A plain send only says that its buffer is free.
                    let needs_nobody = matches!(entry.act, Act::Send { .. }) && !self.is_vouched_for(entry);
                    assert!(
                        entry.act != Act::Trespass && (entry.target.is_some() || needs_nobody),
                        "{entry:?} succeeded"
                    );
                }
                Some(Err(failure)) if failure.error.kind() == ErrorKind::ConnectionReset => {
                    assert!(entry.is_hurt || !self.target_survived(entry), "{entry:?}: {}", failure.error);
                    assert!(failure.error.to_string().contains(&format!("step://{}", entry.to)));
                    self.tally.failed += 1;
                }
                Some(Err(failure)) => {
                    let is_refusal = matches!(failure.error.kind(), ErrorKind::KeyRejected | ErrorKind::AccessDenied);
                    assert!(entry.act == Act::Trespass && is_refusal, "{entry:?}: {}", failure.error);
                }
                None => {}
            }
        }
    }

    fn takes(&self, receive: &Entry, send: &Entry) -> bool {
        let (Act::Receive { from, tag: wanted }, Act::Send { tag, .. }) = (receive.act, send.act) else { return false };
        let is_its_sender = from.is_none_or(|from| from == self.lives[send.life].at);
        receive.target == send.target && is_its_sender && wanted.is_none_or(|wanted| wanted == tag)
    }

    /// Each message is taken once at most, by a receive that asks for it, with its own bytes. Gives that receive.
    fn check_receipts(&self) -> HashMap<usize, usize> {
        let mut takers = HashMap::new();
        for (number, receive) in self.entries.iter().enumerate() {
            let Some(outcome) = self.outcome(receive).filter(|outcome| is_receipt(outcome)) else { continue };
            let (sent, room) = (completion_of(outcome).data as usize, self.buffer(receive));
            let send @ &Entry { act: Act::Send { len, .. }, .. } = &self.entries[sent] else { panic!("no message") };
            assert!(self.takes(receive, send) && takers.insert(sent, number).is_none(), "{receive:?} took {send:?}");
            let overflow = match outcome {
                Err(failure) if failure.error.kind() != ErrorKind::Truncated => {
                    assert!(!self.is_owed(send) && !self.is_vouched_for(send), "{send:?}: {}", failure.error);
                    continue;
                }
                Err(failure) => failure.overflow,
                Ok(_) => 0,
            };
            let fits = len.min(room.len());
            assert_eq!((completion_of(outcome).len, overflow), (fits, len - fits));
            assert!(room[..fits] == pattern(fits, sent) && room[fits..].iter().all(|&byte| byte == 0), "{send:?}");
        }
        takers
    }

    /// Whether nothing has happened that may lose this message.
    fn is_owed(&self, send: &Entry) -> bool {
        let is_reported = self.has_succeeded(send) || matches!(send.act, Act::Send { level: OpFlags::INJECT, .. });
        let ending = self.lives[send.life].ending;
        !send.is_hurt
            && self.target_survived(send)
            && ending.is_none_or(|ending| ending == Ending::Drained && is_reported)
    }

    /// Whether its sender was told that the receiver has it.
    fn is_vouched_for(&self, send: &Entry) -> bool {
        let vouching = OpFlags::TRANSMIT_COMPLETE | OpFlags::DELIVERY_COMPLETE | OpFlags::MATCH_COMPLETE;
        matches!(send.act, Act::Send { level, .. } if level.intersects(vouching)) && self.has_succeeded(send)
    }

    fn check_deliveries(&mut self, takers: &HashMap<usize, usize>) {
        for (number, send) in self.entries.iter().enumerate().filter(|(_, it)| matches!(it.act, Act::Send { .. })) {
            let is_due = self.is_owed(send) || self.is_vouched_for(send) && self.target_survived(send);
            assert!(!is_due || takers.contains_key(&number), "{send:?} was lost");
            self.tally.received_after_closing +=
                usize::from(is_due && self.lives[send.life].ending == Some(Ending::Drained));
        }
        self.tally.received = takers.len();
    }

    /// No message passes an earlier one of its sender, and none passes over an earlier receive.
    fn check_order(&self, takers: &HashMap<usize, usize>) {
        for (&sent, &taker) in takers {
            let (send, receive) = (&self.entries[sent], &self.entries[taker]);
            for (number, earlier) in self.entries[..sent].iter().enumerate() {
                let is_passed = takers.get(&number).is_some_and(|&its_taker| its_taker > taker);
                assert!(
                    !(is_passed && earlier.life == send.life && self.takes(receive, earlier)),
                    "{send:?} passed {earlier:?}"
                );
            }
            for earlier in self.entries[..taker].iter().filter(|earlier| self.takes(earlier, send)) {
                assert!(self.outcome(earlier).is_none_or(is_receipt), "{send:?} passed over {earlier:?}");
            }
        }
    }

    /// A read sees the last write to its slot, unless that may have been cut short.
    fn check_reads(&mut self) {
        let mut last_writes = HashMap::new();
        for (number, entry) in self.entries.iter().enumerate() {
            let place = |slot| (self.lives[entry.life].at, entry.target, slot);
            match entry.act {
                Act::Write(slot) => {
                    // What a predecessor or a failed write left on its way arrives before anything later.
                    last_writes.insert(place(slot), self.has_succeeded(entry).then_some(number));
                }
                Act::Read(slot) if self.has_succeeded(entry) => {
                    let expected = match last_writes.get(&place(slot)) {
                        Some(&Some(write)) => pattern(SLOTS[slot], write),
                        Some(None) => continue,
                        None => vec![0; SLOTS[slot]],
                    };
                    assert!(self.buffer(entry) == expected, "{entry:?} has read other bytes");
                    self.tally.reads_checked += 1;
                }
                _ => {}
            }
        }
    }

    /// Each increment happens once at most, and once if it succeeded.
    fn check_counters(&self) {
        for (number, life) in self.lives.iter().enumerate() {
            let increments = || self.entries.iter().filter(|it| it.act == Act::Increment && it.target == Some(number));
            let mut seen = HashSet::new();
            for entry in increments().filter(|entry| self.has_succeeded(entry)) {
                let fetched = u64::from_ne_bytes(self.buffer(entry).try_into().unwrap());
                assert!(fetched < life.counter && seen.insert(fetched), "{entry:?} fetched {fetched}");
            }
            assert!(life.counter <= increments().count() as u64);
        }
    }
}

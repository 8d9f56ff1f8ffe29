//! What the manual promises of a job, checked against all that its processes saw.

use std::collections::{HashMap, HashSet};

use fabric_core::{Completion, CompletionFlags, Error, ErrorKind, OpFlags};

use crate::node::{Outcome, pattern};
use crate::wire::COPY_MAX;
use crate::world::Place;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Killed,
    Closed,
    /// It closed, and waited a whole peer timeout in vain.
    GaveUp,
}

/// An operation. Its place in the model's list seeds its bytes, and goes with a message as its CQ data.
#[derive(Debug)]
pub struct Entry {
    pub life: usize,
    /// The number that its node knows it by.
    pub operation: usize,
    pub to: usize,
    /// The place in the address vector that it named.
    pub via: usize,
    /// The life that had the address `to` at the call.
    pub target: Option<usize>,
    pub act: Act,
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
    outages: usize,
    deaths: usize,
    pub suspensions: usize,
    /// Messages that were owed although their pair had an outage, and those whose loss had to be told.
    kept_through_outages: usize,
    losses_told: usize,
    pub matched_by_name: usize,
    /// Cuts of a rail that may fail nothing.
    rails_cut: usize,
}

impl Tally {
    fn counts(&mut self) -> [&mut usize; 13] {
        [
            &mut self.operations,
            &mut self.failed,
            &mut self.received,
            &mut self.received_after_closing,
            &mut self.reads_checked,
            &mut self.resets,
            &mut self.outages,
            &mut self.deaths,
            &mut self.suspensions,
            &mut self.kept_through_outages,
            &mut self.losses_told,
            &mut self.matched_by_name,
            &mut self.rails_cut,
        ]
    }

    pub fn has_all_kinds(mut self) -> bool {
        self.counts().iter().all(|count| **count > 20)
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, mut other: Self) {
        self.counts().into_iter().zip(other.counts()).for_each(|(sum, count)| *sum += *count);
    }
}

pub struct Model {
    pub nodes: usize,
    pub places: Vec<Place>,
    pub uses_aliases: bool,
    pub has_rails: bool,
    /// The pairs whose first rail, which their addresses name, has been cut.
    cut_addresses: HashSet<(usize, usize)>,
    retains: bool,
    /// The pairs that have had a reset, and an outage, in both orders.
    resets: HashSet<(usize, usize)>,
    outages: HashSet<(usize, usize)>,
    /// The nodes that were suspended for so long that a caller who was not told has given up.
    pub absentees: HashSet<usize>,
    /// The injects that were refused for a loss: the sender's life, the node, and how many entries came before.
    told: Vec<(usize, usize, usize)>,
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

pub fn is_inject(entry: &Entry) -> bool {
    matches!(entry.act, Act::Send { level: OpFlags::INJECT, .. })
}

fn tells_of_loss(error: &Error) -> bool {
    error.to_string().contains("unacknowledged")
}

/// Whether a receive has met a message, whatever became of that.
pub fn is_receipt(outcome: &Outcome) -> bool {
    completion_of(outcome).flags.contains(CompletionFlags::RECV | CompletionFlags::REMOTE_CQ_DATA)
}

impl Model {
    pub fn new(places: Vec<Place>, uses_aliases: bool, retains: bool) -> Self {
        let (nodes, (entries, lives, tally, resets, outages, told)) = (places.len(), Default::default());
        Self {
            nodes,
            places,
            uses_aliases,
            has_rails: false,
            cut_addresses: HashSet::new(),
            retains,
            resets,
            outages,
            absentees: HashSet::new(),
            told,
            entries,
            living: vec![None; nodes],
            lives,
            is_over: false,
            tally,
        }
    }

    pub fn begin_life(&mut self, at: usize) -> usize {
        // A successor knows of no other rail.
        self.outages.extend(self.cut_addresses.iter().filter(|pair| pair.0 == at || pair.1 == at));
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

    pub fn note_reset(&mut self, a: usize, b: usize) {
        self.tally.resets += 1;
        self.resets.extend([(a, b), (b, a)]);
    }

    pub fn note_outage(&mut self, a: usize, b: usize) {
        self.tally.outages += 1;
        self.outages.extend([(a, b), (b, a)]);
    }

    /// A cut is an outage to a pair that knows of no other rail.
    pub fn note_cut(&mut self, a: usize, b: usize, rail: usize, is_survived: bool) {
        self.cut_addresses.extend([(a, b), (b, a)].into_iter().filter(|_| rail == 0));
        if is_survived { self.tally.rails_cut += 1 } else { self.note_outage(a, b) }
    }

    /// A call has been refused.
    pub fn note_refusal(&mut self, life: usize, to: usize, is_inject: bool, error: &Error) {
        assert!(is_inject && (error.kind() == ErrorKind::Again || self.may_fail(self.lives[life].at, to)), "{error}");
        if tells_of_loss(error) {
            self.told.push((life, to, self.entries.len()));
        }
    }

    /// Whether nothing has happened that takes a timer to get over.
    pub fn is_calm(&self) -> bool {
        self.tally.resets + self.tally.outages + self.tally.deaths + self.tally.suspensions + self.tally.rails_cut == 0
            && self.places.iter().all(|&place| place == Place::Open)
            && !self.living.contains(&None)
    }

    /// Whether somebody may be waiting for a process that ended while it seemed suspended.
    pub fn has_vanished(&self) -> bool {
        self.tally.deaths > 0 && self.tally.suspensions > 0
    }

    pub fn sent_to(&self, node: usize) -> usize {
        self.entries.iter().filter(|entry| entry.to == node && matches!(entry.act, Act::Send { .. })).count()
    }

    /// Whether a message that was reported as sent between two living processes waits for a receive.
    pub fn has_waiting(
        &self,
        (sender, sent): (usize, &HashMap<usize, Outcome>),
        (receiver, received): (usize, &HashMap<usize, Outcome>),
    ) -> bool {
        let taken: HashSet<_> =
            received.values().filter(|it| is_receipt(it)).map(|it| completion_of(it).data as usize).collect();
        self.entries.iter().enumerate().any(|(number, send)| {
            let is_sent = matches!(send.act, Act::Send { .. })
                && send.life == sender
                && sent.get(&send.operation).is_some_and(Result::is_ok);
            is_sent
                && send.target == Some(receiver)
                && self.has_one_target(send)
                && !taken.contains(&number)
                && !self.may_be_given_up(send)
        })
    }

    /// Whether a receive waits for any message from a node.
    pub fn is_asking(&self, life: usize, from: usize, outcomes: &HashMap<usize, Outcome>) -> bool {
        self.entries.iter().any(|it| {
            it.life == life
                && it.act == Act::Receive { from: Some(from), tag: None }
                && !outcomes.contains_key(&it.operation)
        })
    }

    /// Whether a node has had just one process, from the start.
    fn is_steady(&self, node: usize) -> bool {
        let first = self.lives.iter().position(|life| life.at == node);
        first.is_some_and(|life| {
            self.lives[life].ending.is_none() && self.entries.iter().all(|it| it.to != node || it.target == first)
        })
    }

    fn is_successor(&self, life: usize) -> bool {
        self.lives[..life].iter().any(|earlier| earlier.at == self.lives[life].at)
    }

    /// Resets and suspensions alone fail nothing, where either side can be called.
    fn may_fail(&self, from: usize, to: usize) -> bool {
        let takes_calls = |node: usize| self.places[node].takes_calls();
        let is_troubled = self.outages.contains(&(from, to))
            || self.places[from] == Place::Rejecting && self.tally.suspensions > 0
            || self.absentees.contains(&to)
            || self.resets.contains(&(from, to))
                && (self.places[from] != Place::Open || self.places[to] != Place::Open);
        is_troubled || !takes_calls(to) || !self.is_steady(to) || self.living[to].is_none() && !self.is_over
    }

    /// A firewall that refuses calls makes a peer that is slow to call again look dead. That is told as a loss.
    fn may_be_given_up(&self, entry: &Entry) -> bool {
        let pair = (self.lives[entry.life].at, entry.to);
        let is_hurt = self.resets.contains(&pair) || self.outages.contains(&pair) || self.tally.suspensions > 0;
        self.places[pair.1] == Place::Rejecting || self.places[pair.0] == Place::Rejecting && is_hurt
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

    /// `arrived` has the messages that their receiver's engine was given, whatever became of that.
    pub fn check(mut self, arrived: &HashSet<u64>) -> Tally {
        self.tally.operations = self.entries.len();
        self.check_failures();
        let takers = self.check_receipts();
        self.check_deliveries(&takers);
        self.check_gaps(&takers, arrived);
        self.check_order(&takers);
        self.check_reads();
        self.check_counters();
        self.tally
    }

    /// An operation fails only for a fault of its own pair, and then names the peer.
    fn check_failures(&mut self) {
        for entry in self.entries.iter().filter(|entry| !matches!(entry.act, Act::Receive { .. })) {
            match self.lives[entry.life].outcomes.get(&entry.operation) {
                Some(Ok(_)) => assert!(entry.act != Act::Trespass, "{entry:?} succeeded"),
                Some(Err(failure))
                    if matches!(failure.error.kind(), ErrorKind::KeyRejected | ErrorKind::AccessDenied) =>
                {
                    assert!(entry.act == Act::Trespass, "{entry:?}: {}", failure.error)
                }
                Some(Err(failure)) => {
                    let from = self.lives[entry.life].at;
                    // Only a call to a second address shows whose it is, and so which other rails lead there.
                    let is_unreached = self.uses_aliases
                        && self.cut_addresses.contains(&(from, entry.to))
                        && failure.error.kind() == ErrorKind::TimedOut;
                    assert!(is_unreached || self.may_fail(from, entry.to), "{entry:?}: {}", failure.error);
                    assert!(
                        failure.error.to_string().contains(&format!(".0.{}:", entry.to))
                            || self.places[entry.to] != Place::Open,
                        "{}",
                        failure.error
                    );
                    self.tally.failed += 1;
                }
                None => {}
            }
        }
    }

    fn takes(&self, receive: &Entry, send: &Entry) -> bool {
        let (Act::Receive { from, tag: wanted }, Act::Send { tag, .. }) = (receive.act, send.act) else { return false };
        let is_its_sender = from.is_none_or(|from| from == self.lives[send.life].at);
        // What had not left when its receiver ended may go to the successor.
        let is_its_receiver = receive.to == send.to && (receive.target == send.target || !self.target_survived(send));
        is_its_receiver && is_its_sender && wanted.is_none_or(|wanted| wanted == tag)
    }

    /// Each message is taken once at most, by a receive that asks for it, with its own bytes. Gives that receive.
    fn check_receipts(&self) -> HashMap<usize, usize> {
        let (mut takers, mut cut_short) = (HashMap::new(), HashSet::new());
        for (number, receive) in self.entries.iter().enumerate() {
            let Some(outcome) = self.outcome(receive).filter(|outcome| is_receipt(outcome)) else { continue };
            let (sent, room) = (completion_of(outcome).data as usize, self.buffer(receive));
            let send @ &Entry { act: Act::Send { len, .. }, .. } = &self.entries[sent] else { panic!("no message") };
            assert!(self.takes(receive, send), "{receive:?} took {send:?}");
            let overflow = match outcome {
                Err(failure) if failure.error.kind() != ErrorKind::Truncated => {
                    assert!(
                        self.may_fail(receive.to, self.lives[send.life].at)
                            || self.may_fail(self.lives[send.life].at, receive.to),
                        "{send:?}: {}",
                        failure.error
                    );
                    // A receive that was too short has used its message up, whichever error it reports.
                    if room.len() < len {
                        takers.entry(sent).or_insert(number);
                        cut_short.insert(sent);
                    }
                    continue;
                }
                Err(failure) => failure.overflow,
                Ok(_) => 0,
            };
            // A first inject that a process took without a word goes to its successor too.
            let is_repeated = takers
                .insert(sent, number)
                .is_some_and(|other| self.entries[other].life == receive.life || !is_inject(send));
            assert!(!is_repeated || cut_short.remove(&sent), "{send:?} was taken twice");
            let fits = len.min(room.len());
            assert_eq!((completion_of(outcome).len, overflow), (fits, len - fits));
            assert!(room[..fits] == pattern(fits, sent) && room[fits..].iter().all(|&byte| byte == 0), "{send:?}");
        }
        takers
    }

    fn is_reported_as_sent(&self, send: &Entry) -> bool {
        // A device's inject that asks for a completion has left only once that has come.
        let is_confirmed = !self.retains && self.lives[send.life].at.is_multiple_of(2);
        matches!(send.act, Act::Send { .. }) && self.has_succeeded(send) || is_inject(send) && !is_confirmed
    }

    /// A message is told of as lost if it went to a predecessor, or behind a call that found nobody.
    fn has_one_target(&self, send: &Entry) -> bool {
        let is_refused = |it: &Entry| (it.life, it.target) == (send.life, None) && it.to == send.to;
        self.lives.iter().position(|life| life.at == send.to) == send.target && !self.entries.iter().any(is_refused)
    }

    /// Whether nothing has happened that may lose this message. No reset or outage may.
    fn is_owed(&self, send: &Entry) -> bool {
        let (life, is_callable) = (&self.lives[send.life], self.places[send.to].takes_calls());
        let is_its_first = self.has_one_target(send) || self.is_vouched_for(send);
        let has_stayed = match life.ending {
            None => is_callable || self.has_succeeded(send),
            Some(ending) => {
                ending == Ending::Closed
                    && is_callable
                    && !(self.places[life.at] != Place::Open && self.may_fail(life.at, send.to))
                    && (self.places[send.to] == Place::Open || !self.may_fail(life.at, send.to))
            }
        };
        self.is_reported_as_sent(send)
            && self.target_survived(send)
            && is_its_first
            && has_stayed
            && !self.may_be_given_up(send)
    }

    /// Whether its sender was told that the receiver has it.
    fn is_vouched_for(&self, send: &Entry) -> bool {
        let vouching = OpFlags::TRANSMIT_COMPLETE | OpFlags::DELIVERY_COMPLETE | OpFlags::MATCH_COMPLETE;
        matches!(send.act, Act::Send { level, .. } if level.intersects(vouching)) && self.has_succeeded(send)
    }

    fn check_deliveries(&mut self, takers: &HashMap<usize, usize>) {
        for (number, send) in self.entries.iter().enumerate().filter(|(_, it)| matches!(it.act, Act::Send { .. })) {
            let is_due = self.is_owed(send) || self.is_vouched_for(send) && self.target_survived(send);
            assert!(!is_due || takers.contains_key(&number), "{send:?} was lost: {:?}", self.outcome(send));
            self.tally.received_after_closing +=
                usize::from(is_due && self.lives[send.life].ending == Some(Ending::Closed));
            self.tally.kept_through_outages +=
                usize::from(is_due && self.outages.contains(&(self.lives[send.life].at, send.to)));
        }
        self.tally.received = takers.len();
    }

    /// No message is delivered after an earlier one that was reported as sent and is missing, unless an operation between has told of that.
    fn check_gaps(&mut self, takers: &HashMap<usize, usize>, arrived: &HashSet<u64>) {
        for (number, lost) in self.entries.iter().enumerate() {
            // The data of a rendezvous does not say whose it is.
            let is_eager = matches!(lost.act, Act::Send { len, .. } if len <= COPY_MAX);
            if !is_eager
                || !self.is_reported_as_sent(lost)
                || takers.contains_key(&number)
                || arrived.contains(&(number as u64))
            {
                continue;
            }
            let is_later = |later: &usize| {
                takers.contains_key(later)
                    && (self.entries[*later].life, self.entries[*later].via) == (lost.life, lost.via)
            };
            let Some(later) = (number + 1..self.entries.len()).find(is_later) else { continue };
            let has_failed = |it: &Entry| {
                it.life == lost.life
                    && it.to == lost.to
                    && self.outcome(it).is_some_and(|it| it.as_ref().is_err_and(|it| tells_of_loss(&it.error)))
            };
            let is_refused = |&(life, to, at): &(usize, usize, usize)| {
                (life, to) == (lost.life, lost.to) && at > number && at <= later
            };
            // A process that has ended has not read its last completions.
            let is_told = self.entries[..later].iter().any(has_failed)
                || self.told.iter().any(is_refused)
                || self.lives[lost.life].ending.is_some() && !self.is_steady(lost.to);
            assert!(
                is_told || self.may_be_given_up(lost) && self.lives[lost.life].ending.is_some(),
                "{:?} was delivered, and nothing told of {lost:?}",
                self.entries[later]
            );
            self.tally.losses_told += 1;
        }
    }

    /// No message passes an earlier one of its sender, and none passes over an earlier receive.
    fn check_order(&self, takers: &HashMap<usize, usize>) {
        for (&sent, &taker) in takers {
            let (send, receive) = (&self.entries[sent], &self.entries[taker]);
            for (number, earlier) in self.entries[..sent].iter().enumerate() {
                // A receive takes nothing by an address before a call has shown whose that is, also after a restart.
                let is_alike = |other: &Entry| {
                    let is_open = |it: &Entry| matches!(it.act, Act::Receive { from: None, .. });
                    let is_same_name = !self.uses_aliases || !is_open(other) && other.via == receive.via;
                    is_open(receive) || is_same_name && !self.is_successor(send.life)
                };
                let is_passed = takers
                    .get(&number)
                    .is_some_and(|&its_taker| its_taker > taker && is_alike(&self.entries[its_taker]));
                assert!(
                    !(is_passed
                        && (earlier.life, earlier.via) == (send.life, send.via)
                        && self.entries[takers[&number]].life == receive.life
                        && !self.is_received_in_vain(number)
                        && self.takes(receive, earlier)),
                    "{send:?} passed {earlier:?}"
                );
            }
            for earlier in
                self.entries[..taker].iter().filter(|earlier| earlier.life == receive.life && self.takes(earlier, send))
            {
                // It takes a call to learn which addresses are a sender's.
                let is_known = !self.uses_aliases && self.is_steady(self.lives[send.life].at)
                    || matches!(earlier.act, Act::Receive { from: None, .. });
                assert!(!is_known || self.outcome(earlier).is_none_or(is_receipt), "{send:?} passed over {earlier:?}");
            }
        }
    }

    /// Whether an outage has failed a receive that had part of this message.
    fn is_received_in_vain(&self, sent: usize) -> bool {
        let outcomes = self.lives.iter().flat_map(|life| life.outcomes.values());
        outcomes.filter(|it| is_receipt(it) && completion_of(it).data == sent as u64).count() > 1
    }

    /// A read sees the last write to its slot, unless that may have been cut short.
    fn check_reads(&mut self) {
        let mut last_writes = HashMap::new();
        for (number, entry) in self.entries.iter().enumerate() {
            let place = |slot| (entry.life, entry.to, slot);
            let is_checked =
                self.is_steady(entry.to) && self.is_steady(self.lives[entry.life].at) && !self.may_be_given_up(entry);
            match entry.act {
                Act::Write(slot) => {
                    // What a failed write left on its way arrives before anything later.
                    last_writes.insert(place(slot), self.has_succeeded(entry).then_some(number));
                }
                Act::Read(slot) if self.has_succeeded(entry) && is_checked => {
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
            let increments = || self.entries.iter().filter(|it| it.act == Act::Increment && it.to == life.at);
            let mut seen = HashSet::new();
            for entry in increments().filter(|entry| {
                self.has_succeeded(entry) && entry.target == Some(number) && self.target_survived(entry)
            }) {
                let fetched = u64::from_ne_bytes(self.buffer(entry).try_into().unwrap());
                assert!(fetched < life.counter && seen.insert(fetched), "{entry:?} fetched {fetched}");
            }
            assert!(life.counter <= increments().count() as u64);
        }
    }
}

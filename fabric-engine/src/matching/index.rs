//! A hash index over a [`List`], built only when a search needs it.
//!
//! Nothing is ever removed from it: a search steps over the entries that have left the list, and the
//! index starts afresh once they are the majority. A queue that matches in order never pays for it.

use super::list::{List, Slot};

const END: u32 = u32::MAX;

/// A group, a source and the significant bits of a tag.
pub(super) type Key = (u64, u64);

struct Link {
    age: u64,
    slot: Slot,
    next: u32,
}

/// The entries of one key, oldest first.
struct Chain {
    key: Key,
    first: u32,
    last: u32,
    next_in_bucket: u32,
}

/// Chains by key. Tags mostly come in runs, and a run gets neighbouring buckets and no collision,
/// so its memory is read in order.
#[derive(Default)]
struct Chains {
    /// None, or a power of two that is at least the number of chains.
    buckets: Vec<u32>,
    /// The logarithm of their number.
    bits: u32,
    chains: Vec<Chain>,
}

impl Chains {
    #[inline(always)]
    fn bucket(&self, (group, tag): Key) -> usize {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mask = self.buckets.len().wrapping_sub(1);
        let run = ((tag & !(mask as u64)) ^ group.wrapping_mul(ODD)).wrapping_mul(ODD);
        // The top bits are the ones that depend on all the others.
        (run.rotate_left(self.bits) as usize).wrapping_add(tag as usize) & mask
    }

    #[inline(always)]
    fn find(&mut self, bucket: usize, key: Key) -> Option<&mut Chain> {
        let mut number = *self.buckets.get(bucket)? as usize;
        while self.chains.get(number)?.key != key {
            number = self.chains[number].next_in_bucket as usize;
        }
        self.chains.get_mut(number)
    }

    /// Makes `link` the last of its key, and returns the one that was.
    #[inline(always)]
    fn append(&mut self, key: Key, link: u32) -> Option<u32> {
        if self.chains.len() == self.buckets.len() {
            self.resize(2 * self.chains.len());
        }
        let bucket = self.bucket(key);
        if let Some(chain) = self.find(bucket, key) {
            return Some(std::mem::replace(&mut chain.last, link));
        }
        let next_in_bucket = std::mem::replace(&mut self.buckets[bucket], self.chains.len() as u32);
        self.chains.push(Chain { key, first: link, last: link, next_in_bucket });
        None
    }

    /// Keeps room for as many as there were.
    fn clear(&mut self) {
        let len = self.chains.len();
        self.chains.clear();
        self.resize(len);
    }

    #[cold]
    fn resize(&mut self, room: usize) {
        self.buckets.clear();
        self.buckets.resize(room.next_power_of_two(), END);
        self.bits = self.buckets.len().ilog2();
        for number in 0..self.chains.len() {
            let bucket = self.bucket(self.chains[number].key);
            self.chains[number].next_in_bucket = std::mem::replace(&mut self.buckets[bucket], number as u32);
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    chains: Chains,
    links: Vec<Link>,
    /// Entries from this age on are not in the index yet.
    next_age: u64,
}

impl Index {
    /// Whether nothing has joined the list since the index caught up.
    #[inline(always)]
    pub(super) fn is_current<T>(&self, list: &List<T>) -> bool {
        self.next_age == list.next_age()
    }

    /// Empties the index if most of it is out of date, and says whether it did.
    #[inline]
    pub(super) fn forget_if_stale<T>(&mut self, list: &List<T>) -> bool {
        let added = (list.next_age() - self.next_age).min(list.len() as u64) as usize;
        // Each rebuild costs the list's length, and is paid for by as many removals.
        let stale = added > 0 && (self.links.len() + added > 2 * list.len() || list.starts_from(self.next_age));
        if stale {
            self.chains.clear();
            self.links.clear();
            self.next_age = 0;
        }
        stale
    }

    /// Adds the entries that are new. If one has no key, stops there and returns `false`.
    #[inline]
    pub(super) fn catch_up<T>(&mut self, list: &List<T>, mut key_of: impl FnMut(&T) -> Option<Key>) -> bool {
        if self.is_current(list) {
            return true;
        }
        for (slot, age, value) in list.since(self.next_age) {
            let Some(key) = key_of(value) else {
                self.next_age = age;
                return false;
            };
            let link = self.links.len() as u32;
            self.links.push(Link { age, slot, next: END });
            if let Some(last) = self.chains.append(key, link) {
                self.links[last as usize].next = link;
            }
        }
        self.next_age = list.next_age();
        true
    }

    /// The age and slot of the oldest entry of `key` that is still in the list.
    #[inline(always)]
    pub(super) fn oldest<T>(&mut self, list: &List<T>, key: Key) -> Option<(u64, Slot)> {
        let chain = self.chains.find(self.chains.bucket(key), key)?;
        loop {
            let link = &self.links[chain.first as usize];
            if list.holds(link.slot, link.age) {
                return Some((link.age, link.slot));
            }
            if link.next == END {
                return None;
            }
            chain.first = link.next;
        }
    }
}

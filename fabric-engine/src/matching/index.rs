//! A hash index over a [`List`], built only when a search needs it.
//!
//! Nothing is ever removed from it: a search steps over the entries that have left the list, and the
//! index starts afresh once they are the majority. A queue that matches in order never pays for it.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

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
    first: u32,
    last: u32,
}

#[derive(Default)]
pub(super) struct Index {
    chains: HashMap<Key, Chain>,
    links: Vec<Link>,
    /// Entries from this age on are not in the index yet.
    next_age: u64,
}

impl Index {
    /// Empties the index if most of it is out of date, and says whether it did.
    #[inline]
    pub(super) fn forget_if_stale<T>(&mut self, list: &List<T>) -> bool {
        let added = (list.next_age() - self.next_age).min(list.len() as u64) as usize;
        // Each rebuild costs the list's length, and is paid for by as many removals.
        let stale = self.links.len() + added > 2 * list.len() && added > 0;
        if stale {
            self.chains.clear();
            self.chains.shrink_to(4 * self.links.len());
            self.links.clear();
            self.next_age = 0;
        }
        stale
    }

    /// Adds the entries that are new. If one has no key, stops there and returns `false`.
    #[inline]
    pub(super) fn catch_up<T>(&mut self, list: &List<T>, mut key_of: impl FnMut(&T) -> Option<Key>) -> bool {
        if self.next_age == list.next_age() {
            return true;
        }
        for (slot, age, value) in list.since(self.next_age) {
            let Some(key) = key_of(value) else {
                self.next_age = age;
                return false;
            };
            let link = self.links.len() as u32;
            self.links.push(Link { age, slot, next: END });
            match self.chains.entry(key) {
                Entry::Vacant(vacant) => _ = vacant.insert(Chain { first: link, last: link }),
                Entry::Occupied(mut occupied) => {
                    let chain = occupied.get_mut();
                    self.links[chain.last as usize].next = link;
                    chain.last = link;
                }
            }
        }
        self.next_age = list.next_age();
        true
    }

    /// The age and slot of the oldest entry of `key` that is still in the list.
    #[inline]
    pub(super) fn oldest<T>(&mut self, list: &List<T>, key: Key) -> Option<(u64, Slot)> {
        let chain = self.chains.get_mut(&key)?;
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

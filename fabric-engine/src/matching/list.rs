//! A queue from which any entry can be taken in constant time.

use slab::Slab;

const NONE: u32 = u32::MAX;

/// Where an entry is kept, for as long as it is in the list.
pub(crate) type Slot = u32;

struct Node<T> {
    value: T,
    /// Tells the entry from later ones in the same slot, and orders it.
    age: u64,
    older: u32,
    newer: u32,
}

pub(super) struct List<T> {
    nodes: Slab<Node<T>>,
    oldest: u32,
    newest: u32,
    next_age: u64,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), oldest: NONE, newest: NONE, next_age: 0 }
    }
}

impl<T> List<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The age that the next entry will get.
    pub(super) fn next_age(&self) -> u64 {
        self.next_age
    }

    #[inline(always)]
    pub(super) fn push(&mut self, value: T) -> Slot {
        let slot = self.nodes.insert(Node { value, age: self.next_age, older: self.newest, newer: NONE }) as Slot;
        self.next_age += 1;
        match self.nodes.get_mut(self.newest as usize) {
            Some(newest) => newest.newer = slot,
            None => self.oldest = slot,
        }
        self.newest = slot;
        slot
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, slot: Slot) -> T {
        let Node { value, older, newer, .. } = self.nodes.remove(slot as usize);
        match self.nodes.get_mut(older as usize) {
            Some(node) => node.newer = newer,
            None => self.oldest = newer,
        }
        match self.nodes.get_mut(newer as usize) {
            Some(node) => node.older = older,
            None => self.newest = older,
        }
        value
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.nodes[slot as usize].value
    }

    #[inline(always)]
    pub(super) fn oldest(&self) -> Option<(Slot, &T)> {
        self.nodes.get(self.oldest as usize).map(|node| (self.oldest, &node.value))
    }

    /// Whether the entry of this age is still in `slot`.
    #[inline]
    pub(super) fn holds(&self, slot: Slot, age: u64) -> bool {
        self.nodes.get(slot as usize).is_some_and(|node| node.age == age)
    }

    /// The oldest entry that is `wanted`.
    pub(super) fn scan(&self, wanted: impl Fn(&T) -> bool) -> Option<Slot> {
        self.from(self.oldest).find(|(_, _, value)| wanted(value)).map(|(slot, ..)| slot)
    }

    /// The entries from `age` on, oldest first.
    pub(super) fn since(&self, age: u64) -> impl Iterator<Item = (Slot, u64, &T)> {
        let mut first = NONE;
        if self.nodes.get(self.oldest as usize).is_some_and(|oldest| oldest.age >= age) {
            first = self.oldest;
        } else {
            let mut slot = self.newest;
            while let Some(node) = self.nodes.get(slot as usize).filter(|node| node.age >= age) {
                (first, slot) = (slot, node.older);
            }
        }
        self.from(first)
    }

    fn from(&self, mut slot: u32) -> impl Iterator<Item = (Slot, u64, &T)> {
        std::iter::from_fn(move || {
            let node = self.nodes.get(slot as usize)?;
            Some((std::mem::replace(&mut slot, node.newer), node.age, &node.value))
        })
    }
}

//! A queue from which any entry can be taken in constant time.

const NONE: u32 = u32::MAX;

/// Where an entry is kept, for as long as it is in the list.
pub(crate) type Slot = u32;

/// A free node has no value, and `newer` leads to the next free one.
struct Node<T> {
    value: Option<T>,
    /// Tells the entry from later ones in the same slot, and orders it.
    age: u64,
    older: u32,
    newer: u32,
}

/// A slab would move each value through the stack, which stalls on the data path.
pub(super) struct List<T> {
    nodes: Vec<Node<T>>,
    len: usize,
    free: u32,
    oldest: u32,
    newest: u32,
    next_age: u64,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), len: 0, free: NONE, oldest: NONE, newest: NONE, next_age: 0 }
    }
}

impl<T> List<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The age that the next entry will get.
    pub(super) fn next_age(&self) -> u64 {
        self.next_age
    }

    #[inline(always)]
    pub(super) fn has_spare_slot(&self) -> bool {
        (self.free as usize) < self.nodes.len()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, value: T) -> Slot {
        if !self.has_spare_slot() {
            self.grow();
        }
        let (slot, older, age) = (self.free, self.newest, self.next_age);
        let nodes = self.nodes.as_mut_slice();
        match nodes.get_mut(older as usize) {
            Some(newest) => newest.newer = slot,
            None => self.oldest = slot,
        }
        let node = &mut nodes[slot as usize];
        (self.free, self.newest, self.len, self.next_age) = (node.newer, slot, self.len + 1, age + 1);
        // A free node has nothing to drop.
        std::mem::forget(std::mem::replace(node, Node { value: Some(value), age, older, newer: NONE }));
        slot
    }

    /// Uses an age up, for an entry that may be [inserted](Self::insert) later.
    pub(super) fn reserve_age(&mut self) -> u64 {
        self.next_age += 1;
        self.next_age - 1
    }

    /// Puts an entry where its age belongs. No other has that age, and it is not new.
    pub(super) fn insert(&mut self, age: u64, value: T) {
        let (mut older, mut newer) = if self.starts_from(age) { (NONE, self.oldest) } else { (self.newest, NONE) };
        while let Some(node) = self.nodes.get(older as usize).filter(|node| node.age > age) {
            (older, newer) = (node.older, older);
        }
        if !self.has_spare_slot() {
            self.grow();
        }
        let (slot, node) = (self.free, Node { value: Some(value), age, older, newer });
        self.free = std::mem::replace(&mut self.nodes[slot as usize], node).newer;
        self.len += 1;
        *self.nodes.get_mut(older as usize).map_or(&mut self.oldest, |node| &mut node.newer) = slot;
        *self.nodes.get_mut(newer as usize).map_or(&mut self.newest, |node| &mut node.older) = slot;
    }

    /// Makes room for so many entries in all.
    pub(super) fn reserve(&mut self, count: usize) {
        self.nodes.reserve(count.saturating_sub(self.nodes.len()));
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.nodes.len() as Slot;
        self.nodes.push(Node { value: None, age: 0, older: NONE, newer: NONE });
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, slot: Slot) -> T {
        self.remove_if(slot, |_| true).expect("the slot is in use")
    }

    /// Takes the entry in `slot` out, if there is one and it is `wanted`.
    #[inline(always)]
    pub(super) fn remove_if(&mut self, slot: Slot, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let Self { nodes, len, free, oldest, newest, .. } = self;
        let nodes = nodes.as_mut_slice();
        let node = nodes.get_mut(slot as usize)?;
        let value = node.value.take_if(|value| wanted(value))?;
        let (older, newer) = (node.older, std::mem::replace(&mut node.newer, *free));
        (*free, *len) = (slot, *len - 1);
        match nodes.get_mut(older as usize) {
            Some(node) => node.newer = newer,
            None => *oldest = newer,
        }
        match nodes.get_mut(newer as usize) {
            Some(node) => node.older = older,
            None => *newest = older,
        }
        Some(value)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, slot: Slot) -> &mut T {
        self.nodes[slot as usize].value.as_mut().expect("the slot is in use")
    }

    #[inline(always)]
    pub(super) fn oldest(&self) -> Option<(Slot, &T)> {
        Some((self.oldest, self.nodes.get(self.oldest as usize)?.value.as_ref()?))
    }

    /// In no order.
    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.nodes.iter_mut().filter_map(|node| node.value.as_mut())
    }

    /// Whether the entry of this age is still in `slot`.
    #[inline]
    pub(super) fn holds(&self, slot: Slot, age: u64) -> bool {
        self.nodes.get(slot as usize).is_some_and(|node| node.age == age && node.value.is_some())
    }

    /// The oldest entry that is `wanted`.
    pub(super) fn scan(&self, wanted: impl Fn(&T) -> bool) -> Option<Slot> {
        self.from(self.oldest).find(|(_, _, value)| wanted(value)).map(|(slot, ..)| slot)
    }

    /// Whether there are entries, and none is older than `age`.
    pub(super) fn starts_from(&self, age: u64) -> bool {
        self.nodes.get(self.oldest as usize).is_some_and(|oldest| oldest.age >= age)
    }

    /// The entries from `age` on, oldest first.
    pub(super) fn since(&self, age: u64) -> impl Iterator<Item = (Slot, u64, &T)> {
        let mut first = NONE;
        if self.starts_from(age) {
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
            Some((std::mem::replace(&mut slot, node.newer), node.age, node.value.as_ref()?))
        })
    }
}

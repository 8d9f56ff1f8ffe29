//! Pairs receives with messages, the oldest first.
//!
//! Receives wait in a plain array for as long as each message takes the oldest, and otherwise in a list. Both lists try
//! their oldest entry, then walk if they are short, and only then hash. The hash is over the bits that a receive cares
//! about, because MPI always has some ignored.

mod index;
mod list;
#[cfg(test)]
mod tests;

use index::{Index, Key};
use list::List;
pub(crate) use list::Slot;

use crate::peer::PeerId;

/// Up to this length, walking a queue beats hashing.
const SHORT: usize = 8;

/// With more kinds of selector than this in play, hashing stops paying. The tests must get beyond it.
const MAX_SHAPES: usize = if cfg!(test) { 24 } else { 256 };
/// Each kind has its own index of the waiting messages. Beyond the first few, that many entries are the most.
const FREE_SHAPES: usize = 16;
const MAX_INDEXED: usize = 1 << 22;

/// What a message says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) source: PeerId,
    pub(crate) tag: u64,
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Selector {
    pub(crate) tag: u64,
    /// Between the two, since a copy of both in one wide move would wait for the caller's two stores.
    pub(crate) source: Option<PeerId>,
    pub(crate) ignore: u64,
}

impl Selector {
    #[inline(always)]
    pub(crate) fn takes(&self, envelope: Envelope) -> bool {
        (self.tag ^ envelope.tag) & !self.ignore == 0 && self.source.is_none_or(|source| source == envelope.source)
    }

    fn shape(&self) -> Shape {
        Shape { ignore: self.ignore, directed: self.source.is_some() }
    }

    /// An envelope that it takes.
    fn example(&self) -> Envelope {
        Envelope { source: self.source.unwrap_or(PeerId(0)), tag: self.tag }
    }
}

/// The parts of an envelope that a selector looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    ignore: u64,
    directed: bool,
}

impl Shape {
    #[inline]
    fn key(self, group: usize, envelope: Envelope) -> Key {
        let source = if self.directed { envelope.source.0 } else { 0 };
        ((group as u64) << 32 | u64::from(source), envelope.tag & !self.ignore)
    }
}

/// The place of `shape` among `shapes`, which gain it if there is room.
#[inline]
fn group_of(shapes: &mut Vec<Shape>, shape: Shape, room: usize) -> Option<usize> {
    shapes.iter().position(|&known| known == shape).or_else(|| {
        (shapes.len() < room).then(|| {
            shapes.push(shape);
            shapes.len() - 1
        })
    })
}

/// Receives that wait for a message. They are all in the array, from `first` on, or all in the list.
pub(crate) struct Receives<T> {
    array: Vec<(Selector, T)>,
    first: usize,
    list: List<(Selector, T)>,
    shapes: Vec<Shape>,
    index: Index,
    by_name: Index,
}

impl<T> Default for Receives<T> {
    fn default() -> Self {
        let (array, first, list, shapes, index, by_name) = Default::default();
        Self { array, first, list, shapes, index, by_name }
    }
}

impl<T: Copy> Receives<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.list.len() + self.array.len() - self.first
    }

    /// Adds a receive that has a slot at once.
    #[inline(always)]
    pub(crate) fn push(&mut self, selector: Selector, receive: T) -> Slot {
        self.enlist();
        self.list.push((selector, receive))
    }

    /// Adds a receive that needs no slot.
    #[inline(always)]
    pub(crate) fn append(&mut self, selector: Selector, receive: T) {
        if self.list.len() > 0 {
            self.list.push((selector, receive));
            return;
        }
        if self.array.len() == self.array.capacity() {
            self.make_room();
        }
        self.array.push((selector, receive));
    }

    /// Where the next receive goes, if there are fewer than `limit` and it can be [appended](Self::append) with no more ado.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self, limit: usize) -> Option<Vacancy<'_, (Selector, T)>> {
        let len = self.array.len();
        (self.list.len() == 0 && len < self.array.capacity() && len - self.first < limit)
            .then_some(Vacancy(&mut self.array))
    }

    #[cold]
    fn make_room(&mut self) {
        if self.first > self.array.len() / 2 {
            self.array.drain(..std::mem::take(&mut self.first));
        } else {
            self.array.reserve(1);
            // Only a post can be refused for want of memory.
            self.list.reserve(self.array.capacity());
        }
    }

    /// Whether one more would allocate nothing.
    #[inline(always)]
    pub(crate) fn has_spare_slot(&self) -> bool {
        if self.list.len() > 0 { self.list.has_spare_slot() } else { self.array.len() < self.array.capacity() }
    }

    /// The receives from the oldest on, unless they are in the list.
    #[inline(always)]
    pub(crate) fn in_order(&self) -> &[(Selector, T)] {
        self.array.get(self.first..).unwrap_or_default()
    }

    /// Takes out so many of those.
    #[inline(always)]
    pub(crate) fn remove_first(&mut self, count: usize) {
        self.first += count;
        if self.first == self.array.len() {
            self.first = 0;
            self.array.clear();
        }
    }

    /// Gives every receive a slot.
    #[inline(always)]
    fn enlist(&mut self) {
        if !self.array.is_empty() {
            self.move_to_list();
        }
    }

    #[inline(never)]
    fn move_to_list(&mut self) {
        for &receive in &self.array[std::mem::take(&mut self.first)..] {
            self.list.push(receive);
        }
        self.array.clear();
    }

    /// The oldest receive that takes this message.
    #[inline(always)]
    pub(crate) fn find(&mut self, envelope: Envelope) -> Option<Slot> {
        self.enlist();
        let (slot, (selector, _)) = self.list.oldest()?;
        if selector.takes(envelope) { Some(slot) } else { self.search(envelope) }
    }

    /// The age that the next receive will get.
    pub(crate) fn next_age(&mut self) -> u64 {
        self.enlist();
        self.list.next_age()
    }

    /// The receives from `age` on, oldest first.
    pub(crate) fn since(&mut self, age: u64) -> Vec<(Slot, Selector)> {
        self.enlist();
        self.list.since(age).map(|(slot, _, &(selector, _))| (slot, selector)).collect()
    }

    /// The sender that each receive names, if any.
    pub(crate) fn sources(&self) -> impl Iterator<Item = Option<PeerId>> {
        self.list.since(0).map(|(_, _, receive)| receive).chain(self.in_order()).map(|(selector, _)| selector.source)
    }

    /// Has the receives that name `from` name `into`.
    pub(crate) fn rename(&mut self, from: PeerId, into: PeerId) {
        self.enlist();
        for (selector, _) in self.list.values_mut().filter(|(selector, _)| selector.source == Some(from)) {
            selector.source = Some(into);
        }
        (self.shapes, self.index) = Default::default();
    }

    pub(crate) fn oldest(&mut self) -> Option<Slot> {
        self.enlist();
        self.list.oldest().map(|(slot, _)| slot)
    }

    /// The oldest receive that has this name. `name_of` is the same at each call.
    pub(crate) fn named(&mut self, name: u64, name_of: impl Fn(&T) -> u64) -> Option<Slot> {
        self.enlist();
        if self.list.len() <= SHORT {
            return self.list.scan(|(_, receive)| name_of(receive) == name);
        }
        // As a group it is hashed. As a tag, an address would leave most buckets empty.
        let key = |name: u64| (name, 0);
        self.by_name.forget_if_stale(&self.list);
        self.by_name.catch_up(&self.list, |(_, receive)| Some(key(name_of(receive))));
        self.by_name.oldest(&self.list, key(name)).map(|(_, slot)| slot)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.list.get_mut(slot).1
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, slot: Slot) -> T {
        self.list.remove(slot).1
    }

    #[inline(always)]
    pub(crate) fn selector(&mut self, slot: Slot) -> Selector {
        self.list.get_mut(slot).0
    }

    /// Takes out the oldest receive that takes this message, if that one is `wanted`.
    #[inline(always)]
    pub(crate) fn take_if(&mut self, envelope: Envelope, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let slot = self.find(envelope)?;
        Some(self.list.remove_if(slot, |(_, receive)| wanted(receive))?.1)
    }

    #[inline(always)]
    fn search(&mut self, envelope: Envelope) -> Option<Slot> {
        match self.shapes[..] {
            [shape] if self.index.is_current(&self.list) => {
                self.index.oldest(&self.list, shape.key(0, envelope)).map(|(_, slot)| slot)
            }
            _ => self.search_any_shapes(envelope),
        }
    }

    #[inline(never)]
    fn search_any_shapes(&mut self, envelope: Envelope) -> Option<Slot> {
        if self.list.len() <= SHORT || !(self.index.is_current(&self.list) || self.update_index()) {
            return self.list.scan(|(selector, _)| selector.takes(envelope));
        }
        let mut oldest = None;
        for (group, shape) in self.shapes.iter().enumerate() {
            let found = self.index.oldest(&self.list, shape.key(group, envelope));
            oldest = found.into_iter().chain(oldest).min();
        }
        oldest.map(|(_, slot)| slot)
    }

    /// Returns whether the index covers the list.
    #[inline(never)]
    fn update_index(&mut self) -> bool {
        let Self { list, shapes, index, .. } = self;
        if index.forget_if_stale(list) {
            shapes.clear();
        }
        index.catch_up(list, |(selector, _)| {
            group_of(shapes, selector.shape(), MAX_SHAPES).map(|group| selector.shape().key(group, selector.example()))
        })
    }
}

/// Room for one more at the end of a vector.
pub(crate) struct Vacancy<'a, T>(&'a mut Vec<T>);

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub(crate) fn fill(self, value: T) {
        let len = self.0.len();
        // SAFETY: the vector has the capacity for it, and it is written before it is counted.
        unsafe {
            self.0.as_mut_ptr().add(len).write(value);
            self.0.set_len(len + 1);
        }
    }
}

/// Messages that wait for a receive.
pub(crate) struct Arrivals<T> {
    list: List<(Envelope, T)>,
    shapes: Vec<Shape>,
    /// One for each shape.
    indexes: Vec<Index>,
}

impl<T> Default for Arrivals<T> {
    fn default() -> Self {
        Self { list: List::default(), shapes: Vec::new(), indexes: Vec::new() }
    }
}

impl<T> Arrivals<T> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Envelope, T)> {
        self.list.since(0).map(|(_, _, entry)| entry)
    }

    /// Has the messages from `from` count as those of `into`.
    pub(crate) fn rename(&mut self, from: PeerId, into: PeerId) {
        for (envelope, _) in self.list.values_mut().filter(|(envelope, _)| envelope.source == from) {
            envelope.source = into;
        }
        (self.shapes, self.indexes) = Default::default();
    }

    pub(crate) fn push(&mut self, envelope: Envelope, message: T) {
        self.list.push((envelope, message));
    }

    /// The age that the next message will get.
    pub(crate) fn next_age(&self) -> u64 {
        self.list.next_age()
    }

    /// The age of a message that has come now, and does not wait here.
    pub(crate) fn reserve_age(&mut self) -> u64 {
        self.list.reserve_age()
    }

    /// Puts a message back among those that came before and after it.
    pub(crate) fn insert(&mut self, age: u64, envelope: Envelope, message: T) {
        self.list.insert(age, (envelope, message));
        (self.shapes, self.indexes) = Default::default();
    }

    /// Takes out the messages from `age` on that are `unwanted`, oldest first.
    pub(crate) fn extract(&mut self, age: u64, unwanted: impl Fn(&Envelope) -> bool) -> Vec<T> {
        let found = self.list.since(age).filter(|(_, _, (envelope, _))| unwanted(envelope));
        let slots: Vec<_> = found.map(|(slot, ..)| slot).collect();
        slots.into_iter().map(|slot| self.remove(slot)).collect()
    }

    /// The oldest message that this receive takes.
    #[inline(always)]
    pub(crate) fn find(&mut self, selector: &Selector) -> Option<Slot> {
        let (slot, (envelope, _)) = self.list.oldest()?;
        if selector.takes(*envelope) { Some(slot) } else { self.search(selector) }
    }

    pub(crate) fn get_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.list.get_mut(slot).1
    }

    pub(crate) fn remove(&mut self, slot: Slot) -> T {
        let (_, message) = self.list.remove(slot);
        if self.list.len() == 0 && self.shapes.len() >= FREE_SHAPES {
            self.shapes.clear();
            self.indexes.clear();
        }
        message
    }

    #[inline(never)]
    fn search(&mut self, selector: &Selector) -> Option<Slot> {
        let shape = selector.shape();
        let room = || (MAX_INDEXED / self.list.len()).clamp(FREE_SHAPES, MAX_SHAPES);
        let group = (self.list.len() > SHORT).then(|| group_of(&mut self.shapes, shape, room())).flatten();
        let Some(group) = group else { return self.list.scan(|(envelope, _)| selector.takes(*envelope)) };
        self.indexes.resize_with(self.shapes.len(), Index::default);
        let index = &mut self.indexes[group];
        index.forget_if_stale(&self.list);
        index.catch_up(&self.list, |(envelope, _)| Some(shape.key(0, *envelope)));
        index.oldest(&self.list, shape.key(0, selector.example())).map(|(_, slot)| slot)
    }
}

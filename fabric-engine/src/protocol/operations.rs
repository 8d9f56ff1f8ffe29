//! The operations that have not finished, by number.
//!
//! It is a slab that builds an entry in place. With `slab`'s, a short path spends 50 instructions on copying one in.

use std::ops::{Index, IndexMut};

use super::operation::Operation;

#[derive(Default)]
pub(super) struct Operations {
    entries: Vec<Option<Operation>>,
    /// The numbers of the empty entries. The last is used next.
    free: Vec<u32>,
}

/// The place of the next operation.
pub(super) struct Vacancy<'a> {
    key: usize,
    table: &'a mut Operations,
}

impl<'a> Vacancy<'a> {
    #[inline(always)]
    pub(super) fn key(&self) -> usize {
        self.key
    }

    /// With nothing that can panic after `make`, the operation is built in its place.
    #[inline(always)]
    pub(super) fn fill(self, make: impl FnOnce() -> Operation) -> &'a mut Operation {
        self.table.free.pop();
        let entry = &mut self.table.entries[self.key];
        // It is empty, and saying so spares the code to drop one.
        std::mem::forget(entry.take());
        entry.insert(make())
    }
}

impl Operations {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub(super) fn vacant_entry(&mut self) -> Vacancy<'_> {
        let key = match self.free.last() {
            Some(&key) => key as usize,
            None => self.grow(),
        };
        Vacancy { key, table: self }
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let key = self.entries.len();
        self.entries.push(None);
        // So that a removal never allocates.
        self.free.reserve(self.entries.capacity());
        self.free.push(key as u32);
        key
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, operation: Operation) -> usize {
        let entry = self.vacant_entry();
        let key = entry.key();
        entry.fill(|| operation);
        key
    }

    pub(super) fn remove(&mut self, key: usize) {
        assert!(self.entries[key].is_some(), "an operation is removed once");
        self.entries[key] = None;
        self.free.push(key as u32);
    }

    pub(super) fn get(&self, key: usize) -> Option<&Operation> {
        self.entries.get(key)?.as_ref()
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, key: usize) -> Option<&mut Operation> {
        self.entries.get_mut(key)?.as_mut()
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (usize, &Operation)> {
        self.entries.iter().enumerate().filter_map(|(key, entry)| Some((key, entry.as_ref()?)))
    }
}

impl Index<usize> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, key: usize) -> &Operation {
        self.entries[key].as_ref().expect("the operation has not finished")
    }
}

impl IndexMut<usize> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut Operation {
        self.entries[key].as_mut().expect("the operation has not finished")
    }
}

//! The addresses of a table, by number and by content.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use fabric_core::{Addr, Address, AddressFormat, Error, ErrorKind, Fault, Reserve, Result, Secret};
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use smallvec::SmallVec;

/// The most entries in one table.
const MAX_ENTRIES: usize = 1 << 28;

#[derive(Default)]
pub(super) struct Entries {
    store: Store,
    by_address: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// The manual has the lowest free number used first.
    free: BinaryHeap<Reverse<u32>>,
    /// No number is used twice: another process may not have heard of its removal.
    pub(super) is_shared: bool,
    /// By number, as far as any address has had one.
    secrets: Vec<[u8; 8]>,
    pub(super) user_ids: HashMap<Addr, Addr>,
}

/// The addresses without the zeros at their ends, packed at the stride of the longest.
#[derive(Default)]
struct Store {
    slots: Vec<Slot>,
    packed: Vec<u8>,
    stride: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Inserting an address again gives the same number, and takes one more removal.
    insertions: u32,
    len: u16,
    format: u16,
}

impl Entries {
    pub(super) fn get(&self, addr: Addr) -> Result<Address> {
        let index = self.store.index_of(addr)?;
        let (slot, mut bytes) = (self.store.slots[index], SmallVec::<[u8; 64]>::from_slice(self.store.bytes(index)));
        bytes.resize(slot.len.into(), 0);
        Ok(Address::new(AddressFormat(slot.format.into()), &bytes).with_secret(self.secret(index)))
    }

    fn secret(&self, index: usize) -> Option<Secret> {
        Secret::from_bytes(*self.secrets.get(index)?)
    }

    pub(super) fn find(&self, address: &Address) -> Option<usize> {
        let address = address.without_secret();
        let (len, bytes) = (address.as_bytes().len(), trimmed(address.as_bytes()));
        let same = |&index: &u32| {
            self.store.bytes(index as usize) == bytes && usize::from(self.store.slots[index as usize].len) == len
        };
        self.by_address.find(self.hasher.hash_one(bytes), same).map(|&index| index as usize)
    }

    /// An address that is there already takes the new secret, which may be a successor's.
    pub(super) fn insert(&mut self, address: &Address) -> Result<Addr> {
        let Some(secret) = address.secret() else { return self.insert_name(address) };
        let more = self.store.slots.len() + 1 - self.secrets.len();
        self.secrets.try_reserve(more).map_err(|_| Reserve::refusal("another address"))?;
        let addr = self.insert_name(&address.without_secret())?;
        self.secrets.resize(self.store.slots.len(), [0; 8]);
        self.secrets[addr.0 as usize] = secret.to_bytes();
        Ok(addr)
    }

    fn insert_name(&mut self, address: &Address) -> Result<Addr> {
        if let Some(index) = self.find(address) {
            let insertions = &mut self.store.slots[index].insertions;
            *insertions = insertions.saturating_add(1);
            return Ok(Addr(index as u64));
        }
        self.make_room(trimmed(address.as_bytes()).len())?;
        let index = self.free.pop().map_or(self.store.slots.len(), |Reverse(index)| index as usize);
        if index == MAX_ENTRIES {
            let fault = Fault::new(ErrorKind::NoSpace, "the address vector is full");
            return Err(fault.accepted(format!("at most {MAX_ENTRIES} entries")).into());
        }
        self.store.put(index, address);
        let hash_of = |&index: &u32| self.hasher.hash_one(self.store.bytes(index as usize));
        self.by_address.insert_unique(hash_of(&(index as u32)), index as u32, hash_of);
        Ok(Addr(index as u64))
    }

    /// A table can be larger than any reserve of memory, so it grows only where it can be refused.
    fn make_room(&mut self, len: usize) -> Result<()> {
        Reserve::check()?;
        let hash_of = |&index: &u32| self.hasher.hash_one(self.store.bytes(index as usize));
        let is_indexed = self.by_address.try_reserve(1, hash_of).is_ok();
        let Store { slots, packed, stride } = &mut self.store;
        let more = (slots.len() + 1) * len.max(*stride) - packed.len();
        let has_room = is_indexed && slots.try_reserve(1).is_ok() && packed.try_reserve(more).is_ok();
        if has_room { Ok(()) } else { Err(Reserve::refusal("another address").into()) }
    }

    /// Returns whether the number is now free.
    pub(super) fn remove(&mut self, addr: Addr) -> Result<bool> {
        let index = self.store.index_of(addr)?;
        self.store.slots[index].insertions -= 1;
        if self.store.slots[index].insertions > 0 {
            return Ok(false);
        }
        if let Ok(entry) =
            self.by_address.find_entry(self.hasher.hash_one(self.store.bytes(index)), |&found| found as usize == index)
        {
            entry.remove();
        }
        self.free.extend((!self.is_shared).then_some(Reverse(index as u32)));
        self.user_ids.remove(&addr);
        if let Some(secret) = self.secrets.get_mut(index) {
            *secret = [0; 8];
        }
        Ok(true)
    }
}

impl Store {
    fn index_of(&self, addr: Addr) -> Result<usize> {
        let index =
            usize::try_from(addr.0).ok().filter(|&index| self.slots.get(index).is_some_and(|slot| slot.insertions > 0));
        index.ok_or_else(|| {
            let fault = Fault::value(ErrorKind::Invalid, "fi_addr", addr, "is not in the address vector");
            Error::from(fault.accepted("a value that fi_av_insert returned, and that has not been removed"))
        })
    }

    fn bytes(&self, index: usize) -> &[u8] {
        trimmed(&self.packed[index * self.stride..][..self.stride])
    }

    fn put(&mut self, index: usize, address: &Address) {
        let (len, bytes) = (address.as_bytes().len() as u16, trimmed(address.as_bytes()));
        if bytes.len() > self.stride {
            self.packed.resize(self.slots.len() * bytes.len(), 0);
            for index in (0..self.slots.len()).rev() {
                self.packed.copy_within(index * self.stride..(index + 1) * self.stride, index * bytes.len());
                self.packed[index * bytes.len()..][self.stride..bytes.len()].fill(0);
            }
            self.stride = bytes.len();
        }
        if index == self.slots.len() {
            self.slots.push(Slot::default());
            self.packed.resize(self.slots.len() * self.stride, 0);
        }
        self.slots[index] = Slot { insertions: 1, len, format: address.format().0 as u16 };
        let (front, rest) = self.packed[index * self.stride..][..self.stride].split_at_mut(bytes.len());
        front.copy_from_slice(bytes);
        rest.fill(0);
    }
}

fn trimmed(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_come_back_whole_whatever_their_lengths_and_zeros() {
        let addresses = [&[0, 0][..], &[7, 7], &[7, 7, 0], &[1, 0, 2, 0], &[9; 100], &[3, 0, 0]];
        let (addresses, mut entries) = (addresses.map(|it| Address::new(AddressFormat::GNI, it)), Entries::default());
        addresses[..5].iter().for_each(|address| _ = entries.insert(address).unwrap());
        assert!(entries.remove(Addr(4)).unwrap() && entries.find(&addresses[4]).is_none());
        entries.insert(&addresses[5]).unwrap();
        for (number, address) in addresses[..4].iter().chain(&addresses[5..]).enumerate() {
            assert_eq!((entries.find(address), &entries.get(Addr(number as u64)).unwrap()), (Some(number), address));
        }
    }
}

//! What one endpoint keeps many of. Tags are matched newest first, the worst order for a list.

use std::time::Duration;

use rfabric::Rights;
use rfabric::raw::Addr;

use crate::Cost;
use crate::bare::Bare;
use crate::rig::{Rig, like};

/// Two endpoints of this process, of which the first has reached the second.
struct Pair {
    sender: Bare,
    receiver: Bare,
    peer: Addr,
}

impl Pair {
    fn open(rig: Rig) -> Self {
        let [sender, receiver] = [(); 2].map(|()| Bare::open(&rig.plain_hints(), 0));
        let pair = Self { peer: sender.meet(&receiver.address().to_string()), sender, receiver };
        pair.flush();
        pair
    }

    fn post(&self, tag: u64) {
        // SAFETY: there is no room to leave alone.
        unsafe { self.receiver.receive(&mut [], Some(tag), 0) };
    }

    /// Sends an empty message, and polls until it has completed here and `receives` have there.
    fn send(&self, tag: u64, mut receives: usize) {
        self.sender.send(self.peer, Some(tag), &[], 0).unwrap();
        let mut is_sent = false;
        while !is_sent || receives > 0 {
            is_sent |= self.sender.completion(Duration::ZERO).is_some();
            receives -= usize::from(self.receiver.completion(Duration::ZERO).is_some());
        }
    }

    /// Returns once everything has arrived.
    fn flush(&self) {
        self.post(u64::MAX >> 16);
        self.send(u64::MAX >> 16, 1);
    }
}

pub fn posted_receives(rig: Rig, count: usize) -> Cost {
    let (pair, tags) = (Pair::open(rig), 0..count as u64);
    Cost::of(|| tags.clone().for_each(|tag| pair.post(tag))).and(|| tags.rev().for_each(|tag| pair.send(tag, 1)))
}

pub fn unexpected_messages(rig: Rig, count: usize) -> Cost {
    let (pair, tags) = (Pair::open(rig), 0..count as u64);
    let kept = Cost::of(|| {
        tags.clone().for_each(|tag| pair.send(tag, 0));
        pair.flush();
    });
    kept.and(|| {
        for tag in tags.rev() {
            pair.post(tag);
            while pair.receiver.completion(Duration::ZERO).is_none() {}
        }
    })
}

/// Each region has 8 bytes, which are counted with the safe API's handle.
pub fn regions(rig: Rig, count: usize) -> Cost {
    let (endpoint, mut regions) = (rig.open(), Vec::with_capacity(count));
    let opened = Cost::of(|| regions.extend((0..count).map(|_| endpoint.expose(8, Rights::ReadWrite).unwrap())));
    opened.and(|| regions.clear())
}

pub fn addresses(rig: Rig, count: usize) -> Cost {
    let endpoint = rig.open();
    let addresses: Vec<_> = (0..count as u32).map(|number| like(endpoint.address(), number)).collect();
    Cost::of(|| addresses.iter().for_each(|address| _ = endpoint.add_peer(address).unwrap()))
}

//! What a process is told while its whole job is checkpointed or restored.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};

use super::process::lock;

/// An address that a host had, and the one that it has in its place.
pub type Move = (IpAddr, IpAddr);

/// The name of an endpoint whose device chooses its address, and the address that it has got on resuming.
pub type Renumbering = (Vec<u8>, Vec<u8>);

/// The process that has been told of a pause, or 0. A forked child is told of no end to it.
static PAUSING: AtomicU32 = AtomicU32::new(0);

/// From the address in an endpoint's name, which never changes.
static MOVES: Mutex<Vec<Move>> = Mutex::new(Vec::new());
/// This process's since the job paused, and the whole job's.
static OWN_NUMBERS: Mutex<Vec<Renumbering>> = Mutex::new(Vec::new());
static NUMBERS: Mutex<BTreeMap<Vec<u8>, Vec<u8>>> = Mutex::new(BTreeMap::new());
/// Keeps a process that has never moved, and so its forked children, away from the locks.
static HAS_MOVED: AtomicBool = AtomicBool::new(false);

/// Whether any process of the job may be suspended. A peer that refuses a call is then called again.
#[inline]
pub fn is_pausing() -> bool {
    let pausing = PAUSING.load(SeqCst);
    pausing != 0 && pausing == std::process::id()
}

/// Where the endpoint of this name is now.
pub fn present_address(name: SocketAddr) -> SocketAddr {
    let found = moves().and_then(|moves| moves.iter().find(|(named, _)| *named == name.ip()).copied());
    found.map_or(name, |(_, present)| SocketAddr::new(present, name.port()))
}

/// The opposite of [`present_address`].
pub fn named_address(address: SocketAddr) -> SocketAddr {
    let found = moves().and_then(|moves| moves.iter().find(|(_, present)| *present == address.ip()).copied());
    found.map_or(address, |(named, _)| SocketAddr::new(named, address.port()))
}

/// Has the job's other processes told where the endpoint of this name is now.
pub fn renumber(name: &[u8], present: &[u8]) {
    let own = (name.to_vec(), present.to_vec());
    lock(&OWN_NUMBERS).push(own.clone());
    note_numbers(vec![own]);
}

/// What was last given to [`renumber`] for this name, in any process of the job.
pub fn present_number(name: &[u8]) -> Option<Vec<u8>> {
    HAS_MOVED.load(SeqCst).then(|| lock(&NUMBERS).get(name).cloned())?
}

pub(super) fn pause() {
    if PAUSING.swap(std::process::id(), SeqCst) == 0 {
        lock(&OWN_NUMBERS).clear();
    }
}

pub(super) fn own_numbers() -> Vec<Renumbering> {
    lock(&OWN_NUMBERS).clone()
}

/// Every process of the job has resumed, with these numbers.
pub(super) fn settle(numbers: Vec<Renumbering>) {
    note_numbers(numbers);
    PAUSING.store(0, SeqCst);
}

fn note_numbers(new: Vec<Renumbering>) {
    if !new.is_empty() {
        lock(&NUMBERS).extend(new);
        HAS_MOVED.store(true, SeqCst);
    }
}

fn moves() -> Option<MutexGuard<'static, Vec<Move>>> {
    HAS_MOVED.load(SeqCst).then(|| lock(&MOVES))
}

pub(super) fn note_moves(new: &[Move]) {
    if !new.is_empty() {
        compose(&mut lock(&MOVES), new);
        HAS_MOVED.store(true, SeqCst);
    }
}

fn compose(moves: &mut Vec<Move>, new: &[Move]) {
    for (_, present) in moves.iter_mut() {
        *present = new.iter().find(|(old, _)| old == present).map_or(*present, |&(_, new)| new);
    }
    for &(old, new) in new {
        if !moves.iter().any(|&(named, _)| named == old) {
            moves.push((old, new));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_is_not_pausing() {
        pause();
        // SAFETY: the child only reads an atomic and its id, and exits.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit(is_pausing().into());
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!((is_pausing(), status), (true, 0));
        settle(Vec::new());
    }

    #[test]
    fn names_follow_their_hosts_through_several_moves() {
        let ([a, b, c, d], mut moves) = ([1, 2, 3, 4].map(|last| IpAddr::from([10, 0, 0, last])), Vec::new());
        compose(&mut moves, &[(a, b), (b, a)]);
        assert_eq!(moves, [(a, b), (b, a)]);
        compose(&mut moves, &[(b, c)]);
        assert_eq!(moves, [(a, c), (b, a)]);
        compose(&mut moves, &[(c, d)]);
        assert_eq!(moves, [(a, d), (b, a), (c, d)]);
    }
}

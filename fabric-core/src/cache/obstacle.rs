//! Why a buffer is registered again, and when the user is told.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::mem::{Discriminant, discriminant};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use hashbrown::HashMap;

use crate::{ErrorKind, Fault, log};

/// A number is an errno.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    NoMonitor(i32),
    NoWriteProtection,
    NoFileSupport,
    Refused(i32),
    Unlisted(i32),
    Shared,
    File,
    TooLarge,
    Guards,
    /// One that the user has asked for, or that ends by itself. It is never announced.
    Passing,
}

impl Obstacle {
    pub(super) fn fault(self) -> Fault {
        const REGISTER: &str = "register such buffers once with fi_mr_reg, and pass their descriptors";
        let limit = |reason: &str| Fault::new(ErrorKind::Unsupported, reason);
        let system = |reason: &str, errno| Fault::system(reason, io::Error::from_raw_os_error(errno));
        match self {
            Self::NoMonitor(errno) => {
                system("registrations are not cached, because userfaultfd is not available", errno)
                    .remedy("allow the userfaultfd system call, or set FI_MR_CACHE_MONITOR=disabled to silence this")
            }
            Self::NoWriteProtection => {
                limit("registrations of ordinary memory are not cached, because userfaultfd has no write protection")
                    .remedy("use Linux 5.7 or later on x86-64, or 6.10 on arm64; or send from MAP_HUGETLB memory")
            }
            Self::NoFileSupport => {
                limit("registrations of static data and mapped files are not cached, because userfaultfd refuses them")
                    .remedy("use Linux 6.7 or later, or allocate the buffers")
            }
            Self::Refused(errno) => {
                system("registrations of some memory are not cached, because userfaultfd refuses it", errno)
                    .remedy(REGISTER)
            }
            Self::Unlisted(errno) => {
                system("registrations are not cached, because /proc/self/maps does not show their memory", errno)
                    .remedy("mount /proc, and leave a file descriptor free")
            }
            Self::Shared => {
                limit("registrations of shared memory are not cached, because its pages can be replaced unseen")
                    .remedy(REGISTER)
            }
            Self::File => {
                limit("registrations of a mapped file are not cached, because it cannot be checked for truncation")
                    .remedy(REGISTER)
            }
            Self::TooLarge => limit("registrations that are larger than the cache are not cached")
                .remedy("raise FI_MR_CACHE_MAX_SIZE"),
            Self::Guards => {
                limit("registrations are repeated after page faults, because this kernel does not report guard regions")
                    .remedy("set FI_MR_CACHE_MONITOR=unguarded if no buffer is ever given to MADV_GUARD_INSTALL")
            }
            Self::Passing => {
                limit("a registration was not cached, because of FI_MR_CACHE_MAX_SIZE or a file that is new")
            }
        }
    }

    /// How many repeated registrations are worth a line.
    fn patience(self, hits: u64) -> u64 {
        match self {
            Self::NoMonitor(_) | Self::NoWriteProtection => 1,
            // Some are the price of a cache that works. So many take a card about a second.
            Self::Guards => 20_000.max(hits / 10),
            _ => 32,
        }
    }
}

/// How many buffers are remembered, by a hash of their addresses.
const REMEMBERED: usize = 1024;

/// Counts the registrations that the cache would have saved but for an obstacle.
#[derive(Default)]
pub(super) struct Repeats(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    buffers: Vec<u64>,
    /// `None` once it has been announced.
    counts: HashMap<Discriminant<Obstacle>, Option<u64>>,
}

impl Repeats {
    /// Announces `obstacle`, once, when it has cost enough.
    pub(super) fn note(&self, obstacle: Obstacle, pages: &Range<usize>, hits: u64) {
        let mut hasher = DefaultHasher::new();
        pages.hash(&mut hasher);
        let hash = hasher.finish();
        let mut tally = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tally.buffers.resize(REMEMBERED, 0);
        if std::mem::replace(&mut tally.buffers[hash as usize % REMEMBERED], hash) != hash {
            return;
        }
        let count = tally.counts.entry(discriminant(&obstacle)).or_insert(Some(0));
        let Some(repeats) = count.map(|before| before + 1) else { return };
        *count = Some(repeats).filter(|&repeats| repeats < obstacle.patience(hits));
        if count.is_none() {
            drop(tally);
            log::announce_once(&obstacle.fault().into());
        }
    }
}

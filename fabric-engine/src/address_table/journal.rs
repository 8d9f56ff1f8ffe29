//! A named address vector: a file of changes, which every process replays to get the same numbers.
//!
//! A second file is locked by every user. Whoever finds it free knows that the first is stale, or
//! that nobody else needs it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use fabric_core::{Addr, Address, AddressFormat, Error, ErrorKind, Fault, Result};

const DIRECTORY: &str = "/dev/shm";

/// The most bytes in a name.
const MAX_NAME_LEN: usize = 200;

pub(super) enum Change {
    Insert(Address),
    Remove(Addr),
}

pub(super) struct Journal {
    changes: File,
    users: File,
    paths: [PathBuf; 2],
    replayed: u64,
    /// A forked child shares the locks, and must leave them to its parent.
    process: u32,
}

impl Change {
    /// The length of the rest, then a format or all ones for a removal, then the address or the number.
    fn encode(&self) -> Vec<u8> {
        let (format, bytes) = match self {
            Self::Insert(address) => (address.format().0, address.as_bytes()),
            Self::Remove(addr) => (u32::MAX, &addr.0.to_le_bytes()[..]),
        };
        [&(bytes.len() as u16 + 4).to_le_bytes()[..], &format.to_le_bytes(), bytes].concat()
    }

    /// The first change, and what follows it.
    fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (len, rest) = bytes.split_first_chunk()?;
        let (record, rest) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
        let change = match record.split_first_chunk().map(|(format, bytes)| (u32::from_le_bytes(*format), bytes))? {
            (u32::MAX, number) => Self::Remove(Addr(u64::from_le_bytes(number.try_into().ok()?))),
            (format, bytes) => {
                Self::Insert(Address::new(AddressFormat(format), bytes.get(..Address::MAX_LEN).unwrap_or(bytes)))
            }
        };
        Some((change, rest))
    }
}

impl Journal {
    pub(super) fn open(domain: &str, name: &str, must_exist: bool) -> Result<Self> {
        let refuse = |kind, reason: &str| Fault::value(kind, "name", format!("\"{name}\""), reason);
        if !(1..=MAX_NAME_LEN).contains(&name.len()) {
            return Err(refuse(ErrorKind::Invalid, "cannot be used")
                .accepted(format!("1 to {MAX_NAME_LEN} bytes"))
                .into());
        }
        let stem =
            format!("{DIRECTORY}/rfabric-av-{}-{:032x}", rustix::process::geteuid().as_raw(), digest(&[domain, name]));
        let (journal, is_first) =
            Self::join([stem.clone(), stem + ".users"].map(PathBuf::from), must_exist).map_err(trouble)?;
        if is_first && must_exist {
            let fault = refuse(ErrorKind::NotFound, "is no address vector that is open");
            return Err(fault.remedy("open it without FI_READ first").into());
        }
        Ok(journal)
    }

    /// Also says whether nobody else has it open. One that `must_exist` then stays locked until it is dropped, so
    /// that no other reader takes this one for its owner.
    fn join(paths: [PathBuf; 2], must_exist: bool) -> io::Result<(Self, bool)> {
        let changes = loop {
            let changes = open_private(&paths[0])?;
            changes.lock()?;
            // Its last user may have removed it meanwhile.
            if changes.metadata()?.nlink() > 0 {
                break changes;
            }
        };
        let users = open_private(&paths[1])?;
        let is_first = is_alone(&users)?;
        if is_first {
            changes.set_len(0)?;
        }
        users.lock_shared()?;
        if !(is_first && must_exist) {
            changes.unlock()?;
        }
        Ok((Self { changes, users, paths, replayed: 0, process: std::process::id() }, is_first))
    }

    /// Applies what other processes have recorded.
    pub(super) fn catch_up(&mut self, apply: impl Fn(&Change) -> Result<Addr>) -> Result<()> {
        self.locked(|journal| journal.replay(&apply))
    }

    /// Applies `change` after all earlier ones, for every process.
    pub(super) fn record(&mut self, change: &Change, apply: impl Fn(&Change) -> Result<Addr>) -> Result<Addr> {
        self.locked(|journal| {
            journal.replay(&apply)?;
            // Part of a change is left by a writer that was killed, or that found no room.
            let (record, end) = (change.encode(), journal.replayed);
            journal.changes.set_len(end).and_then(|()| journal.changes.write_all_at(&record, end)).map_err(trouble)?;
            journal.replayed += record.len() as u64;
            apply(change)
        })
    }

    /// A change that was refused in its own process is refused in every other, too.
    fn replay(&mut self, apply: impl Fn(&Change) -> Result<Addr>) -> Result<()> {
        let mut bytes = Vec::new();
        self.changes
            .seek(SeekFrom::Start(self.replayed))
            .and_then(|_| self.changes.read_to_end(&mut bytes))
            .map_err(trouble)?;
        let mut unread = &bytes[..];
        while let Some((change, rest)) = Change::decode(unread) {
            (_, unread) = (apply(&change), rest);
        }
        self.replayed += (bytes.len() - unread.len()) as u64;
        Ok(())
    }

    fn locked<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.changes.lock().map_err(trouble)?;
        let outcome = work(self);
        self.changes.unlock().map_err(trouble).and(outcome)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.process == std::process::id() && self.changes.lock().is_ok() {
            if is_alone(&self.users).unwrap_or(false) {
                self.paths.iter().rev().for_each(|path| _ = std::fs::remove_file(path));
            }
            // A forked child may keep the descriptors, and with them the locks.
            _ = (self.users.unlock(), self.changes.unlock());
        }
    }
}

fn is_alone(users: &File) -> io::Result<bool> {
    match users.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Anyone can create files in the directory, so one that is there must be this user's alone.
fn open_private(path: &PathBuf) -> io::Result<File> {
    let file =
        OpenOptions::new().read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?;
    let found = file.metadata()?;
    let is_private = found.is_file() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0;
    if is_private {
        Ok(fabric_core::system::above_stdio(file.into()).into())
    } else {
        Err(io::Error::from_raw_os_error(libc::EACCES))
    }
}

/// FNV-1a, which is the same in every process and every release.
fn digest(parts: &[&str]) -> u128 {
    let bytes = parts.iter().flat_map(|part| part.bytes().chain([0]));
    bytes.fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, |hash, byte| {
        (hash ^ u128::from(byte)).wrapping_mul(1 << 88 | 0x13b)
    })
}

fn trouble(error: io::Error) -> Error {
    Fault::system(format!("cannot keep the shared address vector in {DIRECTORY}"), error).into()
}

#[cfg(test)]
mod tests {
    use super::Journal;

    /// The ranks of MVAPICH and of MPICH 4.2 all look for one at once, and rely on finding none.
    #[test]
    fn readers_do_not_take_each_other_for_the_owner() {
        let name = format!("nobody's, in {}", std::process::id());
        let look = || (0..2000).for_each(|_| assert!(Journal::open("test", &name, true).is_err()));
        std::thread::scope(|scope| _ = [(); 3].map(|()| scope.spawn(look)));
    }
}

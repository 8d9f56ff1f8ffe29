//! The memory that this process shares, or could share, with others.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::SealFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Only these names stand for plain memory whose inode is unique. A device's offsets can mean anything, and the
/// inode of a System V segment is its id.
const NAMES: [&str; 3] = ["/memfd:", "/dev/shm/", "/dev/zero (deleted)"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    pub fn of(file: BorrowedFd<'_>) -> Option<Self> {
        rustix::fs::fstat(file).ok().map(|status| Self { device: status.st_dev, inode: status.st_ino })
    }

    /// A descriptor for it, if this process has it open and it cannot raise a signal in whoever maps it.
    pub fn find_sealed(self) -> Option<OwnedFd> {
        let numbers = fs::read_dir("/proc/self/fd").ok()?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        // SAFETY: each is only named to the kernel. One that has been closed is refused, and the copy is checked again.
        let mut files = numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) });
        let file =
            files.find(|&file| is_sealed(file) && Self::of(file) == Some(self)).filter(|&file| !is_locked(file))?;
        rustix::io::fcntl_dupfd_cloexec(file, 3).ok().filter(|copy| Self::of(copy.as_fd()) == Some(self))
    }
}

/// Whether any process has a record lock on the file, which it would lose by closing a copy of its descriptor.
fn is_locked(file: BorrowedFd<'_>) -> bool {
    // SAFETY: zeros are a valid range, the whole file, and the kernel touches only the struct.
    unsafe {
        let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..std::mem::zeroed() };
        libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) != 0 || i32::from(lock.l_type) != libc::F_UNLCK
    }
}

/// Whether the file is made of ordinary pages, and cannot shrink.
pub(crate) fn is_sealed(file: BorrowedFd<'_>) -> bool {
    rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        && rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type as u64 == libc::TMPFS_MAGIC as u64)
}

/// A shared mapping that can be read.
#[derive(Debug, PartialEq)]
pub(crate) struct SharedMapping {
    pub span: Range<usize>,
    pub is_writable: bool,
    pub file: FileId,
    pub offset: u64,
}

impl SharedMapping {
    /// All that this process has.
    pub fn all() -> Vec<Self> {
        String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default())
            .lines()
            .filter_map(Self::parse)
            .collect()
    }

    fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let [span, rights, offset, device, inode, name] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        let ((start, end), (major, minor)) = (span.split_once('-')?, device.split_once(':')?);
        let is_plain = NAMES.iter().any(|known| name.trim_start().starts_with(known));
        (is_plain && rights.starts_with('r') && rights.ends_with('s')).then_some(Self {
            span: hex(start)? as usize..hex(end)? as usize,
            is_writable: rights.contains('w'),
            file: FileId {
                device: rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32),
                inode: inode.parse().ok()?,
            },
            offset: hex(offset)?,
        })
    }

    /// The file's offset of `len` bytes at `address`, if it has them all.
    pub fn offset_of(&self, address: usize, len: usize) -> Option<u64> {
        let into = address.checked_sub(self.span.start)?;
        (into.checked_add(len)? <= self.span.len()).then(|| self.offset + into as u64)
    }

    /// The address of `len` bytes at the file's `offset`, if it has them all.
    pub fn address_of(&self, offset: u64, len: usize) -> Option<usize> {
        let address = self.span.start.checked_add(usize::try_from(offset.checked_sub(self.offset)?).ok()?)?;
        self.offset_of(address, len).map(|_| address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_shared_memory_is_listed() {
        let mapping = SharedMapping::parse("7000-9000 rw-s 00003000 00:1a 42     /dev/shm/a b (deleted)").unwrap();
        let file = FileId { device: rustix::fs::makedev(0, 0x1a), inode: 42 };
        assert_eq!(mapping, SharedMapping { span: 0x7000..0x9000, is_writable: true, file, offset: 0x3000 });
        assert_eq!([0x1000, 0x1001].map(|len| mapping.offset_of(0x8000, len)), [Some(0x4000), None]);
        assert_eq!([0x2fff, 0x4000, 0x4001].map(|at| mapping.address_of(at, 0x1000)), [None, Some(0x8000), None]);
        for other in
            ["rw-p 0 00:01 4 /memfd:x", "---s 0 00:01 4 /memfd:x", "rw-s 0 00:01 0 /SYSV0", "rw-s 0 00:05 4 /dev/gpu"]
        {
            assert_eq!(SharedMapping::parse(&format!("7000-9000 {other}")), None, "{other}");
        }
    }
}

//! What kind of mapping an address lies in.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

#[derive(Debug, PartialEq)]
pub(super) struct Mapping {
    pub(super) span: Range<usize>,
    pub(super) backing: Backing,
}

#[derive(Debug, PartialEq)]
pub(super) enum Backing {
    Anonymous,
    /// Private `MAP_HUGETLB`. It has an inode, but one that no program can open.
    Huge,
    /// A private mapping of a file, such as a program's static data.
    File {
        inode: u64,
        path: PathBuf,
    },
    Shared,
}

impl Backing {
    fn of(is_shared: bool, inode: u64, name: &[u8]) -> Self {
        match (is_shared, inode, name) {
            (true, ..) => Self::Shared,
            (_, _, b"/anon_hugepage (deleted)") => Self::Huge,
            (_, 0, _) => Self::Anonymous,
            _ => Self::File { inode, path: OsStr::from_bytes(name).into() },
        }
    }
}

/// `struct procmap_query` of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as libc::Ioctl;
const SHARED: u64 = 8;

/// The whole mappings that hold `pages`, in order. A gap is `EFAULT`.
pub(super) fn holding(pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let maps = File::open("/proc/self/maps")?;
    by_query(&maps, pages).or_else(|_| by_reading(BufReader::new(maps), pages))
}

fn by_query(maps: &File, pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let (mut found, mut next, mut name) = (Vec::new(), pages.start, vec![0u8; libc::PATH_MAX as usize]);
    while next < pages.end {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            address: next as u64,
            name_size: name.len() as u32,
            name: name.as_mut_ptr().expose_provenance() as u64,
            ..Query::default()
        };
        // SAFETY: the struct has the size that the request names, and the name has the room that it states.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let name = &name[..(query.name_size as usize).saturating_sub(1)];
        next = query.end as usize;
        let backing = Backing::of(query.flags & SHARED != 0, query.inode, name);
        found.push(Mapping { span: query.start as usize..next, backing });
    }
    Ok(found)
}

fn by_reading(maps: impl BufRead, pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let (mut found, mut next) = (Vec::new(), pages.start);
    for line in maps.split(b'\n') {
        let line = line?;
        let span = span_of(&line).ok_or(io::ErrorKind::InvalidData)?;
        if span.end <= next {
            continue;
        }
        if span.start > next {
            break;
        }
        next = span.end;
        found.push(Mapping { span, backing: backing_of(&line).ok_or(io::ErrorKind::InvalidData)? });
        if next >= pages.end {
            return Ok(found);
        }
    }
    Err(io::Error::from_raw_os_error(libc::EFAULT))
}

/// The addresses with which a line of `maps` starts.
pub(super) fn span_of(line: &[u8]) -> Option<Range<usize>> {
    let (start, end) = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

fn backing_of(line: &[u8]) -> Option<Backing> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (rights, inode) = (fields.nth(1)?, str::from_utf8(fields.nth(2)?).ok()?.parse().ok()?);
    Some(Backing::of(!rights.ends_with(b"p"), inode, fields.next().unwrap_or_default().trim_ascii_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "1000-3000 rw-p 00000000 00:00 0    [heap]\n3000-5000 r--p 00000000 00:00 0\n\
        7000-8000 rw-s 00000000 00:01 0\n8000-9000 rw-p 00000000 08:01 77    /a file\n\
        9000-a000 rw-p 00000000 00:10 78    /anon_hugepage (deleted)\n";

    #[test]
    fn the_text_gives_whole_mappings_with_their_backing_and_refuses_gaps() {
        let find = |pages| {
            let found = by_reading(MAPS.as_bytes(), &pages).ok()?;
            Some(found.into_iter().map(|mapping| (mapping.span, mapping.backing)).collect::<Vec<_>>())
        };
        let anonymous = [0x1000..0x3000, 0x3000..0x5000].map(|span| (span, Backing::Anonymous));
        assert_eq!(find(0x2000..0x4000).unwrap(), anonymous);
        let file = Backing::File { inode: 77, path: "/a file".into() };
        let others = [(0x7000..0x8000, Backing::Shared), (0x8000..0x9000, file), (0x9000..0xa000, Backing::Huge)];
        assert_eq!(find(0x7000..0xa000).unwrap(), others);
        assert_eq!([0x4000..0x8000, 0x9000..0xb000].map(find), [None, None]);
    }
}

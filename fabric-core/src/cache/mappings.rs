//! What kind of mapping an address lies in.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

/// `struct procmap_query` of Linux 6.11, as far as it is used.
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
    rest: [u64; 4],
}

const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as libc::Ioctl;
const SHARED: u64 = 8;

/// The whole mappings that hold `pages`, if all of them are private and anonymous. The pages of
/// any other kind can be replaced with no event: by truncation, hole punching or `shmdt`.
pub(super) fn private_anonymous(pages: &Range<usize>) -> Option<Range<usize>> {
    let maps = File::open("/proc/self/maps").ok()?;
    by_query(&maps, pages).unwrap_or_else(|| by_reading(BufReader::new(maps), pages))
}

/// `None` if the kernel has no such query.
fn by_query(maps: &File, pages: &Range<usize>) -> Option<Option<Range<usize>>> {
    let mut whole = pages.start..pages.start;
    while whole.end < pages.end {
        let mut query = Query { size: size_of::<Query>() as u64, address: whole.end as u64, ..Query::default() };
        // SAFETY: the struct has the size that the request names, and asks for no text.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } != 0 {
            return (std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOENT)).then_some(None);
        }
        if query.inode != 0 || query.flags & SHARED != 0 {
            return Some(None);
        }
        whole = whole.start.min(query.start as usize)..query.end as usize;
    }
    Some(Some(whole))
}

fn by_reading(maps: impl BufRead, pages: &Range<usize>) -> Option<Range<usize>> {
    let mut whole = pages.start..pages.start;
    for line in maps.split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let [span, rights, _, _, inode] = line.split_whitespace().take(5).collect::<Vec<_>>().try_into().ok()?;
        let (start, end) = span.split_once('-')?;
        let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        if end <= whole.end {
            continue;
        }
        if start > whole.end || !rights.ends_with('p') || inode != "0" {
            return None;
        }
        whole = whole.start.min(start)..end;
        if whole.end >= pages.end {
            return Some(whole);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "1000-3000 rw-p 00000000 00:00 0 [heap]\n3000-5000 r--p 00000000 00:00 0\n\
        6000-7000 rw-p 00000000 00:00 0\n7000-8000 rw-s 00000000 00:01 0\n8000-9000 rw-p 00000000 08:01 77 /a file\n";

    #[test]
    fn the_text_gives_whole_mappings_and_refuses_gaps_files_and_sharing() {
        let find = |pages| by_reading(MAPS.as_bytes(), &pages);
        assert_eq!([find(0x2000..0x4000), find(0x6000..0x7000)], [Some(0x1000..0x5000), Some(0x6000..0x7000)]);
        assert_eq!(
            [0x4000..0x7000, 0x6000..0x8000, 0x8000..0x9000, 0x9000..0xa000].map(find),
            [None, None, None, None]
        );
    }
}

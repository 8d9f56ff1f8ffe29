//! Guard regions. Since Linux 6.13 `MADV_GUARD_INSTALL` discards pages with no event, and once the
//! guard is removed the page tables show nothing to a process that may not see physical addresses.
//!
//! But a new page takes a fault. So pages that are all present are the old ones, if the process has
//! had no fault since that was last known. If it has had one, `smaps` tells which mappings have ever
//! held a guard, on kernels that mark them.

use std::ffi::c_int;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

use rustix::param::page_size;

use super::mappings::{Backing, span_of};
use super::monitor::Monitor;
use super::scratch::Scratch;

const MADV_GUARD_INSTALL: c_int = 102;

/// Reading `smaps` walks every resident page. A process with no more than this always reads it.
const SMALL_PROCESS: usize = 64 << 20;

/// The resident bytes that `smaps` walks in about the time that a device takes to register `len`.
fn worth_of_registering(len: usize) -> usize {
    len.saturating_mul(4).saturating_add(8 << 20)
}

#[derive(Default)]
pub(super) struct Guards {
    are_silent: AtomicBool,
    survey: Mutex<Survey>,
}

impl Guards {
    /// Finds out what this kernel does, with a monitor that watches nothing yet.
    pub(super) fn try_out(&self, monitor: &Monitor) {
        let mut survey = self.survey.lock().unwrap_or_else(PoisonError::into_inner);
        *survey = Survey::default();
        // SAFETY: advice for no bytes changes nothing. It fails if the kernel does not know it.
        let mut are_silent = unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_GUARD_INSTALL) } == 0;
        if are_silent
            && let Ok(scratch) = Scratch::new()
            && monitor.register(&scratch.pages(), &Backing::Anonymous).is_ok()
        {
            let events = monitor.events();
            are_silent = match scratch.advise(MADV_GUARD_INSTALL) {
                Ok(()) => monitor.events() == events,
                Err(error) => error.raw_os_error() != Some(libc::EINVAL),
            };
            survey.are_marked = are_silent && survey.read().is_some() && survey.overlaps(&scratch.pages());
        }
        self.are_silent.store(are_silent, SeqCst);
    }

    /// Whether this kernel lets a guard discard watched pages with no event.
    pub(super) fn are_silent(&self) -> bool {
        self.are_silent.load(SeqCst)
    }

    /// Whether this kernel shows which mappings have held a guard.
    pub(super) fn are_marked(&self) -> bool {
        self.survey.lock().unwrap_or_else(PoisonError::into_inner).are_marked
    }

    /// Whether `pages` had certainly never held a guard when the process had had `faults`. A large
    /// process finds out only once registering again has cost it as much since its last fault.
    pub(super) fn have_spared(&self, pages: &Range<usize>, faults: u64) -> bool {
        let mut survey = self.survey.lock().unwrap_or_else(PoisonError::into_inner);
        if !survey.are_marked {
            return false;
        }
        if faults > survey.faults {
            (survey.faults, survey.is_current, survey.spent) = (faults, false, 0);
        }
        if !survey.is_current {
            survey.spent = survey.spent.saturating_add(worth_of_registering(pages.len()));
            let is_due = resident_bytes().is_some_and(|bytes| bytes <= survey.spent.max(SMALL_PROCESS));
            survey.is_current = is_due && survey.read().is_some();
        }
        survey.is_current && !survey.overlaps(pages)
    }
}

/// The mappings that have ever held a guard.
#[derive(Default)]
struct Survey {
    are_marked: bool,
    /// The highest count of faults that was asked about, and whether `guarded` was read after it.
    faults: u64,
    is_current: bool,
    /// What registering again has cost since then.
    spent: usize,
    guarded: Vec<Range<usize>>,
    /// Kept, because new memory would take faults, and so call for another survey.
    text: Vec<u8>,
}

impl Survey {
    fn read(&mut self) -> Option<()> {
        let (mut smaps, mut span, mut held) = (File::open("/proc/self/smaps").ok()?, 0..0, 0);
        self.text.resize(4 * libc::PATH_MAX as usize, b' ');
        self.guarded.clear();
        loop {
            let end = held + smaps.read(&mut self.text[held..]).ok()?;
            if end == held {
                return (held == 0).then_some(());
            }
            let whole = self.text[..end].iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            for line in self.text[..whole].split(|&byte| byte == b'\n') {
                if let Some(flags) = line.strip_prefix(b"VmFlags:") {
                    if flags.split(|&byte| byte == b' ').any(|flag| flag == b"gu") {
                        self.guarded.push(span.clone());
                    }
                } else if line.first().is_some_and(|first| !first.is_ascii_uppercase()) {
                    span = span_of(line)?;
                }
            }
            self.text.copy_within(whole..end, 0);
            held = end - whole;
        }
    }

    fn overlaps(&self, pages: &Range<usize>) -> bool {
        self.guarded.iter().any(|span| span.start < pages.end && pages.start < span.end)
    }
}

fn resident_bytes() -> Option<usize> {
    let mut text = [0; 128];
    let len = File::open("/proc/self/statm").ok()?.read(&mut text).ok()?;
    Some(str::from_utf8(&text[..len]).ok()?.split(' ').nth(1)?.parse::<usize>().ok()? * page_size())
}

/// How many page faults the threads of this process have had, in the kernel too.
pub(super) fn faults() -> Option<u64> {
    let mut usage = std::mem::MaybeUninit::uninit();
    // SAFETY: the call fills the struct when it succeeds.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) }?;
    Some(usage.ru_minflt as u64 + usage.ru_majflt as u64)
}

/// Faults in those of `pages` that are absent, so that [`faults`] counts them. Fails on a guard.
pub(super) fn make_present(pages: &Range<usize>, is_anonymous: bool) -> bool {
    let start = std::ptr::without_provenance_mut(pages.start);
    // `mincore` is many times quicker, but of a file it describes the page cache.
    // SAFETY: the advice only does what reading the pages would.
    is_anonymous && are_present(pages) || unsafe { libc::madvise(start, pages.len(), libc::MADV_POPULATE_READ) } == 0
}

fn are_present(pages: &Range<usize>) -> bool {
    const BATCH: usize = 512;
    let (mut states, page) = ([0u8; BATCH], page_size());
    pages.clone().step_by(BATCH * page).all(|start| {
        let count = BATCH.min((pages.end - start) / page);
        // SAFETY: the call writes one byte for each page.
        let status =
            unsafe { libc::mincore(std::ptr::without_provenance_mut(start), count * page, states.as_mut_ptr()) };
        status == 0 && states[..count].iter().fold(1, |all, state| all & state) == 1
    })
}

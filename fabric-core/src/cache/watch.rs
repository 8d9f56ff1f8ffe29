//! What a cached registration depends on, and the checks for changes that cause no event.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::param::page_size;

use super::files::{Files, MappedFile};
use super::guards::{self, Guards};
use super::mappings::{self, Backing, Mapping};
use super::monitor::Monitor;
use super::obstacle::Obstacle;

/// The part of a registration that lies in one mapping.
struct Piece {
    pages: Range<usize>,
    file: Option<Arc<MappedFile>>,
    is_huge: bool,
}

pub(super) struct Watch {
    pieces: Vec<Piece>,
    /// A count of the process's faults, none of which replaced one of these pages.
    faults: AtomicU64,
}

/// What the checks of a hit have found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Unchanged,
    Changed,
    /// A guard region cannot be ruled out.
    Doubtful,
    /// The monitor does not answer.
    Unknown,
}

impl Watch {
    /// Has the monitor watch `pages`. What is cached in a mapping that is new to the monitor belongs
    /// to an earlier one, which went with no event: `forget` is told before the evidence is lost.
    pub(super) fn start(
        monitor: &Monitor,
        files: &Files,
        pages: &Range<usize>,
        forget: impl Fn(&Range<usize>),
    ) -> Result<Self, Obstacle> {
        let mappings = mappings::holding(pages).map_err(|error| Obstacle::Unlisted(errno(&error)))?;
        let watch = |Mapping { span, backing }: Mapping| {
            let file = match &backing {
                Backing::Anonymous | Backing::Huge => None,
                Backing::File { inode, path } => Some(files.open(path, *inode)?),
                Backing::Shared => return Err(Obstacle::Shared),
            };
            let pages = overlap(&span, pages);
            let first = pages.start..pages.start + page_size();
            if !monitor.is_watching(&first).map_err(|error| Obstacle::Refused(errno(&error)))? {
                forget(&span);
            }
            // Watching a part of a mapping would split it, and an `mremap` of the whole would then fail.
            monitor.register(&span, &backing).map_err(|error| match (errno(&error), &backing) {
                (libc::EINVAL, Backing::Anonymous) => Obstacle::NoWriteProtection,
                (libc::EINVAL, Backing::File { .. }) => Obstacle::NoFileSupport,
                (errno, _) => Obstacle::Refused(errno),
            })?;
            Ok(Piece { pages, file, is_huge: backing == Backing::Huge })
        };
        Ok(Self { pieces: mappings.into_iter().map(watch).collect::<Result<_, _>>()?, faults: 0.into() })
    }

    /// To be called once the pages are pinned and cached, both of which may take faults.
    pub(super) fn count_faults(&self) {
        self.faults.store(guards::faults().unwrap_or(0), SeqCst);
    }

    /// Checks `pages`, a part of the `whole` that is watched. Every change that does cause an event
    /// has reached the monitor when this returns.
    pub(super) fn check(
        &self,
        monitor: &Monitor,
        guards: Option<&Guards>,
        pages: &Range<usize>,
        whole: &Range<usize>,
    ) -> Verdict {
        let mut may_be_guarded = false;
        for piece in &self.pieces {
            let part = overlap(&piece.pages, pages);
            if part.is_empty() {
                continue;
            }
            match monitor.is_watching(&part) {
                Ok(true) if piece.file.as_ref().is_none_or(|file| file.is_unchanged()) => {}
                Ok(_) => return Verdict::Changed,
                Err(_) => return Verdict::Unknown,
            }
            // The kernel refuses guards in huge pages.
            if guards.is_some() && !piece.is_huge {
                may_be_guarded = true;
                if !guards::make_present(&part, piece.file.is_none()) {
                    return Verdict::Doubtful;
                }
            }
        }
        let Some(guards) = guards.filter(|_| may_be_guarded) else { return Verdict::Unchanged };
        match guards::faults() {
            Some(faults) if faults == self.faults.load(SeqCst) => Verdict::Unchanged,
            Some(faults) if guards.have_spared(whole, faults) => {
                self.faults.store(faults, SeqCst);
                Verdict::Unchanged
            }
            _ => Verdict::Doubtful,
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

pub(super) fn errno(error: &std::io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}

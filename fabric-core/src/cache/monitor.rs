//! Learns from the kernel, through a userfaultfd, when watched memory is unmapped or discarded.
//!
//! The memory is registered for write protection and never protected, so there are no faults, only
//! events. A thread that causes one waits until the monitor has read it, perhaps holding malloc's
//! lock: so the monitor never allocates, frees, logs or takes a lock.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use super::mappings::Backing;
use super::scratch::Scratch;
use crate::sync::Bell;

const API: u64 = 0xaa;
const USER_MODE_ONLY: c_int = 1;
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6; // EVENT_REMAP, EVENT_REMOVE and EVENT_UNMAP
/// Since Linux 6.7. It lets a mapping of any file be registered.
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const MODE_WRITE_PROTECT: u64 = 2;
const MODE_MINOR: u64 = 4;
const DONT_WAKE: u64 = 1;
const EVENT_REMAP: u8 = 0x14;
const UFFDIO_API: u32 = 0xc018_aa3f;
const UFFDIO_REGISTER: u32 = 0xc020_aa00;
const UFFDIO_ZEROPAGE: u32 = 0xc020_aa04;
const UFFDIO_CONTINUE: u32 = 0xc020_aa07;

/// Set only by a test hook.
pub(super) static LACKS_WRITE_PROTECTION: AtomicBool = AtomicBool::new(false);

/// How many changes are remembered one by one. After more, everything counts as changed.
const RING: usize = 1024;

pub(super) struct Monitor {
    descriptor: AtomicI32,
    /// The request that [`is_watching`](Self::is_watching) makes.
    question: AtomicU32,
    /// The thread, and what ends it.
    thread: Mutex<Option<(JoinHandle<()>, Arc<Bell>)>>,
    /// Raised from before a read until its event is in the ring: the read lets the event's thread go.
    reading: AtomicBool,
    ring: [[AtomicUsize; 2]; RING],
    written: AtomicUsize,
    taken: AtomicUsize,
    overflowed: AtomicBool,
}

impl Monitor {
    pub(super) fn new() -> &'static Self {
        Box::leak(Box::new(Self {
            descriptor: (-1).into(),
            question: UFFDIO_CONTINUE.into(),
            thread: Mutex::default(),
            reading: false.into(),
            ring: [const { [const { AtomicUsize::new(0) }; 2] }; RING],
            written: 0.into(),
            taken: 0.into(),
            overflowed: false.into(),
        }))
    }

    /// If this starts it, `prepare` runs before any other thread can use it. A restored process may
    /// have another kernel, so nothing is remembered from an earlier start.
    pub(super) fn ensure_running(&'static self, prepare: impl FnOnce()) -> io::Result<()> {
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        if thread.is_some() {
            return Ok(());
        }
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the call takes only flags. Kernels before 5.11 do not know the first one.
        let open =
            |flags: c_int| Some(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } as c_int).filter(|&fd| fd >= 0);
        let descriptor = open(flags | USER_MODE_ONLY).or_else(|| open(flags)).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: it has just been opened, and is nobody else's.
        let descriptor = crate::system::above_stdio(unsafe { OwnedFd::from_raw_fd(descriptor) });
        let (bell, scratch) = (Arc::new(Bell::new().map_err(io::Error::other)?), Scratch::new()?);
        self.descriptor.store(descriptor.into_raw_fd(), SeqCst);
        // Starting a thread allocates, so nothing may be watched until it has.
        let ((started, has_started), stop) = (std::sync::mpsc::sync_channel(1), bell.clone());
        let run = move || {
            _ = started.send(());
            self.run(&stop);
        };
        let spawn = |()| crate::sync::spawn_quietly("rfabric-monitor", run);
        let agree = |features| self.request(UFFDIO_API, &mut [API, features, 0, 0]);
        let agreed = agree(FEATURES | FEATURE_WP_ASYNC).or_else(|_| agree(FEATURES));
        let handle =
            agreed.and_then(|()| self.choose_question(&scratch)).and_then(spawn).inspect_err(|_| self.abandon())?;
        _ = has_started.recv();
        *thread = Some((handle, bell));
        drop(scratch);
        prepare();
        Ok(())
    }

    /// Ends the thread and closes the descriptor. Everything counts as changed.
    pub(super) fn stop(&self) {
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((handle, bell)) = thread.take() {
            bell.ring();
            _ = handle.join();
            self.overflowed.store(true, SeqCst);
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.descriptor.load(SeqCst) >= 0
    }

    /// Closes the descriptor of a monitor that has no thread.
    pub(super) fn abandon(&self) {
        // SAFETY: the descriptor is this monitor's, and is forgotten before it is closed.
        unsafe { libc::close(self.descriptor.swap(-1, SeqCst)) };
    }

    /// Starts watching a whole mapping.
    pub(super) fn register(&self, span: &Range<usize>, backing: &Backing) -> io::Result<()> {
        let register = |mode| self.request(UFFDIO_REGISTER, &mut [span.start as u64, span.len() as u64, mode, 0]);
        let protected = match LACKS_WRITE_PROTECTION.load(SeqCst) {
            false => register(MODE_WRITE_PROTECT),
            true => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        };
        // A minor fault needs a page in the page cache, where private huge pages never are. The third
        // mode, for missing pages, would make system calls fail on memory that was not yet touched.
        protected.or_else(|error| if *backing == Backing::Huge { register(MODE_MINOR) } else { Err(error) })
    }

    /// Whether `pages` lie in one watched mapping, which they no longer do after `shmat(SHM_REMAP)`.
    /// It also waits until every event that is due is in the ring: one thread's `munmap` frees an
    /// address for the others before it reports that.
    ///
    /// It asks to resolve a fault that nobody had. The kernel answers `EAGAIN` while an event is due,
    /// then `ENOENT` if the mapping is not registered, and only then finds the request pointless.
    pub(super) fn is_watching(&self, pages: &Range<usize>) -> io::Result<bool> {
        let answer = loop {
            let mut argument = [pages.start as u64, pages.len() as u64, DONT_WAKE, 0];
            let Err(error) = self.request(self.question.load(SeqCst), &mut argument) else { break Ok(false) };
            match error.raw_os_error() {
                // As when it succeeds, it has mapped a page that was absent, and so was not the pinned one.
                Some(libc::EAGAIN) if argument[3] as i64 > 0 => break Ok(false),
                Some(libc::EAGAIN) => std::thread::yield_now(),
                Some(libc::ENOENT) => break Ok(false),
                Some(libc::EINVAL | libc::EEXIST | libc::EFAULT) => break Ok(true),
                _ => break Err(error),
            }
        };
        self.await_recording();
        answer
    }

    /// Takes the first request that knows an unwatched page. Linux before 5.13 has only the second.
    fn choose_question(&self, unwatched: &Scratch) -> io::Result<()> {
        for question in [UFFDIO_CONTINUE, UFFDIO_ZEROPAGE] {
            self.question.store(question, SeqCst);
            if !self.is_watching(&unwatched.pages()).unwrap_or(true) {
                return Ok(());
            }
        }
        Err(io::Error::from_raw_os_error(libc::ENOSYS))
    }

    /// How many changes have been recorded.
    pub(super) fn events(&self) -> usize {
        self.await_recording();
        self.written.load(SeqCst)
    }

    pub(super) fn has_news(&self) -> bool {
        self.await_recording();
        self.written.load(SeqCst) != self.taken.load(SeqCst) || self.overflowed.load(SeqCst)
    }

    /// The ranges that have changed. One thread at a time may take them.
    pub(super) fn take_news(&self) -> impl Iterator<Item = Range<usize>> {
        let everything = self.overflowed.swap(false, SeqCst).then_some(0..usize::MAX);
        let take = |index: usize| {
            let [start, end] = self.ring[index % RING].each_ref().map(|edge| edge.load(SeqCst));
            self.taken.store(index + 1, SeqCst);
            start..end
        };
        (self.taken.load(SeqCst)..self.written.load(SeqCst)).map(take).chain(everything)
    }

    fn await_recording(&self) {
        while self.reading.load(SeqCst) {
            std::thread::yield_now();
        }
    }

    fn request(&self, code: u32, argument: &mut [u64; 4]) -> io::Result<()> {
        // SAFETY: each of the requests takes a struct of at most four words, and touches nothing else.
        let status = unsafe { libc::ioctl(self.descriptor.load(SeqCst), code as libc::Ioctl, argument.as_mut_ptr()) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn run(&self, stop: &Bell) {
        let descriptors = [self.descriptor.load(SeqCst), stop.as_fd().as_raw_fd()];
        let mut waits = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        while waits[0].revents & libc::POLLNVAL == 0 {
            if waits[1].revents & libc::POLLIN != 0 {
                // Before the thread ends: that unmaps memory, which nobody would be left to hear of.
                return self.abandon();
            }
            // If the application has closed the bell, waiting for it again would spin.
            waits[1].fd = if waits[1].revents == 0 { waits[1].fd } else { -1 };
            let mut message = [0u64; 4];
            // SAFETY: both calls get a buffer of the length that they are told.
            let len = unsafe {
                libc::poll(waits.as_mut_ptr(), 2, -1);
                self.reading.store(true, SeqCst);
                libc::read(waits[0].fd, message.as_mut_ptr().cast(), size_of_val(&message))
            };
            if len > 0 {
                let [kind, start, end, moved] = message.map(|word| word as usize);
                if kind as u8 == EVENT_REMAP {
                    // The destination too: a watched mapping now lies where one may have gone with no event.
                    for place in [start, end] {
                        self.record(place, place.saturating_add(moved));
                    }
                } else {
                    self.record(start, end);
                }
            }
            self.reading.store(false, SeqCst);
        }
    }

    fn record(&self, start: usize, end: usize) {
        let index = self.written.load(SeqCst);
        if index - self.taken.load(SeqCst) == RING {
            return self.overflowed.store(true, SeqCst);
        }
        self.ring[index % RING].iter().zip([start, end]).for_each(|(edge, value)| edge.store(value, SeqCst));
        self.written.store(index + 1, SeqCst);
    }
}

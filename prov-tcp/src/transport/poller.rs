//! The one descriptor that stands for all of a transport's sockets and for its timer.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Result;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// The keys of what is not a link.
pub(super) const LISTENER: usize = usize::MAX;
pub(super) const TIMER: usize = usize::MAX - 1;

pub(super) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    wakes_at: Option<Instant>,
}

impl Poller {
    pub fn new(listener: &OwnedFd) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let poller =
            Self { epoll, timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?, wakes_at: None };
        poller.add(listener, LISTENER, false)?;
        poller.add(&poller.timer, TIMER, false)?;
        Ok(poller)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Watches for input, and perhaps for room to write.
    pub fn add(&self, socket: &OwnedFd, key: usize, for_room: bool) -> Result<()> {
        epoll::add(&self.epoll, socket, EventData::new_u64(key as u64), interest(for_room))
    }

    pub fn change(&self, socket: &OwnedFd, key: usize, for_room: bool) {
        // This allocates nothing, so it fails only for a socket that is not watched.
        let _ = epoll::modify(&self.epoll, socket, EventData::new_u64(key as u64), interest(for_room));
    }

    /// Closing is not enough: a forked child keeps the socket, and so its events, alive.
    pub fn remove(&self, socket: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    #[inline]
    pub fn ready<'a>(&self, events: &'a mut [MaybeUninit<Event>]) -> &'a [Event] {
        epoll::wait(&self.epoll, events, Some(&Timespec::default())).map_or(&[], |(ready, _)| ready)
    }

    /// Makes the descriptor readable from `moment` on, and undoes any earlier call.
    pub fn wake_at(&mut self, moment: Option<Instant>) {
        if std::mem::replace(&mut self.wakes_at, moment) == moment {
            return;
        }
        // Zero would stop the timer.
        let delay = |moment: Instant| moment.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value = moment.and_then(|moment| delay(moment).try_into().ok()).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}

fn interest(for_room: bool) -> EventFlags {
    if for_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}

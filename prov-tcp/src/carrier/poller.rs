//! The one descriptor that stands for all of a carrier's sockets.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Result;

/// The listener's key. A connection's is its number.
pub(super) const LISTENER: usize = usize::MAX;

pub(super) struct Poller {
    epoll: OwnedFd,
}

impl Poller {
    pub fn new() -> Result<Self> {
        Ok(Self { epoll: fabric_core::system::epoll()? })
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
}

fn interest(for_room: bool) -> EventFlags {
    EventFlags::IN | EventFlags::RDHUP | if for_room { EventFlags::OUT } else { EventFlags::empty() }
}

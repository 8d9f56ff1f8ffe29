//! What a service needs from an endpoint, and libfabric has no call for. The safe API is its one user.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use crate::sync::Bell;
use crate::{Addr, Address, Context, Error, Result};

/// An endpoint's extensions. They have effect once it has [started](Self::start).
///
/// Where they take an [`Addr`], that may be a *caller*: one life of a peer that is in no address vector. A caller
/// works in transfers too, and is an error for ever once its session has ended.
pub trait Service {
    /// From now on each peer has a transmit queue of its own, a slow sender cannot keep a receive that another's
    /// message waits for, and a failure that has a [`stranger`](crate::Failure::stranger) has its caller as the source.
    ///
    /// The contexts of the receives under way must differ, and be addresses of memory that the application owns.
    fn start(&self) -> Result<()>;

    /// Keeps the message of a [tentative](crate::OpFlags::TENTATIVE) receive that has been reported.
    fn commit(&self, context: Context);

    /// Undoes a tentative receive that has not been committed. Its message, if it has one, goes to the next
    /// receive. It is reported once all the same, and that report says nothing. Its buffer is not touched again.
    ///
    /// [`Again`](crate::ErrorKind::Again) means that it is undone, but that a device is reading its message into the
    /// buffer. That needs no call of the sender's: poll, and call again. After any other error it is an ordinary receive.
    ///
    /// # Safety
    ///
    /// The receive's buffer can be read, and has not been given to another operation.
    unsafe fn withdraw(&self, context: Context) -> Result<()>;

    /// Ends the session with a peer. Its operations fail, and its waiting messages are dropped.
    fn evict(&self, peer: Addr) -> Result<()>;

    /// The address of a caller.
    fn caller_address(&self, caller: Addr) -> Result<Address>;

    /// Tells of the peers that are reached now, and then of each change.
    fn follow(&self, reporter: PeerReporter) -> Result<()>;

    /// Whether closing it would wait for no peer.
    fn closes_at_once(&self) -> bool;
}

impl Addr {
    /// The mark of a [caller](Service). The bits above it name a receive context.
    #[doc(hidden)]
    pub const CALLER: u64 = 1 << 55;
}

/// A peer has been reached or lost.
#[derive(Clone, Debug)]
pub struct PeerChange {
    /// Its number in the address vector, and the address that it has there.
    pub known_as: Option<(Addr, Address)>,
    /// Which holder of that number it is, once the reader has [settled](PeerFeed::settle) that.
    pub generation: Option<u64>,
    /// It as a caller.
    pub caller: Addr,
    /// Where it is.
    pub address: Address,
    /// Tells it from its predecessors at that address.
    pub identity: u64,
    /// Why it was lost, if it was.
    pub loss: Option<Error>,
}

/// What a [`PeerFeed`] has next.
#[derive(Debug)]
pub enum Fed {
    /// The oldest change.
    Change(Box<PeerChange>),
    /// So many older changes have found no room.
    Missed(u64),
    /// Nothing yet.
    Nothing,
    /// The endpoint has closed.
    End,
}

/// The changes that one reader has yet to take.
pub struct PeerFeed {
    unread: Mutex<Unread>,
    bell: Bell,
}

#[derive(Default)]
struct Unread {
    changes: VecDeque<PeerChange>,
    /// How many of the oldest have been settled.
    settled: usize,
    missed: u64,
    has_ended: bool,
}

impl Unread {
    fn pop(&mut self) -> Option<PeerChange> {
        self.settled = self.settled.saturating_sub(1);
        self.changes.pop_front()
    }
}

/// The provider's end of a [`PeerFeed`]. Dropping it ends the feed.
pub struct PeerReporter(Weak<PeerFeed>);

impl PeerFeed {
    /// The most changes that wait. Beyond that the oldest are dropped, and counted.
    pub const CAPACITY: usize = 1 << 16;

    /// Both ends of a new feed.
    pub fn new() -> Result<(Arc<Self>, PeerReporter)> {
        let feed = Arc::new(Self { unread: Mutex::default(), bell: Bell::new()? });
        let reporter = PeerReporter(Arc::downgrade(&feed));
        Ok((feed, reporter))
    }

    /// Has `amend` see each waiting change that no earlier call has, before what they refer to changes.
    pub fn settle(&self, amend: impl FnMut(&mut PeerChange)) {
        let Unread { changes, settled, .. } = &mut *self.unread.lock();
        let first = std::mem::replace(settled, changes.len());
        changes.range_mut(first..).for_each(amend);
    }

    /// After [`Fed::Nothing`], the descriptor becomes readable when there is something.
    pub fn take(&self) -> Fed {
        let mut unread = self.unread.lock();
        if unread.missed > 0 {
            return Fed::Missed(std::mem::take(&mut unread.missed));
        }
        match unread.pop() {
            Some(change) => Fed::Change(Box::new(change)),
            None if unread.has_ended => Fed::End,
            None => {
                self.bell.clear();
                Fed::Nothing
            }
        }
    }
}

impl AsFd for PeerFeed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl PeerReporter {
    /// Whether the reader has gone.
    pub fn is_unread(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Adds a change.
    pub fn report(&self, change: PeerChange) {
        let Some(feed) = self.0.upgrade() else { return };
        let mut unread = feed.unread.lock();
        if unread.changes.len() == PeerFeed::CAPACITY {
            unread.pop();
            unread.missed += 1;
        }
        unread.changes.push_back(change);
        feed.bell.ring();
    }
}

impl Drop for PeerReporter {
    fn drop(&mut self) {
        if let Some(feed) = self.0.upgrade() {
            feed.unread.lock().has_ended = true;
            feed.bell.ring();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_that_is_not_read_counts_what_it_drops() {
        let (feed, reporter) = PeerFeed::new().unwrap();
        let address = Address::from_text("a://b");
        for identity in 0..PeerFeed::CAPACITY as u64 + 3 {
            let (address, (known_as, generation, loss)) = (address.clone(), Default::default());
            reporter.report(PeerChange { known_as, generation, caller: Addr::UNSPEC, address, identity, loss });
        }
        assert!(matches!(feed.take(), Fed::Missed(3)));
        assert!(matches!(feed.take(), Fed::Change(change) if change.identity == 3));
    }
}

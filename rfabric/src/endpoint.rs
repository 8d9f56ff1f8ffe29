//! The enabled endpoint, and what its handles share.

use std::collections::VecDeque;
use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use fabric_core::{self as raw, Addr, Address, Caps, Info, Result};
use rustix_futex_sync::Mutex;

use crate::batch::Batches;
use crate::closing::Handle;
use crate::news::News;
use crate::peers::Peers;
use crate::reactor::Interest;
use crate::waiters::Waiters;
use crate::{Buffer, Domain, Event, Hints, Peer, View, inflight};

/// Sends, receives and reaches into peers' memory.
///
/// It is a handle: clones share the endpoint, from any thread. It closes with the last of its handles, operations
/// and regions, and what it has sent is not lost by that. Closing may have to wait for a peer. In a program that
/// awaits, that goes on in the background, and [`close`](Self::close) tells when it is over.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Handle>);

pub(crate) struct Parts {
    /// First, and not in `shared`: so it closes with the last handle, even while the reactor has `shared`, and
    /// before its buffers are freed.
    pub(crate) raw: raw::Endpoint,
    /// What takes its receives: `raw` again, or a receive context.
    pub(crate) receiver: raw::Endpoint,
    pub(crate) shared: Arc<Shared>,
    /// Its place among the endpoints that have `shared`.
    pub(crate) member: usize,
}

pub(crate) struct Shared {
    /// Before the queue, whose descriptor it watches.
    pub(crate) interest: Interest,
    pub(crate) queue: raw::CompletionQueue,
    pub(crate) serial: u64,
    pub(crate) domain: Domain,
    /// The queue is read under this lock too, which keeps the events in order. No code of the program's runs under it.
    pub(crate) peers: Arc<Peers>,
    pub(crate) link: Option<Link>,
    pub(crate) tells_senders: bool,
    /// Whether the provider has [the extensions](raw::provider::Service).
    pub(crate) is_service: bool,
    /// Events that were read by someone who was waiting for something else.
    pub(crate) stash: Mutex<VecDeque<Event>>,
    pub(crate) has_stash: AtomicBool,
    pub(crate) batches: Mutex<Batches>,
    /// Those who wait for an event, or for room to post.
    pub(crate) waiters: Waiters,
    /// How many batches and operations are under way whose end is more than an event.
    pub(crate) tracked: AtomicUsize,
    /// How many of those were started or awaited, and so go on without the program.
    pub(crate) started: AtomicUsize,
    /// How many of those, and how many streams of peer events, have a waker.
    pub(crate) sleepers: AtomicUsize,
    /// Whether the program has read the queue since the reactor last looked.
    pub(crate) was_polled: AtomicBool,
    /// Whether one of its futures has ever been polled.
    pub(crate) was_awaited: AtomicBool,
    pub(crate) open_members: AtomicUsize,
    /// Each member's.
    pub(crate) addresses: Vec<Address>,
}

/// What only a connection has.
pub(crate) struct Link {
    pub(crate) peer: Peer,
    pub(crate) address: Address,
    pub(crate) news: Arc<News>,
}

pub(crate) fn next_serial() -> NonZeroU64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    NonZeroU64::MIN.saturating_add(SERIAL.fetch_add(1, Relaxed))
}

impl Endpoint {
    /// Opens and enables an endpoint on the best of what fits the hints.
    pub fn open(hints: &Hints) -> Result<Self> {
        Domain::open(hints)?.endpoint()?.enable()
    }

    /// Endpoints that have one queue. Each of the `members` is enabled, and has its receiver and its address.
    pub(crate) fn group(
        domain: &Domain,
        (queue, peers): (raw::CompletionQueue, Arc<Peers>),
        members: Vec<(raw::Endpoint, raw::Endpoint, Address)>,
        connection: Option<(Address, Arc<News>)>,
    ) -> Result<Vec<Self>> {
        let mut is_service = true;
        for (raw, receiver, _) in &members {
            is_service &= raw.start_service()? & receiver.start_service()?;
        }
        let link = connection.map(|(address, news)| Link { peer: peers.lock().peer(Addr(0)), address, news });
        let shared = Arc::new_cyclic(|this: &Weak<Shared>| Shared {
            interest: Interest::new(this.clone(), queue.descriptor().ok()),
            queue,
            serial: next_serial().get(),
            domain: domain.clone(),
            peers,
            tells_senders: domain.info().caps.contains(Caps::SOURCE) && link.is_none(),
            link,
            is_service,
            stash: Mutex::default(),
            has_stash: false.into(),
            batches: Mutex::default(),
            waiters: Waiters::default(),
            tracked: 0.into(),
            started: 0.into(),
            sleepers: 0.into(),
            was_polled: false.into(),
            was_awaited: false.into(),
            open_members: members.len().into(),
            addresses: members.iter().map(|(.., address)| address.clone()).collect(),
        });
        let wrap = |(member, (raw, receiver, _))| {
            Self(Arc::new(Handle::new(Parts { raw, receiver, shared: shared.clone(), member })))
        };
        Ok(members.into_iter().enumerate().map(wrap).collect())
    }

    /// The name that peers reach it by. It can be printed, parsed and serialized.
    pub fn address(&self) -> &Address {
        &self.0.shared.addresses[self.0.member]
    }

    /// The address that the hints' [`toward`](Hints::toward) named.
    pub fn destination(&self) -> Option<&Address> {
        self.info().destination.as_ref()
    }

    /// Its names, capabilities and limits.
    pub fn info(&self) -> &Info {
        self.0.raw.info()
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.0.shared.domain
    }

    /// Short for [`Domain::buffer`].
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.domain().buffer(len)
    }

    /// Short for [`Domain::buffer_from`].
    pub fn buffer_from(&self, bytes: impl Into<Vec<u8>>) -> Result<Buffer> {
        self.domain().buffer_from(bytes)
    }

    /// Short for [`Domain::share`].
    pub fn share(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<View> {
        self.domain().share(bytes)
    }
}

impl Shared {
    /// Counts a tracked operation or a batch, until [`end_tracking`](Self::end_tracking) with the same argument.
    pub(crate) fn begin_tracking(&self, is_started: bool) {
        self.tracked.fetch_add(1, SeqCst);
        self.started.fetch_add(is_started.into(), SeqCst);
    }

    pub(crate) fn end_tracking(&self, is_started: bool) {
        self.tracked.fetch_sub(1, SeqCst);
        self.started.fetch_sub(is_started.into(), SeqCst);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: whatever held the raw endpoint also held this struct, and let go of it later.
        unsafe { inflight::free_stranded(&self.domain.pool, self.serial) };
        if let Some(link) = &self.link {
            link.news.waiters.wake();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.0.raw, self.address())
    }
}

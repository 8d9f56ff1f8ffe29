//! Hearing of peers that come and go.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fabric_core::provider::{Fed, PeerChange, PeerFeed, lacks};
use fabric_core::sync::Deadline;
use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use futures_core::Stream;
use hashbrown::HashMap;

use crate::blocking::sleep_on;
use crate::endpoint::{Link, Shared};
use crate::peers::PeerTable;
use crate::waiters::{Waiter, Watched};
use crate::wording::{Called, timed_out};
use crate::yielding::Turn;
use crate::{Endpoint, Peer};

/// What has become of a peer. Its `peer` is the handle that it was added under when this happened, even if that has
/// been removed since, or else a [caller](Peer::is_caller).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// The two are in contact: for the first time, or again after an outage.
    #[non_exhaustive]
    Reached {
        /// Who.
        peer: Peer,
        /// Where it is.
        address: Address,
    },
    /// It has closed, died or been evicted, or has been out of reach for the peer timeout.
    #[non_exhaustive]
    Lost {
        /// Who.
        peer: Peer,
        /// Where it was.
        address: Address,
        /// Which of those.
        error: Error,
    },
    /// In place of `Reached`: another endpoint has the address of an added peer that was lost. It knows nothing of
    /// what its predecessor was told, and has none of its regions.
    #[non_exhaustive]
    Restarted {
        /// Who.
        peer: Peer,
        /// Where it is.
        address: Address,
    },
    /// So many events were dropped, because 65,536 later ones were waiting to be read.
    Missed(u64),
}

/// The [`PeerEvent`]s of one endpoint, in order: a [`Stream`] that can also be waited for. It does not keep the
/// endpoint open, and ends with it.
pub struct PeerEvents {
    endpoint: Weak<Shared>,
    member: usize,
    source: Source,
    waiter: Waiter,
    /// Whether it counts among the endpoint's sleepers.
    is_asleep: bool,
    turn: Turn,
}

enum Source {
    /// With the handle and the identity that each added peer had when it was last heard of, by its number.
    Feed(Arc<Watched<Arc<PeerFeed>>>, HashMap<u64, (Peer, u64)>),
    Connection {
        has_begun: bool,
    },
    Ended,
}

impl Endpoint {
    /// Follows its peers, starting with a [`Reached`](PeerEvent::Reached) for each that it is in contact with.
    /// Every stream gets every event.
    ///
    /// Plain UDP has no contact to lose. There a peer is reached by its first datagram, and lost once 4,096 others
    /// have been reached since.
    pub fn peer_events(&self) -> Result<PeerEvents> {
        let shared = &self.0.shared;
        let source = if shared.link.is_some() { Ok(Source::Connection { has_begun: false }) } else { self.follow() };
        let (waiter, is_asleep, turn) = Default::default();
        let (endpoint, member, source) = (Arc::downgrade(shared), self.0.member, source.called("peer_events")?);
        Ok(PeerEvents { endpoint, member, source, waiter, is_asleep, turn })
    }

    fn follow(&self) -> Result<Source> {
        let (service, (feed, reporter)) =
            (self.0.raw.service().ok_or_else(|| lacks("news of peers"))?, PeerFeed::new()?);
        self.0.shared.peers.lock().keep_true(&feed);
        service.follow(reporter)?;
        let descriptor = feed.as_fd().as_raw_fd();
        Ok(Source::Feed(Watched::new(feed, Some(descriptor)), HashMap::new()))
    }
}

impl PeerEvents {
    /// The next event, or `None` once the endpoint has closed or its connection has ended. Dropping the future
    /// loses nothing.
    pub async fn next(&mut self) -> Option<PeerEvent> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Waits for what [`next`](Self::next) gives. The error is [`ErrorKind::TimedOut`] if there is nothing in time;
    /// `None` waits for ever.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Option<PeerEvent>> {
        let timeout = timeout.into();
        let event = sleep_on(Deadline::after(timeout), |waker| self.poll_event(waker));
        self.set_asleep(false);
        event.ok_or_else(|| timed_out("wait", "peer events", timeout.unwrap_or_default()))
    }

    fn poll_event(&mut self, waker: &Waker) -> Poll<Option<PeerEvent>> {
        let Some(shared) = self.endpoint.upgrade() else { return Poll::Ready(None) };
        let polled = match (&mut self.source, &shared.link) {
            (Source::Feed(feed, identities), _) => {
                let polled = take_event(&feed.subject, (&shared.peers.lock(), self.member), identities);
                // Without the reactor's thread, the task has to look again by itself.
                if polled.is_pending() && feed.sleep(&mut self.waiter, waker).is_err() {
                    waker.wake_by_ref();
                }
                polled
            }
            (Source::Connection { has_begun: has_begun @ false }, Some(Link { peer, address, .. })) => {
                *has_begun = true;
                Poll::Ready(Some(PeerEvent::Reached { peer: *peer, address: address.clone() }))
            }
            (Source::Connection { .. }, Some(Link { peer, address, news })) => {
                news.poll(false, &mut self.waiter, Some(waker)).map(|ending| {
                    self.source = Source::Ended;
                    let ended = Fault::new(ErrorKind::NotConnected, format!("the connection to {address} has ended"));
                    let error = ending.err().map_or(ended.into(), Error::from).called("peer_events");
                    Some(PeerEvent::Lost { peer: *peer, address: address.clone(), error })
                })
            }
            _ => Poll::Ready(None),
        };
        // A datagram, and a goodbye behind other frames, are seen only by polling.
        if self.set_asleep(polled.is_pending()) {
            shared.keep_moving();
        }
        polled
    }

    /// Returns whether it has just fallen asleep.
    fn set_asleep(&mut self, is_asleep: bool) -> bool {
        let has_changed = std::mem::replace(&mut self.is_asleep, is_asleep) != is_asleep;
        match self.endpoint.upgrade().filter(|_| has_changed) {
            Some(shared) if is_asleep => _ = shared.sleepers.fetch_add(1, SeqCst),
            Some(shared) => _ = shared.sleepers.fetch_sub(1, SeqCst),
            None => {}
        }
        has_changed && is_asleep
    }
}

/// The table is locked first, so that no removal comes between taking a change and naming its peer.
fn take_event(
    feed: &PeerFeed,
    (table, member): (&PeerTable, usize),
    identities: &mut HashMap<u64, (Peer, u64)>,
) -> Poll<Option<PeerEvent>> {
    let PeerChange { known_as, generation, caller, address, identity, loss } = match feed.take() {
        Fed::Change(change) => *change,
        Fed::Missed(count) => return Poll::Ready(Some(PeerEvent::Missed(count))),
        Fed::End => return Poll::Ready(None),
        Fed::Nothing => return Poll::Pending,
    };
    let added = known_as.and_then(|known| table.added_as(&known, generation));
    let peer = added.unwrap_or(table.caller(caller, member));
    let former = added.and_then(|peer| identities.insert(peer.number(), (peer, identity)));
    Poll::Ready(Some(match loss {
        Some(error) => PeerEvent::Lost { peer, address, error: error.called("peer_events") },
        None if former.is_some_and(|(was, it)| was == peer && it != identity) => PeerEvent::Restarted { peer, address },
        None => PeerEvent::Reached { peer, address },
    }))
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        if let Some(shared) = self.endpoint.upgrade() {
            shared.was_awaited.store(true, Relaxed);
        }
        let mut turn = std::mem::take(&mut self.turn);
        let polled = turn.take(context, |waker| self.poll_event(waker));
        self.turn = turn;
        polled
    }
}

impl Drop for PeerEvents {
    fn drop(&mut self) {
        self.set_asleep(false);
    }
}

impl fmt::Debug for PeerEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerEvents").finish_non_exhaustive()
    }
}

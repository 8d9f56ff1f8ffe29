//! Receives that several contexts share, under a lock that is taken inside their locks.
//!
//! A message that finds no receive stays with its context, which signs up to hear of the next one.
//! The pool's selectors name a sender by its number in the address vector, which all members share.

use std::sync::Arc;

use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{Addr, Caps, Error, ErrorKind, Fault, OpFlags, Receive, Result};

use super::posted::{Claim, Posted, Release};
use super::{Inbox, Label, Unexpected, directed, selector_of};
use crate::matching::{Envelope, Selector};
use crate::peer::PeerId;
use crate::protocol::cq_buffer::Unread;
use crate::protocol::peers::Peers;
use crate::protocol::{ContextId, Engine, State};

/// The number of a sender that is not in the address vector.
const UNKNOWN: PeerId = PeerId(u32::MAX);

pub(crate) struct Pool {
    shared: Mutex<rank::Pool, Shared>,
    directed: [bool; 2],
}

struct Shared {
    posted: Posted,
    /// The members that keep messages.
    waiting: Vec<usize>,
}

/// A context's place in a pool.
pub(crate) struct Membership {
    pub(super) pool: Arc<Pool>,
    number: usize,
    /// Whether every receive reports its success, whatever its flags.
    reports_all: bool,
    /// No receive that is older takes any message that the context keeps.
    pub(super) seen: [u64; 2],
    is_leaving: bool,
}

impl Pool {
    pub(crate) fn new(caps: Caps, limit: usize) -> Self {
        Self {
            shared: Mutex::new(Shared { posted: Posted::new(limit), waiting: Vec::new() }),
            directed: directed(caps),
        }
    }

    /// Adds a receive, and returns the members that must now [look again](Engine::rematch).
    ///
    /// # Safety
    ///
    /// As for [`fabric_core::provider::Endpoint::receive`].
    pub(crate) unsafe fn post(&self, receive: &Receive<'_>) -> Result<Vec<usize>> {
        let queue = usize::from(receive.tag.is_some());
        let number = || match u32::try_from(receive.peer.0).map(PeerId) {
            Ok(number) if number != UNKNOWN => Ok(number),
            _ => Err(Error::from(Fault::value(
                ErrorKind::Invalid,
                "fi_addr",
                receive.peer,
                "is not in the address vector",
            ))),
        };
        let selector =
            selector_of(receive, (receive.peer != Addr::UNSPEC && self.directed[queue]).then(number).transpose()?);
        let mut shared = self.shared.lock();
        if receive.flags.contains(OpFlags::MULTI_RECV) {
            shared.posted.push_multi(queue, selector, receive, Some(Unread::default()))?;
        } else {
            shared.posted.push(queue, selector, Claim::new(receive, None, false))?;
        }
        Ok(std::mem::take(&mut shared.waiting))
    }

    pub(crate) fn min_multi_receive(&self, new: Option<usize>) -> usize {
        self.with_posted(|posted| posted.min_multi_receive(new))
    }

    pub(super) fn with_posted<R>(&self, work: impl FnOnce(&mut Posted) -> R) -> R {
        work(&mut self.shared.lock().posted)
    }

    fn envelope(&self, label: &Label, peers: &Peers) -> Envelope {
        let number = self.directed[label.queue()].then(|| peers.number_of(label.peer)).flatten();
        Envelope { source: number.map_or(UNKNOWN, |number| PeerId(number.0 as u32)), ..label.envelope() }
    }
}

impl Membership {
    pub(crate) fn new(pool: Arc<Pool>, number: usize, reports_all: bool) -> Self {
        Self { pool, number, reports_all, seen: [0; 2], is_leaving: false }
    }
}

impl Inbox {
    /// A pool's receive is reported as the context that takes it was bound.
    pub(super) fn adopt(&self, mut claim: Claim) -> Claim {
        claim.wants_completion |= self.pool.as_ref().is_some_and(|membership| membership.reports_all);
        claim
    }

    /// While older messages wait, a new one must go by [`State::match_pool`] so as not to pass them.
    #[inline(never)]
    pub(super) fn claim_from_pool(
        &self,
        label: &Label,
        peers: &Peers,
        releases: &mut Vec<Release>,
    ) -> Option<(Selector, Claim)> {
        let pool = &self.pool.as_ref().filter(|it| !it.is_leaving && self.arrivals[label.queue()].is_empty())?.pool;
        let envelope = pool.envelope(label, peers);
        pool.with_posted(|posted| posted.take(label.queue(), envelope, label.len, releases))
            .map(|(selector, claim)| (selector, self.adopt(claim)))
    }
}

impl State {
    /// Gives the context's waiting messages, and then a `newcomer`, to the pool's receives.
    #[inline(never)]
    pub(super) fn match_pool(&mut self, ctx: ContextId, newcomer: Option<Unexpected>) {
        let Inbox { pool: Some(membership), arrivals, .. } = &mut self.contexts[ctx].inbox else { return };
        if membership.is_leaving {
            return newcomer
                .into_iter()
                .for_each(|message| arrivals[message.label.queue()].push(message.label.envelope(), message));
        }
        let (mut matches, mut releases) = (Vec::new(), Vec::new());
        let mut guard = membership.pool.shared.lock();
        let Shared { posted, waiting } = &mut *guard;
        for (queue, (arrivals, seen)) in arrivals.iter_mut().zip(&mut membership.seen).enumerate() {
            let since = std::mem::replace(seen, posted.receives[queue].next_age());
            for (slot, selector) in if arrivals.is_empty() { Vec::new() } else { posted.receives[queue].since(since) } {
                let source = selector.source.map(|number| self.peers.sender(Addr(number.0.into())));
                if let Ok(source) = source.transpose() {
                    releases.extend(posted.serve(
                        queue,
                        slot,
                        &Selector { source, ..selector },
                        arrivals,
                        &mut matches,
                    ));
                }
            }
        }
        if let Some(message @ Unexpected { label, .. }) = newcomer {
            let envelope = membership.pool.envelope(&label, &self.peers);
            match posted.take(label.queue(), envelope, label.len, &mut releases) {
                Some((selector, claim)) => matches.push((message, selector, claim)),
                None => arrivals[label.queue()].push(label.envelope(), message),
            }
        }
        if arrivals.iter().any(|arrivals| !arrivals.is_empty()) && !waiting.contains(&membership.number) {
            waiting.push(membership.number);
        }
        drop(guard);
        self.report_releases(ctx, releases);
        for (message, selector, claim) in matches {
            let claim = self.contexts[ctx].inbox.adopt(claim);
            self.hand_to(message, selector, claim);
        }
    }
}

impl Engine {
    /// A context that joins a pool late must have no receives of its own.
    pub(crate) fn check_no_receives(&mut self, ctx: ContextId) -> Result<()> {
        let fault = || {
            Fault::new(ErrorKind::BadState, "the endpoint has receives of its own").remedy("bind before posting any")
        };
        if self.state.contexts[ctx].inbox.depths().0 == 0 { Ok(()) } else { Err(fault().into()) }
    }

    pub(crate) fn join_pool(&mut self, ctx: ContextId, membership: Option<Membership>) {
        self.state.contexts[ctx].inbox.pool = membership;
        // A message may have come while the context was being bound.
        self.rematch(ctx);
    }

    /// The context takes no further receive of its pool.
    pub(crate) fn leave_pool(&mut self, ctx: ContextId) {
        self.state.contexts[ctx].inbox.pool.iter_mut().for_each(|membership| membership.is_leaving = true);
    }

    /// The context's pool has a new receive.
    pub(crate) fn rematch(&mut self, ctx: ContextId) {
        self.state.match_pool(ctx, None);
        self.answer();
    }
}

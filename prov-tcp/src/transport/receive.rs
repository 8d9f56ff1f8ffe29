//! Finding the links that have input, and reading them.

use std::mem::MaybeUninit;
use std::time::Instant;

use fabric_core::IoVec;
use fabric_engine::transport::{PeerId, Sink};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::TcpTransport;
use super::poller::{LISTENER, TIMER};
use super::session::{Link, LinkKey, Session};
use crate::socket;
use crate::stream::MAX_STASH_LEN;
use crate::wire::{Kind, Violation};

const READ_LEN: usize = 128 << 10;

/// Keeps the kernel's copy out of the slow case that [`SPACER`](crate::wire::SPACER) describes.
const READ_ALIGNMENT: usize = 64;

/// Enough for what precedes a large payload, which can then land in place.
const GLANCE_LEN: usize = 512;

const READS_PER_TURN: usize = 16;
const EVENTS_PER_SWEEP: usize = 64;

/// What a turn at a link came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Nothing,
    Some,
    /// The turn ended before the input did.
    More,
}

pub(super) enum Stop {
    /// The end of the connection, orderly or not.
    Closed(Option<Errno>),
    Violation(Violation),
}

impl TcpTransport {
    #[inline]
    pub(super) fn look_around(&mut self, sink: &mut impl Sink) {
        let now = Instant::now();
        let favourite = self.attention.favourite();
        let has_news = favourite.is_some_and(|key| self.take_turn(key, sink) != Turn::Nothing);
        if self.attention.is_sweep_due(now, has_news) {
            self.sweep(now, sink);
        }
    }

    fn sweep(&mut self, now: Instant, sink: &mut impl Sink) {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_SWEEP];
        // A key may pass to a new link meanwhile, which then is tried once for nothing.
        for event in self.poller.ready(&mut events) {
            let flags = event.flags;
            match event.data.u64() as usize {
                LISTENER => _ = self.accept_callers(sink),
                TIMER => self.poller.wake_at(None),
                key => {
                    if flags != EventFlags::OUT {
                        self.take_turn(key, sink);
                    }
                    if flags.contains(EventFlags::OUT) {
                        self.use_room(key);
                    }
                }
            }
        }
        if self.chores_at.is_some_and(|at| now >= at) {
            self.do_chores(now, sink);
        }
        self.attention.plan_sweep(now, self.links.len());
        if !self.blocked.is_empty() {
            self.attention.sweep_next();
            self.postpone_retry();
        }
    }

    /// Reads a bounded amount from a link, and deals with whatever that brings.
    pub(super) fn take_turn(&mut self, key: LinkKey, sink: &mut impl Sink) -> Turn {
        if self.links.get(key).is_some_and(|link| link.heard.is_some()) {
            self.hear_hello(key, sink);
        }
        let Some(link) = self.links.get_mut(key).filter(|link| link.heard.is_none()) else { return Turn::Nothing };
        let Some((peer, session)) = link.peer.and_then(|peer| Some((peer, self.peers.get(peer)?))) else {
            return Turn::Nothing;
        };
        if self.buffer.is_empty() {
            self.buffer = vec![0; READ_ALIGNMENT + MAX_STASH_LEN + READ_LEN];
        }
        let start = self.buffer.as_ptr().addr().wrapping_neg() % READ_ALIGNMENT;
        let mut turn = Turn::Nothing;
        for _ in 0..READS_PER_TURN {
            match read_once(link, peer, session, &mut self.buffer[start..], sink) {
                Ok(_) if session.inbound.has_ended() => {
                    self.see_off(peer, sink);
                    return Turn::Some;
                }
                Ok(Turn::Nothing) if turn == Turn::Nothing => return turn,
                Ok(Turn::More) => turn = Turn::More,
                Ok(_) => {
                    turn = Turn::Some;
                    break;
                }
                Err(stop) => {
                    self.stop_reading(key, stop, sink);
                    return Turn::Some;
                }
            }
        }
        let (owes_ack, is_overdrawn) = (session.inbound.owes_ack(), session.outbound.is_overdrawn());
        self.note_input(key);
        if owes_ack {
            if is_overdrawn {
                self.stop_reading(key, Stop::Violation(Violation::Malformed("frames but no acknowledgements")), sink);
                return Turn::Some;
            }
            self.send_bare(peer, Kind::Ack);
        }
        self.note_bulk(peer);
        turn
    }
}

#[inline]
fn read_once(
    link: &mut Link,
    peer: PeerId,
    session: &mut Session,
    buffer: &mut [u8],
    sink: &mut impl Sink,
) -> Result<Turn, Stop> {
    let Session { inbound, outbound, .. } = session;
    let repeated = inbound.received() - link.position;
    let ahead = if inbound.expects_large_frame() { GLANCE_LEN } else { READ_LEN };
    let (mut kept, mut landing_len) = (0, 0);
    let (asked, read) = if repeated > 0 {
        let len = repeated.min(READ_LEN as u64) as usize;
        (len, socket::read(&link.socket, &mut buffer[..len]))
    } else if inbound.due() > 0 {
        let landing = sink.landing(peer);
        landing_len = landing.len;
        let beyond = if landing.len == inbound.due() { ahead } else { 0 };
        // SAFETY: the sink has just said that the landing can be written.
        let read = unsafe { socket::read_into(&link.socket, &[landing, IoVec::from(&mut buffer[..beyond])]) };
        (landing.len + beyond, read)
    } else {
        kept = inbound.resume(buffer);
        (ahead, socket::read(&link.socket, &mut buffer[kept..kept + ahead]))
    };
    let len = match read {
        Ok(0) => return Err(Stop::Closed(None)),
        Ok(len) => len,
        Err(Errno::AGAIN) => return Ok(Turn::Nothing),
        Err(errno) => return Err(Stop::Closed(Some(errno))),
    };
    link.position += len as u64;
    if repeated == 0 {
        let landed = len.min(landing_len);
        if landed > 0 {
            sink.landed(peer, landed);
            inbound.landed(landed);
        }
        inbound.feed(&buffer[..kept + len - landed], peer, outbound, sink).map_err(Stop::Violation)?;
    }
    Ok(if len == asked { Turn::More } else { Turn::Some })
}

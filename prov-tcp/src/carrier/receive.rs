//! Finding the connections that have input, and reading them.

use std::mem::MaybeUninit;
use std::time::Instant;

use fabric_core::IoVec;
use fabric_core::system::tick;
use fabric_engine::carrier::{ConnectionId, MAX_HEADER_LEN, Sink};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::connection::{Connection, State};
use super::poller::LISTENER;
use super::{TcpCarrier, id};
use crate::socket;
use crate::stream::MAX_STASH_LEN;
use crate::wire::{PREFIX_LEN, SPACER, Violation};

const READ_LEN: usize = 128 << 10;

/// Keeps the kernel's copy out of the slow case that [`SPACER`] describes.
const READ_ALIGNMENT: usize = 64;

/// Enough for what precedes a large payload, which can then land in place.
const GLANCE_LEN: usize = 512;
const _: () = assert!(size_of_val(&SPACER) + PREFIX_LEN + MAX_HEADER_LEN <= GLANCE_LEN);

const READS_PER_TURN: usize = 16;
const EVENTS_PER_SWEEP: usize = 64;

/// What a turn at a connection came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Nothing,
    Some,
    /// The turn ended before the input did.
    More,
}

enum Stop {
    /// The end of the connection, orderly or not.
    Closed(Option<Errno>),
    Violation(Violation),
}

impl TcpCarrier {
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
        self.swept_tick = tick();
        // Epoll reports ready sockets in turn, so these batches leave none out.
        let batches = if self.is_roused { self.connections.len() / EVENTS_PER_SWEEP + 1 } else { 1 };
        for _ in 0..batches {
            if self.take_events(sink) < EVENTS_PER_SWEEP {
                break;
            }
        }
        self.is_roused = false;
        self.attention.plan_sweep(now, self.connections.len());
        if self.chores.postpone_retry(now) {
            self.attention.sweep_next();
        }
        if self.chores.due().is_some_and(|at| now >= at) {
            self.do_chores(now, true);
        }
    }

    /// Returns how many there were.
    fn take_events(&mut self, sink: &mut impl Sink) -> usize {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_SWEEP];
        let events = self.poller.ready(&mut events);
        for event in events {
            let (key, flags) = (event.data.u64() as usize, event.flags);
            if key == LISTENER {
                self.accept_callers(sink);
                continue;
            }
            if self.connections[key].state == State::Connecting {
                self.finish_connecting(key);
            }
            if flags.intersects(EventFlags::RDHUP | EventFlags::HUP) {
                self.read_to_end(key, sink);
            } else if flags != EventFlags::OUT {
                self.take_turn(key, sink);
            }
            if flags.contains(EventFlags::OUT) {
                self.use_room(key);
            }
        }
        events.len()
    }

    /// Nothing more arrives after a hang-up, so the socket's buffer bounds the work.
    #[cold]
    fn read_to_end(&mut self, key: usize, sink: &mut impl Sink) {
        while self.take_turn(key, sink) != Turn::Nothing {}
    }

    /// Reads a bounded amount from a connection, and deals with whatever that brings.
    pub(super) fn take_turn(&mut self, key: usize, sink: &mut impl Sink) -> Turn {
        let connection = &mut self.connections[key];
        if matches!(connection.state, State::Connecting | State::Ended) {
            return Turn::Nothing;
        }
        if connection.is_new {
            connection.report(id(key), self.name, sink);
        }
        if connection.inbound.received() == 0
            && let Some(turn) = self.dispatch(key, sink)
        {
            return turn;
        }
        let connection = &mut self.connections[key];
        if self.buffer.is_empty() {
            self.buffer = vec![0; READ_ALIGNMENT + MAX_STASH_LEN + READ_LEN];
        }
        let start = self.buffer.as_ptr().addr().wrapping_neg() % READ_ALIGNMENT;
        let mut turn = Turn::Nothing;
        for _ in 0..READS_PER_TURN {
            let due_until = connection.inbound.due_until();
            match read_once(connection, id(key), &mut self.buffer[start..], sink) {
                Ok(Turn::Nothing) if turn == Turn::Nothing => return turn,
                Ok(Turn::More) => {
                    turn = Turn::More;
                    // The application may post its receive once it has seen the messages before this one.
                    if connection.inbound.due_until() != due_until && sink.is_unexpected(id(key)) {
                        connection.inbound.is_paused = true;
                        break;
                    }
                }
                Ok(_) => {
                    turn = Turn::Some;
                    break;
                }
                Err(stop) => {
                    match stop {
                        Stop::Closed(errno) => self.report_end(key, self.end_of(key, errno), sink),
                        Stop::Violation(violation) => self.reject(key, violation, sink),
                    }
                    return Turn::Some;
                }
            }
        }
        connection.unchecked_writes = 0;
        self.chores.note_use(key, &mut connection.upkeep);
        if sink.has_rejected(id(key)) {
            self.shut_down(key);
        } else if connection.inbound.owes_ack() {
            if connection.outbound.is_overdrawn() {
                self.reject(key, Violation::Malformed("frames but no acknowledgements"), sink);
                return Turn::Some;
            }
            self.send_ack(key);
        } else if connection.inbound.has_untold_frame() {
            self.chores.note_frame(key, &mut connection.upkeep);
        }
        self.note_input(key);
        turn
    }
}

#[inline]
fn read_once(
    connection: &mut Connection,
    id: ConnectionId,
    buffer: &mut [u8],
    sink: &mut impl Sink,
) -> Result<Turn, Stop> {
    let Connection { socket, inbound, outbound, .. } = connection;
    let ahead = if inbound.expects_large_frame() { GLANCE_LEN } else { READ_LEN };
    let (mut kept, mut landing_len) = (0, 0);
    let (asked, read) = if inbound.due() > 0 {
        let landing = sink.landing(id);
        // The engine looks for a receive after each piece, so the one that follows a pause is short.
        landing_len = landing.len.min(inbound.due()).min(if inbound.is_paused { GLANCE_LEN } else { usize::MAX });
        let beyond = if landing_len == inbound.due() { ahead } else { 0 };
        let segments = [IoVec { len: landing_len, ..landing }, IoVec::from(&mut buffer[..beyond])];
        // SAFETY: the sink has just said that the landing can be written.
        (landing_len + beyond, unsafe { socket::read_into(socket, &segments) })
    } else {
        kept = inbound.resume(buffer);
        (ahead, socket::read(socket, &mut buffer[kept..kept + ahead]))
    };
    let len = match read {
        Ok(0) => return Err(Stop::Closed(None)),
        Ok(len) => len,
        Err(Errno::AGAIN) => return Ok(Turn::Nothing),
        Err(errno) => return Err(Stop::Closed(Some(errno))),
    };
    inbound.is_paused = false;
    let landed = len.min(landing_len);
    if landed > 0 {
        sink.landed(id, landed);
        inbound.landed(landed);
    }
    inbound.feed(&buffer[..kept + len - landed], id, outbound, sink).map_err(Stop::Violation)?;
    Ok(if len == asked { Turn::More } else { Turn::Some })
}

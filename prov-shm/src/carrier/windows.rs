//! Regions that a peer maps: asking, granting, and taking them back.
//!
//! An initiator raises a flag and then reads its target's generation. A target changes that and then reads the flag. So
//! either the access sees that its mappings are void, or the target waits for it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fabric_core::{Access, RemoteSpan, log};
use fabric_engine::carrier::{ConnectionId, Sink};

use super::{Sender, ShmCarrier};
use crate::greeting;
use crate::socket::Note;
use crate::window::{Grant, Window};

/// The most regions that are mapped, each way of a connection.
const MAX_WINDOWS: usize = 64;

/// So many accesses go as frames before one asks for its region. That doubles, so many times, while nothing is granted.
const FIRST_WAIT: u32 = 16;
const MAX_DOUBLINGS: u8 = 8;

/// So many keys are remembered, and not asked for again.
const MAX_ASKED: usize = 16;

/// An access to one of those leaves the question to another, this much later. It is prime, so that each key has its turn.
const STRIDE: u32 = 13;

/// A line tells of a longer wait for an access.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// A connection's part in this.
#[derive(Default)]
pub(super) struct Windows {
    framed: u32,
    doublings: u8,
    tables: Option<Box<Tables>>,
}

#[derive(Default)]
struct Tables {
    /// The peer's regions, and its generation when it granted them.
    mapped: Vec<Window>,
    generation: u64,
    asked: VecDeque<u64>,
    /// The keys that it has been granted.
    granted: Vec<u64>,
}

impl Sender {
    fn peers_generation(&self) -> u64 {
        self.outbound.lane().opposite_controls().sender.0.generation.load(SeqCst)
    }

    /// Lets go of the peer's memory, if the peer has taken it back.
    pub(super) fn drop_void_windows(&mut self) {
        let generation = self.peers_generation();
        if let Some(tables) = self.windows.tables.as_mut().filter(|tables| tables.generation != generation) {
            (tables.mapped, tables.generation, self.windows.doublings) = (Vec::new(), generation, 0);
            tables.asked.clear();
        }
    }

    /// Voids all of the peer's mappings, if it has been granted `key` or with `None` any, and says whether it has.
    pub(super) fn void_grants(&mut self, key: Option<u64>) -> bool {
        let is_affected = |tables: &&mut Box<Tables>| tables.granted.iter().any(|&it| key.is_none_or(|key| key == it));
        let Some(tables) = self.windows.tables.as_mut().filter(is_affected) else { return false };
        tables.granted.clear();
        self.outbound.lane().controls().sender.0.generation.fetch_add(1, SeqCst);
        true
    }

    #[inline(never)]
    fn access(&mut self, target: *mut u8, work: &mut dyn FnMut(*mut u8) -> bool) -> bool {
        if self.outbound.is_stopped() || self.outbound.is_held_up() || self.outbound.unread_lines() > 0 {
            return false;
        }
        let flag = &self.outbound.lane().controls().sender.0.is_accessing;
        flag.store(1, SeqCst);
        let is_valid = self.windows.tables.as_ref().is_some_and(|it| it.generation == self.peers_generation());
        let is_done = is_valid && work(target);
        // This is also the fence after which the target sees what was written.
        flag.store(0, SeqCst);
        if !is_valid {
            self.drop_void_windows();
        }
        is_done
    }
}

impl ShmCarrier {
    #[inline(always)]
    pub(super) fn access_window(
        &mut self,
        id: ConnectionId,
        span: RemoteSpan,
        rights: Access,
        work: &mut dyn FnMut(*mut u8) -> bool,
    ) -> bool {
        let Some(Some(sender)) = self.senders.get_mut(id.index()) else { return false };
        let windows = &mut sender.windows;
        if let Some(window) = windows.tables.as_ref().and_then(|it| it.mapped.iter().find(|it| it.key == span.key)) {
            return window.locate(span, rights).is_some_and(|target| sender.access(target, work));
        }
        windows.framed += 1;
        if windows.framed >= FIRST_WAIT << windows.doublings {
            self.ask(id, span.key);
        }
        false
    }

    #[cold]
    fn ask(&mut self, id: ConnectionId, key: u64) {
        let Some(Some(sender)) = self.senders.get_mut(id.index()) else { return };
        sender.windows.tables.get_or_insert_default();
        sender.drop_void_windows();
        let windows = &mut sender.windows;
        let asked = &mut windows.tables.get_or_insert_default().asked;
        if asked.contains(&key) {
            windows.framed = (FIRST_WAIT << windows.doublings) - STRIDE;
            return;
        }
        asked.truncate(MAX_ASKED - 1);
        asked.push_front(key);
        (windows.framed, windows.doublings) = (0, MAX_DOUBLINGS.min(windows.doublings + 1));
        self.manager.send_note(id, &Note::Request(key), None);
    }

    /// A refusal is not answered.
    pub(super) fn grant(&mut self, id: ConnectionId, key: u64, sink: &mut impl Sink) {
        let Some(Some(sender)) = self.senders.get_mut(id.index()) else { return };
        let granted = sender.windows.tables.as_ref().map_or(&[][..], |tables| &tables.granted);
        let is_new = !granted.contains(&key);
        if sender.outbound.is_stopped() || is_new && granted.len() == MAX_WINDOWS {
            return;
        }
        let generation = sender.outbound.lane().controls().sender.0.generation.load(SeqCst);
        if let Some((grant, file)) = sink.mappable(id, key).and_then(|region| Grant::new(key, generation, region)) {
            sender.windows.tables.get_or_insert_default().granted.extend(is_new.then_some(key));
            self.manager.send_note(id, &Note::Grant(grant), file.as_ref().map(AsFd::as_fd));
        }
    }

    pub(super) fn take_grant(&mut self, id: ConnectionId, grant: &Grant, file: Option<OwnedFd>) {
        let Some(sender) = self.sender(id).filter(|sender| !sender.outbound.is_stopped()) else { return };
        sender.windows.tables.get_or_insert_default();
        sender.drop_void_windows();
        let Some(tables) = sender.windows.tables.as_mut().filter(|it| it.generation == grant.generation) else {
            return;
        };
        tables.mapped.retain(|window| window.key != grant.key);
        if tables.mapped.len() < MAX_WINDOWS
            && let Some(window) = Window::open(grant, file.as_ref().map(AsFd::as_fd))
        {
            tables.mapped.push(window);
            sender.windows.doublings = 0;
        }
    }

    /// As [`Sender::void_grants`], and then waits for an access to end.
    pub(super) fn revoke_windows(&mut self, id: ConnectionId, key: Option<u64>) {
        let Some(Some(sender)) = self.senders.get_mut(id.index()) else { return };
        if !sender.void_grants(key) {
            return;
        }
        let (theirs, mut complaint) =
            (&sender.outbound.lane().opposite_controls().sender.0, Some(Instant::now() + LONG_WAIT));
        while theirs.is_accessing.load(SeqCst) != 0 && self.manager.nap_while_connected(id) {
            if complaint.take_if(|at| *at <= Instant::now()).is_some() {
                let (own, peer) = (self.manager.address(), greeting::name(self.manager.process(id)));
                log::announce(format_args!("{own} waits for {peer}, which has stopped in an access to a region"));
            }
        }
        // A peer that computes would otherwise keep the memory from being freed.
        self.interrupt(id);
    }

    pub(super) fn revoke_all_windows(&mut self, key: Option<u64>) {
        for id in (0..self.senders.len() as u32).map(ConnectionId) {
            self.revoke_windows(id, key);
        }
    }
}

impl Drop for ShmCarrier {
    fn drop(&mut self) {
        self.revoke_all_windows(None);
    }
}

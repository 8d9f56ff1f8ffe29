//! Where this side stands with each peer.

use std::time::{Duration, Instant};

use fabric_core::{Address, Fault};
use hashbrown::HashMap;

use super::signal::Kinds;
use crate::checkpoint::{Absence, Acquaintance, History};
use crate::transport::{PeerId, Route, Token};

/// How often a peer that has parted is called.
pub(super) const CALL_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(super) enum Phase {
    /// Never met, or failed.
    #[default]
    Stranger,
    Open,
    /// Waiting for the last frames. Each field says that something has happened.
    Pausing {
        we_leave: bool,
        they_leave: bool,
        heard_pause: bool,
        were_heard: bool,
    },
    /// Nothing is under way, so the connection may end. `said` and `heard` are about `RESUME` on the present one.
    Parted {
        absence: Absence,
        call_at: Instant,
        said: bool,
        heard: bool,
    },
    /// Its frames are dropped: it is outdated and about to hang up, or else is about to be dropped.
    Shunned {
        is_outdated: bool,
    },
}

#[derive(Default)]
pub(super) struct Berth {
    /// Whether the engine's frames pass: it is open and introduced, and no signal is owed.
    pub is_clear: bool,
    pub phase: Phase,
    pub owed: Kinds,
    pub address: Option<Address>,
    /// The last that the inner transport gave, and whether that one still knows the peer.
    pub route: Option<Route>,
    pub is_introduced: bool,
    pub term: u32,
    /// The loans, pulls and accesses under way.
    pub busy: usize,
    /// What is still to come of a frame that has begun.
    pub due: usize,
    /// Whether a frame waits for the peer to be open again.
    pub has_refused: bool,
    pub acquaintance: Acquaintance,
    is_listed: bool,
}

/// What a token stands for. Those of different uses may be equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Use {
    Loan,
    Pull,
    Access,
    Exposure,
}

/// All that is not the inner transport, and so can be lent to its sink.
pub(super) struct Harbour {
    pub berths: Vec<Berth>,
    pub tokens: HashMap<(Use, Token), PeerId>,
    /// The peers that need more than frames passed on.
    pub listed: Vec<PeerId>,
    /// Exposures that a parting has ended, for the inner transport to hear of.
    pub void: Vec<(PeerId, Token)>,
    /// Peers to drop and report, once the inner transport is not calling.
    pub doomed: Vec<(PeerId, Fault)>,
    pub history: History,
    pub is_leaving: bool,
    pub waste: Vec<u8>,
}

impl Berth {
    pub fn name(&self) -> String {
        self.address.as_ref().map(Address::to_string).unwrap_or_default()
    }

    /// Whether the inner transport can go without loss.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Stranger | Phase::Parted { said: false, heard: false, .. })
    }

    /// The inner transport has forgotten the peer.
    pub fn lose_connection(&mut self) {
        (self.is_introduced, self.is_clear, self.owed, self.due) = (false, false, Kinds::empty(), 0);
        if let Phase::Parted { said, heard, .. } = &mut self.phase {
            (*said, *heard) = (false, false);
        }
    }
}

impl Harbour {
    pub fn new(history: History) -> Self {
        let (berths, tokens, listed, void, doomed, waste) = Default::default();
        Self { berths, tokens, listed, void, doomed, history, is_leaving: false, waste }
    }

    /// The berth of `peer`, which is at `address`.
    pub fn name(&mut self, peer: PeerId, address: &Address) -> &mut Berth {
        let berth = self.berth(peer);
        berth.address.get_or_insert_with(|| address.clone());
        berth
    }

    /// Whether nothing binds this side to `peer`.
    pub fn is_stranger(&self, peer: PeerId) -> bool {
        self.berths.get(peer.index()).is_none_or(|berth| matches!(berth.phase, Phase::Stranger))
            && self.void.iter().all(|(of, _)| *of != peer)
    }

    /// Frees a stranger's berth for another address.
    pub fn forget(&mut self, peer: PeerId) {
        if let Some(berth) = self.berths.get_mut(peer.index()).filter(|berth| berth.address.is_some()) {
            *berth = Berth { is_listed: berth.is_listed, ..Berth::default() };
            self.history.forget_one();
        }
    }

    pub fn berth(&mut self, peer: PeerId) -> &mut Berth {
        if self.berths.len() <= peer.index() {
            self.berths.resize_with(peer.index() + 1, Berth::default);
        }
        &mut self.berths[peer.index()]
    }

    #[inline(always)]
    pub fn is_clear(&self, peer: PeerId) -> bool {
        self.berths.get(peer.index()).is_some_and(|berth| berth.is_clear)
    }

    pub fn peers(&self) -> impl Iterator<Item = (PeerId, &Berth)> {
        (0..).map(PeerId).zip(&self.berths)
    }

    /// Opens the way to a stranger.
    pub fn meet(&mut self, peer: PeerId) {
        if matches!(self.berth(peer).phase, Phase::Stranger) {
            self.enter(peer, Phase::Open);
            self.owe(peer, if self.history.has_resumed() { Kinds::HELLO } else { Kinds::empty() });
        }
    }

    pub fn enter(&mut self, peer: PeerId, phase: Phase) {
        self.berth(peer).phase = phase;
        self.owe(peer, Kinds::empty());
    }

    pub fn owe(&mut self, peer: PeerId, kinds: Kinds) {
        self.berth(peer).owed |= kinds;
        if self.review(peer) && !std::mem::replace(&mut self.berth(peer).is_listed, true) {
            self.listed.push(peer);
        }
    }

    /// Works out whether frames pass. Returns whether the peer needs looking after.
    pub fn review(&mut self, peer: PeerId) -> bool {
        let berth = self.berth(peer);
        berth.is_clear = matches!(berth.phase, Phase::Open) && berth.is_introduced && berth.owed.is_empty();
        berth.has_refused &= !berth.is_clear;
        !berth.owed.is_empty() || matches!(berth.phase, Phase::Parted { .. })
    }

    /// Takes the peers that need no more looking after off the list.
    pub fn prune(&mut self) {
        let mut listed = std::mem::take(&mut self.listed);
        listed.retain(|&peer| {
            self.berth(peer).is_listed = self.review(peer);
            self.berth(peer).is_listed
        });
        self.listed = listed;
    }

    pub fn begin_use(&mut self, peer: PeerId, of: Use, token: Token) {
        self.tokens.insert((of, token), peer);
        self.berth(peer).busy += usize::from(of != Use::Exposure);
    }

    /// Returns whether it was under way.
    pub fn end_use(&mut self, of: Use, token: Token) -> bool {
        let peer = self.tokens.remove(&(of, token));
        peer.map(|peer| self.berth(peer).busy -= usize::from(of != Use::Exposure)).is_some()
    }

    /// Parts, if both have said their last and each knows that of the other. A connection that has
    /// ended stands for the latter.
    pub fn try_to_part(&mut self, peer: PeerId, has_ended: bool) {
        let (limit, now) = (self.history.limit, Instant::now());
        let berth = self.berth(peer);
        if let Phase::Pausing { we_leave, they_leave, heard_pause: true, were_heard } = berth.phase
            && !berth.owed.contains(Kinds::PAUSE)
            && (has_ended || were_heard && berth.owed.is_empty())
        {
            berth.term = berth.term.wrapping_add(1);
            let absence = if they_leave { Absence::announced(limit) } else { Absence::after_resuming(None, limit) };
            let call_at = if we_leave { now } else { now + CALL_PERIOD };
            self.enter(peer, Phase::Parted { absence, call_at, said: false, heard: false });
            self.void.extend(self.tokens.extract_if(|_, of| *of == peer).map(|((_, token), _)| (peer, token)));
        }
    }

    /// Ends a parting if both have asked for that.
    pub fn try_to_meet_again(&mut self, peer: PeerId) {
        if matches!(self.berth(peer).phase, Phase::Parted { said: true, heard: true, .. }) {
            self.enter(peer, Phase::Open);
        }
    }

    /// Has the peer dropped and reported once the inner transport is not calling.
    pub fn condemn(&mut self, peer: PeerId, fault: Fault) {
        self.berth(peer).owed = Kinds::empty();
        self.enter(peer, Phase::Shunned { is_outdated: false });
        self.doomed.push((peer, fault));
    }

    /// Forgets all that the engine forgets of a peer that fails.
    pub fn estrange(&mut self, peer: PeerId) {
        self.tokens.retain(|_, of| *of != peer);
        self.doomed.retain(|(of, _)| *of != peer);
        let berth = self.berth(peer);
        (berth.term, berth.busy, berth.has_refused, berth.owed) = (0, 0, false, Kinds::empty());
        self.enter(peer, Phase::Stranger);
    }
}

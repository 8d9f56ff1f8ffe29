//! A stand-in for libibverbs and its cards, which is stricter than any one driver.
//!
//! It shares no rule with the checker. Whatever hardware might refuse, or go wrong on, becomes a
//! complaint, and a card with a complaint fails its test.

mod objects;
pub mod personalities;
mod table;
mod transitions;
mod windows;
mod work;

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use objects::World;
use prov_verbs::sys::*;
use prov_verbs::{Config, Verbs};
pub use table::TABLE;

#[derive(Clone)]
pub struct PortModel {
    pub state: u32,
    pub link_layer: u8,
    pub mtu: u32,
    pub lid: u16,
    /// Each with its type.
    pub gids: Vec<(Ipv6Addr, u32)>,
}

fn fresh_number() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl PortModel {
    pub fn infiniband() -> Self {
        let lid = fresh_number();
        let gids = vec![(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 1, lid), IBV_GID_TYPE_IB)];
        Self { state: IBV_PORT_ACTIVE, link_layer: IBV_LINK_LAYER_INFINIBAND, mtu: 5, lid, gids }
    }

    /// With the table of a ConnectX card, in which only the last GID passes a router.
    pub fn ethernet() -> Self {
        let number = fresh_number();
        let values = [
            Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 2, number),
            Ipv4Addr::from(0xc612_0000 | u32::from(number)).to_ipv6_mapped(),
        ];
        let gids = values.into_iter().flat_map(|gid| [(gid, IBV_GID_TYPE_ROCE_V1), (gid, IBV_GID_TYPE_ROCE_V2)]);
        Self { state: IBV_PORT_ACTIVE, link_layer: IBV_LINK_LAYER_ETHERNET, mtu: 3, lid: 0, gids: gids.collect() }
    }
}

/// What becomes of a queue pair with too much inline data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Excess {
    Refused,
    RefusedInSilence,
    Lowered,
}

/// What destroying a pair does to the completions that it has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destruction {
    Removes,
    Keeps,
    /// The next poll would follow them to freed memory.
    Dangles,
}

/// What a card is. A test may change it at any time.
#[derive(Clone)]
pub struct Model {
    pub name: &'static str,
    pub ports: Vec<PortModel>,
    pub max_qp: usize,
    pub max_qp_wr: u32,
    pub max_srq_wr: u32,
    pub max_cqe: u32,
    /// The deepest send queue that it takes, whatever it states.
    pub max_send_wr: u32,
    pub max_sge: u32,
    pub max_inline: u32,
    pub excess_inline: Excess,
    pub has_windows: bool,
    pub has_datagrams: bool,
    /// How many bytes can be pinned for it.
    pub memlock: usize,
    /// What it charges to that for each entry of a send, a receive and a completion queue.
    pub entry_lens: [usize; 3],
    /// The errno of a completion queue beyond that.
    pub lack_for_completions: i32,
    pub tells_of_last_receive: bool,
    pub destruction: Destruction,
    /// Whether a datagram that fails takes its pair to ERR, and not to SQE.
    pub fails_whole_pair: bool,
    /// How many of the next datagrams fail.
    pub failing_datagrams: u32,
    /// Peers' writes stay in the card until a read or a message follows them.
    pub holds_writes: bool,
    pub max_rd_atom: u8,
    pub has_global_atomics: bool,
    /// The errno of opening it.
    pub refuses_to_open: Option<i32>,
    /// A state that its driver moves no reliable pair to, for a reason of its own.
    pub refuses_state: Option<u32>,
    /// It accepts requests and does none, as when a peer is slow to acknowledge.
    pub is_stalled: bool,
    /// Nothing reaches it or leaves it, and nobody is told.
    pub is_cut_off: bool,
    /// Its writes with an immediate land, and fail as if they had not.
    pub loses_acknowledgements: bool,
}

impl Model {
    pub fn new(name: &'static str, ports: impl Into<Vec<PortModel>>) -> Self {
        Self {
            name,
            ports: ports.into(),
            max_qp: usize::MAX,
            max_qp_wr: 16384,
            max_srq_wr: 16384,
            max_cqe: 65535,
            max_send_wr: u32::MAX,
            max_sge: 4,
            max_inline: 256,
            excess_inline: Excess::Refused,
            has_windows: false,
            has_datagrams: true,
            memlock: usize::MAX,
            entry_lens: [0; 3],
            lack_for_completions: libc::ENOMEM,
            tells_of_last_receive: true,
            destruction: Destruction::Removes,
            fails_whole_pair: false,
            failing_datagrams: 0,
            holds_writes: false,
            max_rd_atom: 16,
            has_global_atomics: false,
            refuses_to_open: None,
            refuses_state: None,
            is_stalled: false,
            is_cut_off: false,
            loses_acknowledgements: false,
        }
    }
}

/// What has been asked of a card.
#[derive(Clone, Default)]
pub struct Record {
    pub openings: usize,
    pub post_sends: usize,
    pub post_receives: usize,
    /// The polls that found something.
    pub fruitful_polls: usize,
    /// How often a send to it has found no receive buffer.
    pub receiver_not_ready: usize,
    pub registrations: Vec<Range<usize>>,
    pub routes: Vec<ibv_ah_attr>,
    /// Those of reliable pairs.
    pub requests: Vec<Posted>,
    /// Those of reliable pairs, whether or not they succeeded.
    pub transitions: Vec<ibv_qp_attr>,
}

#[derive(Clone)]
pub struct Posted {
    pub qp_num: u32,
    pub opcode: u32,
    pub flags: u32,
    pub entries: Vec<ibv_sge>,
    pub remote_addr: u64,
    pub rkey: u32,
}

thread_local! {
    /// The cards of the host that this thread plays.
    static INSTALLED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    /// Whether this thread is in the stand-in, whose allocations are not the provider's.
    pub static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// The cards that a thread sees which has installed none, such as one of the library's.
static SHARED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

fn installed() -> Vec<usize> {
    let own = INSTALLED.with_borrow(Vec::clone);
    if own.is_empty() { SHARED.lock().unwrap().clone() } else { own }
}

fn with<R>(work: impl FnOnce(&mut World) -> R) -> R {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    IS_INSIDE.set(true);
    let outcome = work(&mut WORLD.lock().unwrap_or_else(PoisonError::into_inner));
    IS_INSIDE.set(false);
    outcome
}

/// The provider, over this thread's cards.
pub fn provider(config: Config) -> Verbs {
    // SAFETY: the stand-in follows the manual pages.
    unsafe { Verbs::over(&TABLE, config) }
}

/// A card in this thread's host. It must outlive what is opened on it.
pub struct Card(usize);

impl Card {
    pub fn install(model: Model) -> Self {
        let index = with(|world| world.add_card(model));
        INSTALLED.with_borrow_mut(|cards| cards.push(index));
        Self(index)
    }

    /// Shows it to every thread, in a process that is the test's alone.
    pub fn share(&self) {
        SHARED.lock().unwrap().push(self.0);
    }

    /// For a process that exits without dropping it.
    pub fn abort_on_complaint(&self) {
        with(|world| world.is_unforgiving = true);
    }

    /// Whether a peer's device could read these bytes with `rkey`.
    pub fn exposes(&self, rkey: u32, start: u64, len: usize) -> bool {
        with(|world| {
            let mut pairs = world.pairs_of(self.0);
            pairs.any(|(&pair, _)| world.permits_peer(pair, rkey, start, len, IBV_ACCESS_REMOTE_READ))
        })
    }

    /// How many bytes are pinned for it.
    pub fn pinned(&self) -> usize {
        with(|world| world.pinned(self.0))
    }

    pub fn change(&self, change: impl FnOnce(&mut Model)) {
        with(|world| {
            change(&mut world.cards[self.0].model);
            world.run();
        });
    }

    /// What has been asked since the last call.
    pub fn take_record(&self) -> Record {
        with(|world| std::mem::take(&mut world.cards[self.0].record))
    }

    pub fn take_complaints(&self) -> Vec<String> {
        with(|world| std::mem::take(&mut world.cards[self.0].complaints))
    }

    /// How many queue pairs, registrations and address handles it has.
    pub fn holdings(&self) -> [usize; 3] {
        with(|world| {
            let regions = world.regions.values().filter(|region| world.domains[&region.pd] == self.0).count();
            [world.pairs_of(self.0).count(), regions, world.handles.len()]
        })
    }

    /// Has a datagram, or with `immediate` data a send, arrive at its newest pair of that kind.
    pub fn deliver_stray(&self, immediate: Option<u32>, bytes: &[u8]) {
        with(|world| world.deliver_stray(self.0, immediate, bytes));
    }

    /// Reports an asynchronous event of the device, or of its first port.
    pub fn raise(&self, event_type: u32) {
        with(|world| world.raise(self.0, event_type));
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        INSTALLED.with_borrow_mut(|cards| cards.retain(|&card| card != self.0));
        let complaints = self.take_complaints();
        assert!(complaints.is_empty() || std::thread::panicking(), "{complaints:#?}");
    }
}

//! What the stand-in knows of each object, by the address of its C structure.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use prov_verbs::sys::*;
use rustix::event::{EventfdFlags, eventfd};

use super::windows::Window;
use super::work::Request;
use super::{IS_INSIDE, Model, PortModel, Record};

#[derive(Default)]
pub struct World {
    pub cards: Vec<CardState>,
    pub contexts: BTreeMap<usize, (usize, Events<(u32, usize)>)>,
    /// The card of each protection domain.
    pub domains: BTreeMap<usize, usize>,
    pub channels: BTreeMap<usize, Events<usize>>,
    pub queues: BTreeMap<usize, Queue>,
    pub regions: BTreeMap<usize, Region>,
    /// Those that are shared, and under its own address each pair's own.
    pub receive_queues: BTreeMap<usize, ReceiveQueue>,
    pub pairs: BTreeMap<usize, Pair>,
    pub handles: BTreeMap<usize, ibv_ah_attr>,
    pub windows: BTreeMap<usize, Window>,
    /// The card and the pinned bytes of each queue and region.
    pub charges: BTreeMap<usize, (usize, usize)>,
    pub last_number: u32,
    pub is_unforgiving: bool,
}

pub struct CardState {
    pub model: Model,
    pub device: usize,
    pub record: Record,
    pub complaints: Vec<String>,
    pub held_writes: Vec<(u64, Vec<u8>)>,
}

/// Events behind a descriptor that is readable while there is one.
pub struct Events<T> {
    bell: OwnedFd,
    list: VecDeque<T>,
}

impl<T> Events<T> {
    pub fn new() -> Self {
        Self { bell: eventfd(0, EventfdFlags::SEMAPHORE | EventfdFlags::CLOEXEC).unwrap(), list: VecDeque::new() }
    }

    pub fn descriptor(&self) -> i32 {
        self.bell.as_raw_fd()
    }

    pub fn push(&mut self, event: T) {
        self.list.push_back(event);
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).unwrap();
    }

    pub fn pop(&mut self) -> Option<T> {
        self.list.pop_front().inspect(|_| _ = rustix::io::read(&self.bell, &mut [0; 8]).unwrap())
    }

    /// Destroying an object takes its events along.
    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        let kept: Vec<_> = std::iter::from_fn(|| self.pop()).filter(keeps).collect();
        kept.into_iter().for_each(|event| self.push(event));
    }
}

pub struct Queue {
    pub card: usize,
    pub channel: usize,
    pub len: usize,
    /// Each with the pair whose send queue it frees, and up to which request.
    pub entries: VecDeque<(ibv_wc, Option<(usize, u64)>)>,
    /// Whether the next completion raises an event, and the next solicited one.
    pub is_armed: [bool; 2],
    pub unacknowledged: u32,
    pub is_dangling: bool,
}

pub struct Region {
    pub pd: usize,
    pub key: u32,
    pub range: Range<usize>,
    pub access: u32,
}

pub struct ReceiveQueue {
    pub pd: usize,
    pub len: usize,
    pub buffers: VecDeque<(u64, ibv_sge)>,
}

pub struct Pair {
    pub context: usize,
    pub card: usize,
    pub pd: usize,
    pub number: u32,
    pub qp_type: u32,
    pub cap: ibv_qp_cap,
    pub send_cq: usize,
    pub recv_cq: usize,
    pub receive_queue: usize,
    /// All that its transitions have set.
    pub attr: ibv_qp_attr,
    pub pending: VecDeque<Request>,
    pub posted: u64,
    /// As on hardware, a request keeps its place until its completion or a later one has been polled.
    pub freed: u64,
    /// The shared buffer that it was filling when it failed, and after how many looks at the events it lets go.
    pub last_receive: Option<(Option<u64>, u32)>,
}

/// A C structure that is never freed, so that no later one has its address.
pub fn leak<T>(object: T) -> *mut T {
    let was_inside = IS_INSIDE.replace(true);
    let pointer = Box::into_raw(Box::new(object));
    IS_INSIDE.set(was_inside);
    pointer.expose_provenance();
    pointer
}

impl World {
    pub fn add_card(&mut self, model: Model) -> usize {
        let name = std::array::from_fn(|index| model.name.as_bytes().get(index).map_or(0, |&byte| byte as _));
        let device =
            leak(ibv_device { _ops: [0; 2], node_type: 1, transport_type: IBV_TRANSPORT_IB, name, dev_name: [0; 64] })
                .addr();
        self.cards.push(CardState {
            model,
            device,
            record: Record::default(),
            complaints: Vec::new(),
            held_writes: Vec::new(),
        });
        self.cards.len() - 1
    }

    pub fn raise(&mut self, card: usize, event_type: u32) {
        self.contexts.values_mut().filter(|(of, _)| *of == card).for_each(|(_, events)| events.push((event_type, 1)));
    }

    pub fn pinned(&self, card: usize) -> usize {
        self.charges.values().filter(|(of, _)| *of == card).map(|(_, len)| len).sum()
    }

    /// Pins whole pages for an object, if the limit allows that.
    pub fn charge(&mut self, card: usize, object: usize, len: usize) -> bool {
        let (len, limit) = (len.next_multiple_of(4096), self.cards[card].model.memlock);
        let fits = limit == usize::MAX || self.pinned(card) + len <= limit;
        self.charges.extend(fits.then_some((object, (card, len))));
        fits
    }

    /// Takes a pair to ERR.
    pub fn fail_pair(&mut self, address: usize) {
        let pair = self.pairs.get_mut(&address).unwrap();
        if std::mem::replace(&mut pair.attr.qp_state, IBV_QPS_ERR) == IBV_QPS_ERR {
            return;
        }
        if pair.receive_queue == address {
            self.flush_own_receives(address);
        } else if self.cards[pair.card].model.tells_of_last_receive {
            let buffers = &mut self.receive_queues.get_mut(&pair.receive_queue).unwrap().buffers;
            pair.last_receive = Some((buffers.pop_front().map(|(wr_id, _)| wr_id), 3));
        }
    }

    pub fn flush_own_receives(&mut self, address: usize) {
        for (wr_id, _) in std::mem::take(&mut self.receive_queues.get_mut(&address).unwrap().buffers) {
            self.flush_receive(address, wr_id);
        }
    }

    fn flush_receive(&mut self, address: usize, wr_id: u64) {
        let &Pair { number: qp_num, recv_cq, .. } = &self.pairs[&address];
        self.complete(recv_cq, ibv_wc { wr_id, status: IBV_WC_WR_FLUSH_ERR, qp_num, ..Default::default() }, None, true);
    }

    /// Lets the failed pairs of a context come closer to their last receive.
    pub fn drain(&mut self, context: usize) {
        let is_its = |pair: &Pair| pair.last_receive.is_some() && pair.context == context;
        for address in Vec::from_iter(self.pairs.iter().filter(|(_, pair)| is_its(pair)).map(|(&address, _)| address)) {
            let due = self.pairs.get_mut(&address).unwrap().last_receive.take_if(|(_, looks)| {
                *looks -= 1;
                *looks == 0
            });
            if let Some((buffer, _)) = due {
                buffer.into_iter().for_each(|wr_id| self.flush_receive(address, wr_id));
                self.contexts.get_mut(&context).unwrap().1.push((IBV_EVENT_QP_LAST_WQE_REACHED, address));
            }
        }
    }

    pub fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    /// Notes a mistake, and gives the errno for it.
    pub fn complain(&mut self, card: usize, complaint: impl ToString) -> i32 {
        if self.is_unforgiving {
            eprintln!("{}", complaint.to_string());
            std::process::abort();
        }
        self.cards[card].complaints.push(complaint.to_string());
        libc::EINVAL
    }

    pub fn pairs_of(&self, card: usize) -> impl Iterator<Item = (&usize, &Pair)> {
        self.pairs.iter().filter(move |(_, pair)| pair.card == card)
    }

    pub fn port(&self, card: usize, number: u8) -> Option<&PortModel> {
        self.cards[card].model.ports.get(usize::from(number).wrapping_sub(1))
    }

    pub fn complete(&mut self, queue: usize, completion: ibv_wc, frees: Option<(usize, u64)>, is_solicited: bool) {
        let state = self.queues.get_mut(&queue).unwrap();
        state.entries.push_back((completion, frees));
        if state.is_armed[0] || state.is_armed[1] && is_solicited {
            state.is_armed = [false; 2];
            self.channels.get_mut(&state.channel).unwrap().push(queue);
        }
        if let Queue { card, len, ref entries, .. } = *state
            && entries.len() > len
        {
            self.complain(card, "a completion queue has overrun");
        }
    }

    /// Whether `key` gives `access` to a stretch.
    pub fn permits(&self, pd: usize, key: u32, start: u64, len: usize, access: u32) -> bool {
        let covers = |range: &Range<usize>| range.start <= start as usize && start as usize + len <= range.end;
        self.regions
            .values()
            .any(|it| (it.pd, it.key) == (pd, key) && covers(&it.range) && it.access & access == access)
    }
}

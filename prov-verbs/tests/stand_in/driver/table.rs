//! The C functions.
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "each follows only the pointers that its manual page has the caller vouch for"
)]

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use prov_verbs::sys::*;

use super::objects::{Events, Pair, Queue, ReceiveQueue, Region, leak};
use super::transitions::is_route;
use super::windows::{Bind, alloc_mw, dealloc_mw};
use super::work::Target;
use super::{Destruction, Excess, installed, with};

macro_rules! table {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? $body)*
        pub static TABLE: VerbsTable = VerbsTable { $($name),* };
    };
}

unsafe fn failure<T>(errno: i32) -> *mut T {
    *libc::__errno_location() = errno;
    null_mut()
}

fn card_of(context: *mut ibv_context) -> usize {
    with(|world| world.contexts[&context.addr()].0)
}

table! {
    fn ibv_get_device_list(count: *mut i32) -> *mut *mut ibv_device {
        let device = |&card: &usize| with_exposed_provenance_mut(with(|world| world.cards[card].device));
        let devices: Vec<_> = installed().iter().map(device).chain([null_mut()]).collect();
        *count = devices.len() as i32 - 1;
        with(|_| devices.clone().leak().as_mut_ptr())
    }

    fn ibv_free_device_list(_list: *mut *mut ibv_device) {}

    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        let opened = with(|world| {
            let card = world.cards.iter().position(|card| card.device == device.addr()).unwrap();
            world.cards[card].record.openings += 1;
            world.cards[card].model.refuses_to_open.map_or(Ok(()), Err)?;
            let has_windows = world.cards[card].model.has_windows;
            let ops = ibv_context_ops {
                alloc_mw: has_windows.then_some(alloc_mw),
                dealloc_mw: has_windows.then_some(dealloc_mw),
                poll_cq: Some(poll_cq),
                req_notify_cq: Some(req_notify_cq),
                post_srq_recv: Some(post_recv::<ibv_srq>),
                post_send: Some(post_send),
                post_recv: Some(post_recv::<ibv_qp>),
                ..Default::default()
            };
            let events = Events::new();
            let context = leak(ibv_context { device, ops, cmd_fd: -1, async_fd: events.descriptor() });
            world.contexts.insert(context.addr(), (card, events));
            Ok(context)
        });
        opened.unwrap_or_else(|errno| failure(errno))
    }

    fn ibv_close_device(context: *mut ibv_context) -> i32 {
        with(|world| world.contexts.remove(&context.addr()).map_or(libc::EINVAL, |_| 0))
    }

    fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> i32 {
        let card = card_of(context);
        let model = with(|world| world.cards[card].model.clone());
        *attr = ibv_device_attr {
            node_guid: (card as u64 + 1).to_be(),
            max_qp_wr: model.max_qp_wr as i32,
            max_sge: model.max_sge as i32,
            max_sge_rd: model.max_sge as i32,
            // As bnxt_re does, which has none to give.
            device_cap_flags: IBV_DEVICE_MEM_WINDOW_TYPE_2B,
            max_mw: 1 << 16,
            max_cqe: model.max_cqe as i32,
            max_mr: 1 << 16,
            max_qp_rd_atom: model.max_rd_atom.into(),
            max_qp_init_rd_atom: model.max_rd_atom.into(),
            atomic_cap: if model.has_global_atomics { IBV_ATOMIC_GLOB } else { 1 },
            max_srq: model.max_srq_wr as i32,
            max_srq_wr: model.max_srq_wr as i32,
            phys_port_cnt: model.ports.len() as u8,
            ..std::mem::zeroed()
        };
        0
    }

    fn ibv_query_port(context: *mut ibv_context, number: u8, attr: *mut ibv_port_attr) -> i32 {
        let card = card_of(context);
        let Some(port) = with(|world| world.port(card, number).cloned()) else { return libc::EINVAL };
        *attr = ibv_port_attr {
            state: port.state,
            max_mtu: 5,
            active_mtu: port.mtu,
            gid_tbl_len: 16,
            max_msg_sz: 1 << 20,
            pkey_tbl_len: 1,
            lid: port.lid,
            link_layer: port.link_layer,
            ..Default::default()
        };
        0
    }

    fn _ibv_query_gid_table(context: *mut ibv_context, room: *mut ibv_gid_entry, len: usize, _flags: u32, _size: usize) -> isize {
        let (card, room, mut count) = (card_of(context), std::slice::from_raw_parts_mut(room, len), 0);
        for (port, port_num) in with(|world| world.cards[card].model.ports.clone()).into_iter().zip(1..) {
            for ((gid, gid_type), gid_index) in port.gids.into_iter().zip(0..) {
                room[count] = ibv_gid_entry { gid: ibv_gid { raw: gid.octets() }, gid_index, port_num, gid_type, ndev_ifindex: 0 };
                count += 1;
            }
        }
        count as isize
    }

    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> i32 {
        with(|world| world.drain(context.addr()));
        let Some((event_type, element)) = with(|world| world.contexts.get_mut(&context.addr())?.1.pop()) else { return -1 };
        ((*event).event_type, (*event).element.qp) = (event_type, with_exposed_provenance_mut(element));
        0
    }

    fn ibv_ack_async_event(_event: *mut ibv_async_event) {}

    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        let (card, pd) = (card_of(context), leak(ibv_pd { context }));
        with(|world| world.domains.insert(pd.addr(), card));
        pd
    }

    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> i32 {
        with(|world| {
            let (pd, card) = (pd.addr(), world.domains.remove(&pd.addr()).unwrap());
            let is_busy = world.regions.values().any(|it| it.pd == pd) || world.receive_queues.values().any(|it| it.pd == pd);
            let is_busy = is_busy || world.windows.values().any(|it| it.pd == pd);
            if is_busy { world.complain(card, "a protection domain has ended before its objects") } else { 0 }
        })
    }

    fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: i32) -> *mut ibv_mr {
        with(|world| {
            let (card, access, key) = (world.domains[&pd.addr()], access as u32, world.next_number());
            if access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0 && access & IBV_ACCESS_LOCAL_WRITE == 0 {
                return failure(world.complain(card, "remote writing without local writing"));
            }
            let mr = leak(ibv_mr { context: (*pd).context, pd, addr, length, handle: 0, lkey: key, rkey: key });
            let range = addr.addr()..addr.addr() + length;
            if !world.charge(card, mr.addr(), length + addr.addr() % 4096) {
                return failure(libc::ENOMEM);
            }
            world.cards[card].record.registrations.push(range.clone());
            world.regions.insert(mr.addr(), Region { pd: pd.addr(), key, range, access });
            mr
        })
    }

    fn ibv_dereg_mr(mr: *mut ibv_mr) -> i32 {
        with(|world| {
            let (region, _) = (world.regions.remove(&mr.addr()).unwrap(), world.charges.remove(&mr.addr()));
            let is_bound = world.windows.values().any(|it| it.binding.as_ref().is_some_and(|it| it.region == mr.addr()));
            if is_bound { world.complain(world.domains[&region.pd], "a registration has ended under a window") } else { 0 }
        })
    }

    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        let events = Events::new();
        let channel = leak(ibv_comp_channel { context, fd: events.descriptor() });
        with(|world| world.channels.insert(channel.addr(), events));
        channel
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> i32 {
        with(|world| match world.queues.values().find(|queue| queue.channel == channel.addr()) {
            Some(queue) => world.complain(queue.card, "a channel has ended before its queue"),
            None => world.channels.remove(&channel.addr()).map_or(libc::EINVAL, |_| 0),
        })
    }

    fn ibv_create_cq(context: *mut ibv_context, len: i32, _word: *mut c_void, channel: *mut ibv_comp_channel, _vector: i32) -> *mut ibv_cq {
        let (card, cq) = (card_of(context), leak(ibv_cq { context }));
        with(|world| {
            if !(1..=world.cards[card].model.max_cqe).contains(&(len as u32)) {
                return failure(world.complain(card, format!("a completion queue of {len}")));
            }
            if !world.charge(card, cq.addr(), len as usize * world.cards[card].model.entry_lens[2]) {
                return failure(world.cards[card].model.lack_for_completions);
            }
            let (channel, len, entries) = (channel.addr(), len as usize, VecDeque::new());
            world.queues.insert(cq.addr(), Queue { card, channel, len, entries, is_armed: [false; 2], unacknowledged: 0, is_dangling: false });
            cq
        })
    }

    fn ibv_destroy_cq(cq: *mut ibv_cq) -> i32 {
        with(|world| {
            let (cq, queue) = (cq.addr(), world.queues.remove(&cq.addr()).unwrap());
            world.charges.remove(&cq);
            world.channels.get_mut(&queue.channel).into_iter().for_each(|events| events.retain(|&of| of != cq));
            let is_busy = queue.unacknowledged > 0 || world.pairs.values().any(|it| it.send_cq == cq || it.recv_cq == cq);
            if is_busy { world.complain(queue.card, "a completion queue has ended while it was in use") } else { 0 }
        })
    }

    fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, _word: *mut *mut c_void) -> i32 {
        with(|world| {
            let Some(queue) = world.channels.get_mut(&channel.addr()).unwrap().pop() else { return -1 };
            world.queues.get_mut(&queue).unwrap().unacknowledged += 1;
            *cq = with_exposed_provenance_mut(queue);
            0
        })
    }

    fn ibv_ack_cq_events(cq: *mut ibv_cq, count: u32) {
        with(|world| world.queues.get_mut(&cq.addr()).unwrap().unacknowledged -= count);
    }

    fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        with(|world| {
            let (card, len, srq) = (world.domains[&pd.addr()], (*init).attr.max_wr, leak(ibv_srq { context: (*pd).context }));
            if len > world.cards[card].model.max_srq_wr {
                return failure(world.complain(card, format!("a shared receive queue of {len}")));
            }
            if !world.charge(card, srq.addr(), len as usize * world.cards[card].model.entry_lens[1]) {
                return failure(libc::ENOMEM);
            }
            world.receive_queues.insert(srq.addr(), ReceiveQueue { pd: pd.addr(), len: len as usize, buffers: VecDeque::new() });
            srq
        })
    }

    fn ibv_destroy_srq(srq: *mut ibv_srq) -> i32 {
        with(|world| match world.pairs.values().find(|pair| pair.receive_queue == srq.addr()) {
            Some(pair) => world.complain(pair.card, "a shared receive queue has ended before its pair"),
            None => world.charges.remove(&srq.addr()).and(world.receive_queues.remove(&srq.addr())).map_or(libc::EINVAL, |_| 0),
        })
    }

    fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        let ibv_qp_init_attr { send_cq, recv_cq, srq, mut cap, qp_type, .. } = *init;
        let created = with(|world| {
            let (card, number) = (world.domains[&pd.addr()], world.next_number());
            let model = world.cards[card].model.clone();
            // No query gives these limits, so trying is no mistake.
            match model.excess_inline {
                _ if qp_type == IBV_QPT_UD && !model.has_datagrams => return Err(libc::EOPNOTSUPP),
                _ if cap.max_send_wr > model.max_send_wr => return Err(libc::EINVAL),
                _ if cap.max_inline_data <= model.max_inline => {}
                Excess::Refused => return Err(libc::EINVAL),
                // The errno is that of some call that the driver has made.
                Excess::RefusedInSilence => return Err(libc::EAGAIN),
                Excess::Lowered => (cap.max_inline_data, (*init).cap.max_inline_data) = (model.max_inline, model.max_inline),
            }
            if cap.max_send_wr.max(cap.max_recv_wr) > model.max_qp_wr || cap.max_send_sge > model.max_sge {
                return Err(world.complain(card, format!("a queue pair with {cap:?}")));
            }
            if world.cards[card].model.max_qp != usize::MAX && world.pairs_of(card).count() >= world.cards[card].model.max_qp {
                return Err(libc::ENOMEM);
            }
            let qp = leak(ibv_qp { context: (*pd).context, pd, qp_num: number, qp_type, ..Default::default() });
            let [sends, receives, _] = model.entry_lens;
            if !world.charge(card, qp.addr(), cap.max_send_wr as usize * sends + cap.max_recv_wr as usize * receives) {
                return Err(libc::ENOMEM);
            }
            let own = ReceiveQueue { pd: pd.addr(), len: cap.max_recv_wr as usize, buffers: VecDeque::new() };
            world.receive_queues.insert(qp.addr(), own);
            let receive_queue = if srq.is_null() { qp.addr() } else { srq.addr() };
            let ([pd, send_cq, recv_cq], (attr, pending)) = ([pd.addr(), send_cq.addr(), recv_cq.addr()], Default::default());
            let context = (*qp).context.addr();
            let pair = Pair { context, card, pd, number, qp_type, cap, send_cq, recv_cq, receive_queue, attr, pending, posted: 0, freed: 0, last_receive: None };
            world.pairs.insert(qp.addr(), pair);
            Ok(qp)
        });
        created.unwrap_or_else(|errno| failure(errno))
    }

    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: i32) -> i32 {
        with(|world| world.modify(qp.addr(), *attr, mask as u32))
    }

    fn ibv_query_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, _mask: i32, _init: *mut ibv_qp_init_attr) -> i32 {
        *attr = with(|world| world.pairs[&qp.addr()].attr);
        0
    }

    fn ibv_destroy_qp(qp: *mut ibv_qp) -> i32 {
        with(|world| {
            let (pair, _) = (world.pairs.remove(&qp.addr()).unwrap(), world.receive_queues.remove(&qp.addr()));
            world.charges.remove(&qp.addr());
            world.contexts.get_mut(&pair.context).unwrap().1.retain(|&(_, element)| element != qp.addr());
            let destruction = world.cards[pair.card].model.destruction;
            for queue in [pair.send_cq, pair.recv_cq] {
                let queue = world.queues.get_mut(&queue).unwrap();
                queue.is_dangling |= destruction == Destruction::Dangles && queue.entries.iter().any(|(it, _)| it.qp_num == pair.number);
                queue.entries.retain(|(it, _)| it.qp_num != pair.number || destruction == Destruction::Keeps);
            }
            if world.windows.values().any(|it| it.binding.as_ref().is_some_and(|it| it.pair == qp.addr())) {
                world.complain(pair.card, "a pair has ended with a window bound to it, which Soft-RoCE waits for");
            }
            if pair.last_receive.is_some() {
                world.complain(pair.card, "a pair has ended with a shared receive buffer");
            }
            world.run();
        });
        0
    }

    fn ibv_create_ah(pd: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah {
        with(|world| {
            let (card, route, ah) = (world.domains[&pd.addr()], *route, leak(ibv_ah { context: (*pd).context }));
            if !world.port(card, route.port_num).is_some_and(|port| is_route(port, &route)) {
                return failure(world.complain(card, format!("an address handle with {route:?}")));
            }
            world.cards[card].record.routes.push(route);
            world.handles.insert(ah.addr(), route);
            ah
        })
    }

    fn ibv_destroy_ah(ah: *mut ibv_ah) -> i32 {
        with(|world| world.handles.remove(&ah.addr()).map_or(libc::EINVAL, |_| 0))
    }

    fn ibv_wc_status_str(_status: u32) -> *const c_char {
        c"the library's words".as_ptr()
    }
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, len: i32, room: *mut ibv_wc) -> i32 {
    with(|world| {
        let queue = world.queues.get_mut(&cq.addr()).unwrap();
        if std::mem::take(&mut queue.is_dangling) {
            world.cards[queue.card].complaints.push("a poll has met a completion of a pair that has ended".into());
        }
        let count = queue.entries.len().min(len as usize);
        world.cards[queue.card].record.fruitful_polls += usize::from(count > 0);
        for (index, (completion, frees)) in queue.entries.drain(..count).enumerate() {
            room.add(index).write(completion);
            if let Some((pair, serial)) = frees.and_then(|(pair, serial)| Some((world.pairs.get_mut(&pair)?, serial))) {
                pair.freed = pair.freed.max(serial);
            }
        }
        count as i32
    })
}

unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: i32) -> i32 {
    with(|world| {
        let queue = world.queues.get_mut(&cq.addr()).unwrap();
        if std::mem::replace(&mut queue.is_armed[solicited_only as usize], true) && solicited_only != 0 {
            let card = queue.card;
            world.complain(card, "a queue is armed twice, after which irdma arms it for everything");
        }
    });
    0
}

unsafe extern "C" fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, _bad: *mut *mut ibv_send_wr) -> i32 {
    with(|world| {
        world.cards[world.pairs[&qp.addr()].card].record.post_sends += 1;
        let mut outcomes = std::iter::successors(first.as_ref(), |wr| wr.next.as_ref()).map(|wr| {
            let target = match ((*qp).qp_type, wr.opcode) {
                (IBV_QPT_UD, _) => Target::Datagram {
                    handle: wr.wr.ud.ah.addr(),
                    number: wr.wr.ud.remote_qpn,
                    qkey: wr.wr.ud.remote_qkey,
                },
                (_, IBV_WR_BIND_MW) => Target::Bind(Bind::new(wr.bind_mw)),
                (_, IBV_WR_LOCAL_INV) => Target::Invalidation(wr.imm_data),
                (_, IBV_WR_SEND_WITH_IMM) => Target::Memory(Default::default()),
                (_, IBV_WR_RDMA_READ | IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM) => {
                    let ibv_rdma_target { remote_addr, rkey } = wr.wr.rdma;
                    Target::Memory(ibv_atomic_target { remote_addr, rkey, ..Default::default() })
                }
                _ => Target::Memory(wr.wr.atomic),
            };
            let entries =
                if wr.num_sge == 0 { &[] } else { std::slice::from_raw_parts(wr.sg_list, wr.num_sge as usize) };
            world.post_send(qp.addr(), wr, entries, target)
        });
        let errno = outcomes.find(|&errno| errno != 0);
        world.run();
        errno.unwrap_or(0)
    })
}

unsafe extern "C" fn post_recv<Q>(queue: *mut Q, first: *mut ibv_recv_wr, _bad: *mut *mut ibv_recv_wr) -> i32 {
    with(|world| {
        world.cards[world.domains[&world.receive_queues[&queue.addr()].pd]].record.post_receives += 1;
        let chain = std::iter::successors(first.as_ref(), |wr| wr.next.as_ref());
        let entry = |wr: &ibv_recv_wr| if wr.num_sge == 0 { ibv_sge::default() } else { *wr.sg_list };
        let errno = chain.map(|wr| world.post_receive(queue.addr(), wr.wr_id, entry(wr))).find(|&errno| errno != 0);
        world.run();
        errno.unwrap_or(0)
    })
}

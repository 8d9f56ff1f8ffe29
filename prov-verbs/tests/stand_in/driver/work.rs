//! Work requests: their posting, and what the cards then do.

use std::net::Ipv6Addr;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use prov_verbs::sys::*;

use super::Posted;
use super::objects::{Pair, World};
use super::windows::Bind;

const ROUTE_LEN: usize = 40;

pub struct Request {
    serial: u64,
    wr_id: u64,
    posted: Posted,
    imm_data: u32,
    /// An inline payload. Any other is read only when the request is done.
    inlined: Option<Vec<u8>>,
    target: Target,
}

#[derive(Clone, Copy)]
pub enum Target {
    Memory(ibv_atomic_target),
    Datagram { handle: usize, number: u32, qkey: u32 },
    Bind(Bind),
    Invalidation(u32),
}

fn read(address: u64, len: usize) -> Vec<u8> {
    // SAFETY: the stretch is registered or inline, so its poster vouches for it.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance_mut(address.max(1) as usize), len) }.to_vec()
}

fn write(address: u64, bytes: &[u8]) {
    // SAFETY: as above.
    unsafe { with_exposed_provenance_mut::<u8>(address.max(1) as usize).copy_from(bytes.as_ptr(), bytes.len()) };
}

fn gather(entries: &[ibv_sge]) -> Vec<u8> {
    entries.iter().map(|entry| read(entry.addr, entry.length as usize)).collect::<Vec<_>>().concat()
}

impl Posted {
    pub fn len(&self) -> usize {
        self.entries.iter().map(|entry| entry.length as usize).sum()
    }
}

impl World {
    pub fn post_send(&mut self, address: usize, wr: &ibv_send_wr, entries: &[ibv_sge], target: Target) -> i32 {
        let pair = self.pairs.get_mut(&address).unwrap();
        let (remote_addr, rkey) =
            if let Target::Memory(memory) = target { (memory.remote_addr, memory.rkey) } else { (0, 0) };
        let posted = Posted {
            qp_num: pair.number,
            opcode: wr.opcode,
            flags: wr.send_flags,
            entries: entries.to_vec(),
            remote_addr,
            rkey,
        };
        let (card, is_inline) = (pair.card, wr.send_flags & IBV_SEND_INLINE != 0);
        let is_atomic = matches!(wr.opcode, IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP);
        let mistakes = [
            (!matches!(pair.attr.qp_state, IBV_QPS_RTS | IBV_QPS_SQE | IBV_QPS_ERR), "a send before RTS"),
            (entries.is_empty() && !wr.sg_list.is_null(), "an empty list, whose first entry irdma reads"),
            (pair.posted - pair.freed >= pair.cap.max_send_wr.into(), "a send queue has overflowed"),
            (entries.len() > pair.cap.max_send_sge as usize, "too many segments"),
            (entries.iter().any(|entry| entry.length == 0), "an empty segment, which means 2 GiB"),
            (is_inline && posted.len() > pair.cap.max_inline_data as usize, "too much inline data"),
            (is_inline && wr.opcode >= IBV_WR_RDMA_READ, "an inline read or atomic"),
            (is_atomic && (remote_addr % 8 != 0 || posted.len() != 8), "an atomic that is not one aligned word"),
        ];
        if let Some((_, mistake)) = mistakes.into_iter().find(|(is_made, _)| *is_made) {
            return self.complain(card, mistake);
        }
        self.cards[card].record.requests.extend((pair.qp_type == IBV_QPT_RC).then(|| posted.clone()));
        pair.posted += 1;
        let (serial, inlined) = (pair.posted, is_inline.then(|| gather(entries)));
        pair.pending.push_back(Request { serial, wr_id: wr.wr_id, posted, imm_data: wr.imm_data, inlined, target });
        0
    }

    pub fn post_receive(&mut self, address: usize, wr_id: u64, entry: ibv_sge) -> i32 {
        let queue = self.receive_queues.get_mut(&address).unwrap();
        if queue.buffers.len() == queue.len {
            let card = self.domains[&queue.pd];
            return self.complain(card, "a receive queue has overflowed");
        }
        queue.buffers.push_back((wr_id, entry));
        if self.pairs.get(&address).is_some_and(|pair| pair.attr.qp_state == IBV_QPS_ERR) {
            self.flush_own_receives(address);
        }
        0
    }

    /// Does every request that can be done.
    pub fn run(&mut self) {
        let busy = self.pairs.iter().filter(|(_, pair)| !pair.pending.is_empty());
        for address in busy.map(|(&address, _)| address).collect::<Vec<_>>() {
            while let Some(request) = self.pairs.get_mut(&address).unwrap().pending.pop_front() {
                let outcome = self.attempt(address, &request);
                let pair = self.pairs.get_mut(&address).unwrap();
                let Some(status) = outcome else {
                    pair.pending.push_front(request);
                    break;
                };
                let (completion, queue) =
                    (ibv_wc { wr_id: request.wr_id, status, qp_num: pair.number, ..Default::default() }, pair.send_cq);
                if status != IBV_WC_SUCCESS
                    && pair.qp_type == IBV_QPT_UD
                    && !self.cards[pair.card].model.fails_whole_pair
                {
                    pair.attr.qp_state = IBV_QPS_SQE;
                } else if status != IBV_WC_SUCCESS {
                    self.fail_pair(address);
                } else if request.posted.flags & IBV_SEND_SIGNALED == 0 {
                    continue;
                }
                self.complete(queue, completion, Some((address, request.serial)), status != IBV_WC_SUCCESS);
            }
        }
    }

    /// The pair `number` at the end of `route`, if packets get there.
    fn destination(&self, from: &Pair, route: &ibv_ah_attr, number: u32) -> Option<usize> {
        let (&address, to) = self.pairs.iter().find(|(_, pair)| pair.number == number)?;
        let (near, far) = (self.port(from.card, from.attr.port_num)?, self.port(to.card, to.attr.port_num)?);
        let has_gid = far.gids.iter().any(|(gid, _)| gid.octets() == route.grh.dgid.raw);
        let is_named = (route.is_global == 0 || has_gid) && far.lid == route.dlid;
        let is_up = [from, to].iter().all(|pair| !self.cards[pair.card].model.is_cut_off)
            && [near, far].iter().all(|port| port.state == IBV_PORT_ACTIVE);
        let listens = matches!(to.attr.qp_state, IBV_QPS_RTR | IBV_QPS_RTS) && to.qp_type == from.qp_type;
        (near.link_layer == far.link_layer && is_named && is_up && listens).then_some(address)
    }

    /// The request's status, or `None` if it has to wait.
    fn attempt(&mut self, address: usize, request: &Request) -> Option<u32> {
        let (pair, posted) = (&self.pairs[&address], &request.posted);
        if matches!(pair.attr.qp_state, IBV_QPS_SQE | IBV_QPS_ERR) {
            return Some(IBV_WC_WR_FLUSH_ERR);
        }
        if self.cards[pair.card].model.is_stalled {
            return None;
        }
        let access = if posted.opcode >= IBV_WR_RDMA_READ { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let is_registered = |it: &ibv_sge| self.permits(pair.pd, it.lkey, it.addr, it.length as usize, access);
        if request.inlined.is_none() && !posted.entries.iter().all(is_registered) {
            self.complain(pair.card, "a request's memory is not registered for it");
            return Some(IBV_WC_LOC_PROT_ERR);
        }
        let payload = request.inlined.clone().unwrap_or_else(|| gather(&posted.entries));
        let memory = match request.target {
            Target::Memory(memory) => memory,
            Target::Bind(bind) => return Some(self.bind(address, bind)),
            Target::Invalidation(rkey) => return Some(self.invalidate(address, rkey)),
            Target::Datagram { handle, number, qkey } => {
                return self.send_datagram(address, handle, number, qkey, &payload);
            }
        };
        let Some(far) = self.destination(pair, &pair.attr.ah_attr, pair.attr.dest_qp_num) else {
            return Some(IBV_WC_RETRY_EXC_ERR);
        };
        let (ours, theirs) = (pair.attr, self.pairs[&far].attr);
        if (theirs.dest_qp_num, theirs.rq_psn, theirs.path_mtu) != (pair.number, ours.sq_psn, ours.path_mtu)
            || ours.max_rd_atomic > theirs.max_dest_rd_atomic
        {
            self.complain(pair.card, format!("the two ends disagree: {ours:?} and {theirs:?}"));
            return Some(IBV_WC_RETRY_EXC_ERR);
        }
        let completion = ibv_wc { imm_data: request.imm_data, wc_flags: IBV_WC_WITH_IMM, ..Default::default() };
        let status = match posted.opcode {
            IBV_WR_SEND_WITH_IMM => {
                self.deliver(far, completion, &payload, posted.flags & IBV_SEND_SOLICITED != 0).map(|()| IBV_WC_SUCCESS)
            }
            IBV_WR_RDMA_WRITE_WITH_IMM if self.receive_queues[&self.pairs[&far].receive_queue].buffers.is_empty() => {
                None
            }
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                let status = self.access(far, posted, memory, &payload);
                if status == IBV_WC_SUCCESS {
                    let (opcode, byte_len) = (IBV_WC_RECV_RDMA_WITH_IMM, payload.len() as u32);
                    self.deliver(far, ibv_wc { opcode, byte_len, ..completion }, &[], false);
                }
                let is_lost = self.cards[self.pairs[&address].card].model.loses_acknowledgements;
                Some(if is_lost { IBV_WC_RETRY_EXC_ERR } else { status })
            }
            _ => Some(self.access(far, posted, memory, &payload)),
        };
        if status.is_some() {
            return status;
        }
        self.cards[self.pairs[&far].card].record.receiver_not_ready += 1;
        (ours.rnr_retry != 7).then_some(IBV_WC_RNR_RETRY_EXC_ERR)
    }

    fn place_writes(&mut self, card: usize) {
        self.cards[card].held_writes.drain(..).for_each(|(address, bytes)| write(address, &bytes));
    }

    fn access(&mut self, far: usize, posted: &Posted, target: ibv_atomic_target, payload: &[u8]) -> u32 {
        let ibv_atomic_target { remote_addr, compare_add, swap, rkey } = target;
        let right = match posted.opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_ACCESS_REMOTE_WRITE,
            IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
            _ => IBV_ACCESS_REMOTE_ATOMIC,
        };
        let (pair, len) = (&self.pairs[&far], posted.len());
        if pair.attr.qp_access_flags & right == 0 || len > 0 && !self.permits_peer(far, rkey, remote_addr, len, right) {
            self.fail_pair(far);
            return IBV_WC_REM_ACCESS_ERR;
        }
        let card = pair.card;
        if right == IBV_ACCESS_REMOTE_WRITE {
            self.cards[card].held_writes.push((remote_addr, payload.to_vec()));
            if !self.cards[card].model.holds_writes {
                self.place_writes(card);
            }
            return IBV_WC_SUCCESS;
        }
        self.place_writes(card);
        // SAFETY: the word is registered, and posting has checked its alignment.
        let word = || unsafe { AtomicU64::from_ptr(with_exposed_provenance_mut(remote_addr as usize)) };
        let former = match posted.opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD => word().fetch_add(compare_add, SeqCst).to_ne_bytes().to_vec(),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let (Ok(former) | Err(former)) = word().compare_exchange(compare_add, swap, SeqCst, SeqCst);
                former.to_ne_bytes().to_vec()
            }
            _ => read(remote_addr, len),
        };
        let mut rest = &former[..];
        for entry in &posted.entries {
            write(entry.addr, rest.split_off(..entry.length as usize).unwrap());
        }
        IBV_WC_SUCCESS
    }

    fn send_datagram(&mut self, address: usize, handle: usize, number: u32, qkey: u32, payload: &[u8]) -> Option<u32> {
        let failing = &mut self.cards[self.pairs[&address].card].model.failing_datagrams;
        if std::mem::replace(failing, failing.saturating_sub(1)) > 0 {
            return Some(IBV_WC_LOC_PROT_ERR);
        }
        let pair = &self.pairs[&address];
        let port = self.port(pair.card, pair.attr.port_num).unwrap();
        let Some(route) = self.handles.get(&handle).filter(|_| payload.len() <= 128 << port.mtu) else {
            self.complain(pair.card, "a datagram is above the MTU, or has lost its address handle");
            return Some(IBV_WC_LOC_QP_OP_ERR);
        };
        // What is not defined is not zero.
        let mut header = [0x55; ROUTE_LEN];
        match (port.gids[usize::from(route.grh.sgid_index)], Ipv6Addr::from(route.grh.dgid.raw).to_ipv4_mapped()) {
            _ if route.is_global == 0 => {}
            ((source, IBV_GID_TYPE_ROCE_V2), Some(to)) => {
                header[32..].copy_from_slice(&[&source.octets()[12..], &to.octets()].concat())
            }
            ((source, _), _) => header[8..].copy_from_slice([source.octets(), route.grh.dgid.raw].as_flattened()),
        }
        let wc_flags = if route.is_global == 0 { 0 } else { IBV_WC_GRH };
        let slid = if port.link_layer == IBV_LINK_LAYER_ETHERNET { 0x5555 } else { port.lid };
        let completion = ibv_wc { src_qp: pair.number, slid, wc_flags, ..Default::default() };
        if let Some(far) = self.destination(pair, route, number).filter(|far| self.pairs[far].attr.qkey == qkey) {
            self.deliver(far, completion, &[&header, payload].concat(), false);
        }
        Some(IBV_WC_SUCCESS)
    }

    pub fn deliver_stray(&mut self, card: usize, immediate: Option<u32>, bytes: &[u8]) {
        let (qp_type, route) =
            if immediate.is_some() { (IBV_QPT_RC, &[][..]) } else { (IBV_QPT_UD, &[0; ROUTE_LEN][..]) };
        let pairs = self.pairs_of(card).filter(|(_, pair)| pair.qp_type == qp_type);
        let (&far, _) = pairs.max_by_key(|(_, pair)| pair.number).unwrap();
        let completion =
            ibv_wc { imm_data: immediate.unwrap_or(0).to_be(), wc_flags: IBV_WC_WITH_IMM, ..Default::default() };
        self.deliver(far, completion, &[route, bytes].concat(), false);
    }

    /// `None` if there is no buffer.
    fn deliver(&mut self, far: usize, completion: ibv_wc, bytes: &[u8], is_solicited: bool) -> Option<()> {
        let &Pair { card, pd, number, recv_cq, receive_queue, .. } = &self.pairs[&far];
        let (wr_id, room) = self.receive_queues.get_mut(&receive_queue).unwrap().buffers.pop_front()?;
        if bytes.len() > room.length as usize
            || room.length > 0 && !self.permits(pd, room.lkey, room.addr, bytes.len(), IBV_ACCESS_LOCAL_WRITE)
        {
            self.complain(card, "a receive buffer is too short, or is not registered");
        } else {
            self.place_writes(card);
            write(room.addr, bytes);
            self.complete(
                recv_cq,
                ibv_wc { wr_id, byte_len: completion.byte_len + bytes.len() as u32, qp_num: number, ..completion },
                None,
                is_solicited,
            );
        }
        Some(())
    }
}

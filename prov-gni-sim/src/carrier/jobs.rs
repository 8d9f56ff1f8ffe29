//! Pulls, reads, writes and atomics as the device's transactions.
//!
//! One transaction of a connection is posted at a time. A lost one is posted again, and the order that
//! the engine promises would not survive that otherwise.

use fabric_core::{Descriptor, IoVec};
use fabric_engine::carrier::{DeviceAccess, DeviceHandle, DeviceOutcome, Sink, Token};
use smallvec::SmallVec;

use super::atomic;
use super::attached::Attached;
use super::bounce::BUFFER_LEN;
use crate::Knob;
use crate::memory::{self, LOCAL_READ, LOCAL_WRITE, Lease};
use crate::ugni::{Connection, GET_ALIGNMENT, Local, MemoryHandle, Path, Post, Return, Transfer};

/// An unaligned read below this size fits a bounce buffer however it lies.
const BOUNCED_WHOLE_BELOW: usize = BUFFER_LEN - GET_ALIGNMENT;

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Pull(Token),
    Access(Token),
    /// A pull that nobody waits for any more.
    Abandoned,
}

pub(super) struct Job {
    purpose: Purpose,
    descriptor: Descriptor,
    target: DeviceHandle,
    /// The transactions that have not succeeded yet.
    posts: SmallVec<[Post; 3]>,
    /// How often the first has been lost.
    losses: u32,
    is_posted: bool,
    lease: Option<Lease>,
    bounce: Option<Local>,
    /// What goes from the bounce buffer, at these offsets, to the application in the end.
    copies: SmallVec<[(usize, IoVec); 2]>,
}

impl Job {
    fn add(&mut self, transfer: Transfer, remote_address: u64) {
        self.posts.push(Post { transfer, remote_address, remote_handle: MemoryHandle(self.target.registration) });
    }
}

fn part(stretch: IoVec, offset: usize, len: usize) -> IoVec {
    IoVec { base: stretch.base.wrapping_add(offset), len }
}

impl Attached {
    /// Queues a job, unless the device cannot do it or lacks a registration or a buffer for it.
    ///
    /// # Safety
    ///
    /// As for [`RemoteMemory::access`](fabric_engine::carrier::RemoteMemory::access).
    pub(super) unsafe fn start_job(
        &mut self,
        connection: Connection,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        purpose: Purpose,
    ) -> bool {
        let (posts, copies) = Default::default();
        let mut job =
            Job { purpose, descriptor, target, posts, losses: 0, is_posted: false, lease: None, bounce: None, copies };
        // SAFETY: the caller vouches for the memory while the job lasts.
        let planned = unsafe { self.plan(&mut job, access) };
        if planned.is_none() || job.posts.iter().any(|post| post.check().is_err()) {
            self.retire(job);
            return false;
        }
        self.state(connection).jobs.push_back(job);
        match self.post_next(connection) {
            Ok(()) => {}
            // The connection has ended, and frames will reach the peer by the next.
            Err(Return::InvalidState) => {
                if let Some(job) = self.state(connection).jobs.pop_back() {
                    self.retire(job);
                }
                return false;
            }
            Err(_) => self.unposted.push(connection),
        }
        true
    }

    unsafe fn plan(&mut self, job: &mut Job, access: DeviceAccess<'_>) -> Option<()> {
        let threshold = if matches!(job.purpose, Purpose::Pull(_)) { 0 } else { self.knob(Knob::RdmaThreshold) };
        let path = |stretch: IoVec| if stretch.len < threshold { Path::Fma } else { Path::Bte };
        match access {
            // SAFETY: the caller vouches for the memory.
            DeviceAccess::Read(room) => unsafe { self.plan_read(job, room, path(room)) }?,
            DeviceAccess::Write(source) => {
                let local = match path(source) {
                    Path::Fma => Local { address: memory::range(source).start, handle: None },
                    // SAFETY: as above.
                    Path::Bte => unsafe { self.pin(job, source, LOCAL_READ) }?,
                };
                job.add(Transfer::Put(path(source), local, source.len), job.target.address);
            }
            DeviceAccess::Atomic(wanted) => {
                let amo = atomic::translate(&wanted)?;
                if let Some(result) = wanted.result {
                    job.bounce = Some(self.bounce.as_mut()?.take()?);
                    job.copies.push((0, result));
                }
                job.add(Transfer::Amo(amo, job.bounce), job.target.address);
            }
            _ => return None,
        }
        Some(())
    }

    /// The device reads whole words, so the odd ends of a read go through the bounce pool.
    unsafe fn plan_read(&mut self, job: &mut Job, room: IoVec, path: Path) -> Option<()> {
        const WORD: u64 = GET_ALIGNMENT as u64;
        let (start, end) = (job.target.address, job.target.address.checked_add(room.len as u64)?);
        let (outer, outer_end) = (start / WORD * WORD, end.checked_next_multiple_of(WORD)?);
        let (inner, inner_end) = (start.next_multiple_of(WORD), end / WORD * WORD);
        let (skipped, head, tail) = ((start - outer) as usize, (inner - start) as usize, (end - inner_end) as usize);
        if head + tail > 0 {
            let buffer = *job.bounce.insert(self.bounce.as_mut()?.take()?);
            self.domain.counts.bounced_reads.add_one();
            if room.len < BOUNCED_WHOLE_BELOW {
                job.add(Transfer::Get(Path::Fma, buffer, (outer_end - outer) as usize), outer);
                job.copies.push((skipped, room));
                return Some(());
            }
            if head > 0 {
                job.add(Transfer::Get(Path::Fma, buffer, GET_ALIGNMENT), outer);
                job.copies.push((skipped, part(room, 0, head)));
            }
            if tail > 0 {
                let second_word = Local { address: buffer.address + GET_ALIGNMENT, ..buffer };
                job.add(Transfer::Get(Path::Fma, second_word, GET_ALIGNMENT), inner_end);
                job.copies.push((GET_ALIGNMENT, part(room, room.len - tail, tail)));
            }
        }
        let middle = part(room, head, room.len - head - tail);
        // SAFETY: the caller vouches for the memory.
        let local = unsafe { self.pin(job, middle, LOCAL_WRITE) }?;
        job.add(Transfer::Get(path, local, middle.len), inner);
        Some(())
    }

    unsafe fn pin(&self, job: &mut Job, stretch: IoVec, access: fabric_core::Access) -> Option<Local> {
        let range = memory::range(stretch);
        // SAFETY: the caller vouches for the memory while the job lasts.
        let lease = job.lease.insert(unsafe { self.domain.lease_buffer(job.descriptor, range.clone(), access) }.ok()?);
        Some(Local { address: range.start, handle: Some(lease.handle()) })
    }

    /// Posts the next transaction, unless one is under way. An error changes nothing.
    fn post_next(&mut self, connection: Connection) -> Result<(), Return> {
        let Some(job) = self.states[connection.index()].jobs.front_mut().filter(|job| !job.is_posted) else {
            return Ok(());
        };
        if job.losses < self.tuning.get(Knob::ErrorInjectCount) {
            return Err(Return::TransactionError);
        }
        // SAFETY: whoever started the job vouched for its memory, and it holds its bounce buffer.
        unsafe { self.nic.post(connection, job.posts[0]) }?;
        job.is_posted = true;
        Ok(())
    }

    /// Takes the outcome of the transaction that was under way, and posts the next.
    pub(super) fn step_jobs(&mut self, connection: Connection, sink: &mut impl Sink) {
        if !self.state(connection).is_open {
            return;
        }
        while let Some(outcome) = match self.post_next(connection) {
            Ok(()) => self.nic.completed(connection),
            // The connection has ended, and takes its jobs with it.
            Err(Return::InvalidState) => None,
            refused => Some(refused),
        } {
            let (jobs, counts) = (&mut self.states[connection.index()].jobs, &self.domain.counts);
            let Some(job) = jobs.front_mut() else { return };
            job.is_posted = false;
            match outcome {
                Ok(()) => {
                    match job.posts.remove(0).transfer {
                        Transfer::Amo(..) => counts.atomics.add_one(),
                        Transfer::Put(Path::Fma, ..) | Transfer::Get(Path::Fma, ..) => counts.fma_transfers.add_one(),
                        Transfer::Put(..) | Transfer::Get(..) => counts.bte_transfers.add_one(),
                    }
                    job.losses = 0;
                    if !job.posts.is_empty() {
                        continue;
                    }
                }
                Err(Return::TransactionError) if job.losses < self.tuning.get(Knob::MaxRetransmits) => {
                    job.losses += 1;
                    counts.retransmits.add_one();
                    continue;
                }
                Err(_) => {}
            }
            let job = jobs.pop_front();
            if jobs.is_empty() {
                jobs.shrink_to_fit();
            }
            if let Some(job) = job {
                self.conclude(job, outcome, sink);
            }
        }
    }

    fn conclude(&mut self, job: Job, outcome: Result<(), Return>, sink: &mut impl Sink) {
        if let Some(buffer) = job.bounce.filter(|_| outcome.is_ok()) {
            for &(offset, to) in &job.copies {
                // SAFETY: the bytes lie within the job's buffer, and its starter vouched for their place.
                unsafe { to.base.copy_from(std::ptr::with_exposed_provenance(buffer.address + offset), to.len) };
            }
        }
        let (purpose, attempts) = (job.purpose, job.losses + 1);
        self.retire(job);
        match (purpose, outcome) {
            (Purpose::Abandoned, _) => {}
            (Purpose::Pull(token), _) => sink.pulled(token, outcome.is_ok()),
            (Purpose::Access(token), Ok(())) => sink.transacted(token, DeviceOutcome::Done),
            (Purpose::Access(token), Err(Return::PermissionError)) => sink.transacted(token, DeviceOutcome::Revoked),
            (Purpose::Access(token), Err(error)) => {
                let fault = error.because(format_args!("the transaction failed after {attempts} attempts"));
                sink.transacted(token, DeviceOutcome::Failed(Box::new(self.replayable(fault))));
            }
        }
    }

    /// Sees to it that no pull of the connection writes any more.
    pub(super) fn abandon_pulls_of(&mut self, connection: Connection) {
        for mut job in std::mem::take(&mut self.state(connection).jobs) {
            if let Purpose::Pull(_) = job.purpose {
                if !job.is_posted {
                    self.retire(job);
                    continue;
                }
                self.nic.cancel(connection);
                job.purpose = Purpose::Abandoned;
                job.copies.clear();
                job.posts.truncate(1);
                job.losses = self.tuning.get(Knob::MaxRetransmits);
            }
            self.state(connection).jobs.push_back(job);
        }
        self.unposted.push(connection);
    }

    pub(super) fn retire(&mut self, job: Job) {
        if let Some((pool, buffer)) = self.bounce.as_mut().zip(job.bounce) {
            pool.give_back(buffer);
        }
    }
}

//! Completion queues.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_abi::{FI_CQ_FORMAT_TAGGED, fi_cq_attr, fi_cq_err_entry, fid_cq};
use fabric_core::provider::{CompletionQueue, Waitable};
use fabric_core::settings::has_layers;
use fabric_core::sync::Deadline;
use fabric_core::{
    Addr, Address, Completion, CompletionFlags, CqAttr, Entries, ErrorKind, Failure, FlagSet, Result, WaitObject,
};
use rustix_futex_sync::RwLock;
use smallvec::{SmallVec, smallvec};

use crate::api::{is, read_text};
use crate::domain::Scope;
use crate::loans::Loans;
use crate::object::Object;
use crate::wait;

/// The most completions in one read.
const BATCH: usize = 64;

/// The most bytes of a failure's provider data, and of the text made from it.
const MAX_ERROR_LEN: usize = 4096;

pub struct Queue {
    pub object: Object<fid_cq>,
    pub loans: Arc<Loans>,
    wait: WaitObject,
    /// The library reports a signal and the end of a turn alike.
    signaled: AtomicBool,
    /// How many open endpoints report here. Polls share the lock, and an endpoint that closes has it alone: rxm frees
    /// what a poll uses, even under `FI_THREAD_SAFE`.
    pub endpoints: RwLock<usize>,
}

impl Queue {
    pub fn open(scope: &Arc<Scope>, attr: &CqAttr) -> Result<Self> {
        // The trait's blocking read has no threshold to pass, so no wait condition is asked for.
        let mut c_attr = fi_cq_attr {
            size: attr.size,
            flags: attr.flags.bits(),
            format: FI_CQ_FORMAT_TAGGED,
            wait_obj: attr.wait.0,
            ..fi_cq_attr::default()
        };
        let domain = scope.domain();
        // SAFETY: the domain is open, and the attributes outlive the call.
        let open = |out| unsafe { call!((*domain).ops, cq_open(domain, &mut c_attr, out, null_mut())) };
        let object = Object::open(scope, "fi_cq_open", open)?;
        Ok(Self { object, loans: Arc::default(), wait: attr.wait, signaled: false.into(), endpoints: RwLock::new(0) })
    }

    /// One read, blocking if it has a `timeout`. False if it held only what the caller must not see.
    fn read_once(&self, entries: &mut Entries<'_>, timeout: Option<c_int>) -> Result<bool> {
        let room = entries.room().min(BATCH);
        let mut batch: SmallVec<[Completion; BATCH]> = smallvec![Completion::default(); room];
        let mut sources: SmallVec<[Addr; BATCH]> = smallvec![Addr::UNSPEC; room];
        let (to, from) = (batch.as_mut_ptr().cast(), sources.as_mut_ptr().cast());
        // SAFETY: the queue is open, a `Completion` is its entry format, and both arrays have `room` members.
        let (call, status) = self.object.with(|cq| unsafe {
            match (timeout, entries.wants_sources()) {
                (None, false) => ("fi_cq_read", call!((*cq).ops, read(cq, to, room))),
                (None, true) => ("fi_cq_readfrom", call!((*cq).ops, readfrom(cq, to, room, from))),
                (Some(ms), false) => ("fi_cq_sread", call!((*cq).ops, sread(cq, to, room, null(), ms))),
                (Some(ms), true) => ("fi_cq_sreadfrom", call!((*cq).ops, sreadfrom(cq, to, room, from, null(), ms))),
            }
        });
        let (count, before) = (self.object.scope.api.check(call, status)?, entries.len());
        for (completion, &source) in batch.iter_mut().zip(&sources).take(count) {
            if self.loans.settle(completion, None) {
                entries.push(completion, source);
            }
        }
        Ok(count == 0 || entries.len() > before)
    }
}

// SAFETY: the descriptor belongs to something that it keeps.
unsafe impl Waitable for Queue {
    fn descriptor(&self) -> Result<RawFd> {
        wait::descriptor(&self.object, self.wait)
    }

    fn try_wait(&self) -> Result<()> {
        let (endpoints, scope) = (self.endpoints.read(), &self.object.scope);
        let is_rxm = || has_layers(scope.info.fabric.prov_name.as_deref().unwrap_or_default(), "ofi_rxm");
        if *endpoints > 0 || !is_rxm() {
            return wait::try_wait(&self.object);
        }
        // rxm's `fi_trywait` calls into endpoints that have closed. With none open, only what is queued can be news.
        // SAFETY: the queue is open, and no entry is asked for.
        let status = self.object.with(|cq| unsafe { call!((*cq).ops, read(cq, null_mut(), 0)) });
        if is(status, ErrorKind::Again) { Ok(()) } else { Err(ErrorKind::Again.into()) }
    }
}

// SAFETY: it reports what the library reports, and fi_cq(3) makes the same promise.
unsafe impl CompletionQueue for Queue {
    fn read(&self, entries: &mut Entries<'_>) -> Result<()> {
        let _no_close = self.object.scope.is_thread_safe().then(|| self.endpoints.read());
        while !self.read_once(entries, None)? {}
        Ok(())
    }

    fn read_blocking(&self, entries: &mut Entries<'_>, timeout: Option<Duration>) -> Result<()> {
        let deadline = Deadline::after(timeout);
        loop {
            let (turn, is_last) = wait::next_turn(&self.object.scope, deadline);
            match self.read_once(entries, Some(turn)) {
                Ok(false) => {}
                Err(error) if error.kind() == ErrorKind::Again => {
                    if self.signaled.swap(false, Ordering::AcqRel) || is_last {
                        return Err(error);
                    }
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    fn read_failure(&self) -> Result<Failure> {
        // The library's own buffer would last only until another thread's read. Ours end in a zero.
        let mut data = [0_u64; MAX_ERROR_LEN / size_of::<u64>() + 1];
        let mut text = [0; MAX_ERROR_LEN + 1];
        let mut entry = fi_cq_err_entry {
            err_data: data.as_mut_ptr().cast(),
            err_data_size: MAX_ERROR_LEN,
            src_addr: Addr::UNSPEC.0,
            ..fi_cq_err_entry::default()
        };
        // rxm asks an endpoint for the text, and crashes if none is left.
        let endpoints = self.endpoints.read();
        // SAFETY: the queue is open, the entry is as long as any version's, and the buffers have the stated sizes.
        let (status, detail) = self.object.with(|cq| unsafe {
            let status = call!((*cq).ops, readerr(cq, &mut entry, 0));
            let has_detail = status > 0 && *endpoints > 0 && (entry.prov_errno != 0 || data[0] != 0);
            let detail = entry!((*cq).ops, strerror).filter(|_| has_detail).and_then(|describe| {
                read_text(describe(cq, entry.prov_errno, entry.err_data, text.as_mut_ptr(), MAX_ERROR_LEN))
            });
            (status, detail)
        });
        drop(endpoints);
        let api = self.object.scope.api;
        if api.check("fi_cq_readerr", status)? == 0 {
            return Err(ErrorKind::Again.into());
        }

        let happened = format!("the operation failed with error {} (provider's error {})", entry.err, entry.prov_errno);
        let mut fault = api.fault(entry.err.saturating_abs(), happened);
        if let Some(detail) = detail.filter(|detail| Some(detail) != fault.cause.as_ref()) {
            fault.cause = Some(format!("{}: {detail}", fault.cause.unwrap_or_default()));
        }
        let mut completion = Completion {
            context: entry.op_context.into(),
            flags: FlagSet::from_raw(entry.flags),
            len: entry.len,
            buffer: entry.buf.expose_provenance(),
            data: entry.data,
            tag: entry.tag,
        };
        self.loans.settle(&mut completion, Some(fault.kind));
        let is_stranger =
            fault.kind == ErrorKind::AddressUnavailable && completion.flags.contains(CompletionFlags::RECV);
        let given: Vec<_> = data.iter().flat_map(|word| word.to_ne_bytes()).take(entry.err_data_size).collect();
        let stranger = (is_stranger && (1..=Address::MAX_LEN).contains(&given.len()))
            .then(|| Address::new(self.object.scope.info.addr_format, &given).into());
        Ok(Failure { completion, overflow: entry.olen, source: Addr(entry.src_addr), stranger, error: fault.into() })
    }

    fn signal(&self) -> Result<()> {
        // SAFETY: the queue is open.
        let signal = |cq: *mut fid_cq| unsafe {
            let status = call!((*cq).ops, signal(cq));
            self.signaled.fetch_or(status == 0 && !self.object.scope.is_thread_safe(), Ordering::AcqRel);
            status
        };
        self.object.call("fi_cq_signal", signal).map(drop)
    }
}

//! The data path: check a transfer against its rule, and hand it to the provider.

use super::Endpoint;
use super::rules::{Kind, Rule, Rules};
use crate::{
    Addr, Atomic, AtomicClass, AtomicOp, Buffers, Context, EndpointType, Error, ErrorKind, Fault, Faults, InjectShape,
    IoVec, Message, OpFlags, Receive, RemoteSpan, Result, Rma, tolerance,
};

/// Whether an operation may report its success.
#[derive(Clone, Copy)]
pub(super) enum Report {
    AsBound,
    OnRequest,
    Never,
}

impl Report {
    #[inline(always)]
    pub(super) fn apply(self, flags: OpFlags, rule: &Rule) -> OpFlags {
        match self {
            Self::AsBound => flags | rule.forced,
            Self::OnRequest => flags,
            Self::Never => (flags | OpFlags::INJECT) - OpFlags::COMPLETION,
        }
    }
}

/// Each transfer returns [`ErrorKind::Again`] if there is no room for it now: read the completion
/// queues and repeat it. The `inject` calls copy their source and report only failure.
impl Endpoint {
    /// Sends a message.
    ///
    /// # Safety
    ///
    /// The buffers can be read until the operation completes or the endpoint closes.
    #[inline(always)]
    pub unsafe fn send(&self, message: Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.post_send(message, Report::AsBound) }.map_err(self.0.node.in_call("fi_sendmsg"))
    }

    /// Sends a small message.
    ///
    /// # Safety
    ///
    /// The buffers can be read during the call.
    #[inline(always)]
    pub unsafe fn inject(&self, message: Message<'_>) -> Result<()> {
        // SAFETY: an inject's source is not touched after the call.
        unsafe { self.post_send(message, Report::Never) }.map_err(self.0.node.in_call("fi_inject"))
    }

    /// As [`inject`](Self::inject), for one buffer with no descriptor. A small one goes down in registers.
    ///
    /// # Safety
    ///
    /// The buffer can be read during the call.
    #[inline(always)]
    #[doc(hidden)]
    pub unsafe fn inject_one(&self, buffer: IoVec, peer: Addr, tag: Option<u64>, data: Option<u64>) -> Result<()> {
        let is_small =
            |rules: &Rules| buffer.len < rules[Kind::of_send(tag)].small_inject_below[usize::from(data.is_some())];
        // SAFETY: an inject's source is not touched after the call.
        unsafe {
            if buffer.base.is_null() || !self.rules_if_enabled().is_some_and(is_small) {
                return self.inject_any(buffer, peer, tag, data);
            }
            let shape = InjectShape::new(buffer.len as u8, tag.is_some(), data.is_some());
            let sent = self.0.inner.inject(buffer.base, shape, peer, tag.unwrap_or(0), data.unwrap_or(0));
            sent.map_err(self.0.node.in_call("fi_inject"))
        }
    }

    #[inline(never)]
    unsafe fn inject_any(&self, buffer: IoVec, peer: Addr, tag: Option<u64>, data: Option<u64>) -> Result<()> {
        let (flags, segments) = (data.map_or(OpFlags::empty(), |_| OpFlags::REMOTE_CQ_DATA), [buffer]);
        let (buffers, data) = (Buffers::new(&segments), data.unwrap_or(0));
        // SAFETY: the public caller passes its promise on.
        unsafe { self.inject(Message { buffers, peer, tag, data, context: Context::default(), flags }) }
    }

    /// Posts a receive.
    ///
    /// # Safety
    ///
    /// The buffers can be written, and are left alone, until the operation completes or the
    /// endpoint closes.
    #[inline(always)]
    pub unsafe fn receive(&self, receive: Receive<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.post_receive(receive) }.map_err(self.0.node.in_call("fi_recvmsg"))
    }

    /// Reads a peer's memory.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    #[inline(always)]
    pub unsafe fn read(&self, mut rma: Rma<'_>) -> Result<()> {
        let mut post = || {
            let rules = self.rules_for(Kind::Read, &mut rma.flags)?;
            check_rma(rules, &rules[Kind::Read], &rma)?;
            rma.flags = (rma.flags | rules[Kind::Read].forced) - OpFlags::INJECT;
            // SAFETY: the caller's promise is the one that is needed.
            unsafe { self.0.inner.read(&rma) }
        };
        post().map_err(self.0.node.in_call("fi_readmsg"))
    }

    /// Writes a peer's memory.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    #[inline(always)]
    pub unsafe fn write(&self, rma: Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.post_write(rma, Report::AsBound) }.map_err(self.0.node.in_call("fi_writemsg"))
    }

    /// Writes a few bytes of a peer's memory.
    ///
    /// # Safety
    ///
    /// As for [`inject`](Self::inject).
    #[inline]
    pub unsafe fn inject_write(&self, rma: Rma<'_>) -> Result<()> {
        // SAFETY: an inject's source is not touched after the call.
        unsafe { self.post_write(rma, Report::Never) }.map_err(self.0.node.in_call("fi_inject_write"))
    }

    /// Works on a peer's memory atomically.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send), and for the result as for [`receive`](Self::receive).
    pub unsafe fn atomic(&self, atomic: Atomic<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.post_atomic(atomic, Report::AsBound) }.map_err(self.0.node.in_call("fi_atomicmsg"))
    }

    /// Updates a few elements of a peer's memory atomically.
    ///
    /// # Safety
    ///
    /// As for [`inject`](Self::inject).
    pub unsafe fn inject_atomic(&self, atomic: Atomic<'_>) -> Result<()> {
        let atomic = Atomic { class: AtomicClass::Update, ..atomic };
        // SAFETY: an inject's source is not touched after the call, and an update has no result.
        unsafe { self.post_atomic(atomic, Report::Never) }.map_err(self.0.node.in_call("fi_inject_atomic"))
    }

    #[inline(always)]
    unsafe fn post_send(&self, message: Message<'_>, report: Report) -> Result<()> {
        let rule = self.rules_if_enabled().map(|rules| &rules[Kind::of_send(message.tag)]);
        // SAFETY: the public callers pass their promise on.
        unsafe {
            // Only copies have their address taken, so that the checks run on registers and constants.
            match rule.map(|rule| (rule, report.apply(message.flags, rule))) {
                Some((rule, flags)) if rule.allows(&message.buffers, flags) => {
                    self.0.inner.send(&Message { flags: rule.pass(flags), ..message })
                }
                _ => self.post_unusual_send(&mut { message }, report),
            }
        }
    }

    /// One that is tolerated, or else refused.
    #[cold]
    unsafe fn post_unusual_send(&self, message: &mut Message<'_>, report: Report) -> Result<()> {
        let kind = Kind::of_send(message.tag);
        message.flags = report.apply(message.flags, &self.rules(kind)?[kind]);
        self.rules_for(kind, &mut message.flags)?[kind].faults(&message.buffers, message.flags).into_result()?;
        // SAFETY: the public callers pass their promise on.
        unsafe { self.0.inner.send(message) }
    }

    #[inline(always)]
    unsafe fn post_receive(&self, receive: Receive<'_>) -> Result<()> {
        let special = OpFlags::PEEK | OpFlags::CLAIM | OpFlags::DISCARD | OpFlags::MULTI_RECV;
        // SAFETY: the public caller passes its promise on.
        unsafe {
            match self.rules_if_enabled().map(|rules| &rules[Kind::of_receive(receive.tag)]) {
                Some(rule) if !receive.flags.intersects(special) && rule.allows(&receive.buffers, receive.flags) => {
                    self.0.inner.receive(&Receive { flags: rule.pass(receive.flags) | rule.forced, ..receive })
                }
                _ => self.post_unusual_receive(&mut { receive }),
            }
        }
    }

    /// One that is special or tolerated, or else refused.
    #[inline(never)]
    unsafe fn post_unusual_receive(&self, receive: &mut Receive<'_>) -> Result<()> {
        let kind = Kind::of_receive(receive.tag);
        let rule = &self.rules_for(kind, &mut receive.flags)?[kind];
        // Programs for connected endpoints post no memory, and any length, for an empty message.
        if let [IoVec { base, len: len @ 1.. }] = *receive.buffers.segments()
            && base.is_null()
            && self.0.info.endpoint.kind == EndpointType::MSG
        {
            let fault = Fault::value(ErrorKind::Invalid, "buf", "NULL", format!("cannot hold {len} bytes"));
            tolerance::check_extension("fi_recv", fault, "only an empty message fits")?;
            receive.buffers = Buffers::default();
        }
        check_special_receive(rule, receive)?;
        receive.flags |= rule.forced;
        // SAFETY: the public caller passes its promise on.
        unsafe { self.0.inner.receive(receive) }
    }

    #[inline(always)]
    unsafe fn post_write(&self, mut rma: Rma<'_>, report: Report) -> Result<()> {
        let rules = self.rules_for(Kind::Write, &mut rma.flags)?;
        rma.flags = report.apply(rma.flags, &rules[Kind::Write]);
        check_rma(rules, &rules[Kind::Write], &rma)?;
        // SAFETY: the public callers pass their promise on.
        unsafe { self.0.inner.write(&rma) }
    }

    unsafe fn post_atomic(&self, mut atomic: Atomic<'_>, report: Report) -> Result<()> {
        self.check_atomic(&mut atomic, report)?;
        // SAFETY: the public callers pass their promise on.
        unsafe { self.0.inner.atomic(&atomic) }
    }

    /// Also clears the lists that the operation does not use.
    pub(super) fn check_atomic(&self, atomic: &mut Atomic<'_>, report: Report) -> Result<()> {
        let kind = if atomic.class == AtomicClass::Update { Kind::Update } else { Kind::Fetch };
        let rules = self.rules_for(kind, &mut atomic.flags)?;
        let rule = &rules[kind];
        atomic.flags = report.apply(atomic.flags, rule);
        if atomic.op == AtomicOp::READ {
            atomic.operands = Buffers::default();
        }
        if atomic.class != AtomicClass::Compare {
            atomic.compare = Buffers::default();
        }
        if atomic.class == AtomicClass::Update {
            atomic.result = Buffers::default();
        }
        let mut faults = rule.faults(&atomic.operands, atomic.flags);
        let limit = faults.absorb(self.domain().atomic_limit(atomic.class, atomic.datatype, atomic.op));
        if let Some((limit, size)) = limit.zip(atomic.datatype.size()) {
            check_atomic_lengths(rule, atomic, size, &mut faults);
            faults.add(Fault::above_limit(ErrorKind::MessageSize, "count", atomic.target_len() / size, limit));
            span_faults(rules, atomic.remote, atomic.target_len(), &mut faults);
        }
        faults.into_result()
    }
}

/// Checks a receive that peeks, claims, discards or takes many messages.
pub(super) fn check_special_receive(rule: &Rule, receive: &mut Receive<'_>) -> Result<()> {
    let flags = receive.flags;
    if flags.intersects(OpFlags::PEEK | OpFlags::DISCARD) {
        receive.buffers = Buffers::default();
    }
    rule.faults(&receive.buffers, flags).into_result()?;
    let mut faults = Faults::new();
    let mut refuse = |rejected, reason, accepted| {
        faults.add(Fault::flags(ErrorKind::BadFlags, "flag", flags & rejected, reason).accepted(accepted));
    };
    if flags.contains(OpFlags::DISCARD) && flags.contains(OpFlags::PEEK) == flags.contains(OpFlags::CLAIM) {
        refuse(OpFlags::DISCARD, "does not say what to discard", "FI_PEEK | FI_DISCARD, or FI_CLAIM | FI_DISCARD");
    }
    if flags.contains(OpFlags::MULTI_RECV) && flags.intersects(OpFlags::PEEK | OpFlags::CLAIM) {
        refuse(OpFlags::MULTI_RECV, "does not go with FI_PEEK or FI_CLAIM", "either alone");
    }
    if flags.contains(OpFlags::CLAIM) && receive.context == Context::default() {
        let fault = Fault::value(ErrorKind::Invalid, "context", "NULL", "cannot identify a message under FI_CLAIM");
        faults.add(fault.accepted("the same struct fi_context for the peek and for the claim"));
    }
    if flags.contains(OpFlags::MULTI_RECV) && receive.buffers.segments().len() != 1 {
        let count = receive.buffers.segments().len();
        faults.add(Fault::value(ErrorKind::Invalid, "iov_count", count, "is not valid with FI_MULTI_RECV").accepted(1));
    }
    faults.into_result()
}

#[inline(always)]
pub(super) fn check_rma(rules: &Rules, rule: &Rule, rma: &Rma<'_>) -> Result<()> {
    #[cold]
    fn refusal(rules: &Rules, rule: &Rule, rma: &Rma<'_>) -> Error {
        let mut faults = rule.faults(&rma.buffers, rma.flags);
        span_faults(rules, rma.remote, rma.buffers.len(), &mut faults);
        faults.into_result().err().unwrap_or(ErrorKind::Invalid.into())
    }
    let spans_fit = rma.remote.len() <= rules.max_spans && remote_len(rma.remote) >= rma.buffers.len();
    if rule.allows(&rma.buffers, rma.flags) & spans_fit { Ok(()) } else { Err(refusal(rules, rule, rma)) }
}

#[inline]
fn remote_len(spans: &[RemoteSpan]) -> usize {
    spans.iter().fold(0, |sum: usize, span| sum.saturating_add(span.len))
}

/// The local side decides how much is moved; the remote side must have room for it.
fn span_faults(rules: &Rules, spans: &[RemoteSpan], local_len: usize, faults: &mut Faults) {
    faults.add(Fault::above_limit(ErrorKind::Invalid, "rma_iov_count", spans.len(), rules.max_spans));
    if remote_len(spans) < local_len {
        let fault =
            Fault::value(ErrorKind::Invalid, "rma_iov length", remote_len(spans), "is less than the local length");
        faults.add(fault.accepted(format!("at least {local_len} bytes")));
    }
}

fn check_atomic_lengths(rule: &Rule, atomic: &Atomic<'_>, size: usize, faults: &mut Faults) {
    let len = atomic.target_len();
    for (field, buffers, used) in [
        ("compare", &atomic.compare, atomic.class == AtomicClass::Compare),
        ("result", &atomic.result, atomic.class != AtomicClass::Update),
    ] {
        if used && buffers.len() < len {
            let fault =
                Fault::value(ErrorKind::Invalid, format!("{field} count"), buffers.len() / size, "is too small");
            faults.add(fault.accepted(format!("at least {}", len / size)));
        }
        if used && rule.allows(&Buffers::default(), OpFlags::empty()) {
            faults.absorb(rule.faults(buffers, OpFlags::empty()).into_result());
        }
    }
    if let Some(odd) = atomic.remote.iter().map(|span| span.len).chain([len]).find(|len| len % size != 0) {
        let fault =
            Fault::value(ErrorKind::Invalid, "length", odd, format!("splits an element of {}", atomic.datatype));
        faults.add(fault.accepted(format!("a multiple of {size} bytes")));
    }
}

//! What each kind of transfer may ask for, worked out once so that a valid call pays one test.

use std::ops::Index;

use super::{Endpoint, Role, Setup};
use crate::provider::{Bindings, QueueBinding};
use crate::{Buffers, Caps, EndpointOption as Opt, ErrorKind, Fault, Faults, InjectShape, OpFlags};

/// The transfers that have a rule each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    TaggedSend,
    Receive,
    TaggedReceive,
    Read,
    Write,
    Update,
    Fetch,
}

impl Kind {
    pub(super) const COUNT: usize = Self::Fetch as usize + 1;

    #[inline(always)]
    pub(super) fn of_send(tag: Option<u64>) -> Self {
        if tag.is_some() { Self::TaggedSend } else { Self::Send }
    }

    #[inline(always)]
    pub(super) fn of_receive(tag: Option<u64>) -> Self {
        if tag.is_some() { Self::TaggedReceive } else { Self::Receive }
    }
}

/// The rule of one kind of transfer.
pub(super) struct Rule {
    pub(super) flags: OpFlags,
    /// Those of them that the provider sees. The rest are tolerated.
    passed: OpFlags,
    /// [`OpFlags::COMPLETION`], unless the application chooses which operations report success.
    pub(super) forced: OpFlags,
    /// One more than the most segments; zero shuts out every call.
    segments_below: usize,
    max_len: usize,
    max_inject_len: usize,
    /// Those three as one test, for a usual transfer and for an inject.
    one_segment_below: [usize; 2],
    /// The lengths of the injects that have a [shape](InjectShape), without CQ data and with it.
    pub(super) small_inject_below: [usize; 2],
    /// The capabilities that the endpoint would need, and lacks.
    pub(super) missing: Caps,
    /// Where to post such a transfer, if the object is the wrong one for it.
    pub(super) elsewhere: Option<&'static str>,
}

impl Rule {
    #[inline(always)]
    pub(super) fn allows(&self, buffers: &Buffers<'_>, flags: OpFlags) -> bool {
        let segments = buffers.segments();
        if let [only] = segments {
            let below = self.one_segment_below[usize::from(flags.contains(OpFlags::INJECT))];
            return self.flags.contains(flags) && only.len < below && (!only.base.is_null() || only.len == 0);
        }
        self.flags.contains(flags)
            & (segments.len() < self.segments_below)
            & (buffers.len() <= self.len_limit(flags))
            & segments.iter().all(|segment| !segment.base.is_null() | (segment.len == 0))
    }

    /// The flags of an allowed call, without those that are ignored.
    #[inline(always)]
    pub(super) fn pass(&self, flags: OpFlags) -> OpFlags {
        flags & self.passed
    }

    #[inline(always)]
    fn len_limit(&self, flags: OpFlags) -> usize {
        if flags.contains(OpFlags::INJECT) { self.max_inject_len } else { self.max_len }
    }

    pub(super) fn lacks_capability(missing: Caps) -> Fault {
        let fault = Fault::flags(ErrorKind::Unsupported, "capability", missing, "is missing from the endpoint");
        fault.remedy(format!("add {missing} to the caps in the hints"))
    }

    /// Lists what is wrong with a call that is not allowed.
    pub(super) fn faults(&self, buffers: &Buffers<'_>, flags: OpFlags) -> Faults {
        let mut faults = Faults::new();
        if let Some(remedy) = self.elsewhere {
            faults.add(Fault::new(ErrorKind::Unsupported, "this object does not take such a transfer").remedy(remedy));
            return faults;
        }
        if !self.missing.is_empty() {
            faults.add(Self::lacks_capability(self.missing));
            return faults;
        }
        faults.add(Fault::stray_flags("flag", flags - self.flags, self.passed));
        faults.add(Fault::above_limit(
            ErrorKind::Invalid,
            "iov_count",
            buffers.segments().len(),
            self.segments_below - 1,
        ));
        let too_long = Fault::above_limit(ErrorKind::MessageSize, "len", buffers.len(), self.len_limit(flags));
        faults.add(too_long.map(|fault| match flags.contains(OpFlags::INJECT) {
            true => fault.remedy("do not inject what is larger than tx_attr.inject_size"),
            false => fault,
        }));
        for segment in buffers.segments().iter().filter(|segment| segment.base.is_null() && segment.len > 0) {
            faults.add(Fault::value(ErrorKind::Invalid, "buf", "NULL", format!("cannot hold {} bytes", segment.len)));
        }
        faults
    }
}

/// The rules of an enabled endpoint.
pub(super) struct Rules {
    by_kind: [Rule; Kind::COUNT],
    pub(super) max_spans: usize,
}

impl Index<Kind> for Rules {
    type Output = Rule;

    #[inline(always)]
    fn index(&self, kind: Kind) -> &Rule {
        &self.by_kind[kind as usize]
    }
}

impl Rules {
    pub(super) fn new(endpoint: &Endpoint, bindings: &Bindings, setup: &Setup) -> Self {
        let Setup { sizes, habits, is_service, .. } = setup;
        let info = endpoint.info();
        let (excluded, elsewhere) = match bindings.shared_receive {
            Some(_) => (Caps::RECV, "post it to the shared receive context"),
            None => endpoint.role().excludes(),
        };
        let caps = (info.caps.with_implied_directions() | habits.caps) - excluded;
        // A shared context's receives are reported as its endpoints are bound.
        let may_get_queue = endpoint.role() != Role::SharedReceive;
        let given = |condition: bool, flags: OpFlags| if condition { flags } else { OpFlags::empty() };
        let rule =
            |needs: Caps, flags: OpFlags, queue: &Option<QueueBinding>, segments: usize, limits: [usize; 2]| Rule {
                flags,
                passed: flags,
                forced: given(queue.as_ref().map_or(may_get_queue, |queue| !queue.selective), OpFlags::COMPLETION),
                segments_below: if caps.contains(needs) { segments.max(1).saturating_add(1) } else { 0 },
                max_len: limits[0].min(isize::MAX as usize),
                max_inject_len: limits[1],
                one_segment_below: limits
                    .map(|it| if caps.contains(needs) { it.min(isize::MAX as usize) + 1 } else { 0 }),
                small_inject_below: [OpFlags::INJECT, OpFlags::INJECT | OpFlags::REMOTE_CQ_DATA].map(|it| {
                    if caps.contains(needs) && flags.contains(it) { limits[1].min(InjectShape::MAX_LEN) + 1 } else { 0 }
                }),
                missing: needs - caps,
                elsewhere: needs.intersects(excluded).then_some(elsewhere),
            };

        let outbound = OpFlags::TRANSMIT_DEFAULTS
            | OpFlags::MORE
            | given(caps.contains(Caps::FENCE), OpFlags::FENCE)
            | given(info.domain.cq_data_size > 0, OpFlags::REMOTE_CQ_DATA);
        let transmit = |needs, flags, limits: [Opt; 2]| {
            rule(needs, flags, &bindings.transmit, info.tx.iov_limit, limits.map(|limit| sizes.get(limit).unwrap_or(0)))
        };
        let send = outbound | OpFlags::MATCH_COMPLETE;
        let rma = [Opt::MAX_RMA_SIZE, Opt::INJECT_RMA_SIZE];
        let atomic = [Opt::MAX_ATOMIC_SIZE, Opt::INJECT_ATOMIC_SIZE];

        let inbound = OpFlags::COMPLETION | OpFlags::MORE | given(*is_service, OpFlags::TENTATIVE);
        let probing = OpFlags::PEEK | OpFlags::CLAIM | OpFlags::DISCARD;
        let multi = |cap| given(caps.contains(cap), OpFlags::MULTI_RECV);
        let receive = |kind, flags| {
            rule(kind | Caps::RECV, inbound | flags, &bindings.receive, info.rx.iov_limit, [usize::MAX; 2])
        };

        let mut by_kind = [
            transmit(Caps::MSG | Caps::SEND, send, [Opt::MAX_MSG_SIZE, Opt::INJECT_MSG_SIZE]),
            transmit(Caps::TAGGED | Caps::SEND, send, [Opt::MAX_TAGGED_SIZE, Opt::INJECT_TAGGED_SIZE]),
            receive(Caps::MSG, multi(Caps::MULTI_RECV)),
            receive(Caps::TAGGED, probing | multi(Caps::TAGGED_MULTI_RECV)),
            // A read has no source to inject, but the flag may be among the endpoint's defaults.
            transmit(Caps::RMA | Caps::READ, outbound - OpFlags::REMOTE_CQ_DATA, [Opt::MAX_RMA_SIZE; 2]),
            transmit(Caps::RMA | Caps::WRITE, outbound, rma),
            transmit(Caps::ATOMIC | Caps::WRITE, outbound, atomic),
            transmit(Caps::ATOMIC | Caps::READ, outbound, atomic),
        ];
        for (rule, ignored) in by_kind.iter_mut().zip(habits.ignored) {
            rule.flags |= ignored;
        }
        Self { by_kind, max_spans: info.tx.rma_iov_limit.max(1) }
    }
}

//! What each kind of transfer may ask for, worked out once so that a valid call pays one test.

use super::Endpoint;
use super::options::Sizes;
use crate::provider::{Bindings, QueueBinding};
use crate::{Buffers, Caps, EndpointOption as Opt, Error, ErrorKind, Fault, Faults, OpFlags};

/// The rule of one kind of transfer.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    flags: OpFlags,
    /// [`OpFlags::COMPLETION`], unless the application chooses which operations report success.
    pub(super) forced: OpFlags,
    /// One more than the most segments; zero shuts out every call.
    segments_below: usize,
    max_len: usize,
    max_inject_len: usize,
    /// The capabilities that the endpoint would need, and lacks.
    missing: Caps,
    /// Where to post such a transfer, if the object is the wrong one for it.
    elsewhere: Option<&'static str>,
}

impl Rule {
    #[inline(always)]
    pub(super) fn allows(&self, buffers: &Buffers<'_>, flags: OpFlags) -> bool {
        let segments = buffers.segments();
        self.flags.contains(flags)
            & (segments.len() < self.segments_below)
            & (buffers.len() <= self.len_limit(flags))
            & segments.iter().all(|segment| !segment.base.is_null() | (segment.len == 0))
    }

    #[inline(always)]
    fn len_limit(&self, flags: OpFlags) -> usize {
        if flags.contains(OpFlags::INJECT) { self.max_inject_len } else { self.max_len }
    }

    /// Lists what is wrong with a call that is not allowed.
    pub(super) fn faults(&self, buffers: &Buffers<'_>, flags: OpFlags) -> Faults {
        let mut faults = Faults::new();
        if let Some(remedy) = self.elsewhere {
            faults.add(Fault::new(ErrorKind::Unsupported, "this object does not take such a transfer").remedy(remedy));
            return faults;
        }
        if !self.missing.is_empty() {
            let fault =
                Fault::flags(ErrorKind::Unsupported, "capability", self.missing, "is missing from the endpoint");
            faults.add(fault.remedy(format!("add {} to the caps in the hints", self.missing)));
            return faults;
        }
        faults.add(Fault::stray_flags("flag", flags, self.flags));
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

    #[cold]
    pub(super) fn refusal(&self, buffers: &Buffers<'_>, flags: OpFlags) -> Error {
        self.faults(buffers, flags).into_result().err().unwrap_or(ErrorKind::Invalid.into())
    }
}

/// The rules of an enabled endpoint. The pairs are indexed by whether the message is tagged.
pub(super) struct Rules {
    pub(super) send: [Rule; 2],
    pub(super) receive: [Rule; 2],
    pub(super) read: Rule,
    pub(super) write: Rule,
    pub(super) update: Rule,
    pub(super) fetch: Rule,
    pub(super) max_spans: usize,
}

impl Rules {
    pub(super) fn new(endpoint: &Endpoint, bindings: &Bindings, sizes: &Sizes) -> Self {
        let info = endpoint.info();
        let (excluded, elsewhere) = match bindings.shared_receive {
            Some(_) => (Caps::RECV, "post it to the shared receive context"),
            None => endpoint.role().excludes(),
        };
        let caps = info.caps.with_implied_directions() - excluded;
        let given = |condition: bool, flags: OpFlags| if condition { flags } else { OpFlags::empty() };
        let rule = |needs: Caps, flags, queue: &Option<QueueBinding>, segments: usize, limits: [usize; 2]| Rule {
            flags,
            forced: given(queue.as_ref().is_some_and(|queue| !queue.selective), OpFlags::COMPLETION),
            segments_below: if caps.contains(needs) { segments.max(1).saturating_add(1) } else { 0 },
            max_len: limits[0].min(isize::MAX as usize),
            max_inject_len: limits[1],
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

        // MPIs pass their transmit flags to receives, where they mean nothing.
        let inbound = OpFlags::COMPLETION | OpFlags::MORE | OpFlags::REMOTE_CQ_DATA | OpFlags::LEVELS;
        let probing = OpFlags::PEEK | OpFlags::CLAIM | OpFlags::DISCARD;
        let multi = |cap| given(caps.contains(cap), OpFlags::MULTI_RECV);
        let receive = |kind, flags| {
            rule(kind | Caps::RECV, inbound | flags, &bindings.receive, info.rx.iov_limit, [usize::MAX; 2])
        };

        Self {
            send: [
                transmit(Caps::MSG | Caps::SEND, send, [Opt::MAX_MSG_SIZE, Opt::INJECT_MSG_SIZE]),
                transmit(Caps::TAGGED | Caps::SEND, send, [Opt::MAX_TAGGED_SIZE, Opt::INJECT_TAGGED_SIZE]),
            ],
            receive: [
                receive(Caps::MSG, multi(Caps::MULTI_RECV)),
                receive(Caps::TAGGED, probing | multi(Caps::TAGGED_MULTI_RECV)),
            ],
            // A read has no source to inject, but the flag may be among the endpoint's defaults.
            read: transmit(Caps::RMA | Caps::READ, outbound - OpFlags::REMOTE_CQ_DATA, [Opt::MAX_RMA_SIZE; 2]),
            write: transmit(Caps::RMA | Caps::WRITE, outbound, rma),
            update: transmit(Caps::ATOMIC | Caps::WRITE, outbound, atomic),
            fetch: transmit(Caps::ATOMIC | Caps::READ, outbound, atomic),
            max_spans: info.tx.rma_iov_limit.max(1),
        }
    }
}

//! Messages, reads and writes: how each is asked for, and how it reaches the provider.

use fabric_core::{
    self as raw, Addr, Buffers, Context, Descriptor, IoVec, Message, OpFlags, Result, Rma, Threshold, Transfer,
};

use crate::{Buffer, Endpoint, Peer, RemoteKey, Request};

/// The kinds of [`Request`]. Each has its own modifiers.
pub mod kind {
    pub use crate::atomic::Atomic;
    use crate::{Peer, RemoteKey};

    /// A kind of request. Only this crate has any.
    pub trait Kind: super::Post + Copy + Unpin {}

    /// A kind of request that goes to a peer.
    pub trait Outbound: Kind {}

    /// From [`Endpoint::send`](crate::Endpoint::send).
    #[derive(Clone, Copy, Debug)]
    pub struct Send {
        pub(super) peer: Peer,
        pub(super) tag: Option<u64>,
    }

    /// From [`Endpoint::receive`](crate::Endpoint::receive).
    #[derive(Clone, Copy, Debug)]
    pub struct Receive {
        pub(super) peer: Option<Peer>,
        pub(super) tag: Option<u64>,
        pub(super) ignore: u64,
    }

    /// From [`Endpoint::read`](crate::Endpoint::read) and [`Endpoint::write`](crate::Endpoint::write).
    #[derive(Clone, Copy, Debug)]
    pub struct Rma {
        pub(super) peer: Peer,
        pub(super) remote: RemoteKey,
        pub(super) writes: bool,
    }

    impl Kind for Send {}
    impl Kind for Receive {}
    impl Kind for Rma {}
    impl Kind for Atomic {}
    impl Outbound for Send {}
    impl Outbound for Rma {}
    impl Outbound for Atomic {}
}

/// What every kind of request has when it is posted.
pub struct Parts<'a> {
    pub(crate) memory: IoVec,
    pub(crate) descriptor: Descriptor,
    pub(crate) context: Context,
    pub(crate) flags: OpFlags,
    pub(crate) data: u64,
    pub(crate) trigger: Option<Threshold<'a>>,
}

/// Starts a transfer on `raw`, now or at its `trigger`.
///
/// # Safety
///
/// As for [`Post::post`].
#[inline(always)]
pub(crate) unsafe fn start(raw: &raw::Endpoint, transfer: Transfer<'_>, trigger: Option<Threshold<'_>>) -> Result<()> {
    // SAFETY: the caller's promise is the one that is needed.
    unsafe {
        match (transfer, trigger) {
            (_, Some(threshold)) => raw.trigger(transfer, threshold),
            (Transfer::Send(message), None) => raw.send(message),
            (Transfer::Receive(receive), None) => raw.receive(receive),
            (Transfer::Read(rma), None) => raw.read(rma),
            (Transfer::Write(rma), None) => raw.write(rma),
            (Transfer::Atomic(atomic), None) => raw.atomic(atomic),
        }
    }
}

/// The part of [`kind::Kind`] that other crates cannot name.
pub trait Post {
    const RECEIVES: bool = false;

    /// The memory to use.
    #[inline(always)]
    fn memory(&self, buffer: &Buffer) -> IoVec {
        buffer.used()
    }

    /// # Safety
    ///
    /// The memory is the operation's until it completes or the endpoint closes.
    unsafe fn post(&self, endpoint: &Endpoint, parts: Parts<'_>) -> Result<()>;
}

impl Endpoint {
    /// Sends the bytes of `buffer` as one message.
    #[inline]
    pub fn send(&self, peer: Peer, buffer: Buffer) -> Request<'_, kind::Send> {
        Request::new(self, buffer, kind::Send { peer, tag: None })
    }

    /// Receives one untagged message, or with [`tag`](Request::tag) a tagged one, into the whole
    /// capacity of `buffer`. A longer message fails with [`ErrorKind::Truncated`](crate::ErrorKind).
    #[inline]
    pub fn receive(&self, buffer: Buffer) -> Request<'_, kind::Receive> {
        Request::new(self, buffer, kind::Receive { peer: None, tag: None, ignore: 0 })
    }

    /// Fills `buffer`, up to its length, from the start of `remote`.
    #[inline]
    pub fn read(&self, peer: Peer, remote: RemoteKey, buffer: Buffer) -> Request<'_, kind::Rma> {
        Request::new(self, buffer, kind::Rma { peer, remote, writes: false })
    }

    /// Writes the bytes of `buffer` to the start of `remote`.
    #[inline]
    pub fn write(&self, peer: Peer, remote: RemoteKey, buffer: Buffer) -> Request<'_, kind::Rma> {
        Request::new(self, buffer, kind::Rma { peer, remote, writes: true })
    }

    /// Sends a copy of a few bytes, tagged or not, with no buffer and no completion. The limit is
    /// `info().tx.inject_size`.
    ///
    /// [`ErrorKind::Again`](crate::ErrorKind) means that there is no room yet: poll, and call again.
    /// A later failure is an [`Event::Failed`](crate::Event::Failed).
    #[inline]
    pub fn inject(&self, peer: Peer, tag: impl Into<Option<u64>>, bytes: &[u8]) -> Result<()> {
        let (peer, segments) = (self.shared.addr_of(peer)?, &[IoVec::from(bytes)]);
        let (context, flags) = Default::default();
        // SAFETY: the bytes are borrowed for the call.
        unsafe {
            self.raw.inject(Message { buffers: Buffers::new(segments), peer, tag: tag.into(), data: 0, context, flags })
        }
    }
}

impl Request<'_, kind::Send> {
    /// Makes it a tagged message, which only a receive with a matching tag takes.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.kind.tag = Some(tag);
        self
    }

    /// Completes only once a receive has taken the message.
    #[inline]
    pub fn matched(mut self) -> Self {
        self.flags |= OpFlags::MATCH_COMPLETE;
        self
    }
}

impl Request<'_, kind::Receive> {
    /// Takes only a tagged message, with this tag.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.kind.tag = Some(tag);
        self
    }

    /// Takes only a tagged message, and does not compare these bits of its tag.
    #[inline]
    pub fn ignore(mut self, bits: u64) -> Self {
        (self.kind.tag, self.kind.ignore) = (self.kind.tag.or(Some(0)), bits);
        self
    }

    /// Takes only a message from this peer. The hints must have asked for
    /// [`senders`](crate::Hints::senders).
    #[inline]
    pub fn from(mut self, peer: Peer) -> Self {
        self.kind.peer = Some(peer);
        self
    }

    /// Only looks for a tagged message that has arrived: [`Done::len`](crate::Done::len) tells its
    /// length, and [`ErrorKind::NoMessage`](crate::ErrorKind) that there is none.
    #[inline]
    pub fn peek(mut self) -> Self {
        self.flags |= OpFlags::PEEK;
        self
    }
}

impl Post for kind::Send {
    #[inline(always)]
    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, context, flags, data, trigger }: Parts<'_>,
    ) -> Result<()> {
        let (buffers, peer) = (
            Buffers::registered(std::slice::from_ref(&memory), std::slice::from_ref(&descriptor)),
            endpoint.shared.addr_of(self.peer)?,
        );
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            start(
                &endpoint.raw,
                Transfer::Send(Message { buffers, peer, tag: self.tag, data, context, flags }),
                trigger,
            )
        }
    }
}

impl Post for kind::Receive {
    const RECEIVES: bool = true;

    #[inline(always)]
    fn memory(&self, buffer: &Buffer) -> IoVec {
        buffer.whole()
    }

    #[inline(always)]
    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, context, flags, trigger, .. }: Parts<'_>,
    ) -> Result<()> {
        let buffers = Buffers::registered(std::slice::from_ref(&memory), std::slice::from_ref(&descriptor));
        let peer = self.peer.map_or(Ok(Addr::UNSPEC), |peer| directed(endpoint, peer))?;
        let receive = raw::Receive { buffers, peer, tag: self.tag, ignore: self.ignore, context, flags };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { start(&endpoint.receiver, Transfer::Receive(receive), trigger) }
    }
}

/// libfabric would silently take anyone's message on an endpoint that cannot tell senders apart.
fn directed(endpoint: &Endpoint, peer: Peer) -> Result<Addr> {
    use fabric_core::{Caps, ErrorKind, Fault};
    if !endpoint.raw.info().caps.contains(Caps::DIRECTED_RECV) {
        let fault =
            Fault::flags(ErrorKind::Unsupported, "capability", Caps::DIRECTED_RECV, "is missing from the endpoint");
        return Err(fault.remedy("ask for senders() in the hints").into());
    }
    endpoint.shared.addr_of(peer)
}

impl Post for kind::Rma {
    #[inline(always)]
    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, context, flags, data, trigger }: Parts<'_>,
    ) -> Result<()> {
        let buffers = Buffers::registered(std::slice::from_ref(&memory), std::slice::from_ref(&descriptor));
        let rma = Rma {
            buffers,
            peer: endpoint.shared.addr_of(self.peer)?,
            remote: &[self.remote.span(memory.len)?],
            data,
            context,
            flags,
        };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { start(&endpoint.raw, if self.writes { Transfer::Write(rma) } else { Transfer::Read(rma) }, trigger) }
    }
}

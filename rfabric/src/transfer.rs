//! Messages, reads and writes: how each is asked for, and how it reaches the provider.

use std::time::Duration;

use fabric_core::{
    self as raw, Addr, Buffers, Caps, Context, Descriptor, Error, ErrorKind, Fault, IoVec, Message, OpFlags, Result,
    Rma, Threshold, Transfer,
};

use crate::wording::{Called, timed_out};
use crate::{Buffer, Endpoint, Peer, RemoteKey, Request, View};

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
    pub(crate) peer: Addr,
    pub(crate) context: Context,
    pub(crate) flags: OpFlags,
    pub(crate) data: u64,
    pub(crate) trigger: Option<Threshold<'a>>,
}

/// What a request is, whatever its kind.
#[derive(Clone, Copy)]
pub struct Summary {
    pub(crate) method: &'static str,
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: Option<u64>,
    pub(crate) receives: bool,
    /// Whether it writes to its memory.
    pub(crate) fills: bool,
}

impl Summary {
    #[inline(always)]
    pub(crate) fn outbound(method: &'static str, peer: Peer, fills: bool) -> Self {
        Self { method, peer: Some(peer), tag: None, receives: false, fills }
    }

    /// Its peer and its tag, for an error.
    pub(crate) fn object(&self, endpoint: &Endpoint) -> String {
        let direction = if self.fills { "from" } else { "to" };
        let peer = self.peer.map_or("any peer".to_owned(), |peer| endpoint.describe(peer).to_string());
        format!("{direction} {peer}{}", self.tag.map(|tag| format!(", tag {tag}")).unwrap_or_default())
    }

    #[cold]
    pub(crate) fn timed_out(&self, endpoint: &Endpoint, timeout: Duration) -> Error {
        timed_out(self.method, self.object(endpoint), timeout)
    }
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
    fn summary(&self) -> Summary;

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

    /// As [`send`](Self::send), from memory that the program goes on sharing.
    pub fn send_from<'a>(&'a self, peer: Peer, source: &'a View) -> Request<'a, kind::Send> {
        Request::on_view(self, source, kind::Send { peer, tag: None })
    }

    /// As [`receive`](Self::receive), into a part of a region. [`Done::len`](crate::Done::len) tells how much came.
    pub fn receive_into<'a>(&'a self, target: &'a View) -> Request<'a, kind::Receive> {
        Request::on_view(self, target, kind::Receive { peer: None, tag: None, ignore: 0 })
    }

    /// As [`read`](Self::read), into a part of a region.
    pub fn read_into<'a>(&'a self, peer: Peer, remote: RemoteKey, target: &'a View) -> Request<'a, kind::Rma> {
        Request::on_view(self, target, kind::Rma { peer, remote, writes: false })
    }

    /// As [`write`](Self::write), from memory that the program goes on sharing.
    pub fn write_from<'a>(&'a self, peer: Peer, remote: RemoteKey, source: &'a View) -> Request<'a, kind::Rma> {
        Request::on_view(self, source, kind::Rma { peer, remote, writes: true })
    }

    /// Sends a copy of a few bytes, tagged or not, with no buffer and no completion. The limit is
    /// `info().tx.inject_size`.
    ///
    /// [`ErrorKind::Again`](crate::ErrorKind) means that there is no room yet: poll, and call again.
    /// A later failure is an [`Event::Failed`](crate::Event::Failed).
    #[inline]
    pub fn inject(&self, peer: Peer, tag: impl Into<Option<u64>>, bytes: &[u8]) -> Result<()> {
        let table = self.0.shared.peers.lock();
        let peer = table.addr_of(peer, self.0.member).called("inject")?;
        // SAFETY: the bytes are borrowed for the call.
        unsafe { self.0.raw.inject_one(IoVec::from(bytes), peer, tag.into(), None) }.called("inject")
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
    fn summary(&self) -> Summary {
        Summary { tag: self.tag, ..Summary::outbound("send", self.peer, false) }
    }

    #[inline(always)]
    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, peer, context, flags, data, trigger }: Parts<'_>,
    ) -> Result<()> {
        let buffers = Buffers::registered(std::slice::from_ref(&memory), std::slice::from_ref(&descriptor));
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            start(
                &endpoint.0.raw,
                Transfer::Send(Message { buffers, peer, tag: self.tag, data, context, flags }),
                trigger,
            )
        }
    }
}

impl Post for kind::Receive {
    #[inline(always)]
    fn summary(&self) -> Summary {
        Summary { method: "receive", peer: self.peer, tag: self.tag, receives: true, fills: true }
    }

    #[inline(always)]
    fn memory(&self, buffer: &Buffer) -> IoVec {
        buffer.whole()
    }

    #[inline(always)]
    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, peer, context, flags, trigger, .. }: Parts<'_>,
    ) -> Result<()> {
        let buffers = Buffers::registered(std::slice::from_ref(&memory), std::slice::from_ref(&descriptor));
        if self.peer.is_some() {
            check_directed(endpoint)?;
        }
        let receive = raw::Receive { buffers, peer, tag: self.tag, ignore: self.ignore, context, flags };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { start(&endpoint.0.receiver, Transfer::Receive(receive), trigger) }
    }
}

/// libfabric would silently take anyone's message on an endpoint that cannot tell senders apart.
fn check_directed(endpoint: &Endpoint) -> Result<()> {
    if !endpoint.info().caps.contains(Caps::DIRECTED_RECV) {
        let fault =
            Fault::flags(ErrorKind::Unsupported, "capability", Caps::DIRECTED_RECV, "is missing from the endpoint");
        return Err(fault.into());
    }
    Ok(())
}

impl Post for kind::Rma {
    #[inline(always)]
    fn summary(&self) -> Summary {
        Summary::outbound(if self.writes { "write" } else { "read" }, self.peer, !self.writes)
    }

    #[inline(always)]
    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, peer, context, flags, data, trigger }: Parts<'_>,
    ) -> Result<()> {
        let buffers = Buffers::registered(std::slice::from_ref(&memory), std::slice::from_ref(&descriptor));
        let rma = Rma { buffers, peer, remote: &[self.remote.span(memory.len)?], data, context, flags };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { start(&endpoint.0.raw, if self.writes { Transfer::Write(rma) } else { Transfer::Read(rma) }, trigger) }
    }
}

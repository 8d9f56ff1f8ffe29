//! The narrow seam between the engine and a way of moving bytes.
//!
//! A *carrier* opens connections and moves frames over them, in order, until they end. It knows
//! nothing of peers. The engine finds out who is at the other end, checks keys, settles crossed
//! calls, calls again, repeats what was lost, and decides when a peer has gone.

mod dispatcher;
mod frame;
mod remote_memory;
mod sink;

use fabric_core::sync::Unshared;
use fabric_core::{Address, ErrorKind, Fault, Result};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::progress::Timer;
pub(crate) use dispatcher::Mail;
#[doc(hidden)]
pub use dispatcher::{Dispatcher, MAX_WORKERS};
pub use frame::{
    INLINE_HEADER_LEN, INLINE_PAYLOAD_LEN, Inline, MAX_EAGER_LEN, MAX_HEADER_LEN, MAX_SEGMENTS, Payload,
    SMALL_PAYLOAD_LEN,
};
pub use remote_memory::{
    DeviceAccess, DeviceAtomic, DeviceHandle, DeviceOutcome, DeviceRegion, DeviceTransfer, MAX_RKEY_LEN,
    MappableRegion, RemoteMemory, Rkey,
};
pub use sink::{Cause, End, Salvage, Sink, SocketPair};

/// A carrier's number for a connection. The numbers are small and dense, so that they can index a
/// table, and one is used again only after [`Carrier::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub u32);

impl ConnectionId {
    /// The number as an index.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The engine's name for a lent payload, an exposure, a pull or an access. Those of different
/// connections, and of different kinds, may be equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

impl Token {
    /// That of a loan whose lender has had its memory back.
    pub(crate) const UNCLAIMED: Self = Self(u64::MAX);
}

/// A frame was refused, with no effect. The engine tries again after a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// What a carrier's connections are like. It does not change once the carrier is enabled.
#[derive(Clone, Copy, Debug)]
pub struct Properties {
    /// What statistics call it, such as "tcp".
    pub name: &'static str,
    /// Payloads up to this size are sent, and larger ones lent. At least [`SMALL_PAYLOAD_LEN`].
    pub copy_max: usize,
    /// Messages up to this size go without waiting for a matching receive. At least
    /// [`SMALL_PAYLOAD_LEN`] and at most [`MAX_EAGER_LEN`].
    pub eager_max: usize,
    /// Whether [`Carrier::close`] gives back the frames that the peer may lack. If not, the engine
    /// keeps a copy of each frame until the peer has acknowledged it.
    pub retains: bool,
    /// Whether a frame that was sent may still be in this host's device. The engine then lends every
    /// frame whose completion it reports, however small.
    pub needs_confirmation: bool,
    /// Whether it has [`RemoteMemory::access`].
    pub has_accesses: bool,
    /// Whether a frame to a process that has ended makes its host drop what it has not sent yet, as with TCP.
    /// The engine then gives credit only to a sender that has stopped to ask for it.
    pub resets_on_input: bool,
    /// Whether nobody on a network can read or change its frames: they are [encrypted](crate::Encrypted), or stay
    /// on this host.
    pub is_confidential: bool,
    /// Whether a forked child can go on with it, as a daemon does: it has no thread and no device, and each of
    /// its sockets is [`Unshared`](fabric_core::sync::Unshared).
    #[doc(hidden)]
    pub survives_fork: bool,
}

impl Properties {
    /// Those of a carrier that copies every frame, and leaves the rest to the engine.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            copy_max: usize::MAX,
            eager_max: MAX_EAGER_LEN,
            retains: false,
            needs_confirmation: false,
            has_accesses: false,
            resets_on_input: false,
            is_confidential: false,
            survives_fork: false,
        }
    }
}

/// What becomes of those who call a carrier's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    /// They are accepted. A carrier starts so.
    Accept,
    /// They are refused, and the address is free for others to take.
    Refuse,
    /// The endpoint is being suspended. They are kept waiting, told [`Cause::Suspended`], or else refused.
    Defer,
}

/// What a carrier or a network holds that a checkpointer would refuse.
#[derive(Debug, Default)]
pub struct Blockers(pub Vec<String>);

impl Blockers {
    /// Notes `count` things of one kind, if there are any. `what` is in the singular, as in "TCP connection".
    pub fn holds(&mut self, count: usize, what: &str) {
        if count > 0 {
            self.0.push(format!("{count} {what}{}", if count == 1 { "" } else { "s" }));
        }
    }
}

/// Moves the frames of one endpoint. No method blocks.
///
/// A connection carries frames both ways. Whatever the engine must hear of while the application
/// makes no call, which is a caller and the end of a connection, goes to a [`Watcher`](crate::Watcher).
///
/// # Safety
///
/// It only reads the payloads that it is given, and only for as long as each method says. It
/// writes only where a [`Sink`], a pull or an access tells it to. Once a connection is closed, or the
/// carrier dropped, it touches none of that connection's memory.
pub unsafe trait Carrier: Send + 'static {
    /// The name that peers reach it by.
    fn address(&self) -> Address;

    /// What its connections are like.
    fn properties(&self) -> Properties;

    /// Gets what transfers need, during `fi_enable`. It is called again after any step of that fails.
    fn enable(&mut self) -> Result<()> {
        Ok(())
    }

    /// Starts a connection to a canonical address, and later reports [`Sink::opened`] or
    /// [`Sink::ended`]. `from` is a name that [`reserve`](Self::reserve) gave, on this or another route.
    ///
    /// The engine offers frames at once. A carrier that can take them before the connection has opened
    /// should, because a process's first messages then outlast it.
    fn dial(&mut self, to: &Address, from: Option<&Address>) -> Result<ConnectionId, Box<End>>;

    /// Copies a frame of at most [`Properties::copy_max`] bytes out of this process. Only the frames of
    /// a long burst may be held back, until the next flush or poll or a [`Timer`]'s.
    /// A connection that has ended, or is known to be about to, refuses.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    unsafe fn send(&mut self, connection: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full>;

    /// As [`send`](Self::send), for a frame that nobody counts as sent before its answer has come. It may be
    /// held back in a short burst too.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    unsafe fn send_lazily(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
    ) -> Result<(), Full> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.send(connection, header, payload) }
    }

    /// As [`send`](Self::send), for a carrier that [retains](Properties::retains) and whose cost is mostly a few
    /// stores. `false` declines with no effect, for any reason, and `send` is called instead.
    fn send_inline(&mut self, _connection: ConnectionId, _frame: Inline<'_>) -> bool {
        false
    }

    /// Whether it has [`post_inline`](Self::post_inline).
    fn posts_inline(&self) -> bool {
        false
    }

    /// As [`send_inline`](Self::send_inline), for a carrier that does not retain. The frame has a header of
    /// [`INLINE_HEADER_LEN`] bytes and then its payload. With a `token` it stands for [`lend`](Self::lend), but takes
    /// the payload during the call.
    fn post_inline(&mut self, _connection: ConnectionId, _frame: &[u8], _token: Option<Token>) -> bool {
        false
    }

    /// Sends a frame from the caller's memory, and reports [`Sink::released`] once all of it has left
    /// this process. The header is copied. The engine also lends a payload of more than
    /// [`SMALL_PAYLOAD_LEN`] bytes that `send` has refused.
    ///
    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the connection is closed.
    unsafe fn lend(
        &mut self,
        _connection: ConnectionId,
        _header: &[u8],
        _payload: Payload<'_>,
        _token: Token,
    ) -> Result<(), Full> {
        Err(Full)
    }

    /// As [`lend`](Self::lend), for a frame of any size that the peer answers at once. Its lender waits for that anyway,
    /// so the loan may last until then, and the frame may be held back. After a refusal it is sent or lent as any other.
    ///
    /// # Safety
    ///
    /// As for `lend`.
    unsafe fn lend_lazily(
        &mut self,
        _connection: ConnectionId,
        _header: &[u8],
        _payload: Payload<'_>,
        _token: Token,
    ) -> Result<(), Full> {
        Err(Full)
    }

    /// Goes on with a lent payload from `copy`, which has the same bytes and lasts as long as the loan
    /// would have. It is still released. This is rare: its region was closed under a peer's read.
    fn reclaim(&mut self, _connection: ConnectionId, _token: Token, _copy: Payload<'_>) {}

    /// Does a bounded amount of work in both directions, and tells `sink` what happened.
    fn poll(&mut self, sink: &mut impl Sink)
    where
        Self: Sized;

    /// Has the next poll leave nothing out: it takes the callers that wait, looks at every connection,
    /// and reads to its end one that has ended. If that takes more polls, it wakes its watcher again.
    fn rouse(&mut self) {}

    /// Pushes out what was held back, and delivers nothing. The engine calls it after it has replied to
    /// what a poll delivered, on every read of a queue that does not poll, and when a timer expires; so
    /// it must be nearly free when there is nothing to do.
    fn flush(&mut self) {}

    /// How much of what was sent, or lent and released, would not reach the peer if this process ended
    /// now. Any unit will do: closing waits while it changes, until it is 0.
    fn undelivered(&mut self, _connection: ConnectionId) -> usize {
        0
    }

    /// The peer can be reached on another rail. So the connection should end as [unreachable](Cause::Unreachable) soon
    /// after the peer's host has left something unanswered for this long.
    fn set_patience(&mut self, _connection: ConnectionId, _patience: Duration) {}

    /// The next frame is the connection's last, and is offered only once. Flow control should let it pass.
    fn expect_goodbye(&mut self, _connection: ConnectionId) {}

    /// Takes no more from the peer, in a way that the peer's carrier can tell. Polls deliver all that the
    /// peer may count as delivered, and then report [`Sink::ended`], with no help from the peer.
    fn shutdown(&mut self, connection: ConnectionId);

    /// Ends a connection, whether or not it has been reported as ended, and frees its number. What was
    /// delivered stays with the peer. Its loans, exposures, pulls and accesses are dropped with no report.
    /// A carrier that [retains](Properties::retains) tells `salvage` of the frames that the peer may lack.
    fn close(&mut self, connection: ConnectionId, salvage: &mut dyn Salvage);

    /// A descriptor, the same one until the carrier is suspended, for [`arm`](Self::arm).
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Prepares for a sleep: until the next poll, the descriptor becomes readable as soon as a poll
    /// has work, room for a refused frame included, and otherwise stays quiet. Returns `false` if
    /// a poll has work already.
    fn arm(&mut self) -> bool;

    /// Says what becomes of callers from now on. Before [`Calls::Defer`] takes effect, those that may
    /// count their frames as delivered are accepted, and the next poll reports them.
    fn admit(&mut self, _calls: Calls) -> Result<()> {
        Ok(())
    }

    /// Gives a connected endpoint that is going to call a name of its own, at `source` if there is one.
    /// Nobody can call that name. `None` says that the endpoint needs a carrier to itself for that.
    fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        Ok(source.is_none().then(|| self.address()))
    }

    /// Lets go of what still stands behind a reserved name. Calls may still be made from it.
    fn unreserve(&mut self, _name: &Address) {}

    /// Refuses a suspension, before anything is done for it.
    fn check_suspension(&self) -> Result<()> {
        Err(cannot_be_suspended().into())
    }

    /// Gives up whatever a checkpointer cannot save. Calls are deferred and every connection is closed.
    /// Until [`resume`](Self::resume) has succeeded, the only other calls are `address`, `properties`,
    /// `unreserve`, `describe` and the drop.
    fn suspend(&mut self) -> Result<()> {
        Ok(())
    }

    /// Carries on at the same address; [`admit`](Self::admit) follows. After a failure it is called again.
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    /// Says what it holds that a checkpointer would refuse.
    fn describe(&self, _blockers: &mut Blockers) {}

    /// Whether several workers can share its address, so that it has the next four methods.
    #[doc(hidden)]
    fn branches(&self) -> bool {
        false
    }

    /// From now on it passes on the callers that are for other workers.
    #[doc(hidden)]
    fn dispatch_with(&mut self, _dispatcher: Dispatcher) {}

    /// A carrier for another worker, with the same address. It only gets the callers that it adopts.
    #[doc(hidden)]
    fn branch(&self, _timer: Timer) -> Result<Option<Self>>
    where
        Self: Sized,
    {
        Ok(None)
    }

    /// Takes a caller that the first worker's carrier has accepted. The next poll reports it.
    #[doc(hidden)]
    fn adopt(&mut self, _socket: Unshared) {}

    /// As [`dial`](Self::dial), for one of the workers at the address.
    #[doc(hidden)]
    fn dial_worker(&mut self, to: &Address, from: Option<&Address>, _worker: u8) -> Result<ConnectionId, Box<End>> {
        self.dial(to, from)
    }

    /// Its way into its peers' memory, if it has one.
    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        None
    }
}

pub(crate) fn cannot_be_suspended() -> Fault {
    Fault::new(ErrorKind::Unsupported, "the provider cannot be suspended").remedy("close its endpoints first")
}

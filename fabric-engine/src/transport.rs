//! The narrow seam between the engine and a way of moving bytes.
//!
//! A transport carries *frames*, each a short header and a payload that it does not interpret. To
//! each peer it delivers them exactly once and in the order in which it accepted them, or reports
//! that the peer has failed. Everything else is the engine's.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use fabric_core::sync::Deadline;
use fabric_core::{Address, Descriptor, ErrorKind, Fault, Info, IoVec, RegionAttr, Result};

use crate::checkpoint::{Condition, Departure};
use crate::native::{DeviceAccess, DeviceHandle, DeviceOutcome, DeviceRegion};
use crate::{Alarm, DatagramSocket};

/// The longest header. The header of a plain message has 24 bytes.
pub const MAX_HEADER_LEN: usize = 160;

/// The most segments in a payload.
pub const MAX_SEGMENTS: usize = 8;

/// A payload up to this size can always be copied, and is always delivered whole.
pub const SMALL_PAYLOAD_LEN: usize = 8192;

/// The highest [`Route::eager_max`].
pub const MAX_EAGER_LEN: usize = 256 << 10;

/// The length of a [`Brief`] frame's header.
pub const BRIEF_HEADER_LEN: usize = 24;
/// The longest payload of a [`Brief`] frame.
pub const BRIEF_PAYLOAD_LEN: usize = 32;

/// The longest [`Ticket`].
pub const MAX_TICKET_LEN: usize = 112;

/// A small number that the engine gives each peer of one endpoint. The numbers are dense, so that
/// a transport can index a table by them. An endpoint never sends to itself through its transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    /// The number as an index.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The engine's name for a lent payload or a pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// What one transport tells its peer's transport about memory that may be pulled.
pub type Ticket = smallvec::SmallVec<[u8; MAX_TICKET_LEN]>;

/// A frame was refused for lack of room, with no effect. The engine tries again after a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// How a transport reaches one peer.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// What statistics call it, such as "tcp".
    pub name: &'static str,
    /// Payloads up to this size are sent, and larger ones lent. At least [`SMALL_PAYLOAD_LEN`].
    pub copy_max: usize,
    /// Messages up to this size go without waiting for a matching receive. At least
    /// [`SMALL_PAYLOAD_LEN`] and at most [`MAX_EAGER_LEN`].
    pub eager_max: usize,
    /// Whether the peer is known to exist. If not, completions wait for [`Sink::connected`].
    pub connected: bool,
}

/// The bytes of a frame after its header.
#[derive(Clone, Copy, Debug, Default)]
pub struct Payload<'a> {
    /// At most [`MAX_SEGMENTS`] stretches, of which some may be empty and null. The list lasts only
    /// for the call.
    pub segments: &'a [IoVec],
    /// The sum of their lengths.
    pub len: usize,
}

impl Payload<'_> {
    /// Copies the payload to `destination`.
    ///
    /// # Safety
    ///
    /// The segments can be read, and `destination` can be written for `len` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(&self, mut destination: *mut u8) {
        for segment in self.segments {
            // SAFETY: the lengths add up to `len`, for which the caller vouches.
            unsafe {
                crate::memory::copy(segment.base, destination, segment.len);
                destination = destination.add(segment.len);
            }
        }
    }
}

/// A frame so short that every instruction on its way counts. It is passed in registers.
#[derive(Clone, Copy, Debug)]
pub struct Brief<'a> {
    header: [u64; BRIEF_HEADER_LEN / 8],
    payload: &'a [u8],
}

impl<'a> Brief<'a> {
    /// The frame whose header has the bytes of these words, if the payload is short enough.
    #[inline(always)]
    pub fn new(header: [u64; BRIEF_HEADER_LEN / 8], payload: &'a [u8]) -> Option<Self> {
        (payload.len() <= BRIEF_PAYLOAD_LEN).then_some(Self { header, payload })
    }

    /// At most [`BRIEF_PAYLOAD_LEN`].
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.payload.len()
    }

    /// Copies the header, and the payload right after it.
    ///
    /// # Safety
    ///
    /// `destination` can be written for both.
    #[inline(always)]
    pub unsafe fn copy_to(&self, destination: *mut u8) {
        // SAFETY: the caller vouches for the destination, and `new` checked the length.
        unsafe {
            crate::memory::copy_brief(self.payload.as_ptr(), destination.add(BRIEF_HEADER_LEN), self.payload.len());
            destination.cast::<[u64; BRIEF_HEADER_LEN / 8]>().write_unaligned(self.header);
        }
    }
}

/// One domain's source of transports.
pub trait Network: Send + Sync + 'static {
    /// What its endpoints use.
    type Transport: Transport;

    /// Whether it has [`register`](Self::register). If not, a registration never waits for a suspension.
    const PINS: bool = false;

    /// Opens the transport of an endpoint, which has its address from now on. When `alarm` goes
    /// off, a background thread calls [`Transport::flush`].
    fn open(&self, info: &Info, alarm: Alarm) -> Result<Self::Transport>;

    /// Opens the socket of a datagram endpoint. `None` carries its messages over a transport instead.
    fn open_datagram(&self, _info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        Ok(None)
    }

    /// Checks an address that the application gave, and returns the one spelling that
    /// [`Transport::address`] and [`Sink::identify`] use for that endpoint.
    fn canonical(&self, address: &Address) -> Result<Address>;

    /// The length of each address, in a format that does not tell.
    fn address_len(&self) -> Option<usize> {
        None
    }

    /// Registers an application's region with the device, or refuses it. `None` needs no device.
    ///
    /// # Safety
    ///
    /// As for [`fabric_core::provider::Domain::register`], until the result is dropped.
    unsafe fn register(&self, _attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        Ok(None)
    }

    /// Gives up the device, once its transports and regions have. It may have been suspended already.
    fn suspend(&self) -> Result<()> {
        Ok(())
    }

    /// Takes the device up again, before its regions and transports do. It may not have been suspended.
    fn resume(&self) -> Result<()> {
        Ok(())
    }

    /// Says what it holds that a checkpointer would refuse.
    fn describe(&self, _condition: &mut Condition) {}

    /// As [`fabric_core::provider::Domain::extension`].
    fn extension(&self) -> Option<&dyn Any> {
        None
    }
}

/// Moves the frames of one endpoint. No method blocks, except those of closing.
///
/// # Safety
///
/// It only reads the payloads that it is given, and only for as long as each method says. It
/// writes only where a [`Sink`] or a pull tells it to. Once it has reported or been told of a
/// peer's failure, or has been dropped, neither it nor the peer writes that peer's memory here. A peer
/// may still read what was exposed, if it finds that out and fails the pull.
pub unsafe trait Transport: Send + 'static {
    /// Whether it has [`access`](Self::access). If not, the engine spends nothing on that.
    const NATIVE: bool = false;

    /// The name that peers reach it by.
    fn address(&self) -> Address;

    /// Gets what transfers need, during `fi_enable`. It is called again after any step of that fails.
    fn enable(&mut self) -> Result<()> {
        Ok(())
    }

    /// Prepares to send to `peer`. It is called before the first frame to the peer, even one that
    /// [`Sink::identify`] named, and again before the first after a failure. The transport must then
    /// accept a frame at once, whether or not the peer is polling.
    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route>;

    /// Copies a frame of at most [`Route::copy_max`] bytes. It must arrive with no further call on
    /// this side.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full>;

    /// As [`send`](Self::send), for a transport whose cost is a few stores. `false` declines with no
    /// effect, for any reason, and `send` is called instead.
    #[inline(always)]
    fn send_brief(&mut self, _peer: PeerId, _frame: Brief<'_>) -> bool {
        false
    }

    /// Sends a frame of any size from the caller's memory, and later reports
    /// [`Sink::released`]. The header is copied.
    ///
    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the peer fails.
    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full>;

    /// Stops using a lent payload now, by copying what is still needed. It is not released later.
    /// This is rare: its region was closed under a peer's read.
    fn reclaim(&mut self, peer: PeerId, token: Token);

    /// Lets `peer` pull a large message, where that beats sending it. `None` declines.
    ///
    /// Here, in `pull` and in `access`, the descriptor is the application's for the first segment. It
    /// may be none, stale or another buffer's, so it must be checked and never followed.
    ///
    /// # Safety
    ///
    /// The payload can be read until it is concealed or the peer fails.
    unsafe fn expose(
        &mut self,
        _peer: PeerId,
        _payload: Payload<'_>,
        _descriptor: Descriptor,
        _token: Token,
    ) -> Option<Ticket> {
        None
    }

    /// Ends an exposure: the peer has pulled the message, or has asked for it to be sent instead.
    fn conceal(&mut self, _peer: PeerId, _token: Token) {}

    /// Starts to fill `room` from the start of the memory that `peer` exposed, and later reports
    /// [`Sink::pulled`]. `false` declines, and the peer sends the message instead. The ticket comes
    /// from the peer and must be checked. Pulls need no order.
    ///
    /// # Safety
    ///
    /// `room` can be written until the pull is reported or the peer fails.
    unsafe fn pull(
        &mut self,
        _peer: PeerId,
        _ticket: &[u8],
        _room: Payload<'_>,
        _descriptor: Descriptor,
        _token: Token,
    ) -> bool {
        false
    }

    /// The endpoint is closing: no later poll may write for a pull. None is reported.
    fn abandon_pulls(&mut self) {}

    /// Starts an access by the device at `target`, which the engine has checked, and later reports
    /// [`Sink::transacted`]. `false` declines, and the engine sends frames instead. The accesses to one
    /// peer take effect and are reported in order.
    ///
    /// # Safety
    ///
    /// The access's stretch can be used until it is reported or the peer fails.
    unsafe fn access(
        &mut self,
        _peer: PeerId,
        _access: DeviceAccess<'_>,
        _descriptor: Descriptor,
        _target: DeviceHandle,
        _token: Token,
    ) -> bool {
        false
    }

    /// Whether `peer`'s sink is known to have had every frame, so that an access cannot pass one.
    fn has_delivered_all(&self, _peer: PeerId) -> bool {
        false
    }

    /// The lock that keeps the device's atomics off this process's memory while the engine does one.
    /// A device that has none, and is not atomic against the processor, must decline all atomics.
    fn atomic_unit(&self) -> Option<&'static Mutex<()>> {
        None
    }

    /// Does a bounded amount of work in both directions, and tells `sink` what happened.
    fn poll(&mut self, sink: &mut impl Sink);

    /// Pushes out what was accepted and held back, and delivers nothing. The engine calls it after
    /// it has replied to what a poll delivered, on every read of a queue that does not poll, and
    /// when the alarm goes off; so it must be nearly free when there is nothing to do.
    fn flush(&mut self);

    /// Gives `peer` up, because it broke the protocol: as after [`Sink::failed`], which is not called.
    fn disconnect(&mut self, peer: PeerId);

    /// Asks for the number of a peer that has nothing under way, to give it to another address.
    /// `true` says that the transport has forgotten all about it, and would identify it afresh.
    /// `false` keeps it, as for a peer that is still connected; the engine asks again some time.
    fn release(&mut self, _peer: PeerId) -> bool {
        false
    }

    /// A descriptor, the same one for the transport's whole life, for [`arm`](Self::arm).
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Prepares for a sleep: until the next poll, the descriptor becomes readable as soon as a poll
    /// has work, room for a refused frame included, and otherwise stays quiet. Returns `false` if
    /// a poll has work already.
    fn arm(&mut self) -> bool;

    /// The endpoint is closing, and frames that peers wait for were refused: waits, no later than
    /// `deadline`, until one may fit. `false` gives them up.
    fn await_room(&mut self, _deadline: Deadline) -> bool {
        false
    }

    /// The endpoint is closing or the process is exiting: gets what was sent out of this process,
    /// waiting for the peers no later than `deadline`. Only the drop follows, if anything.
    /// A peer that is suspended is waited for beyond that, up to its limit.
    fn drain(&mut self, deadline: Deadline);

    /// Has the next poll identify every peer whose frames may have been reported as sent. Only a
    /// transport that a poll alone does not bring so far needs this.
    fn catch_up(&mut self) {}

    /// Takes a step, which does not block, towards holding nothing that a checkpointer cannot save.
    /// From the first step until [`resume`](Self::resume) has succeeded, the only other calls are
    /// `address`, `descriptor`, `describe`, `reclaim`, `conceal`, `disconnect` and the drop. Frames and loans are
    /// kept, and peers take this side for slow. [`Parking`](crate::checkpoint::Parking) adds this to any transport.
    fn suspend(&mut self, _sink: &mut impl Sink) -> Result<Departure> {
        Err(cannot_be_suspended().into())
    }

    /// Carries on after any number of steps of a suspension. After a failure it can be called again.
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    /// Says what it holds that a checkpointer would refuse, and which peers are suspended.
    fn describe(&self, _condition: &mut Condition) {}
}

pub(crate) fn cannot_be_suspended() -> Fault {
    Fault::new(ErrorKind::Unsupported, "the provider cannot be suspended").remedy("close its endpoints first")
}

/// What a transport tells the engine. No method calls back into the transport.
///
/// A frame arrives in one of two ways. [`deliver`](Self::deliver) hands it over whole. A frame with
/// more than [`SMALL_PAYLOAD_LEN`] bytes may instead [`begin`](Self::begin), and its payload follows
/// in order, by any mix of [`absorb`](Self::absorb) and [`landing`](Self::landing), before that
/// peer's next frame. The frame ends with its last byte.
///
/// # Safety
///
/// What [`landing`](Self::landing) gives can be written, for as long as it says.
pub unsafe trait Sink {
    /// The number of the peer with this canonical address, which may be new.
    fn identify(&mut self, address: &Address) -> PeerId;

    /// A whole frame. Each byte of the header is read once, so both may lie in shared memory.
    fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]);

    /// The start of a frame with `len` bytes of payload.
    fn begin(&mut self, peer: PeerId, header: &[u8], len: usize);

    /// Takes the next bytes of the payload, by copying them.
    fn absorb(&mut self, peer: PeerId, bytes: &[u8]);

    /// Where the next bytes of the payload go: at least one, and no more than are still due. The
    /// memory can be written until the next call on the sink or the end of the poll.
    fn landing(&mut self, peer: PeerId) -> IoVec;

    /// The first `len` bytes of the last [`landing`](Self::landing) have been written.
    fn landed(&mut self, peer: PeerId, len: usize);

    /// A lent payload is no longer needed.
    fn released(&mut self, token: Token);

    /// A pull has ended. After `false`, the peer is asked to send the message instead.
    fn pulled(&mut self, token: Token, succeeded: bool);

    /// An [`access`](Transport::access) has ended. Only a sink that starts them needs to listen.
    fn transacted(&mut self, _token: Token, _outcome: DeviceOutcome) {}

    /// A peer that is not connected yet will be reached another way, whose limits are no lower.
    fn rerouted(&mut self, _peer: PeerId, _route: Route) {}

    /// A peer whose [`Route`] was not connected has been reached.
    fn connected(&mut self, peer: PeerId);

    /// One of the two is being suspended, and no access is under way: the [`DeviceHandle`]s that
    /// either has of the other are void.
    fn parted(&mut self, _peer: PeerId) {}

    /// `peer` has seen a later state of this process, which was restored. The endpoint is of no more use.
    fn outdated(&mut self, _peer: PeerId) {}

    /// `peer` has closed, died or cannot be reached. Every frame that did arrive from it has been
    /// delivered, and the transport has forgotten its frames, loans and pulls without reporting
    /// them. A later frame from the same address belongs to a new peer with the same number.
    fn failed(&mut self, peer: PeerId, fault: Fault);
}

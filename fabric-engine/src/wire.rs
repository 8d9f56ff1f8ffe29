//! The headers of the engine's frames. Numbers are little-endian.

use fabric_core::{Access, AtomicClass, AtomicOp, Datatype, ErrorKind, Fault, RemoteSpan};
use smallvec::SmallVec;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::carrier::MAX_HEADER_LEN;
use crate::offer::MAX_SPANS;

/// What `b` of a credit frame asks for. With 0 it is an answer.
pub(crate) const ASK_FOR_ADVANCE: u64 = 1;
pub(crate) const ASK_FOR_CREDIT: u64 = 2;

/// The kinds of frame, and what each keeps in the fields of its [`Header`].
pub(crate) mod kind {
    /// An eager message. `a` is the tag and `b` the CQ data.
    pub(crate) const MESSAGE: u8 = 1;
    /// A message that waits at its sender. As above; then its length, then a rkey or nothing.
    pub(crate) const RTS: u8 = 2;
    /// Asks for `a` bytes of the RTS `op`, under the receiver's number `b`.
    pub(crate) const CTS: u8 = 3;
    /// The bytes that the receiver asked for under its number `op`.
    pub(crate) const DATA: u8 = 4;
    /// The operation `op` is done, or with a [`Refusal`](super::Refusal) in `a` and `b` refused. The payload
    /// numbers further operations that are done, in four bytes each.
    pub(crate) const ACK: u8 = 5;
    /// Bytes for the spans that follow the header. `b` is the CQ data.
    pub(crate) const WRITE: u8 = 6;
    /// Asks for the bytes of the spans that follow the header.
    pub(crate) const READ: u8 = 7;
    /// As a write, with the operation in `a`. The payload is the operands, then what to compare.
    pub(crate) const ATOMIC: u8 = 8;
    /// The bytes that the read or the fetching atomic `op` asked for.
    pub(crate) const REPLY: u8 = 9;
    /// Carries only credit, and in `a` whether some is being withheld. With `b` it asks for some instead.
    pub(crate) const CREDIT: u8 = 10;
    /// Asks what the key `a` stands for to the device.
    pub(crate) const RESOLVE: u8 = 11;
    /// The key `a` gives the device the rights `b`. Then the region's base and length and the
    /// device's address and registration, or nothing if the key names no region now. `op` marks the connection.
    /// The payload has a route's number, an address and a registration for each other rail.
    pub(crate) const GRANT: u8 = 12;
    /// Asks a listener for a connection. The payload is the application's, as in the next two. `a` says whether it
    /// follows a referral, or can follow none.
    pub(crate) const CALL: u8 = 13;
    /// The connection stands.
    pub(crate) const WELCOME: u8 = 14;
    /// There will be no connection, for the [`Denial`](super::Denial) in `a`.
    pub(crate) const DENY: u8 = 15;
    /// The connection has ended. The receiver drops the sender, which is its answer.
    pub(crate) const FAREWELL: u8 = 16;
    /// The receiver has given up the RTS `op`, which it had accepted under its number `b`.
    pub(crate) const ABANDON: u8 = 17;
    /// Asks for the next kind, which shows that the frames before this one have been taken.
    pub(crate) const SYNC: u8 = 18;
    /// Has the same `a`.
    pub(crate) const SYNCED: u8 = 19;
    /// The header of a [`DATA`], a [`WRITE`] or a [`REPLY`] whose payload is to be fetched. A [`Striped`](super::Striped) ends it.
    pub(crate) const STRIPED_DATA: u8 = 20;
    pub(crate) const STRIPED_WRITE: u8 = 21;
    pub(crate) const STRIPED_REPLY: u8 = 22;
    /// Asks for `b` bytes from `a` on, under the receiver's number `op`. Then the payload's number.
    pub(crate) const FETCH: u8 = 23;
    /// The bytes that were fetched under `op`, or after the header an rkey for them.
    pub(crate) const PIECE: u8 = 24;
    /// The receiver has all of the payload `op`.
    pub(crate) const FETCHED: u8 = 25;
    /// The caller is to call the listener's worker `a`, under the identity `b`.
    pub(crate) const REFERRAL: u8 = 26;

    pub(crate) fn striped(whole: u8) -> u8 {
        match whole {
            DATA => STRIPED_DATA,
            WRITE => STRIPED_WRITE,
            _ => STRIPED_REPLY,
        }
    }

    pub(crate) fn whole(striped: u8) -> u8 {
        match striped {
            STRIPED_DATA => DATA,
            STRIPED_WRITE => WRITE,
            _ => REPLY,
        }
    }

    /// Whether the frame starts an operation, and so names a receive context in the top byte of `op`.
    pub(crate) fn is_request(kind: u8) -> bool {
        matches!(kind, MESSAGE | RTS | WRITE | READ | ATOMIC | STRIPED_WRITE)
    }
}

/// The bits of a request's `op` that number the operation.
pub(crate) const OPERATION_BITS: u32 = 24;

/// Why a caller gets no connection.
#[derive(Clone, Copy)]
pub(crate) enum Denial {
    Rejected,
    NotListening,
    Backlog,
}

impl Denial {
    pub(crate) fn explain(word: u64) -> &'static str {
        match word {
            word if word == Self::NotListening as u64 => "is not listening",
            word if word == Self::Backlog as u64 => "has as many callers waiting as its backlog allows",
            _ => "has rejected the connection",
        }
    }
}

pub(crate) mod flag {
    pub(crate) const TAGGED: u8 = 1;
    pub(crate) const CQ_DATA: u8 = 2;
    /// Acknowledge once the whole payload is here.
    pub(crate) const ACK_ON_ARRIVAL: u8 = 4;
    /// Acknowledge once a receive has taken the message.
    pub(crate) const ACK_ON_MATCH: u8 = 8;
    /// A fetch may be answered with an rkey.
    pub(crate) const MAY_PULL: u8 = 16;
}

/// The sender's number for a striped payload, and its length.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Striped {
    pub(crate) number: U64,
    pub(crate) len: U64,
}

/// The start of every frame.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    /// KiB of credit that go back to the peer.
    pub(crate) credit: U16,
    pub(crate) op: U32,
    pub(crate) a: U64,
    pub(crate) b: U64,
}

impl Header {
    #[inline(always)]
    pub(crate) fn new(kind: u8, flags: u8, op: u32, a: u64, b: u64) -> Self {
        Self { kind, flags, credit: U16::ZERO, op: op.into(), a: a.into(), b: b.into() }
    }

    /// Takes the receive context out of a request's `op`.
    #[inline(always)]
    pub(crate) fn take_context(&mut self) -> u32 {
        let op = self.op.get();
        self.op = (op & ((1 << OPERATION_BITS) - 1)).into();
        op >> OPERATION_BITS
    }

    /// Whether `bytes` are the header of an eager message that completes when it has left.
    pub(crate) fn is_unanswered_message(bytes: &[u8]) -> bool {
        Self::is_unanswered(bytes, kind::MESSAGE)
    }

    /// The same for the data of a rendezvous.
    pub(crate) fn is_unanswered_data(bytes: &[u8]) -> bool {
        Self::is_unanswered(bytes, kind::DATA)
    }

    fn is_unanswered(bytes: &[u8], kind: u8) -> bool {
        Self::read_from_bytes(bytes)
            .is_ok_and(|header| header.kind == kind && !header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH))
    }

    pub(crate) fn ack(op: u32) -> Self {
        Self::new(kind::ACK, 0, op, 0, 0)
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub(crate) fn cq_data(&self) -> Option<u64> {
        self.has(flag::CQ_DATA).then(|| self.b.get())
    }
}

/// The [`Header`] of an eager message for the first receive context that asks for no answer, as whole words.
///
/// A wide load of what was stored in narrow pieces waits for every earlier store, and the last of
/// those is often waiting for another core. So the data path never builds a `Header`.
#[derive(Clone, Copy)]
pub(crate) struct ShortHeader {
    pub(crate) flags: u8,
    pub(crate) credit: u16,
    pub(crate) tag: u64,
    pub(crate) data: u64,
}

impl ShortHeader {
    #[inline(always)]
    pub(crate) fn read(header: &[u8]) -> Option<Self> {
        let [first, tag, data] = <[u64; 3]>::read_from_bytes(header).ok()?.map(u64::from_le);
        let telling = 0xff << (32 + OPERATION_BITS) | u64::from(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) << 8 | 0xff;
        (first & telling == u64::from(kind::MESSAGE)).then_some(Self {
            flags: (first >> 8) as u8,
            credit: (first >> 16) as u16,
            tag,
            data,
        })
    }

    #[inline(always)]
    pub(crate) fn words(self) -> [u64; 3] {
        let first = u64::from(kind::MESSAGE) | u64::from(self.flags) << 8 | u64::from(self.credit) << 16;
        [first.to_le(), self.tag.to_le(), self.data.to_le()]
    }
}

/// The header of a read or a write for the first receive context, and its one span, as whole words like a [`ShortHeader`].
#[inline(always)]
pub(crate) fn access_words((kind, flags): (u8, u8), credit: u16, op: u32, data: u64, span: RemoteSpan) -> [u64; 6] {
    let first = u64::from(kind) | u64::from(flags) << 8 | u64::from(credit) << 16 | u64::from(op) << 32;
    [first, 0, data, span.address, span.len as u64, span.key].map(u64::to_le)
}

/// A header with what follows it.
pub(crate) struct Frame {
    bytes: [u8; MAX_HEADER_LEN],
    len: usize,
}

impl Frame {
    pub(crate) fn new(header: &Header) -> Self {
        let mut frame = Self { bytes: [0; MAX_HEADER_LEN], len: 0 };
        frame.append(header.as_bytes());
        frame
    }

    #[inline]
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    pub(crate) fn append_spans(&mut self, spans: &[RemoteSpan]) {
        for span in spans {
            self.append([span.address, span.len as u64, span.key].map(U64::new).as_bytes());
        }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

pub(crate) type Spans = SmallVec<[RemoteSpan; 1]>;

/// The spans that follow a header, and the sum of their lengths.
pub(crate) fn read_spans(mut bytes: &[u8]) -> Option<(Spans, usize)> {
    let (mut spans, mut total) = (Spans::new(), 0usize);
    while !bytes.is_empty() && spans.len() < MAX_SPANS {
        let ([address, len, key], rest) = <[U64; 3]>::read_from_prefix(bytes).ok()?;
        let len = usize::try_from(len.get()).ok()?;
        spans.push(RemoteSpan { address: address.get(), len, key: key.get() });
        (bytes, total) = (rest, total.checked_add(len)?);
    }
    bytes.is_empty().then_some((spans, total))
}

/// The span in `bytes`, if there is exactly one.
#[inline(always)]
pub(crate) fn read_only_span(bytes: &[u8]) -> Option<RemoteSpan> {
    let [address, len, key] = <[U64; 3]>::read_from_bytes(bytes).ok()?;
    Some(RemoteSpan { address: address.get(), len: len.get().try_into().ok()?, key: key.get() })
}

/// What an atomic frame asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AtomicRequest {
    pub(crate) class: AtomicClass,
    pub(crate) datatype: Datatype,
    pub(crate) op: AtomicOp,
}

impl AtomicRequest {
    /// What it needs of its region.
    pub(crate) fn rights(self) -> Access {
        match self.class {
            AtomicClass::Update => Access::REMOTE_WRITE,
            AtomicClass::Fetch if self.op == AtomicOp::READ => Access::REMOTE_READ,
            _ => Access::REMOTE_READ | Access::REMOTE_WRITE,
        }
    }

    /// How many lists of values it brings: the operands, and those to compare with.
    pub(crate) fn lists(self) -> usize {
        match self.class {
            AtomicClass::Fetch if self.op == AtomicOp::READ => 0,
            AtomicClass::Compare => 2,
            _ => 1,
        }
    }

    const CLASSES: [AtomicClass; 3] = [AtomicClass::Update, AtomicClass::Fetch, AtomicClass::Compare];

    pub(crate) fn pack(self) -> u64 {
        self.class as u64 | u64::from(self.datatype.0) << 8 | u64::from(self.op.0) << 16
    }

    pub(crate) fn unpack(word: u64) -> Option<Self> {
        let [class, datatype, op, ..] = word.to_le_bytes();
        let class = *Self::CLASSES.get(usize::from(class))?;
        Some(Self { class, datatype: Datatype(datatype.into()), op: AtomicOp(op.into()) })
    }
}

/// Why a target refused an access to its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) reason: Reason,
    pub(crate) key: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    UnknownKey = 1,
    OutOfBounds,
    NotReadable,
    NotWritable,
    EndpointNotReadable,
    EndpointNotWritable,
    Closed,
    SplitElement,
}

impl Refusal {
    const REASONS: [Reason; 8] = [
        Reason::UnknownKey,
        Reason::OutOfBounds,
        Reason::NotReadable,
        Reason::NotWritable,
        Reason::EndpointNotReadable,
        Reason::EndpointNotWritable,
        Reason::Closed,
        Reason::SplitElement,
    ];

    pub(crate) fn to_ack(self, op: u32) -> Header {
        Header::new(kind::ACK, 0, op, self.reason as u64, self.key)
    }

    pub(crate) fn from_ack(ack: &Header) -> Option<Self> {
        let reason = Self::REASONS.into_iter().find(|&reason| reason as u64 == ack.a.get())?;
        Some(Self { reason, key: ack.b.get() })
    }

    /// The refusal as the initiator of an access to `spans` reports it.
    pub(crate) fn explain(self, spans: &[RemoteSpan]) -> Fault {
        let of_key = |kind, reason: &str| Fault::value(kind, "key", format!("{:#x}", self.key), reason);
        let region_lacks = |right| {
            let fault = of_key(ErrorKind::AccessDenied, &format!("names a region that lacks {right}"));
            fault.remedy(format!("register the region with {right}"))
        };
        let endpoint_lacks = |right| {
            let fault = Fault::new(ErrorKind::AccessDenied, format!("the target's endpoint lacks {right}"));
            fault.remedy(format!("add {right} to the target's caps"))
        };
        match self.reason {
            Reason::UnknownKey => of_key(ErrorKind::KeyRejected, "names no region at the target"),
            Reason::Closed => of_key(ErrorKind::KeyRejected, "names a region that was closed during the access"),
            Reason::NotReadable => region_lacks("FI_REMOTE_READ"),
            Reason::NotWritable => region_lacks("FI_REMOTE_WRITE"),
            Reason::EndpointNotReadable => endpoint_lacks("FI_REMOTE_READ"),
            Reason::EndpointNotWritable => endpoint_lacks("FI_REMOTE_WRITE"),
            Reason::SplitElement => of_key(ErrorKind::Invalid, "names a region whose segments split an element"),
            Reason::OutOfBounds => {
                let asked = spans.iter().filter(|span| span.key == self.key);
                let asked: Vec<_> = asked.map(|span| format!("{} bytes at {:#x}", span.len, span.address)).collect();
                of_key(ErrorKind::AccessDenied, &format!("names a region that does not hold {}", asked.join(" and ")))
                    .accepted("an offset from zero, or a virtual address if the target's domain has FI_MR_VIRT_ADDR")
            }
        }
    }
}

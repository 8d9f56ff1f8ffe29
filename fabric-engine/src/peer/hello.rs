//! The frames that belong to no stream. Numbers are little-endian.

use fabric_core::{Address, AddressFormat};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::kin::Rank;
use super::lineage::Lineage;
use super::rails::Advert;
use crate::key::{Key, SEAL_LEN};

/// The first byte of a control frame's header. No header of a stream starts so.
pub(crate) const CONTROL: u8 = 0xff;
/// The second byte: the version of the engine's frames, where the payload is a hello.
const VERSION: u8 = 6;
const ENCRYPTION: u8 = 0xfd;
const ACK: u8 = 0xfe;
const EARLY: u8 = 0xff;
const PURPOSE: &str = "rfabric hello";

/// A control frame, as far as its header tells.
pub(crate) enum Control<'a> {
    Hello(&'a [u8]),
    /// How much the peer has of this side's stream.
    Ack(u64),
    /// The seal of a first inject with its header, and the payload.
    Early(&'a [u8], &'a [u8]),
    OtherVersion(u8),
    /// Only one of the two sides encrypts.
    Encryption,
    /// Not a control frame, or a malformed one.
    Stray,
}

impl<'a> Control<'a> {
    pub(crate) const HELLO: [u8; 2] = [CONTROL, VERSION];
    pub(crate) const EARLY: [u8; 2] = [CONTROL, EARLY];
    pub(crate) const ENCRYPTION: [u8; 2] = [CONTROL, ENCRYPTION];

    pub(crate) fn read(header: &'a [u8], payload: &'a [u8]) -> Self {
        match *header {
            [CONTROL, VERSION] => Self::Hello(payload),
            [CONTROL, EARLY, ref header @ ..] => Self::Early(header, payload),
            [CONTROL, ACK, ref count @ ..] => {
                count.try_into().map_or(Self::Stray, |it| Self::Ack(u64::from_le_bytes(it)))
            }
            [CONTROL, ENCRYPTION] => Self::Encryption,
            [CONTROL, version] => Self::OtherVersion(version),
            _ => Self::Stray,
        }
    }

    /// The header of an acknowledgement.
    pub(crate) fn ack(received: u64) -> [u8; 10] {
        zerocopy::transmute!(Ack([CONTROL, ACK], received.into()))
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Ack([u8; 2], U64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The dialler says who it is, and what it is called.
    Call = 1,
    /// So does the side that was called.
    Answer,
    /// Says how far a session has come: the dialler to propose the connection for it, the other to agree.
    Resume,
    /// The sender is being suspended. Nothing follows.
    Pause,
    /// The sender has closed, or has given the receiver up.
    Goodbye,
    /// The receiver has another key, or only one of the two has any.
    WrongKey,
    /// The endpoint that was called is being suspended.
    Suspended,
    /// The session that was to be continued does not exist here.
    Unknown,
    /// The receiver was restored to a state older than the sender has seen.
    Outdated,
    /// The sender has been told that.
    Retired,
    /// Only one of the two encrypts.
    WrongCipher,
    /// In place of a resume: the dialler asks for a side connection, and the other agrees. `received` marks the main one.
    Join,
    /// The sender has given a pair of rails up.
    RailDown,
    /// The sender wants the main connection on a faster pair.
    Move,
    /// The sender, or the sibling whose rank it gives, cannot get through to one of the receiver's workers, and wants a call.
    CallBack,
}

/// What a call says that it is sealed with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Credential {
    /// The shared key, if the caller has one.
    Shared,
    Secret,
}

/// What a hello is sealed with.
#[derive(Clone, Debug, Default)]
pub(super) struct Seal {
    pub(super) key: Option<Key>,
    /// The receiver's nonce, which the seal covers so that a recording is worthless. It is not sent.
    pub(super) binding: u64,
}

impl Seal {
    /// Hides a secret from those who overhear it, or uncovers it again.
    pub(super) fn mask(&self, secret: [u8; 8]) -> [u8; 8] {
        let pad = self.key.as_ref().map_or([0; _], |key| key.seal("rfabric secret", &self.binding.to_le_bytes()));
        std::array::from_fn(|index| secret[index] ^ pad[index])
    }

    /// Whether `seal` is that of a hello which has `said` this.
    pub(super) fn fits(&self, kind: Kind, said: &[u8], seal: &[u8]) -> bool {
        self.key.as_ref().is_some_and(|key| key.has_sealed(PURPOSE, &covered(kind, said, self.binding), seal))
    }
}

impl Kind {
    const ALL: [Self; 15] = [
        Self::Call,
        Self::Answer,
        Self::Resume,
        Self::Pause,
        Self::Goodbye,
        Self::WrongKey,
        Self::Suspended,
        Self::Unknown,
        Self::Outdated,
        Self::Retired,
        Self::WrongCipher,
        Self::Join,
        Self::RailDown,
        Self::Move,
        Self::CallBack,
    ];

    /// These go to callers that have proved nothing, and a seal would give them a sample to guess the key by.
    pub(super) fn is_for_strangers(self) -> bool {
        matches!(self, Self::WrongKey | Self::WrongCipher | Self::Suspended)
    }

    /// These can be the first thing said, so their seals cover no nonce of the receiver's.
    pub(super) fn opens(self) -> bool {
        matches!(self, Self::Call | Self::Pause)
    }
}

/// How many first injects were taken of those that a caller numbered under a nonce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct EarlyCount {
    pub(crate) nonce: U64,
    pub(crate) count: U32,
}

/// The numbers of a hello. Zero stands for what is unknown or does not apply.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Fields {
    kind: u8,
    pub(super) identity: U64,
    /// New for each connection.
    pub(super) nonce: U64,
    pub(super) serial: U64,
    /// The sender's random name for its stream, and the receiver's as it knows that.
    pub(super) stream: U64,
    pub(super) expects: U64,
    /// How much the sender has of the receiver's stream, and how many messages of that it has dropped.
    /// A resume counts the receives that it has given up instead.
    pub(super) received: U64,
    pub(super) discarded: U64,
    pub(super) early: EarlyCount,
    pub(super) lineage: Lineage,
    /// In a call: when it was made, by its sender's [clock](crate::host::wall_time), and what seals it.
    pub(super) made_at: U64,
    pub(super) credential: u8,
    /// In a resume: whether its sender admits anyone, and its secret under a [mask](Seal::mask).
    pub(super) is_public: u8,
    pub(super) secret: [u8; 8],
    /// In a resume: how many writes with CQ data its sender has had from the receiver's device.
    pub(super) written: U32,
    /// The sender's route and, in a notice of a pair of rails, the receiver's.
    pub(super) route: u8,
    pub(super) other_route: u8,
    /// Which of the workers at its address the sender is, how many there are, and which of the receiver's it wants.
    worker: u8,
    workers: u8,
    pub(super) called: u8,
    address_format: U32,
    address_len: U16,
    rails_len: U16,
}

/// What two endpoints say about a connection.
#[derive(Clone, Debug)]
pub(crate) struct Hello {
    pub(super) kind: Kind,
    pub(super) fields: Fields,
    /// The sender's own address.
    pub(super) name: Option<Address>,
    /// In a resume: the sender's rails.
    pub(super) rails: Vec<Advert>,
    pub(super) seal: Seal,
}

/// Why a hello is not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objection {
    Malformed,
    WrongKey,
}

impl Hello {
    pub(super) fn new(kind: Kind, seal: Seal) -> Box<Self> {
        let fields = Fields { kind: kind as u8, ..FromZeros::new_zeroed() };
        Box::new(Self { kind, fields, name: None, rails: Vec::new(), seal })
    }

    pub(crate) fn goodbye() -> Self {
        *Self::new(Kind::Goodbye, Seal::default())
    }

    pub(crate) fn is_goodbye(&self) -> bool {
        self.kind == Kind::Goodbye
    }

    pub(crate) fn set_progress(&mut self, received: u64, discarded: u64, written: u32) {
        (self.fields.received, self.fields.discarded) = (received.into(), discarded.into());
        self.fields.written = written.into();
    }

    pub(super) fn rank(&self) -> Rank {
        Rank { worker: self.fields.worker, workers: self.fields.workers }
    }

    pub(super) fn set_rank(&mut self, rank: Rank) {
        (self.fields.worker, self.fields.workers) = (rank.worker, rank.workers);
    }

    pub(super) fn credential(&self) -> Credential {
        if self.fields.credential == Credential::Secret as u8 { Credential::Secret } else { Credential::Shared }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let name = self.name.as_ref().map(Address::without_secret);
        let address = name.as_ref().map_or(&[][..], Address::as_bytes);
        let address_format = name.as_ref().map_or(0, |name| name.format().0).into();
        let mut rails = Vec::new();
        for advert in &self.rails {
            advert.encode(&mut rails);
        }
        let [address_len, rails_len] = [address.len(), rails.len()].map(|len| (len as u16).into());
        let fields = Fields { address_format, address_len, rails_len, ..self.fields };
        let mut bytes = [fields.as_bytes(), address, &rails].concat();
        if let Some(key) = self.seal.key.as_ref().filter(|_| !self.kind.is_for_strangers()) {
            bytes.extend(key.seal(PURPOSE, &covered(self.kind, &bytes, self.seal.binding)));
        }
        bytes
    }

    /// Also gives the bytes that a seal covers, and what follows them.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        let (fields, rest) = Fields::read_from_prefix(bytes).ok()?;
        let kind = Kind::ALL.into_iter().find(|&kind| kind as u8 == fields.kind)?;
        let (name, rest) = rest.split_at_checked(fields.address_len.get().into())?;
        let (rails, seal) = rest.split_at_checked(fields.rails_len.get().into())?;
        let is_given = (1..=Address::MAX_LEN).contains(&name.len());
        let name = is_given.then(|| Address::new(AddressFormat(fields.address_format.get()), name));
        let hello = Self { kind, fields, name, rails: Advert::decode_all(rails)?, seal: Seal::default() };
        matches!(seal.len(), 0 | SEAL_LEN).then_some((hello, &bytes[..bytes.len() - seal.len()], seal))
    }
}

fn covered(kind: Kind, said: &[u8], binding: u64) -> Vec<u8> {
    [said, &if kind.opens() { 0 } else { binding }.to_le_bytes()].concat()
}

/// What the fuzz target's peers say. They have no key.
#[cfg(any(test, feature = "fuzzing"))]
impl Hello {
    /// The reply of a peer that agrees to everything.
    pub(crate) fn oblige(heard: &[u8], identity: u64) -> Option<Vec<u8>> {
        let (heard, ..) = Self::decode(heard)?;
        let mut reply = match heard.kind {
            Kind::Call => Self::new(Kind::Answer, Seal::default()),
            Kind::Resume => Self::new(Kind::Resume, Seal::default()),
            _ => return None,
        };
        (reply.fields.identity, reply.fields.stream, reply.fields.expects) =
            (identity.into(), identity.into(), heard.fields.stream);
        reply.fields.serial = heard.fields.serial;
        Some(reply.encode())
    }

    /// A hello whose first numbers are these small ones.
    pub(crate) fn forge(kind: u8, name: Address, numbers: &[u8]) -> Vec<u8> {
        let mut hello = Self::new(Kind::ALL[usize::from(kind) % Kind::ALL.len()], Seal::default());
        let Fields { identity, serial, stream, expects, received, discarded, .. } = &mut hello.fields;
        for (field, &number) in [identity, serial, stream, expects, received, discarded].into_iter().zip(numbers) {
            *field = if number == 0xff { u64::MAX } else { u64::from(number % 4) << ((number >> 6) * 4) }.into();
        }
        hello.name = Some(name);
        hello.encode()
    }
}

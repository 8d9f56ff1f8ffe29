//! What opens a connection, and how it shows that its sender has the key.

use std::net::{IpAddr, SocketAddr};

use fabric_core::{Address, AddressFormat};
use fabric_engine::Key;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Where a seal starts in a name: after an IP address's family and port, since rdma_cm tells the rest.
const SEAL_START: usize = 4;

/// What each side tells the other. It fills the private data of an rdma_cm request.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub(crate) struct Hello {
    pub protocol: [u8; 4],
    pub link_layer: u8,
    pub mtu: u8,
    pub responder_depth: u8,
    pub has_global_atomics: u8,
    /// The same in a side's request and in its acceptance of a crossing one, and new for each connection.
    pub session: U64,
    pub qp_num: U32,
    pub psn: U32,
    /// The sender's address, or with a key the start of that and a seal.
    pub name: [u8; 32],
}

/// Who says a hello to whom. A seal holds for no other occasion.
#[derive(Clone, Copy)]
pub(crate) struct Occasion<'a> {
    pub from: &'a Address,
    pub to: &'a Address,
    /// The session of the request, if this is its acceptance.
    pub answers: Option<u64>,
}

/// Why a hello is not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Objection {
    Foreign,
    OtherVersion,
    OtherProvider,
    WrongKey,
}

/// What an endpoint shares with those that it pairs with.
#[derive(Clone)]
pub(crate) struct Membership {
    /// An endpoint under another transport's IP port must not be taken for one that owns that port.
    pub is_beside_another: bool,
    pub key: Option<Key>,
}

/// Whether a protocol of any version is for one beside another transport, and whether it is sealed.
fn variant(protocol: [u8; 4]) -> Option<(bool, bool)> {
    let [b'r', b'f', letter, _] = protocol else { return None };
    matches!(letter, b'v' | b'V' | b'a' | b'A').then(|| (matches!(letter, b'a' | b'A'), letter.is_ascii_uppercase()))
}

impl Hello {
    /// Reads the private data of a request from `ip`, and gives its sender.
    pub fn read_request(private_data: &[u8], ip: IpAddr) -> Option<(Address, Self)> {
        let (hello, _) = Self::read_from_prefix(private_data).ok()?;
        let port = u16::from_be_bytes([hello.name[2], hello.name[3]]);
        let claimed = Address::new(AddressFormat::SOCKADDR, &hello.name).as_socket();
        let (_, is_sealed) = variant(hello.protocol)?;
        let is_honest = is_sealed || claimed.is_some_and(|claimed| claimed.ip() == ip);
        is_honest.then(|| (SocketAddr::new(ip, port).into(), hello))
    }

    fn sealed_bytes(&self, Occasion { from, to, answers }: Occasion<'_>) -> Vec<u8> {
        let open = &self.as_bytes()[..std::mem::offset_of!(Self, name) + SEAL_START];
        let (from, to) = (from.as_bytes(), to.as_bytes());
        let (shape, answers) = ([from.len() as u8, answers.is_some().into()], answers.unwrap_or(0).to_le_bytes());
        [open, &shape, &answers, from, to].concat()
    }
}

impl Membership {
    const PURPOSE: &str = "verbs hello";

    fn protocol(&self) -> [u8; 4] {
        let letter = if self.is_beside_another { b'a' } else { b'v' };
        [b'r', b'f', if self.key.is_some() { letter.to_ascii_uppercase() } else { letter }, b'1']
    }

    /// Gives `hello` its protocol and its name.
    pub fn sign(&self, hello: Hello, occasion: Occasion<'_>) -> Hello {
        let (mut hello, own) = (Hello { protocol: self.protocol(), name: [0; 32], ..hello }, occasion.from.as_bytes());
        hello.name[..own.len()].copy_from_slice(own);
        if let Some(key) = &self.key {
            let seal = key.seal(Self::PURPOSE, &hello.sealed_bytes(occasion));
            hello.name[SEAL_START..].copy_from_slice(&seal[..seal.len() - SEAL_START]);
        }
        hello
    }

    pub fn vet(&self, hello: &Hello, occasion: Occasion<'_>) -> Result<(), Objection> {
        let (is_beside_another, _) = variant(hello.protocol).ok_or(Objection::Foreign)?;
        let has_sealed =
            |key: &Key| key.has_sealed(Self::PURPOSE, &hello.sealed_bytes(occasion), &hello.name[SEAL_START..]);
        if hello.protocol[3] != self.protocol()[3] {
            Err(Objection::OtherVersion)
        } else if is_beside_another != self.is_beside_another || occasion.from == occasion.to {
            Err(Objection::OtherProvider)
        } else if hello.protocol != self.protocol() || !self.key.as_ref().is_none_or(has_sealed) {
            Err(Objection::WrongKey)
        } else {
            Ok(())
        }
    }
}

impl Objection {
    /// The rest of a sentence that starts with the sender.
    pub fn words(self) -> &'static str {
        match self {
            Self::Foreign => "is not an rfabric endpoint",
            Self::OtherVersion => "has another version of rfabric's protocol",
            Self::OtherProvider => "is of another provider",
            Self::WrongKey => "does not have the same key as this endpoint",
        }
    }
}

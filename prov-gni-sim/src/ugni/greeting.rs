//! The first packet of a connection, and whom a NIC lets in.

use std::os::fd::BorrowedFd;

use fabric_engine::{Key, SEAL_LEN};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Credentials, MAX_DATAGRAM_LEN, MailboxShape, Name};

/// The last byte is the version of everything that two processes share.
const PLAIN: [u8; 8] = *b"rfabgni\x01";
const SEALED: [u8; 8] = *b"rfabGNI\x01";

const PURPOSE: &str = "gni-sim greeting";

/// Comes with the mailbox's file, and is followed by the datagram and, with a key, by a seal.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    ptag: u32,
    cookie: u32,
    credits: u32,
    message_len: u32,
}

/// What a NIC shares with those that it talks to.
#[derive(Clone)]
pub(super) struct Membership {
    pub credentials: Credentials,
    pub key: Option<Key>,
}

/// Why a greeting is not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objection {
    Foreign,
    OtherVersion,
    WrongKey,
    OtherJob,
    Malformed,
}

/// The NIC that a greeting is for, and the inode of the mailbox that goes with it. A seal holds only for both.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub to: Name,
    pub mailbox: u64,
}

impl Delivery {
    pub fn of(to: Name, mailbox: Option<BorrowedFd<'_>>) -> Self {
        Self { to, mailbox: mailbox.and_then(|file| rustix::fs::fstat(file).ok()).map_or(0, |status| status.st_ino) }
    }
}

fn addressed(Delivery { to, mailbox }: Delivery, bytes: &[u8]) -> Vec<u8> {
    [to.node.as_bytes(), to.cdm_id.as_bytes(), mailbox.as_bytes(), bytes].concat()
}

impl Membership {
    pub fn magic(&self) -> [u8; 8] {
        if self.key.is_some() { SEALED } else { PLAIN }
    }

    pub fn greet(&self, to: Delivery, datagram: &[u8], MailboxShape { credits, message_len }: MailboxShape) -> Vec<u8> {
        let Credentials { ptag, cookie } = self.credentials;
        let greeting = Greeting { magic: self.magic(), ptag: ptag.into(), cookie, credits, message_len };
        let mut packet = [greeting.as_bytes(), datagram].concat();
        packet.extend(self.key.as_ref().map(|key| key.seal(PURPOSE, &addressed(to, &packet))).into_iter().flatten());
        packet
    }

    /// The datagram and the mailbox's shape in a packet that has come to `own`.
    pub fn vet<'a>(&self, own: Delivery, mut packet: &'a [u8]) -> Result<(&'a [u8], MailboxShape), Objection> {
        let is_of_a_family = |magic: &&[u8; 8]| [PLAIN, SEALED].iter().any(|known| known[..7] == magic[..7]);
        let magic = *packet.first_chunk().filter(is_of_a_family).ok_or(Objection::Foreign)?;
        if magic != self.magic() {
            return Err(if magic[7] == PLAIN[7] { Objection::WrongKey } else { Objection::OtherVersion });
        }
        if let Some(key) = &self.key {
            let has_sealed =
                |(bytes, seal): &(&[u8], &[u8; SEAL_LEN])| key.has_sealed(PURPOSE, &addressed(own, bytes), *seal);
            packet = packet.split_last_chunk().filter(has_sealed).ok_or(Objection::WrongKey)?.0;
        }
        let (greeting, datagram) = Greeting::read_from_prefix(packet).map_err(|_| Objection::Malformed)?;
        if (greeting.ptag, greeting.cookie) != (self.credentials.ptag.into(), self.credentials.cookie) {
            return Err(Objection::OtherJob);
        }
        let shape = MailboxShape { credits: greeting.credits, message_len: greeting.message_len };
        (shape.is_valid() && datagram.len() <= MAX_DATAGRAM_LEN)
            .then_some((datagram, shape))
            .ok_or(Objection::Malformed)
    }
}

impl Objection {
    /// The rest of a sentence that starts with the caller.
    pub fn words(self) -> &'static str {
        match self {
            Self::Foreign => "is not an rfabric endpoint",
            Self::OtherVersion => "has another version of rfabric's protocol",
            Self::WrongKey => "does not have the same key as this endpoint",
            Self::OtherJob => "has another ptag or cookie",
            Self::Malformed => "has sent a malformed greeting",
        }
    }
}

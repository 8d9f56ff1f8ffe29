//! The first packet in each direction of a connection, and whom a NIC talks to.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Credentials, MailboxShape, Name};

/// The last byte is the version of everything that two processes share.
const MAGIC: [u8; 8] = *b"rfabgni\x02";

/// What uGNI's peers exchange as datagrams. It comes with the file of the mailbox that its sender fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    pub name: Name,
    pub credentials: Credentials,
    pub shape: MailboxShape,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packet {
    magic: [u8; 8],
    ptag: u16,
    node: u16,
    cdm_id: u32,
    cookie: u32,
    credits: u32,
    message_len: u32,
}

/// Why a NIC has ended a connection by itself. It prints as the rest of a sentence about the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objection {
    /// The other process is another user's.
    OtherUser,
    /// Its first packet is no greeting.
    Foreign,
    /// It speaks another version.
    OtherVersion,
    /// It has other [`Credentials`].
    OtherJob,
    /// Its greeting makes no sense.
    Malformed,
    /// No usable mailbox came with its greeting.
    NoMailbox,
    /// It has answered what was not asked.
    StrayReply,
}

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        let Self { name: Name { node, cdm_id }, credentials: Credentials { ptag, cookie }, shape } = self;
        let MailboxShape { credits, message_len } = shape;
        Packet { magic: MAGIC, ptag: ptag.into(), node, cdm_id, cookie, credits, message_len }.as_bytes().to_vec()
    }

    /// Reads a greeting that has come to a NIC with these `credentials`.
    pub fn read(bytes: &[u8], credentials: Credentials) -> Result<Self, Objection> {
        let magic: &[u8; 8] = bytes.first_chunk().filter(|magic| magic[..7] == MAGIC[..7]).ok_or(Objection::Foreign)?;
        if *magic != MAGIC {
            return Err(Objection::OtherVersion);
        }
        let Packet { ptag, node, cdm_id, cookie, credits, message_len, .. } =
            Packet::read_from_bytes(bytes).map_err(|_| Objection::Malformed)?;
        let shape = MailboxShape { credits, message_len };
        if (ptag, cookie) != (credentials.ptag.into(), credentials.cookie) {
            Err(Objection::OtherJob)
        } else if !shape.is_valid() {
            Err(Objection::Malformed)
        } else {
            Ok(Self { name: Name { node, cdm_id }, credentials, shape })
        }
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherUser => "is another user's",
            Self::Foreign => "is not an rfabric endpoint",
            Self::OtherVersion => "has another version of rfabric's protocol",
            Self::OtherJob => "has another ptag or cookie",
            Self::Malformed => "has sent a malformed greeting",
            Self::NoMailbox => "has sent no mailbox that can be used",
            Self::StrayReply => "has answered a transaction that was not posted",
        })
    }
}

//! The message that opens a lane: who sends it, where the lane is, and a seal if the endpoints have a key.

use std::os::fd::{AsFd, BorrowedFd};

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Result};
use fabric_engine::checkpoint::Lineage;
use fabric_engine::{Key, SEAL_LEN};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::lane::{Deed, Farewell, Lane};
use crate::socket::MAX_ADDRESS_LEN;

const PLAIN: [u8; 7] = *b"rfabshm";
const SEALED: [u8; 7] = *b"rfabkey";

/// The version of everything that two processes share.
const VERSION: u8 = 1;

const PURPOSE: &str = "shm greeting";

/// The longest greeting.
pub(crate) const MAX_LEN: usize = size_of::<Header>() + SEAL_LEN + MAX_ADDRESS_LEN + 1;

/// Checks the address in a greeting, and returns its one spelling.
pub type Canonical = Box<dyn Fn(&Address) -> Result<Address> + Send>;

/// The seal follows, if there is one, and then the sender's address.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 7],
    version: u8,
    lane: u32,
    address_format: u32,
    terms: Terms,
}

/// What a greeting says of its lane. Zeros stand for what is unknown or does not apply.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Terms {
    /// The sender's name for the records in the lane.
    pub stream: u64,
    /// After a suspension of either side: the opposite stream that the sender has been reading.
    pub expects: u64,
    pub lineage: Lineage,
}

/// A greeting that has passed every check.
pub(crate) struct Greeting {
    pub from: Address,
    pub lane: Lane,
    pub terms: Terms,
}

/// The endpoint that writes and reads greetings.
pub(crate) struct Identity {
    pub address: Address,
    pub key: Option<Key>,
    pub canonical: Canonical,
}

impl Identity {
    /// The greeting for `to`. One with no lane only tells the receiver who was turned away.
    pub fn compose(&self, to: &Address, deed: Option<&Deed>, terms: Terms) -> Vec<u8> {
        let (magic, lane) = (if self.key.is_some() { SEALED } else { PLAIN }, deed.map_or(0, |deed| deed.index as u32));
        let header = Header { magic, version: VERSION, lane, address_format: self.address.format().0, terms };
        let (from, file) = (self.address.as_bytes(), deed.map(|deed| deed.file.as_fd()));
        let seal = self.key.as_ref().map(|key| key.seal(PURPOSE, &covered(&header, from, to, file)));
        [header.as_bytes(), seal.as_ref().map_or(&[], |seal| seal), from].concat()
    }

    pub fn read(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<Greeting> {
        let refuse = |what: &str| Fault::new(ErrorKind::Protocol, format!("the peer {what}"));
        match bytes.split_first_chunk() {
            Some((&(PLAIN | SEALED), [VERSION, ..])) => {}
            Some((&(PLAIN | SEALED), [other, ..])) => {
                let fault = refuse(&format!("speaks version {other} of rfabric's shm protocol")).accepted(VERSION);
                return Err(fault.remedy("use the same version of rfabric in both processes").into());
            }
            _ => return Err(stray().into()),
        }
        let malformed = || refuse("sent a greeting of a wrong length");
        let (header, rest) = Header::read_from_prefix(bytes).map_err(|_| malformed())?;
        let seal_len = if header.magic == SEALED { SEAL_LEN } else { 0 };
        let parts = rest.split_at_checked(seal_len).filter(|(_, from)| from.len() <= MAX_ADDRESS_LEN + 1);
        let (seal, claimed) = parts.ok_or_else(malformed)?;
        let from = (self.canonical)(&Address::new(AddressFormat(header.address_format), claimed));
        let from = from.map_err(|error| refuse("gave a bad address as its own").cause(error))?;

        if from == self.address {
            return Err(refuse("gave this endpoint's address as its own").into());
        }

        let lane = file.ok_or_else(|| refuse("sent no shared memory").into());
        let lane = lane.and_then(|file| Lane::adopt(file, header.lane as usize));
        let is_vouched_for = |key: &Key| key.has_sealed(PURPOSE, &covered(&header, claimed, &self.address, file), seal);
        if !self.key.as_ref().map_or(seal.is_empty(), is_vouched_for) {
            lane.iter().for_each(|lane| lane.controls().bid(Farewell::WrongKey));
            return Err(Key::mismatch(from).into());
        }
        Ok(Greeting { from, lane: lane?, terms: header.terms })
    }
}

/// The fault of bytes that no version sends.
pub(crate) fn stray() -> Fault {
    Fault::new(ErrorKind::Protocol, "the peer does not speak rfabric's shm protocol")
}

/// What a seal vouches for. It is worthless to another receiver, and with other memory.
fn covered(header: &Header, from: &[u8], to: &Address, file: Option<BorrowedFd<'_>>) -> Vec<u8> {
    let inode = file.and_then(|file| rustix::fs::fstat(file).ok()).map_or(0, |status| status.st_ino);
    [header.as_bytes(), inode.as_bytes(), from.len().as_bytes(), from, to.to_string().as_bytes()].concat()
}

//! What each side tells the other so that their queue pairs can connect.

use fabric_engine::carrier::Cause;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The rest of a sentence that starts with the sender.
pub(super) const FOREIGN: &str = "is not an rfabric endpoint";

/// The private data of a request, and of its acceptance.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub(crate) struct Setup {
    pub protocol: [u8; 4],
    pub link_layer: u8,
    pub mtu: u8,
    pub responder_depth: u8,
    pub has_global_atomics: u8,
    pub qp_num: U32,
    pub psn: U32,
    /// How many sends the other side may post before it hears more.
    pub credit: u8,
}

impl Setup {
    /// An endpoint beside another route, under that one's IP port, must not be taken for one that owns the port.
    pub fn protocol(is_beside_another: bool) -> [u8; 4] {
        if is_beside_another { *b"rfa3" } else { *b"rfv3" }
    }

    /// Why an endpoint with the protocol `own` does not take it, as the rest of a sentence that starts with the sender.
    pub fn objection(&self, own: [u8; 4]) -> Option<(Cause, &'static str)> {
        match self.protocol {
            theirs if theirs == own => None,
            [b'r', b'f', b'v' | b'a', version] if version != own[3] => {
                Some((Cause::Fatal, "has another version of rfabric's protocol"))
            }
            // It tries every peer, and takes its other route after this.
            [b'r', b'f', b'a', _] => Some((Cause::Refused, "is of another provider")),
            [b'r', b'f', b'v', _] => Some((Cause::Fatal, "is of another provider")),
            _ => Some((Cause::Fatal, FOREIGN)),
        }
    }
}

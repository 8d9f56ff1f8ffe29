//! The text of an `FI_ADDR_GNI` address. Mercury reads it, so its fields are those of Cray's provider.

use super::Address;
use crate::AddressFormat;
use crate::settings::parse_size;

const WORDS: usize = 12;

/// `None` for any other address, and for one that has more in it than the text would hold.
pub(super) fn print(address: &Address) -> Option<String> {
    let (words, []) = address.as_bytes().as_chunks() else { return None };
    let words: [u32; WORDS] = <[[u8; 4]; WORDS]>::try_from(words).ok()?.map(u32::from_ne_bytes);
    let [device, cdm_id, kind, cookie, contexts @ ..=0xff, 0, 0, 0, 0, 0, 0, 0] = words else { return None };
    let (name_type, connection_id) = (kind & 0xff, kind >> 8);
    (address.format() == AddressFormat::GNI).then(|| {
        format!("fi_addr_gni://0001:{device:#010x}:{cdm_id:#010x}:{name_type:02}:{connection_id:#08x}:{cookie:#010x}:{contexts:02}")
    })
}

pub(super) fn parse(text: &str) -> Option<Address> {
    let fields: Vec<u32> = text.split(':').map(|field| parse_size(field)?.try_into().ok()).collect::<Option<_>>()?;
    let [1, device, cdm_id, name_type @ ..=0xff, connection_id @ ..=0xff_ffff, cookie, contexts @ ..=0xff] = fields[..]
    else {
        return None;
    };
    let mut words = [0; WORDS];
    words[..5].copy_from_slice(&[device, cdm_id, name_type | connection_id << 8, cookie, contexts]);
    Some(Address::new(AddressFormat::GNI, words.map(u32::to_ne_bytes).as_flattened()))
}

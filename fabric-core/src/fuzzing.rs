//! What the fuzz targets do with an input. Each function panics where a parser is at fault.

use crate::settings::{NameFilter, parse_boolean, parse_seconds, parse_size};
use crate::{Address, AddressFormat};

/// An address, as text and as bytes, prints on one line and reads back as what it was.
pub fn addresses(input: &[u8]) {
    let is_one_line = |text: &str| !text.contains(char::is_control);
    match Address::parse_without_lookup(&String::from_utf8_lossy(input)) {
        Ok(address) => {
            let text = address.to_string();
            assert!(is_one_line(&text) && address.as_bytes().len() <= Address::MAX_LEN, "{text:?}");
        }
        Err(error) => assert!(error.to_string().lines().count() <= 2, "{error}"),
    }
    let Some((&format, bytes)) = input.split_first() else { return };
    let address = Address::new(AddressFormat(format.into()), &bytes[..bytes.len().min(Address::MAX_LEN)]);
    let text = address.to_string();
    assert!(is_one_line(&text), "{text:?}");
    // A text address is whatever its provider made it, and need not be one that a user could type.
    if address.as_text().is_none() {
        let read: Address = text.parse().expect("an address parses back");
        assert!(read == address || read.as_socket().is_some() && read.as_socket() == address.as_socket(), "{text}");
    }
}

/// A setting means the same in any letter case and with spaces around it.
pub fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let retyped = format!(" {}\t", text.to_ascii_uppercase());
    for parse in [parse_size, parse_seconds] {
        assert_eq!(parse(&text), parse(&retyped));
        assert!(parse(&text).is_none_or(|number| parse(&number.to_string()) == Some(number)));
    }
    assert_eq!(parse_boolean(&text), parse_boolean(&retyped));
    let (filter, same) = (NameFilter::parse(&text), NameFilter::parse(&retyped));
    assert_eq!((filter.excludes(), filter.names().len()), (same.excludes(), same.names().len()));
    assert!(filter.names().iter().all(|name| same.admits(name) != filter.excludes()));
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_targets_accept_the_usual_inputs() {
        for text in ["", "64k", "^tcp, shm", "fi_sockaddr_in6://[::1%3]:7", "fi_addr://6/00ff", "x://\u{1b}[2J\n"] {
            super::addresses(text.as_bytes());
            super::settings(text.as_bytes());
        }
    }
}

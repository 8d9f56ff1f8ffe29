//! What the fuzz target does with an input. Each function panics where a parser is at fault.

use fabric_core::{Address, AddressFormat, Query};
use fabric_engine::carrier::{MAX_HEADER_LEN, SMALL_PAYLOAD_LEN};

use crate::address::{GniAddress, resolve};
use crate::carrier::frames::Part;
use crate::config::{MAX_SLOWDOWN, parse_rate, parse_slowdown};
use crate::ugni::fuzzing::{greetings, mailboxes, replies, requests};
use crate::{CachePolicy, Config};

/// Each parser's function.
pub const PARSERS: [fn(&[u8]); 7] = [greetings, requests, replies, mailboxes, frames, addresses, settings];

/// A stream of short messages gives the engine no byte beyond a frame, and no frame within one.
fn frames(mut input: &[u8]) {
    let (mut due, mut expected) = (0, 0usize);
    while let [tag, len, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*len).into()));
        match Part::read(*tag, bytes, &mut due) {
            Some(Part::Whole { header, payload }) => {
                assert!(expected == 0 && header.len() <= MAX_HEADER_LEN && [header, payload].concat() == bytes[8..]);
            }
            Some(Part::Begin { header, len }) => {
                assert!(expected == 0 && header.len() <= MAX_HEADER_LEN && len > SMALL_PAYLOAD_LEN);
                expected = len;
            }
            Some(Part::More(next)) => {
                expected = expected.checked_sub(next.len()).filter(|_| expected > 0).expect("it is due")
            }
            None => {}
        }
        assert_eq!(due, expected);
    }
}

/// An address means the same in both spellings, and a refusal has no line of the input's making.
fn addresses(input: &[u8]) {
    let input = &input[..input.len().min(Address::MAX_LEN - 1)];
    let text = String::from_utf8_lossy(input);
    let (node, service) = text.split_once('/').map_or((&*text, None), |(node, service)| (node, Some(service)));
    let named = resolve(&Query { node: Some(node), service, ..Query::default() }, &Config::default());
    let given = [AddressFormat::GNI, AddressFormat::STR]
        .map(|format| GniAddress::read("address", &Address::new(format, input)));
    for outcome in given.into_iter().chain([named.map(|[_, destination]| destination.expect("a node was named"))]) {
        match outcome {
            Ok(address) => {
                let spellings = [AddressFormat::GNI, AddressFormat::STR].map(|format| address.spell(format));
                assert!(spellings.iter().all(|spelling| GniAddress::read("address", spelling) == Ok(address)));
            }
            Err(error) => assert_eq!(error.to_string().lines().count(), 2, "{error}"),
        }
    }
}

/// A setting is within its range, and means the same in any letter case.
fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let retyped = text.to_ascii_uppercase();
    assert_eq!((parse_rate(&text), parse_slowdown(&text)), (parse_rate(&retyped), parse_slowdown(&retyped)));
    assert!(
        parse_rate(&text).is_none_or(|rate| (0.0..=1.0).contains(&rate) && parse_rate(&rate.to_string()) == Some(rate))
    );
    assert!(parse_slowdown(&text).is_none_or(|factor| u64::from(factor) <= MAX_SLOWDOWN));
    assert_eq!(text.parse::<CachePolicy>().ok(), retyped.parse().ok());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parsers_accept_the_usual_inputs() {
        let put = [&[1, 0, 2, 0, 2, 0, 0, 0][..], &[0; 8], &4096u64.to_ne_bytes(), &[0; 16], b"ab"].concat();
        let address = b"gni;NONE;NONE;0001;0x1;0x2;02;0x2;0x44710000;00";
        for input in [&b""[..], b"rfabgni\x02", &[0; 12], &[0xff; 400], b"5 %", b"nid7/9\n", &put, address] {
            PARSERS.iter().for_each(|parser| parser(input));
        }
    }

    #[test]
    fn no_bit_of_a_greeting_is_ignored() {
        (0..8 * 28).for_each(|bit| greetings(&[vec![0; bit / 8], vec![1 << (bit % 8)]].concat()));
    }

    #[test]
    fn an_empty_part_of_no_frame_is_refused() {
        assert!(Part::read(3, &[], &mut 0).is_none());
    }
}

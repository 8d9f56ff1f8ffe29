//! What the fuzz target does with an input. Each function panics where a parser is at fault.

use std::net::SocketAddr;

use fabric_core::{Address, AddressFormat, Error, ErrorKind};
use fabric_engine::Key;
use fabric_engine::transport::{MAX_HEADER_LEN, SMALL_PAYLOAD_LEN};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::connect::{Call, Envelope, Event, Hello, Membership, Occasion, Refusal, read_event, rejection};
use crate::name::{self, PairName};
use crate::sys::rdma_ucm_event_resp;
use crate::transport::wire::{Part, Stamp};

/// Each parser's function.
pub const PARSERS: [fn(&[u8]); 5] = [requests, datagrams, messages, names, events];

fn ends() -> [SocketAddr; 2] {
    [([192, 0, 2, 1], 7).into(), ([192, 0, 2, 2], 9).into()]
}

/// Without the key no request is taken, nor a sealed one that was changed or is meant for another.
fn requests(input: &[u8]) {
    let ([caller, _], [from, to]) = (ends(), ends().map(Address::from));
    let keyed = Membership { is_beside_another: false, key: Some(Key::new(b"secret")) };
    let (open, occasion) = (Membership { key: None, ..keyed }, Occasion { from: &from, to: &to, answers: None });
    let is_taken = |by: &Membership, bytes: &[u8]| {
        Hello::read_request(bytes, caller.ip()).is_some_and(|(from, hello)| {
            assert_eq!(from.as_socket().map(|from| from.ip()), Some(caller.ip()));
            by.vet(&hello, Occasion { from: &from, ..occasion }).is_ok()
        })
    };
    // A fuzzer learns whatever is compared, so this key seals nothing.
    assert!(!is_taken(&Membership { key: Some(Key::new(b"unused")), ..keyed }, input));
    assert!(!is_taken(&open, input) || input.starts_with(b"rfv1"));

    let Ok((hello, changes)) = Hello::read_from_prefix(input) else { return };
    let sealed = keyed.sign(hello, occasion);
    assert!(is_taken(&open, open.sign(hello, occasion).as_bytes()) && !is_taken(&open, sealed.as_bytes()));
    let mut changed = sealed;
    changed.as_mut_bytes().iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    assert_eq!(is_taken(&keyed, changed.as_bytes()), changed.as_bytes() == sealed.as_bytes());
    let elsewhere = [Occasion { answers: Some(0), ..occasion }, Occasion { from: &to, to: &from, answers: None }];
    assert!(elsewhere.into_iter().all(|occasion| keyed.vet(&sealed, occasion).is_err()));
}

/// A datagram that is opened is short, and has a sender that can be answered.
fn datagrams(input: &[u8]) {
    let Some((envelope, body)) = Envelope::open(input) else { return };
    assert_eq!([envelope.as_bytes(), body].concat(), input);
    assert!(body.len() <= 148 && (1..1 << 24).contains(&envelope.from.qp_num.get()));
}

/// A stream of sends gives the engine what its sink is promised: no byte beyond a frame, and no frame within one.
fn messages(mut input: &[u8]) {
    let mut due = 0;
    while let [a, b, c, d, low, high, rest @ ..] = input {
        let (immediate, len) = (u32::from_ne_bytes([*a, *b, *c, *d]), u16::from_le_bytes([*low, *high]));
        let (stamp, bytes) = (Stamp::unpack(immediate), &rest[..rest.len().min(len.into())]);
        input = &rest[bytes.len()..];
        assert_eq!(stamp.pack(), immediate);
        match Part::read(stamp, bytes, due) {
            Some(Part::Whole { header, payload }) => {
                assert!(due == 0 && header.len() <= MAX_HEADER_LEN && [header, payload].concat() == bytes);
            }
            Some(Part::Begin { header, total, first }) => {
                assert!(due == 0 && header.len() <= MAX_HEADER_LEN && total > SMALL_PAYLOAD_LEN);
                due = total.checked_sub(first.len()).expect("the first part is within the frame");
            }
            Some(Part::More(next)) => due = due.checked_sub(next.len()).filter(|_| due > 0).expect("it is due"),
            Some(Part::LaneRequest(far) | Part::LaneAnswer(far)) => assert!(bytes.starts_with(far.as_bytes())),
            None => return,
        }
    }
}

/// A name has one spelling, and prints on one line.
fn names(input: &[u8]) {
    let input = &input[..input.len().min(Address::MAX_LEN)];
    for format in [AddressFormat::IB_UD, AddressFormat::SOCKADDR, AddressFormat::STR] {
        let address = Address::new(format, input);
        assert!(!(name::describe(&address) + &name::place(&address)).contains(char::is_control));
        if let Ok(name) = PairName::read(ErrorKind::Invalid, "address", &address) {
            assert!(name.address() == address && PairName::read_port(&address).is_none());
        }
        if let Ok(socket) = name::socket(ErrorKind::Invalid, "address", &address) {
            assert_eq!(name::socket(ErrorKind::Invalid, "address", &socket.into()), Ok(socket));
        }
    }
}

/// An event of rdma_cm has the data that it says, and a peer's words cannot forge a line or fill a log.
fn events(input: &[u8]) {
    let mut response = rdma_ucm_event_resp::new_zeroed();
    response.as_mut_bytes().iter_mut().zip(input).for_each(|(byte, given)| *byte = *given);
    let (event, newcomer) = read_event(&response, Call(!response.uid));
    assert_eq!(event.private_data.len(), usize::from(response.param.private_data_len));
    assert_eq!(event.call == Call(response.uid), newcomer.is_none());
    let refusal = Refusal::Because(String::from_utf8_lossy(input).into_owned()).to_bytes();
    for bytes in [&event.private_data, &refusal] {
        if let Event::Ended(fault) = rejection(event.status, bytes) {
            let text = Error::from(fault).to_string();
            assert!(text.len() < 2048 && !text.replacen('\n', "", 1).contains(char::is_control), "{text:?}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parsers_accept_the_usual_inputs() {
        let begin = [&1u32.to_be_bytes()[..], &[9, 0], &9000u64.to_le_bytes(), &[7]].concat();
        for input in [&b""[..], b"rfv1", &[1; 105], &[b'R'; 400], b"\n\x1b[2J", &begin] {
            PARSERS.iter().for_each(|parser| parser(input));
        }
    }

    #[test]
    fn no_bit_of_a_sealed_request_can_be_changed() {
        for bit in 0..8 * size_of::<Hello>() {
            let mut input = [0; 2 * size_of::<Hello>()];
            input[size_of::<Hello>() + bit / 8] = 1 << (bit % 8);
            requests(&input);
        }
    }

    #[test]
    fn without_a_key_a_request_has_the_released_form() {
        let [from, to] = ends().map(Address::from);
        for (is_beside_another, protocol) in [(false, b"rfv1"), (true, b"rfa1")] {
            let occasion = Occasion { from: &from, to: &to, answers: None };
            let hello = Membership { is_beside_another, key: None }.sign(Hello::new_zeroed(), occasion);
            assert_eq!(hello.as_bytes(), [protocol, &[0; 20][..], from.as_bytes(), &[0; 16]].concat());
        }
    }
}

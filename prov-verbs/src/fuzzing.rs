//! What the fuzz target does with an input. Each function panics where a parser is at fault.

use fabric_core::{Address, AddressFormat, Error, ErrorKind};
use fabric_engine::carrier::{Cause, MAX_HEADER_LEN, SMALL_PAYLOAD_LEN};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::carrier::wire::{Part, Stamp};
use crate::connect::{CmId, Envelope, Event, Rejection, Setup, read_event, rejection};
use crate::name::{self, PairName};
use crate::sys::rdma_ucm_event_resp;

/// Each parser's function.
pub const PARSERS: [fn(&[u8]); 5] = [requests, datagrams, messages, names, events];

/// A request is taken only by its like, and only an endpoint that has another route is sent there.
fn requests(input: &[u8]) {
    let Ok((setup, _)) = Setup::read_from_prefix(input) else { return };
    for own in [false, true].map(Setup::protocol) {
        let cause = setup.objection(own).map(|(cause, _)| cause);
        assert_eq!(cause.is_none(), input.starts_with(&own));
        assert!(cause != Some(Cause::Refused) || input.starts_with(&Setup::protocol(true)));
    }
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
            Some(Part::Receives(count)) => assert!(bytes.starts_with(&count.to_le_bytes())),
            Some(Part::Nothing) => assert!(bytes.is_empty()),
            None => return,
        }
    }
}

/// A name has one spelling, and prints on one line.
fn names(input: &[u8]) {
    let input = &input[..input.len().min(Address::MAX_LEN)];
    for format in [AddressFormat::IB_UD, AddressFormat::SOCKADDR, AddressFormat::STR] {
        let address = Address::new(format, input);
        assert!(!name::describe(&address).contains(char::is_control));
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
    let (event, newcomer) = read_event(&response, CmId(!response.uid));
    assert_eq!(event.private_data.len(), usize::from(response.param.private_data_len));
    assert_eq!(event.cm_id == CmId(response.uid), newcomer.is_none());
    let refusal = Rejection { cause: Cause::Fatal, reason: String::from_utf8_lossy(input).into_owned() }.to_bytes();
    for bytes in [&event.private_data, &refusal] {
        if let Event::Ended(_, fault) = rejection(event.status, bytes) {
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
        for input in
            [&b""[..], b"rfv3 and its terms", b"rfa3 and its terms", &[1; 65], &[b'R'; 400], b"\n\x1b[2J", &begin]
        {
            PARSERS.iter().for_each(|parser| parser(input));
        }
    }

    #[test]
    fn a_rejection_carries_its_cause() {
        for cause in [Cause::Refused, Cause::Unreachable, Cause::Shortage, Cause::Fatal] {
            let event = rejection(28, &Rejection { cause, reason: "why".into() }.to_bytes());
            assert!(matches!(event, Event::Ended(read, _) if read == cause));
        }
    }
}

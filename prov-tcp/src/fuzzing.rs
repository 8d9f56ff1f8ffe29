//! What the fuzz targets do with an input. Each function panics where the provider is at fault.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use fabric_core::Info;
use fabric_engine::carrier::{Calls, ConnectionId, MAX_HEADER_LEN, Payload, Token};
use fabric_engine::{Carrier, Timer};

use crate::TcpNetwork;
use crate::recorder::{Recorder, Remains};
use crate::stream::{Inbound, MAX_STASH_LEN, Outbound, Pool};
use crate::wire::{Kind, PREAMBLE, PREFIX_LEN, Prefix};

/// A stream gives the same frames however it is cut, and never more than it holds. Whatever it
/// acknowledges, the opposite stream can be salvaged.
pub fn frames(input: &[u8]) {
    let Some((&[cut, padding], stream)) = input.split_first_chunk() else { return };
    // Short inputs must be able to finish a payload that is too long to be put together first.
    let stream = [&PREAMBLE, stream, &vec![3; usize::from(padding) << 6]].concat();
    let read = |cut: usize| {
        let (mut inbound, mut outbound, mut sink) = (Inbound::default(), Outbound::new(), Recorder::default());
        for (kind, payload_len) in [(Kind::Copied, 0), (Kind::Lent, PREAMBLE.len())] {
            let prefix = Prefix { kind, header_len: 20, payload_len, ack: 0 }.encode();
            outbound.open_frame(&prefix, &[padding; 20], &mut Pool::default());
        }
        // SAFETY: the payload is a constant.
        unsafe { outbound.lend(Payload { segments: &[(&PREAMBLE[..]).into()], len: PREAMBLE.len() }, Token(1)) };
        outbound.advance(outbound.unwritten() as usize);
        let mut buffer = vec![0; MAX_STASH_LEN + cut];
        let outcome = stream.chunks(cut).try_for_each(|chunk| {
            let kept = inbound.resume(&mut buffer);
            buffer[kept..][..chunk.len()].copy_from_slice(chunk);
            inbound.feed(&buffer[..kept + chunk.len()], ConnectionId(0), &mut outbound, &mut sink)
        });
        let mut remains = Remains::default();
        outbound.salvage(&mut remains);
        (outcome, sink.frames, sink.released, remains.0)
    };
    let whole = read(stream.len());
    assert_eq!(whole, read(1 + usize::from(cut) * (1 + stream.len() / 256)));
    assert!(whole.1.iter().all(|frame| frame.header.len() <= MAX_HEADER_LEN));
    assert!(
        whole.1.iter().map(|frame| PREFIX_LEN + frame.header.len() + frame.payload.len()).sum::<usize>()
            <= stream.len()
    );
}

/// Callers say what the input tells them to a real carrier, on loopback, while that is used as the engine might.
/// No frame comes before a preamble, and a connection is accepted and ends once at most.
pub fn handshake(mut input: &[u8]) {
    let info = Info { source: Some(SocketAddr::from(([127, 0, 0, 1], 0)).into()), ..Info::default() };
    let mut carrier = TcpNetwork::new(&info).unwrap().carrier(&info, Timer::default()).unwrap();
    let (name, mut sink) = (carrier.address().as_socket().unwrap(), Recorder::default());
    let mut callers: [Option<TcpStream>; 3] = Default::default();
    let (mut open, mut ended, mut has_greeted) = (Vec::new(), Vec::new(), false);
    while let Some((step @ &[action, who, a, b, c, d], rest)) = input.split_first_chunk() {
        input = rest;
        let caller = &mut callers[usize::from(who) % 3];
        let bytes = match action % 8 {
            0 => {
                let mut preamble = PREAMBLE.to_vec();
                if let Some(byte) = preamble.get_mut(usize::from(!a)) {
                    *byte = b;
                }
                has_greeted = true;
                preamble
            }
            1 | 2 => {
                let kind = [Kind::Copied, Kind::Lent, Kind::Ack, Kind::Answered][usize::from(a % 4)];
                let (header_len, payload_len) = (usize::from(b) % MAX_HEADER_LEN, usize::from(c) << (a >> 5));
                Prefix { kind, header_len, payload_len, ack: d.into() }.encode().into()
            }
            3 => vec![a; usize::from(b) << (c % 8)],
            4 => {
                *caller = None;
                continue;
            }
            5 if !open.is_empty() => {
                let connection = open[usize::from(who) % open.len()];
                match a % 8 {
                    0 => carrier.shutdown(connection),
                    1 => {
                        carrier.close(connection, &mut Remains::default());
                        sink.abandon(connection);
                        open.retain(|&other| other != connection);
                        ended.retain(|&other| other != connection);
                    }
                    2 => [Calls::Defer, Calls::Accept].into_iter().try_for_each(|calls| carrier.admit(calls)).unwrap(),
                    // SAFETY: the payload is empty.
                    3 => _ = unsafe { carrier.lend(connection, step, Payload::default(), Token(b.into())) },
                    // SAFETY: the payload is empty.
                    _ => _ = unsafe { carrier.send(connection, step, Payload::default()) },
                }
                continue;
            }
            _ => {
                carrier.poll(&mut sink);
                carrier.arm();
                for (connection, _) in sink.accepted.drain(..) {
                    assert!(!open.contains(&connection));
                    open.push(connection);
                }
                for (connection, ..) in sink.ends.drain(..) {
                    assert!(open.contains(&connection) && !ended.contains(&connection));
                    ended.push(connection);
                }
                assert!(has_greeted || sink.frames.is_empty());
                continue;
            }
        };
        let _ = caller.get_or_insert_with(|| call(name)).write(&bytes);
    }
    carrier.rouse();
    carrier.poll(&mut sink);
}

fn call(name: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(name).unwrap();
    stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
    // A reset leaves no port waiting.
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
    stream
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_targets_accept_seeded_inputs() {
        test_support::run_isolated(120, || {
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..300 {
                let input: Vec<_> = (0..random.usize(..200)).map(|_| random.u8(..) >> random.u8(..8)).collect();
                super::frames(&input);
                super::handshake(&input);
            }
        });
    }
}

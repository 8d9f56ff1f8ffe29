//! What the fuzz targets do with an input. Each function panics where the provider is at fault.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use fabric_core::Info;
use fabric_engine::checkpoint::Lineage;
use fabric_engine::transport::{MAX_HEADER_LEN, Payload, PeerId, Sink, Token};
use fabric_engine::{Alarm, Key, Network, Transport};
use zerocopy::FromBytes;

use crate::TcpNetwork;
use crate::recorder::Recorder;
use crate::stream::{Inbound, MAX_STASH_LEN, Outbound, Pool};
use crate::wire::{Hello, Kind, PREFIX_LEN, Prefix, Role, Violation};

/// A stream gives the same frames however it is cut, and never more than it holds.
pub fn frames(input: &[u8]) {
    let Some((&[cut, padding], stream)) = input.split_first_chunk() else { return };
    // Short inputs must be able to finish a payload that is too long to be put together first.
    let stream = [stream, &vec![3; usize::from(padding) << 6]].concat();
    let read = |cut: usize| {
        let (mut inbound, mut outbound, mut sink) = (Inbound::default(), Outbound::default(), Recorder::default());
        outbound.open_frame(&[0; PREFIX_LEN], &[], &mut Pool::default());
        // SAFETY: the payload is empty.
        unsafe { outbound.lend(Payload::default(), Token(1)) };
        outbound.advance(PREFIX_LEN);
        let mut buffer = vec![0; MAX_STASH_LEN + cut];
        let outcome = stream.chunks(cut).try_for_each(|chunk| {
            let kept = inbound.resume(&mut buffer);
            buffer[kept..][..chunk.len()].copy_from_slice(chunk);
            inbound.feed(&buffer[..kept + chunk.len()], PeerId(0), &mut outbound, &mut sink).map_err(Some)?;
            if inbound.has_ended() { Err(None::<Violation>) } else { Ok(()) }
        });
        (outcome, sink.frames, sink.released)
    };
    let whole = read(stream.len().max(1));
    assert_eq!(whole, read(1 + usize::from(cut) * (1 + stream.len() / 256)));
    assert!(whole.1.iter().all(|frame| frame.header.len() <= MAX_HEADER_LEN));
    assert!(
        whole.1.iter().map(|frame| PREFIX_LEN + frame.header.len() + frame.payload.len()).sum::<usize>()
            <= stream.len()
    );
}

/// Callers say what the input tells them to a real transport, on loopback. With a key, which they
/// lack, none of them is ever known to the engine.
pub fn handshake(input: &[u8]) {
    for key in [None, Some(&Key::new(b"secret"))] {
        if let Ok(Some(hello)) = Hello::decode(input, key) {
            assert!(key.is_none() && input.starts_with(&hello.encode(None)));
        }
    }
    let Some((&mode, mut script)) = input.split_first() else { return };
    let mut info = Info { source: Some(SocketAddr::from(([127, 0, 0, 1], 0)).into()), ..Info::default() };
    info.endpoint.auth_key = if mode % 8 == 0 { b"secret".into() } else { Vec::new() };
    let mut transport = TcpNetwork::new(&info).unwrap().open(&info, Alarm::default()).unwrap();
    let (name, mut sink) = (transport.address().as_socket().unwrap(), Recorder::default());
    let mut callers: [Option<TcpStream>; 3] = Default::default();
    let mut learned_nonce = 1;
    while let Some((step @ &[action, who, a, b, c, d], rest)) = script.split_first_chunk() {
        script = rest;
        // Nobody listens at either, so a call back is refused.
        let from = SocketAddr::from(([127, 0, 0, 1], 1 + u16::from(who >> 7)));
        let caller = &mut callers[usize::from(who) % 3];
        let bytes = match action % 8 {
            0 | 1 => {
                invented_hello(step, from, name, learned_nonce).encode((a >= 250).then(|| Key::new(b"x")).as_ref())
            }
            2 => {
                let kind = [Kind::Copied, Kind::Lent, Kind::Ack, Kind::Goodbye][usize::from(a % 4)];
                let (header_len, payload_len) = (usize::from(b) % MAX_HEADER_LEN, usize::from(c) << (a >> 5));
                Prefix { kind, header_len, payload_len, ack: d.into() }.encode().into()
            }
            // An address among raw bytes could name any host.
            3 => vec![a; usize::from(b) << (c % 8)],
            4 => {
                *caller = None;
                continue;
            }
            5 => {
                let mut reply = [0; crate::wire::HELLO_LEN];
                let len = caller.as_ref().and_then(|caller| caller.peek(&mut reply).ok()).unwrap_or(0);
                let hello = Hello::decode(&reply[..len], None).ok().flatten();
                learned_nonce = hello.map_or(learned_nonce, |hello| hello.from_nonce);
                continue;
            }
            6 if mode % 8 != 0 => {
                let peer = sink.identify(&from.into());
                if a % 4 == 0 {
                    transport.disconnect(peer);
                    sink.abandon(peer);
                } else if transport.introduce(peer, &from.into()).is_ok() {
                    // SAFETY: the payload is empty.
                    let _ = unsafe { transport.send(peer, step, Payload::default()) };
                }
                continue;
            }
            _ => {
                transport.poll(&mut sink);
                transport.arm();
                continue;
            }
        };
        let _ = caller.get_or_insert_with(|| call(name)).write(&bytes);
    }
    for _ in 0..2 {
        transport.arm();
        transport.poll(&mut sink);
    }
    assert!(mode % 8 != 0 || sink.addresses.is_empty());
}

fn invented_hello(&[_, who, a, b, c, d]: &[u8; 6], from: SocketAddr, to: SocketAddr, learned_nonce: u64) -> Hello {
    let roles = [Role::Call, Role::Call, Role::Pause, Role::Answer, Role::Refusal, Role::Outdated, Role::Unwelcome];
    let offset = |bits: u8| [0, 0, 0, 16, 22, 38, 100, u64::MAX][usize::from(bits % 8)];
    let mut lineage = [0; size_of::<Lineage>()];
    (lineage[0], lineage[8], lineage[16], lineage[20]) = (d & 3, d >> 2 & 3, d >> 4 & 3, d >> 6);
    Hello {
        role: roles[usize::from(a) % roles.len()],
        generation: [0, 1, 2, u32::MAX][usize::from(b >> 6)],
        from: if who == u8::MAX { to } else { from },
        to,
        from_nonce: (b & 3).into(),
        to_nonce: [0, 0, learned_nonce, 9][usize::from(b >> 2 & 3)],
        start: offset(c),
        received: offset(c >> 3),
        lineage: Lineage::read_from_bytes(&lineage).unwrap(),
    }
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

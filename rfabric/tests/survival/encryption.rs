//! What someone on the path can see and do once `FI_RFABRIC_ENCRYPT` is asked for.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rfabric::{Address, Endpoint, ErrorKind, Hints, Rights};

use crate::rig::*;

on!([tcp]: a_capture_holds_no_payload_and_no_two_are_alike, what_cannot_be_encrypted_is_refused_by_name);
on!([encrypted]:
    a_changed_byte_is_never_delivered_and_nothing_is_lost,
    a_pipeline_of_all_sizes_outlasts_a_changed_byte,
    someone_in_the_middle_with_keys_of_their_own_is_refused,
);
on!([auto, tcp]: a_peer_that_does_not_encrypt_is_refused_whichever_calls);

/// Relays connections to `target`. `meddle` gets each piece on its way there, and the piece's place in its stream.
fn relay(target: &Address, meddle: impl FnMut(usize, &mut [u8]) + Send + 'static) -> Address {
    let (listener, socket) = (TcpListener::bind("127.0.0.1:0").unwrap(), target.as_socket().unwrap());
    let (address, meddle) = (listener.local_addr().unwrap().into(), Arc::new(Mutex::new(meddle)));
    std::thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let inner = TcpStream::connect(socket).unwrap();
            for (from, to, meddle) in [(&outer, &inner, Some(meddle.clone())), (&inner, &outer, None)] {
                let [mut from, mut to] = [from, to].map(|end| end.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    let (mut bytes, mut place) = (vec![0; 1 << 16], 0);
                    while let Ok(len @ 1..) = from.read(&mut bytes) {
                        if let Some(meddle) = &meddle {
                            meddle.lock().unwrap()(place, &mut bytes[..len]);
                        }
                        place += len;
                        _ = to.write_all(&bytes[..len]);
                    }
                    _ = to.shutdown(Shutdown::Both);
                });
            }
        }
    });
    address
}

/// All that passes while a message of each size is sent and a region is written.
fn capture(hints: &Hints, word: &[u8]) -> Vec<u8> {
    let ([sender, receiver], seen) =
        ([(); 2].map(|()| Endpoint::open(hints).unwrap()), Arc::new(Mutex::new(Vec::new())));
    let recorder = seen.clone();
    let address = relay(receiver.address(), move |_, bytes| recorder.lock().unwrap().extend_from_slice(bytes));
    let (peer, region) = (sender.add_peer(&address).unwrap(), receiver.expose(1 << 20, Rights::Write).unwrap());
    for len in SIZES {
        let buffer = || sender.buffer_from(word.repeat(len / word.len())).unwrap();
        let receiving = receiver.receive(receiver.buffer(len).unwrap()).start().unwrap();
        idle_during(&receiver, || {
            sender.send(peer, buffer()).delivered().wait(PATIENCE).unwrap();
            sender.write(peer, region.key(), buffer()).wait(PATIENCE).unwrap();
        });
        assert!(receiving.wait(PATIENCE).unwrap().buffer.starts_with(word) && region.to_vec().starts_with(word));
    }
    std::mem::take(&mut seen.lock().unwrap())
}

fn a_capture_holds_no_payload_and_no_two_are_alike(rig: Rig) {
    let has = |capture: &[u8], word: &[u8]| capture.windows(word.len()).any(|it| it == word);
    assert!(has(&capture(&rig.hints(), b"payload!"), b"payload!"));
    let [first, second] = [(); 2].map(|()| capture(&rig.hints().encrypted(), b"payload!"));
    assert!(first.len() > 2 << 20 && !has(&first, b"payload!") && !has(&second, &first[1 << 20..][..16]));
}

/// Relays to `target`, and changes the byte at `place` of the first stream that has one. The flag says that it has.
fn changing(target: &Address, place: usize) -> (Address, Arc<AtomicBool>) {
    let is_changed = Arc::new(AtomicBool::new(false));
    let flag = is_changed.clone();
    let address = relay(target, move |start, bytes| {
        if (start..start + bytes.len()).contains(&place) && !flag.swap(true, SeqCst) {
            bytes[place - start] ^= 0x40;
        }
    });
    (address, is_changed)
}

fn a_changed_byte_is_never_delivered_and_nothing_is_lost(rig: Rig) {
    // In the prefix of tcp's second frame, in a hello, in small messages and in large ones.
    for place in [60, 150, 400, 3000, 70_000, 200_000, 900_000, 1_300_000] {
        let (sender, receiver) = (rig.open(), rig.open());
        let (address, is_changed) = changing(receiver.address(), place);
        let (peer, lens) = (sender.add_peer(&address).unwrap(), SIZES.into_iter().cycle().take(8).enumerate());
        std::thread::scope(|scope| {
            let expected = lens.clone();
            let receiving = scope.spawn(|| expected.for_each(|(number, len)| expect_numbered(&receiver, number, len)));
            lens.for_each(|(number, len)| send_numbered(&sender, peer, number, len));
            assert!(idle_until(&sender, || receiving.is_finished()));
        });
        assert!(is_changed.load(SeqCst));
    }
}

/// The change ends a connection that has copied and lent batches of several messages under way.
fn a_pipeline_of_all_sizes_outlasts_a_changed_byte(rig: Rig) {
    for place in (1..=20).map(|step| step * 277_777) {
        let (sender, receiver) = (rig.open(), rig.open());
        let (address, is_changed) = changing(receiver.address(), place);
        let sizes = [8, 65_400, 300_000, 65_600, 5000, 131_000, 262_000, 1 << 20, 200_000];
        let (peer, lens) = (sender.add_peer(&address).unwrap(), sizes.into_iter().cycle().take(36).enumerate());
        let receive = |(_, len)| receiver.receive(receiver.buffer(len).unwrap()).start().unwrap();
        let send =
            |(number, len)| sender.send(peer, sender.buffer_from(numbered(number, len)).unwrap()).start().unwrap();
        let receives: Vec<_> = lens.clone().map(receive).collect();
        idle_during(&receiver, || {
            for sending in lens.clone().map(send).collect::<Vec<_>>() {
                sending.wait(PATIENCE).unwrap();
            }
        });
        idle_during(&sender, || {
            for ((number, len), receiving) in lens.zip(receives) {
                assert!(
                    receiving.wait(PATIENCE).unwrap().buffer[..] == numbered(number, len),
                    "{number} after {place}"
                );
            }
        });
        assert!(is_changed.load(SeqCst));
    }
}

/// A frame of tcp's with its prefix, and where its payload starts.
fn read_frame(from: &mut TcpStream) -> Option<(Vec<u8>, usize)> {
    let mut frame = vec![0; 16];
    from.read_exact(&mut frame).ok()?;
    let (start, len) = (16 + usize::from(frame[1]), number_of(&frame) >> 16);
    frame.resize(start + len, 0);
    from.read_exact(&mut frame[16..]).ok().map(|()| (frame, start))
}

/// Makes a handshake of its own with each of `ends`, and then seals for each what the other has sent. Counts those.
fn intercept(mut ends: [TcpStream; 2], relayed: &[AtomicUsize; 2]) {
    let noise = || snow::Builder::new("Noise_NN_25519_AESGCM_SHA256".parse().unwrap()).prologue(b"rfabric").unwrap();
    let mut handshakes = [noise().build_responder().unwrap(), noise().build_initiator().unwrap()];
    for (from, to) in [(0, 1), (1, 0)] {
        let (mut preamble, mut own) = ([0; 10], [0; 64]);
        ends[from].read_exact(&mut preamble).unwrap();
        let (frame, start) = read_frame(&mut ends[from]).unwrap();
        handshakes[from].read_message(&frame[start..], &mut []).unwrap();
        let len = handshakes[to].write_message(&[], &mut own).unwrap();
        ends[to].write_all(&[&preamble, &frame[..start], &own[..len]].concat()).unwrap();
    }
    let ciphers = handshakes.map(|handshake| Mutex::new(handshake.into_transport_mode().unwrap()));
    std::thread::scope(|scope| {
        for (from, to) in [(0, 1), (1, 0)] {
            let ([mut reader, mut writer], ciphers) = ([from, to].map(|end| ends[end].try_clone().unwrap()), &ciphers);
            scope.spawn(move || {
                while let Some((mut frame, start)) = read_frame(&mut reader) {
                    if let Some(record) = frame.get_mut(start + 2..) {
                        let mut plain = record.to_vec();
                        let len = ciphers[from].lock().unwrap().read_message(record, &mut plain).unwrap();
                        ciphers[to].lock().unwrap().write_message(&plain[..len], record).unwrap();
                        relayed[from].fetch_add(1, SeqCst);
                    }
                    _ = writer.write_all(&frame);
                }
                _ = writer.shutdown(Shutdown::Both);
            });
        }
    });
}

fn someone_in_the_middle_with_keys_of_their_own_is_refused(rig: Rig) {
    let (sender, receiver, relayed) = (rig.open(), rig.open(), Arc::new([0, 0].map(AtomicUsize::new)));
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), receiver.address().as_socket().unwrap());
    let (peer, counts) = (sender.add_peer(&listener.local_addr().unwrap().into()).unwrap(), relayed.clone());
    std::thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            intercept([caller, TcpStream::connect(target).unwrap()], &counts);
        }
    });
    let receiving = receiver.receive(receiver.buffer(8).unwrap()).start().unwrap();
    let sent = idle_during(&receiver, || sender.send(peer, sender.buffer(8).unwrap()).delivered().wait(PATIENCE));
    assert_eq!(sent.unwrap_err().error.kind(), ErrorKind::AccessDenied);
    assert!(relayed.iter().all(|count| count.load(SeqCst) > 0), "{relayed:?}");
    assert_eq!(receiving.wait(Duration::from_millis(50)).unwrap_err().error.kind(), ErrorKind::TimedOut);
}

fn a_peer_that_does_not_encrypt_is_refused_whichever_calls(rig: Rig) {
    let ends = [Endpoint::open(&rig.hints().encrypted()).unwrap(), Rig::new("tcp").open()];
    for (caller, called, says) in [(&ends[0], &ends[1], "does not encrypt"), (&ends[1], &ends[0], "demands encryption")]
    {
        called.receive(called.buffer(8).unwrap()).post(0).unwrap();
        let send = || caller.send(caller.add_peer(called.address()).unwrap(), caller.buffer(8).unwrap()).wait(PATIENCE);
        let error = idle_during(called, send).unwrap_err().error;
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::AccessDenied && text.contains(says) && text.contains("FI_RFABRIC_ENCRYPT"),
            "{text}"
        );
    }
}

fn what_cannot_be_encrypted_is_refused_by_name(rig: Rig) {
    for hints in [Hints::new().provider("udp").datagrams(), rig.plain_hints().datagrams(), rig.hints().public()] {
        let error = Endpoint::open(&hints.encrypted()).unwrap_err().to_string();
        assert!(error.contains("FI_RFABRIC_ENCRYPT"), "{error}");
    }
    Endpoint::open(&Hints::new().provider("shm").encrypted()).unwrap();
}

//! What someone on the path can see and do once `FI_RFABRIC_ENCRYPT` is asked for.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rfabric::{Address, Endpoint, ErrorKind, Hints, Rights};

use crate::rig::*;

on!([tcp]: a_capture_holds_no_payload_and_no_two_are_alike, what_cannot_be_encrypted_is_refused_by_name);
on!([encrypted]: a_changed_byte_is_never_delivered_and_nothing_is_lost);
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

fn a_changed_byte_is_never_delivered_and_nothing_is_lost(rig: Rig) {
    // In a hello, in small messages and in large ones.
    for place in [150, 400, 3000, 70_000, 200_000, 900_000, 1_300_000] {
        let (sender, receiver, is_changed) = (rig.open(), rig.open(), Arc::new(AtomicBool::new(false)));
        let flag = is_changed.clone();
        let address = relay(receiver.address(), move |start, bytes| {
            if (start..start + bytes.len()).contains(&place) && !flag.swap(true, SeqCst) {
                bytes[place - start] ^= 1;
            }
        });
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

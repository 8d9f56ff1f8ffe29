//! Accesses that a target must refuse, also after the key has been used with success, and those that it need not attend.

use std::time::{Duration, Instant};

use rfabric::{AtomicOp, Endpoint, ErrorKind, Peer, RemoteKey, Rights};

use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]: a_refused_access_touches_nothing_and_leaves_the_pair_working);
on!([shm, auto]: accesses_complete_while_their_target_computes, a_target_is_interrupted_again_and_with_no_free_descriptor);

const LEN: usize = 1 << 20;

/// Each kind of access to `len` bytes at the start of `key`, with whether it reads and whether it writes.
fn accesses(ours: &Endpoint, peer: Peer, key: RemoteKey, len: usize) -> Vec<((bool, bool), Result<(), ErrorKind>)> {
    let (buffer, operands) = (|| ours.buffer_from(vec![0xee; len]).unwrap(), vec![1u64; len.min(64) / 8]);
    let end = key.slice((len - size_of_val(&operands[..])) as u64..);
    let read = ours.read(peer, key, buffer()).wait(PATIENCE);
    if let Err(failed) = &read {
        assert!(failed.buffer.as_ref().unwrap()[..] == vec![0xee; len], "a refused read revealed something");
    }
    let outcomes = [
        ((true, false), read),
        ((false, true), ours.write(peer, key, buffer()).wait(PATIENCE)),
        ((false, true), ours.update(peer, end, AtomicOp::SUM, &operands).unwrap().wait(PATIENCE)),
        ((true, true), ours.fetch(peer, end, AtomicOp::SUM, &operands).unwrap().wait(PATIENCE)),
        ((true, true), ours.compare(peer, end, AtomicOp::CSWAP_NE, &operands, &operands).unwrap().wait(PATIENCE)),
    ];
    outcomes.into_iter().map(|(needs, outcome)| (needs, outcome.map(drop).map_err(|it| it.error.kind()))).collect()
}

/// The same key at another address, with no length to stop the caller.
pub fn moved(key: RemoteKey, to: impl Fn(u64) -> u64) -> RemoteKey {
    let bytes = key.to_bytes();
    let word = |index: usize| u64::from_le_bytes(*bytes[index * 8..].first_chunk().unwrap());
    assert_eq!(RemoteKey::new(word(0), word(1), word(2)), key);
    RemoteKey::new(word(0), to(word(1)), 2 * LEN as u64)
}

fn a_refused_access_touches_nothing_and_leaves_the_pair_working(rig: Rig) {
    let target = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        let rights = [Rights::ReadWrite, Rights::Read, Rights::Write, Rights::ReadWrite];
        let [both, readable, writable, brief] = rights.map(|rights| endpoint.expose(LEN, rights).unwrap());
        [&both, &readable, &writable, &brief].iter().for_each(|region| send_key(&endpoint, peer, region.key()));
        idle_during(&endpoint, listen);
        drop(brief);
        both.write(0, &numbered(7, LEN));
        // It may well take the place of the one that was closed.
        let successor = endpoint.expose(LEN, Rights::ReadWrite).unwrap();
        say("closed");
        echo(&endpoint, peer);
        assert!(both.to_vec() == numbered(7, LEN));
        assert!(readable.to_vec() == vec![0; LEN] && successor.to_vec() == vec![0; LEN]);
    });
    let ours = rig.open();
    let mut target = target.start(ours.address());
    let peer = answer(&ours);
    let [both, readable, writable, brief] = [(); 4].map(|()| receive_key(&ours));
    let expect = |case: &str, key, len, refusal, may: (bool, bool)| {
        for (index, ((reads, writes), outcome)) in accesses(&ours, peer, key, len).into_iter().enumerate() {
            let expected = if reads && !may.0 || writes && !may.1 { Err(refusal) } else { Ok(()) };
            assert_eq!(outcome, expected, "{case}: access {index} of {len} bytes");
        }
    };
    let (denied, nothing, lengths) = (ErrorKind::AccessDenied, (false, false), [8, 4096, LEN]);
    for len in lengths {
        [both, brief].into_iter().for_each(|key| expect("allowed", key, len, denied, (true, true)));
    }
    target.tell("");
    idle_during(&ours, || target.expect("closed"));
    for len in lengths {
        expect("past the end", moved(both, |start| start + (LEN + 8 - len) as u64), len, denied, nothing);
        expect("around the end of addresses", moved(both, |_| 0u64.wrapping_sub(len as u64)), len, denied, nothing);
        expect("read only", readable, len, denied, (true, false));
        expect("write only", writable, len, denied, (false, true));
        expect("closed", brief, len, ErrorKind::KeyRejected, nothing);
    }
    assert!(ours.read(peer, both, ours.buffer(LEN).unwrap()).wait(PATIENCE).unwrap().buffer[..] == numbered(7, LEN));
    converse(&ours, peer);
    assert!(idle_during(&ours, || target.wait()).success());
}

/// The initiator spins, sleeps, or makes no call either. The target makes none after it has given its key.
fn accesses_complete_while_their_target_computes(rig: Rig) {
    let target = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        // No peer can map this.
        let region = endpoint.expose_owned(vec![0; LEN], Rights::ReadWrite).unwrap();
        send_key(&endpoint, peer, region.key());
        for number in 0..3 {
            idle(&endpoint, Duration::from_millis(50));
            say("computing");
            while region.to_vec()[..8] != numbered(number + 1, 8) {
                std::thread::sleep(Duration::from_millis(1));
            }
            say("seen");
            listen();
        }
    });
    let ours = rig.open();
    let mut target = target.start(ours.address());
    let (peer, key) = (answer(&ours), receive_key(&ours));
    let write = |number| ours.write(peer, key, ours.buffer_from(numbered(number, 8)).unwrap());

    target.expect("computing");
    for len in [8, 4096, LEN] {
        assert!(accesses(&ours, peer, key, len).iter().all(|(_, outcome)| outcome.is_ok()), "{len} bytes");
    }
    write(1).wait(PATIENCE).unwrap();
    target.expect("seen");
    target.tell("");

    target.expect("computing");
    // More than one poll takes, and no receive for any of them.
    (0..200).for_each(|number| send_numbered(&ours, peer, number, 8));
    write(2).post(0).unwrap();
    let began = Instant::now();
    while ours.wait_event(Duration::ZERO).is_err() {
        assert!(began.elapsed() < PATIENCE, "the write never completed");
    }
    target.expect("seen");
    target.tell("");

    target.expect("computing");
    write(3).post(0).unwrap();
    target.expect("seen");
    outcome(&ours).unwrap();
    target.tell("");
    assert!(idle_during(&ours, || target.wait()).success());
}

fn a_target_is_interrupted_again_and_with_no_free_descriptor(rig: Rig) {
    const LEN: usize = 32 << 20;
    let target = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        let region = endpoint.expose_owned(vec![0; LEN], Rights::ReadWrite).unwrap();
        send_key(&endpoint, peer, region.key());
        say("computing");
        listen();
        // This takes the interrupts that have come, and only a part of the write.
        idle(&endpoint, Duration::ZERO);
        listen();
    });
    let ours = rig.open();
    let mut target = target.start(ours.address());
    let (peer, key) = (answer(&ours), receive_key(&ours));
    target.expect("computing");
    freeze(&target);
    let mut write = ours.write(peer, key, ours.buffer(LEN).unwrap()).start().unwrap();
    assert!(!write.finishes_within(Duration::from_millis(300)));
    crate::process::limit_descriptors(3);
    target.tell("");
    thaw(&target);
    write.wait(PATIENCE).unwrap();
    target.tell("");
    assert!(idle_during(&ours, || target.wait()).success());
}

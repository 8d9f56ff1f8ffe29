//! More unexpected messages than a receiver will keep.

use std::time::Duration;

use rfabric::ErrorKind;

use crate::bare::Bare;
use crate::holdings::heap;
use crate::process::{kibibytes, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]:
    a_flood_of_small_messages_stays_with_its_sender,
    a_flood_of_medium_messages_stays_with_its_sender,
    a_flood_of_large_messages_stays_with_its_sender,
    a_wanted_message_passes_thousands_of_unwanted_ones,
);
on!([tcp]: a_send_that_waits_for_its_delivery_is_not_copied);
on!(slowly [shm, auto, tcp, gni_sim]: a_flood_of_tiny_messages_stays_with_its_sender);

const FLOOD: usize = 400 << 20;
const GROWTH_KIB: usize = 64 << 10;

fn a_flood_of_tiny_messages_stays_with_its_sender(rig: Rig) {
    flood(rig, 128);
}

fn a_flood_of_small_messages_stays_with_its_sender(rig: Rig) {
    flood(rig, 8000);
}

fn a_flood_of_medium_messages_stays_with_its_sender(rig: Rig) {
    flood(rig, 60_000);
}

fn a_flood_of_large_messages_stays_with_its_sender(rig: Rig) {
    flood(rig, 4 << 20);
}

/// The first `count` numbered messages.
fn messages(count: usize, len: usize) -> impl Iterator<Item = &'static [u8]> {
    (0..count).map(move |number| &*numbered(number, len).leak())
}

fn flood(rig: Rig, len: usize) {
    let count = FLOOD.div_ceil(len);
    let sender = program(|address| {
        let sender = Bare::open(&rig.plain_hints(), 0);
        let (peer, mut unsent) = (sender.meet(address), messages(count, len).peekable());
        let (mut done, mut has_stalled) = (0, false);
        while done < count {
            while let Some(message) = unsent.peek() {
                match sender.send(peer, None, message, 0) {
                    Ok(()) => _ = unsent.next(),
                    Err(error) if error.kind() == ErrorKind::Again => break,
                    Err(error) => panic!("{error}"),
                }
            }
            if sender.completion(if has_stalled { PATIENCE } else { Duration::from_millis(300) }).is_some() {
                done += 1;
            } else {
                assert!(!std::mem::replace(&mut has_stalled, true), "only {done} have completed");
                say("stalled");
            }
        }
    });
    let ours = rig.open();
    let before = kibibytes("VmRSS");
    let window = ((4 << 20) / len).min(256);
    let buffers: Vec<_> = (0..window).map(|_| ours.buffer(len).unwrap()).collect();
    let mut sender = sender.start(ours.address());
    idle_during(&ours, || sender.expect("stalled"));

    (0..).zip(buffers).for_each(|(number, buffer)| ours.receive(buffer).post(number).unwrap());
    for next in window..count + window {
        let done = outcome(&ours).unwrap();
        let number = done.id as usize;
        assert!(done.buffer[..] == numbered(number, len), "message {number} starts with {:?}", &done.buffer[..8]);
        if next < count {
            ours.receive(done.buffer).post(next as u64).unwrap();
        }
    }
    let growth = kibibytes("VmHWM") - before;
    println!("the receiver grew by {growth} KiB");
    assert!(growth < GROWTH_KIB);
    assert!(idle_during(&ours, || sender.wait()).success());
}

fn a_wanted_message_passes_thousands_of_unwanted_ones(rig: Rig) {
    // Half of them are more than the receiver keeps.
    const UNWANTED: usize = 9000;
    const LEN: usize = 8000;
    let sender = program(|address| {
        let sender = Bare::open(&rig.plain_hints(), 0);
        let peer = sender.meet(address);
        messages(UNWANTED, LEN).for_each(|message| sender.send(peer, Some(1), message, 0).unwrap());
        for (number, len) in SIZES.into_iter().enumerate() {
            sender.send(peer, Some(2), numbered(number, len).leak(), 0).unwrap();
        }
        (0..UNWANTED + SIZES.len()).for_each(|_| _ = sender.completion(PATIENCE).unwrap());
    });
    let ours = rig.open();
    let mut sender = sender.start(ours.address());
    let wanted = SIZES.into_iter().enumerate().map(|(number, len)| (2, number, len));
    for (tag, number, len) in wanted.chain((0..UNWANTED).map(|number| (1, number, LEN))) {
        let done = ours.receive(ours.buffer(len).unwrap()).tag(tag).wait(PATIENCE).unwrap();
        assert!(done.buffer[..] == numbered(number, len), "message {number} of tag {tag}");
    }
    assert!(idle_during(&ours, || sender.wait()).success());
}

fn a_send_that_waits_for_its_delivery_is_not_copied(rig: Rig) {
    const LEN: usize = 100_000;
    let receiver = program(|address| expect_numbered(&caller(rig, address).0, 1, LEN));
    let sender = rig.open();
    let mut receiver = receiver.start(sender.address());
    let (peer, bytes) = (answer(&sender), sender.buffer_from(numbered(1, LEN)).unwrap());
    freeze(&receiver);
    let before = heap();
    let send = sender.send(peer, bytes).delivered().start().unwrap();
    assert!(heap() < before + LEN / 4, "{before} bytes have become {}", heap());
    thaw(&receiver);
    send.wait(PATIENCE).unwrap();
    assert!(receiver.wait().success());
}

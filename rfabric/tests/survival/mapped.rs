//! Regions that an initiator on the same host maps.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rfabric::{AtomicOp, Caps, Endpoint, ErrorKind, Peer, RemoteKey, Rights};
use rustix::mm::{MapFlags, ProtFlags};

use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto]:
    a_stopped_target_is_read_written_and_updated_within_the_rights_that_it_gave,
    nothing_is_written_once_the_region_has_closed_and_its_memory_is_let_go,
    atomics_hold_against_the_targets_own,
    a_counter_that_is_bound_later_sees_every_write,
    memory_that_both_map_already_needs_no_file,
    a_region_that_cannot_be_mapped_keeps_no_other_from_it,
    a_flag_that_the_target_clears_is_set_once,
    an_exit_does_not_wait_for_an_initiator_that_is_stopped,
);

const OURS: &str = "/memfd:rfabric-region";

fn mappings(name: &str) -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches(name).count()
}

/// Reads until this process has one more mapping of that name.
fn map(ours: &Endpoint, peer: Peer, key: RemoteKey, name: &str) {
    let (before, began) = (mappings(name), Instant::now());
    while mappings(name) == before {
        ours.read(peer, key, ours.buffer(8).unwrap()).wait(PATIENCE).unwrap();
        assert!(began.elapsed() < PATIENCE, "it was never mapped");
    }
}

fn write(ours: &Endpoint, peer: Peer, key: RemoteKey, number: usize, len: usize) -> Result<(), ErrorKind> {
    let written = ours.write(peer, key, ours.buffer_from(numbered(number, len)).unwrap()).wait(PATIENCE);
    written.map(drop).map_err(|failed| failed.error.kind())
}

fn a_stopped_target_is_read_written_and_updated_within_the_rights_that_it_gave(rig: Rig) {
    const LEN: usize = 100_000;
    let target = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        let [both, readable] = [Rights::ReadWrite, Rights::Read].map(|rights| endpoint.expose(LEN, rights).unwrap());
        [&both, &readable].iter().for_each(|region| send_key(&endpoint, peer, region.key()));
        idle_during(&endpoint, listen);
        assert!(both.to_vec() == [numbered(42, 8), numbered(LEN, LEN - 8)].concat() && readable.to_vec() == [0; LEN]);
    });
    let ours = rig.open();
    let mut target = target.start(ours.address());
    let peer = answer(&ours);
    let [both, readable] = [(); 2].map(|()| receive_key(&ours));
    [both, readable].into_iter().for_each(|key| map(&ours, peer, key, OURS));
    // Its reply can come before it has given the request's place in the ring back.
    assert!(idle_until(&ours, || {
        freeze(&target);
        let mut read = ours.read(peer, both, ours.buffer(8).unwrap()).start().unwrap();
        read.finishes_within(Duration::from_millis(100)) || {
            thaw(&target);
            assert!(read.finishes_within(PATIENCE));
            false
        }
    }));
    for len in [8, 4096, LEN] {
        write(&ours, peer, both, len, len).unwrap();
        assert!(
            ours.read(peer, both, ours.buffer(len).unwrap()).wait(PATIENCE).unwrap().buffer[..] == numbered(len, len)
        );
    }
    ours.update(peer, both, AtomicOp::SUM, &[1u64]).unwrap().wait(PATIENCE).unwrap();
    let swap = ours.compare(peer, both, AtomicOp::CSWAP, &[LEN as u64 + 1], &[42]).unwrap();
    assert_eq!(number_of(&swap.wait(PATIENCE).unwrap().buffer), LEN + 1);
    thaw(&target);

    assert_eq!(write(&ours, peer, readable, 1, 8), Err(ErrorKind::AccessDenied));
    let past_the_end = crate::access::moved(both, |start| start + LEN as u64 - 7);
    assert_eq!(write(&ours, peer, past_the_end, 1, 8), Err(ErrorKind::AccessDenied));
    target.tell("");
    assert!(idle_during(&ours, || target.wait()).success());
}

fn nothing_is_written_once_the_region_has_closed_and_its_memory_is_let_go(rig: Rig) {
    /// Long enough for a write to be under way at most closes.
    const LEN: usize = 1 << 20;
    const ROUNDS: usize = 20;
    let target = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        for _ in 0..ROUNDS {
            let region = endpoint.expose(LEN, Rights::ReadWrite).unwrap();
            let view = region.view(..);
            send_key(&endpoint, peer, region.key());
            assert!(idle_until(&endpoint, || region.words()[0].load(SeqCst) > 2));
            drop(region);
            // The view keeps the memory, and a message is the only way to look at it.
            let own = endpoint.add_peer(endpoint.address()).unwrap();
            let look = || {
                let receive = endpoint.receive(endpoint.buffer(LEN).unwrap()).start().unwrap();
                endpoint.send_from(own, &view).wait(PATIENCE).unwrap();
                receive.wait(PATIENCE).unwrap().buffer.to_vec()
            };
            let at_the_close = look();
            idle_during(&endpoint, listen);
            assert!(look() == at_the_close);
        }
        let region = endpoint.expose(8, Rights::Read).unwrap();
        send_key(&endpoint, peer, region.key());
        idle_during(&endpoint, listen);
        drop(region);
        say("closed");
        listen();
    });
    let ours = rig.open();
    let mut target = target.start(ours.address());
    let peer = answer(&ours);
    for _ in 0..ROUNDS {
        let key = receive_key(&ours);
        map(&ours, peer, key, OURS);
        assert_eq!((1..).find_map(|number| write(&ours, peer, key, number, LEN).err()), Some(ErrorKind::KeyRejected));
        target.tell("");
    }
    map(&ours, peer, receive_key(&ours), OURS);
    target.tell("");
    target.expect("closed");
    let began = Instant::now();
    while mappings(OURS) > 0 {
        assert!(began.elapsed() < PATIENCE, "an initiator that makes no call has kept the memory");
        std::thread::sleep(Duration::from_millis(1));
    }
    target.tell("");
    assert!(idle_during(&ours, || target.wait()).success());
}

fn atomics_hold_against_the_targets_own(rig: Rig) {
    const UPDATES: u64 = 20_000;
    let target = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        let region = endpoint.expose(16, Rights::ReadWrite).unwrap();
        send_key(&endpoint, peer, region.key());
        let [sum, is_over] = region.words() else { unreachable!() };
        let own = std::iter::from_fn(|| (is_over.load(SeqCst) == 0).then(|| sum.fetch_add(1, SeqCst))).count() as u64;
        assert_eq!(sum.load(SeqCst), own + UPDATES);
    });
    let ours = rig.open();
    let mut target = target.start(ours.address());
    let (peer, key) = (answer(&ours), receive_key(&ours));
    map(&ours, peer, key, OURS);
    for _ in 0..UPDATES {
        ours.update(peer, key, AtomicOp::SUM, &[1u64]).unwrap().wait(PATIENCE).unwrap();
    }
    write(&ours, peer, key.slice(8..), 1, 8).unwrap();
    assert!(idle_during(&ours, || target.wait()).success());
}

/// An initiator, its name for a target in this process, and that target.
fn neighbours(rig: Rig) -> (Endpoint, Peer, Endpoint) {
    let (ours, target) = (rig.open(), Endpoint::open(&rig.hints().caps(Caps::RMA_EVENT)).unwrap());
    let peer = ours.add_peer(target.address()).unwrap();
    (ours, peer, target)
}

fn a_counter_that_is_bound_later_sees_every_write(rig: Rig) {
    let (ours, peer, target) = neighbours(rig);
    let (region, counter) = (target.expose(8, Rights::ReadWrite).unwrap(), target.domain().counter().unwrap());
    map(&ours, peer, region.key(), OURS);
    region.count_writes(&counter).unwrap();
    (0..200).for_each(|number| write(&ours, peer, region.key(), number, 8).unwrap());
    assert_eq!(counter.read(), 200);
}

fn memory_that_both_map_already_needs_no_file(rig: Rig) {
    const LEN: usize = 1 << 16;
    let (ours, peer, target) = neighbours(rig);
    // SAFETY: the mapping is new, and is never removed.
    let memory = unsafe {
        let base =
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), LEN, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        std::slice::from_raw_parts_mut(base.unwrap().cast::<u8>(), LEN)
    };
    // It starts within the second page.
    let region = target.expose_owned(&mut memory[5000..], Rights::ReadWrite).unwrap();
    map(&ours, peer, region.key(), "/dev/zero (deleted)");
    write(&ours, peer, region.key(), 7, LEN - 5000).unwrap();
    assert!(region.to_vec() == numbered(7, LEN - 5000));
}

fn a_region_that_cannot_be_mapped_keeps_no_other_from_it(rig: Rig) {
    for first in [0, 1] {
        let (ours, peer, target) = neighbours(rig);
        let private = target.expose_owned(vec![0; 8], Rights::Write).unwrap();
        let shareable = target.expose(8, Rights::Write).unwrap();
        let (keys, before, began) = ([private.key(), shareable.key()], mappings(OURS), Instant::now());
        while mappings(OURS) == before {
            [first, 1 - first].into_iter().for_each(|index| write(&ours, peer, keys[index], 1, 8).unwrap());
            assert!(began.elapsed() < PATIENCE, "it was never mapped");
        }
    }
}

fn a_flag_that_the_target_clears_is_set_once(rig: Rig) {
    const WRITES: usize = 100_000;
    let (ours, peer, target) = neighbours(rig);
    let region = target.expose(8, Rights::ReadWrite).unwrap();
    map(&ours, peer, region.key(), OURS);
    std::thread::scope(|scope| {
        scope.spawn(|| (1..=WRITES).for_each(|number| write(&ours, peer, region.key(), number, 8).unwrap()));
        let mut last = 0;
        while last < WRITES as u64 {
            let taken = region.words()[0].swap(0, SeqCst);
            assert!(taken == 0 || taken > std::mem::replace(&mut last, taken), "{taken} has come twice");
        }
    });
}

fn an_exit_does_not_wait_for_an_initiator_that_is_stopped(rig: Rig) {
    const LEN: usize = 1 << 20;
    let both = program(|address| {
        if address.is_empty() {
            let endpoint = rig.open();
            say(endpoint.address());
            let (peer, region) = (answer(&endpoint), endpoint.expose(LEN, Rights::ReadWrite).unwrap());
            send_key(&endpoint, peer, region.key());
            idle_during(&endpoint, listen);
            std::process::exit(0);
        }
        let (endpoint, peer) = caller(rig, address);
        let (key, source) = (receive_key(&endpoint), endpoint.share(vec![1; LEN]).unwrap());
        map(&endpoint, peer, key, OURS);
        for number in 0.. {
            endpoint.write_from(peer, key, &source).wait(PATIENCE).unwrap();
            if number == 10 {
                say("writing");
            }
        }
    });
    for _ in 0..5 {
        let mut target = both.start("");
        let mut initiator = both.start(target.hear());
        initiator.expect("writing");
        std::thread::sleep(Duration::from_millis(5));
        freeze(&initiator);
        target.tell("");
        assert!(target.wait().success());
    }
}

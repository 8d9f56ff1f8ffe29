//! Suspending the process while it uses the devices.

use std::time::Duration;

use super::auto::{place, set};
use super::*;

/// What the kernel says that the process has of the RDMA stack: descriptors, mappings and pinned pages.
fn holdings() -> Vec<String> {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    let links = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| entry.unwrap().path().read_link());
    let mut found: Vec<_> = links.map(|target| target.display().to_string()).collect();
    found.extend(read("maps").lines().map(str::to_owned));
    found.retain(|line| line.contains("infiniband"));
    let is_pinned = |line: &&str| line.starts_with("VmPin") && !line.ends_with(" 0 kB");
    found.extend(read("status").lines().filter(is_pinned).map(str::to_owned));
    found
}

fn blockers() -> String {
    fabric_core::suspension::status()["blockers"].to_string()
}

#[track_caller]
fn suspend() {
    rfabric::suspend(Some(PATIENCE)).unwrap();
    assert_eq!((holdings(), &*blockers()), (vec![], "[]"));
}

fn resume() {
    rfabric::resume().unwrap();
}

#[test]
fn nothing_of_two_devices_is_held_and_transfers_and_keys_outlast_it() {
    run_test(|| {
        let [near, far] = places(&Config::default());
        let (mut one, mut other) = linked(&near, &far);
        let (addresses, mut memory) = ([one.address(), other.address()], pattern(70_000));
        let _region = other.register(&mut memory, 7).unwrap();
        one.resolve(&mut other, 7);
        assert_says(holdings().join("\n"), &["uverbs0", "uverbs1", "rdma_cm", "infinibandevent", "VmPin"]);
        assert_says(blockers(), &["device rxe0", "device rxe1", "1 RDMA connection of verbs endpoint"]);

        for polls in [0, 1, 3] {
            let messages = [5, 9000, 300_000].map(pattern);
            let (mut rooms, mut copy) = (messages.each_ref().map(|it| vec![0; it.len()]), vec![0; memory.len()]);
            // The large one is unexpected in the first round, so its offer outlasts the registration behind it.
            let (early, late) = rooms.split_at_mut(if polls == 0 { 2 } else { 3 });
            early.iter_mut().for_each(|room| other.receive(room));
            messages.iter().for_each(|message| one.send(message));
            one.read(&mut copy, 7);
            (0..polls).for_each(|_| [&mut other, &mut one].into_iter().for_each(Side::poll));
            suspend();
            assert_eq!(one.try_send(b"now", OpFlags::empty()).unwrap_err().kind(), ErrorKind::Again);
            resume();
            late.iter_mut().for_each(|room| other.receive(room));
            (0..4).for_each(|_| _ = one.finish(&mut other).unwrap());
            (0..3).for_each(|_| _ = other.finish(&mut one).unwrap());
            assert!(rooms == messages && copy == memory);

            // With the target not polling, only its device can have served this.
            one.resolve(&mut other, 7);
            copy.fill(0);
            one.read(&mut copy, 7);
            one.finish_alone().unwrap();
            assert!(copy == memory);
        }
        assert_eq!([one.address(), other.address()], addresses);
    });
}

#[test]
fn suspending_32_times_over_two_ports_needs_one_resumption() {
    run_test(|| {
        let [near, far] = places(&Config::default());
        let (mut one, mut other) = linked(&near, &far);
        (0..32).for_each(|_| suspend());
        resume();
        assert_carries(&mut other, &mut one, &pattern(50_000));
        // Each of these finds the last one's calls still under way.
        for _ in 0..4 {
            suspend();
            resume();
        }
        assert_carries(&mut one, &mut other, b"again");
    });
}

#[test]
fn an_address_that_is_a_number_refuses_by_name_and_carries_on() {
    run_test(|| {
        let [near, far] = places(&by_number());
        let refusal = || rfabric::suspend(Some(PATIENCE)).unwrap_err();
        let (mut one, mut other) = linked(&near, &far);
        assert_eq!(refusal().kind(), ErrorKind::Unsupported);
        assert_says(refusal(), &["verbs endpoint at GID", "queue pair", "cannot be suspended", "IP address"]);
        assert_carries(&mut one, &mut other, b"still");
        drop((one, other));

        let datagrams = Side::at(&near.with(|hints| hints.endpoint.kind = EndpointType::DGRAM));
        assert_says(refusal(), &["cannot be suspended"]);
        assert_says(blockers(), &["which cannot be suspended"]);
        let _domain = datagrams.domain.clone();
        drop(datagrams);
        suspend();
        resume();
    });
}

/// A message to an echo and back, with `meanwhile` between the send and the first poll.
fn bounce(side: &mut Side, meanwhile: fn()) {
    let (message, mut room) = (pattern(Echo::MAX_LEN), vec![0; Echo::MAX_LEN]);
    side.receive(&mut room);
    side.send(&message);
    meanwhile();
    side.finish_alone().and(side.finish_alone()).unwrap();
    assert!(room == message);
}

fn routes() -> Vec<String> {
    let status = fabric_core::suspension::status();
    let peers = status["endpoints"][0]["peers"].as_array().unwrap();
    peers.iter().map(|peer| peer["route"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn auto_keeps_verbs_for_a_peer_that_waits_and_finds_tcp_for_a_new_one() {
    run_test(|| {
        Echo::serve_if_started(|provider| {
            become_a_user(8 << 20);
            place(provider, "rdma1")
        });
        set("FI_AUTO_VERBS_TIMEOUT", "30000");
        let mut side = Side::at(&place("auto", "rdma0"));
        let _over_verbs = Echo::start("auto", &mut side);
        bounce(&mut side, || {});
        assert_says(holdings().join("\n"), &["uverbs0", "rdma_cm"]);
        bounce(&mut side, || {
            suspend();
            // The peer calls once a second, and is refused.
            std::thread::sleep(Duration::from_millis(1500));
            resume();
        });
        bounce(&mut side, || {});
        assert_eq!(routes(), ["verbs"]);

        // Verbs has a greeting and a pause for it by now, which tcp must not be given.
        let _over_tcp = Echo::start("tcp", &mut side);
        bounce(&mut side, || {
            suspend();
            resume();
        });
        assert_says(blockers(), &["1 RDMA connection", "1 TCP connection"]);
    });
}

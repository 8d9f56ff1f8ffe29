//! RMA is the device's, on `verbs` and on the default provider.

use super::*;

/// On one device and on the other. Without shared memory, `auto`'s are as on two hosts.
fn places_of(provider: &str) -> [Place; 2] {
    auto::set("FI_PROVIDER", "^shm");
    auto::set("FI_AUTO_VERBS_TIMEOUT", "30000");
    let names = if provider == "auto" { ["rdma0", "rdma1"] } else { ["rxe0", "rxe1"] };
    names.map(|name| auto::place(provider, name))
}

const STATISTICS: &str = "/dev/shm/device writes";

/// Two for [`by_device`].
fn recording(near: &Place, far: &Place) -> (Side, Side) {
    _ = std::fs::remove_file(STATISTICS);
    auto::set("FI_RFABRIC_STATS", STATISTICS);
    linked(near, far)
}

/// How many of its accesses the device has done.
fn by_device(initiator: Side) -> usize {
    drop(initiator);
    let record: serde_json::Value = serde_json::from_slice(&std::fs::read(STATISTICS).unwrap()).unwrap();
    record["by_device"].as_u64().unwrap() as usize
}

/// How many of `rounds` writes, each followed by a notice, the device has done.
fn device_writes([near, far]: &[Place; 2], rounds: usize, depth: usize) -> usize {
    let ((mut initiator, mut target), data, mut memory) = (recording(near, far), pattern(65_536), vec![0; 65_536]);
    let (_region, mut notice) = (target.register(&mut memory, 1).unwrap(), [0]);
    for round in 0..rounds + depth - 1 {
        if round < rounds {
            target.receive(&mut notice);
            initiator.write(&data, 1);
            initiator.send(b"!");
        }
        if round >= depth - 1 {
            initiator
                .finish(&mut target)
                .and(initiator.finish(&mut target))
                .and(target.finish(&mut initiator))
                .unwrap();
        }
    }
    assert!(memory == data);
    by_device(initiator)
}

fn assert_writes_are_the_devices(rounds: usize) {
    for (provider, depth) in [("auto", 1), ("auto", 64), ("verbs", 1), ("verbs", 64)] {
        let count = device_writes(&places_of(provider), rounds, depth);
        println!("{provider}, {depth} deep: {count} of {rounds}");
        assert!(count * 100 >= rounds * 99);
    }
}

#[test]
fn writes_that_notices_follow_are_the_devices() {
    run_test(|| assert_writes_are_the_devices(100));
}

#[test]
#[ignore = "takes minutes in the guest"]
fn ten_thousand_of_them_are() {
    run_test(|| assert_writes_are_the_devices(10_000));
}

#[test]
fn without_the_promise_that_pages_stay_auto_pins_none() {
    run_test(|| {
        let places = places_of("auto").map(|place| place.with(|hints| hints.domain.mr_mode = MrMode::empty()));
        assert_eq!(device_writes(&places, 4, 1), 0);
    });
}

fn serves_while_stopped(provider: &str) {
    let [near, far] = places_of(provider);
    Echo::serve_if_started(|_| far);
    let (mut initiator, data, mut room) = (Side::at(&near), pattern(Echo::MAX_LEN), vec![0; Echo::MAX_LEN]);
    let target = Echo::start(Echo::WITH_A_REGION, &mut initiator);
    initiator.read(&mut room, 1);
    initiator.finish_alone().unwrap();
    target.stop();
    initiator.try_write(&[data[..].into()], 1, OpFlags::DELIVERY_COMPLETE).unwrap();
    initiator.read(&mut room, 1);
    initiator.finish_alone().and(initiator.finish_alone()).unwrap();
    assert!(room == data);
}

#[test]
fn a_target_on_auto_serves_while_it_is_stopped() {
    run_test(|| serves_while_stopped("auto"));
}

#[test]
fn so_does_one_on_verbs() {
    run_test(|| serves_while_stopped("verbs"));
}

#[test]
fn cq_data_arrives_with_the_devices_writes() {
    run_test(|| {
        for provider in ["auto", "verbs"] {
            let ([near, far], data, mut memory) = (places_of(provider), pattern(20_000), vec![0; 20_000]);
            let (mut initiator, mut target) = recording(&near, &far);
            let _region = target.register(&mut memory, 1).unwrap();
            initiator.resolve_for_data(&mut target, 1);
            let all = (0..100).map(|number| number << (number % 3 * 20));
            for word in all.clone() {
                initiator.try_write_data(&data, 1, word, OpFlags::empty()).unwrap();
            }
            for word in all {
                initiator.finish(&mut target).unwrap();
                let entry = target.finish(&mut initiator).unwrap();
                assert_eq!((entry.len, entry.data, memory == data), (data.len(), word, true));
            }
            assert!(by_device(initiator) >= 100, "{provider}");
        }
    });
}

#[test]
fn a_connection_with_a_traffic_class_works() {
    run_test(|| {
        let [near, far] = places(&Config { traffic_class: Some(106), service_level: Some(3), ..Config::default() });
        scenarios::accesses_by_the_device(&near, &far);
    });
}

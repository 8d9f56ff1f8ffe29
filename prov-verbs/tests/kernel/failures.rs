//! Ports, devices and peers that go away.

use std::time::Duration;

use super::*;

/// The error of a send that is waiting for its receive when `mishap` is run.
fn after(config: &Config, mishap: &str) -> Error {
    auto::set("FI_RFABRIC_PEER_TIMEOUT", "5");
    let [near, far] = places(config);
    let ((mut sender, _receiver), message) = (linked(&near, &far), pattern(20_000));
    sender.send(&message);
    shell(mishap);
    sender.finish_alone().unwrap_err()
}

/// Runs `body` in a child, because a device cannot be replaced before the processes that used it have ended.
fn then_replace_the_devices(body: fn()) {
    let _change = Change(
        "ip link set rdma0 up
        for i in 0 1; do rdma link delete rxe$i 2>/dev/null || :; done
        for i in 0 1; do until rdma link add rxe$i type rxe netdev rdma$i; do sleep 0.1; done; done
        chmod 666 /dev/infiniband/*
        until [ $(rdma link | grep -c ACTIVE) = 2 ]; do sleep 0.1; done",
    );
    let mut status = -1;
    // SAFETY: the only other thread is the harness's, which is waiting.
    unsafe {
        if libc::fork() == 0 {
            libc::_exit(std::panic::catch_unwind(body).is_err().into());
        }
        libc::wait(&mut status);
    }
    assert_eq!(status, 0);
}

#[test]
fn a_port_that_goes_down() {
    // Soft-RoCE makes no more connections once it has tried to send on a link that is down.
    run_test(|| {
        then_replace_the_devices(|| {
            assert_says(after(&Config::default(), "ip link set rdma0 down"), &["rxe0 port 1", "down", "FI_ENETDOWN"]);
            assert_says(places(&Config::default())[0].offers().unwrap_err(), &["rxe0 port 1 is down"]);
        });
    });
}

#[test]
fn a_device_that_is_removed() {
    run_test(|| {
        then_replace_the_devices(|| {
            let error = after(&Config::default(), "rdma link delete rxe0 >/dev/null 2>&1 &");
            assert_says(error, &["rxe0 was removed", "FI_ENODEV"]);
        });
    });
}

#[test]
fn a_host_that_falls_silent() {
    run_test(|| {
        let config = Config { timeout: 14, keepalive: Some(Duration::from_millis(200)), ..by_number() };
        let _change = Change("ip address add 192.0.2.2/24 dev rdma1");
        let error = after(&config, "ip address del 192.0.2.2/24 dev rdma1");
        assert_says(error, &["cannot be reached from rxe0 port 1", "retries ran out, with retry_cnt 6 and timeout 14"]);
    });
}

#[test]
fn a_peer_that_is_killed_and_then_one_that_is_not_there() {
    run_test(|| {
        let [near, far] = places(&Config::default());
        Echo::serve_if_started(|_| far);
        let (mut sender, message) = (Side::at(&near), pattern(Echo::MAX_LEN));
        let echo = Echo::start("", &mut sender);
        sender.send(b"hello");
        sender.finish_alone().unwrap();
        // It takes no second message before this side has taken its first.
        (0..2).for_each(|_| sender.send(&message));
        sender.finish_alone().unwrap();
        drop(echo);
        assert_says(sender.finish_alone().unwrap_err(), &["192.0.2.2", "has no endpoint listening"]);
        assert_says(sender.failure_of_a_send(), &["192.0.2.2", "has no endpoint listening"]);
    });
}

#[test]
fn a_peer_that_is_killed_while_its_child_lives_and_then_restarts() {
    run_test(|| {
        // Only rdma_cm is left to tell.
        let [near, far] = places(&Config { keepalive: None, ..Config::default() });
        let own: Address = "fi_sockaddr_in://192.0.2.2:7471".parse().unwrap();
        Echo::serve_if_started(|_| far.with(|hints| hints.source = Some(own)));
        let (mut sender, message, mut room) = (Side::at(&near), pattern(Echo::MAX_LEN), vec![0; Echo::MAX_LEN]);
        let mut bystander = sender.greeted_from(&near);
        for _ in 0..2 {
            let echo = Echo::start(Echo::WITH_A_CHILD, &mut sender);
            sender.receive(&mut room);
            sender.send(&message);
            sender.finish_alone().and(sender.finish_alone()).unwrap();
            // It is only offered, so nothing is in flight.
            echo.stop();
            sender.send(&message);
            let (_child, start) = (echo.kill(), std::time::Instant::now());
            assert_says(sender.finish_alone().unwrap_err(), &["192.0.2.2:7471 has no endpoint listening"]);
            println!("the death was reported after {:?}", start.elapsed());
        }
        assert_carries(&mut bystander, &mut sender, b"still here");
    });
}

#[test]
fn a_partition_ends_within_the_peer_timeout_and_a_peer_that_does_not_poll_is_kept() {
    const LIMIT: Duration = Duration::from_secs(2);
    run_test(|| {
        auto::set("FI_RFABRIC_PEER_TIMEOUT", &LIMIT.as_secs().to_string());
        let [near, far] = places(&Config { rx_size: 8, ..Config::default().with_peer_timeout(LIMIT) });
        let ((mut sender, mut receiver), message, mut room) = (linked(&near, &far), pattern(20_000), [0; 4]);
        (0..20).for_each(|_| sender.send(b"wait"));
        std::thread::sleep(2 * LIMIT);
        for _ in 0..20 {
            receiver.receive(&mut room);
            receiver.finish(&mut sender).and(sender.finish(&mut receiver)).unwrap();
        }

        sender.send(&message);
        // Each end then drops the other's packets, and nobody is told.
        let partition = Change::new(
            "echo 0 >/proc/sys/net/ipv4/conf/all/accept_local",
            "echo 1 >/proc/sys/net/ipv4/conf/all/accept_local",
        );
        let start = std::time::Instant::now();
        assert_says(sender.finish_alone().unwrap_err(), &["192.0.2.2", "the retries ran out", "FI_ETIMEDOUT"]);
        println!("the partition was reported after {:?}", start.elapsed());
        assert!(start.elapsed() < 5 * LIMIT);
        drop(partition);
        until(|| sender.try_send(b"back", OpFlags::DELIVERY_COMPLETE).and_then(|()| sender.finish(&mut receiver)).ok());
    });
}

#[test]
fn an_address_that_nobody_has() {
    run_test(|| {
        let mut sender = Side::at(&places(&Config::default())[0]);
        sender.meet(&"fi_sockaddr_in://192.0.2.9:7471".parse().unwrap());
        sender.send(b"hello");
        assert_says(sender.finish_alone().unwrap_err(), &["192.0.2.9:7471 cannot be reached from rxe0 port 1"]);
    });
}

#[test]
fn a_user_without_permission_is_told() {
    run_test(|| {
        let _change = Change::new("chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*");
        let as_nobody = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(NOBODY)).unwrap();
            Verbs::default().ports().unwrap_err()
        };
        assert_says(
            std::thread::spawn(as_nobody).join().unwrap(),
            &["no permission to open rxe0", "/dev/infiniband/uverbs"],
        );
    });
}

#[test]
fn a_missing_library_is_named_and_without_rdma_cm_ports_still_work() {
    run_test(|| {
        let _rdma_cm = Change::new("mv /dev/infiniband/rdma_cm /dev", "mv /dev/rdma_cm /dev/infiniband");
        let verbs =
            Change::new("mount --bind /dev/null /usr/lib/*/libibverbs.so.1", "umount /usr/lib/*/libibverbs.so.1");
        assert_says(Verbs::default().ports().unwrap_err(), &["libibverbs.so.1 cannot be loaded", "install rdma-core"]);
        drop(verbs);
        let [near, far] = places(&Config::default());
        assert_eq!(linked(&near, &far).0.address().format(), AddressFormat::IB_UD);
    });
}

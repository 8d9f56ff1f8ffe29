//! Ports, devices and peers that go away.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use super::*;

/// The error of a send that is waiting for its receive when `mishap` strikes.
fn after(config: &Config, mishap: impl FnOnce() -> Change) -> (Error, Change) {
    let [near, far] = places(config);
    let ((mut sender, _receiver), message) = (linked(&near, &far), pattern(20_000));
    sender.send(&message);
    let change = mishap();
    (sender.finish_alone().unwrap_err(), change)
}

#[test]
fn a_port_that_goes_down() {
    run_test(|| {
        let up = "ip link set rdma0 up; until [ $(rdma link | grep -c ACTIVE) = 2 ]; do sleep 0.1; done";
        let (error, _change) = after(&Config::default(), || Change::new("ip link set rdma0 down", up));
        assert_says(error, &["rxe0 port 1", "down", "FI_ENETDOWN"]);
        assert_says(places(&Config::default())[0].offers().unwrap_err(), &["rxe0 port 1 is down"]);
    });
}

#[test]
fn a_host_that_falls_silent() {
    run_test(|| {
        let config = Config { timeout: 14, keepalive: Some(Duration::from_millis(200)), ..by_number() };
        // A device drops the packets for a GID that it does not have.
        let silence = || Change::new("ip address del 192.0.2.2/24 dev rdma1", "ip address add 192.0.2.2/24 dev rdma1");
        assert_says(
            after(&config, silence).0,
            &["cannot be reached from rxe0 port 1", "retries ran out, with retry_cnt 7 and timeout 14"],
        );
    });
}

#[test]
fn a_peer_that_is_killed_and_then_one_that_is_not_there() {
    const PEER: &str = "RFABRIC_TEST_IS_PEER";
    run_test(|| {
        let [near, far] = places(&Config::default());
        if std::env::var_os(PEER).is_some() {
            let mut side = Side::at(&far);
            println!("\n{}", side.address());
            return until(|| {
                side.poll();
                None
            });
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut peer = command.args(std::env::args_os().skip(1)).env(PEER, "1").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(peer.stdout.take().unwrap()).lines();
        let (mut sender, message) = (Side::at(&near), pattern(20_000));
        sender.meet(&lines.find_map(|line| line.unwrap().parse().ok()).unwrap());
        sender.send(b"hello");
        sender.finish_alone().unwrap();
        sender.send(&message);
        peer.kill().and_then(|()| peer.wait()).unwrap();
        assert_says(sender.finish_alone().unwrap_err(), &["192.0.2.2", "has closed or died"]);
        sender.send(b"hello");
        assert_says(sender.finish_alone().unwrap_err(), &["192.0.2.2", "has no endpoint listening"]);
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
        let _rdma_cm =
            Change::new("mount --bind /dev/null /usr/lib/*/librdmacm.so.1", "umount /usr/lib/*/librdmacm.so.1");
        let verbs =
            Change::new("mount --bind /dev/null /usr/lib/*/libibverbs.so.1", "umount /usr/lib/*/libibverbs.so.1");
        assert_says(Verbs::default().ports().unwrap_err(), &["libibverbs.so.1 cannot be loaded", "install rdma-core"]);
        drop(verbs);
        let [near, far] = places(&Config::default());
        assert_eq!(linked(&near, &far).0.address().format(), AddressFormat::IB_UD);
    });
}

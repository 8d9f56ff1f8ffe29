//! Who gets in with nothing set.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use rfabric::{Address, Domain, Endpoint, ErrorKind, RemoteKey, Rights};

use crate::connections::{accept, connect};
use crate::hosts::{Host, forward_from};
use crate::process::{Process, Program, can_run_under, listen, program, say};
use crate::rig::*;

on!([auto, tcp]:
    another_user_neither_sends_nor_reads_nor_writes,
    an_address_admits_another_user_on_another_host_through_resets_and_needs_no_file,
    one_users_client_finds_its_server_whatever_becomes_of_the_home,
    a_public_service_admits_another_user_but_is_not_trusted_with_a_key_set,
    a_public_service_can_call_its_client_again,
    a_server_that_drops_its_rights_keeps_its_key,
    a_first_inject_by_name_waits_at_a_stopped_server_after_its_sender_has_gone,
    a_listener_admits_only_its_user_and_the_holders_of_its_address,
    whoever_takes_a_dead_peers_port_cannot_pass_the_call_on,
    the_secret_is_in_no_log_and_no_statistics,
);

const OWNER: u32 = 60_001;
const OTHER: u32 = 60_002;

fn home(user: u32) -> PathBuf {
    format!("/dev/shm/home of {user}").into()
}

/// `false` has been reported as a skip.
fn make_users() -> bool {
    can_run_under(&["setpriv", "--reuid", &OWNER.to_string()]) && {
        for user in [OWNER, OTHER] {
            std::fs::create_dir(home(user)).unwrap();
            std::os::unix::fs::chown(home(user), Some(user), None).unwrap();
        }
        true
    }
}

/// Starts a process that begins with [`log_in`].
fn start(part: &Program, host: Option<&Host>, user: u32, words: &str) -> Process {
    let (variable, argument) = (format!("HOME={}", home(user).display()), format!("{user} {words}"));
    match host {
        Some(host) => host.start_with(&[&variable], part, argument),
        None => part.start_under(&[&variable], argument),
    }
}

/// Gives up root, and gives the rest of the argument. The test's own file may be one that only root can start.
fn log_in(argument: &str) -> Vec<&str> {
    let mut words = argument.split(' ');
    // SAFETY: it has no precondition.
    assert_eq!(unsafe { libc::setuid(words.next().unwrap().parse().unwrap()) }, 0);
    words.collect()
}

#[track_caller]
fn assert_is_refusal(error: &rfabric::Error) {
    let text = error.to_string();
    assert!(error.kind() == ErrorKind::AccessDenied && text.contains("same key"), "{text}");
}

#[track_caller]
fn succeed(processes: impl IntoIterator<Item = Process>) {
    for mut process in processes {
        assert!(process.wait().success());
    }
}

fn another_user_neither_sends_nor_reads_nor_writes(rig: Rig) {
    let part = program(|argument| match log_in(argument)[..] {
        ["serve", ip] => {
            let endpoint = rig.open_on(ip, PORT);
            let region = endpoint.expose(64, Rights::ReadWrite).unwrap();
            region.write(0, &[7; 64]);
            endpoint.receive(endpoint.buffer(8).unwrap()).post(0).unwrap();
            say(serde_json::to_string(&region.key().to_bytes()).unwrap());
            idle_during(&endpoint, listen);
            assert_eq!(region.to_vec(), [7; 64]);
        }
        [own_ip, ip, key] => {
            let (endpoint, key) =
                (rig.open_on(own_ip, None), RemoteKey::from_bytes(serde_json::from_str(key).unwrap()));
            let (peer, buffer) = (endpoint.add_peer_at(ip, PORT).unwrap(), || endpoint.buffer(8).unwrap());
            for failed in [
                endpoint.send(peer, buffer()).wait(PATIENCE),
                endpoint.write(peer, key, buffer()).wait(PATIENCE),
                endpoint.read(peer, key, buffer()).wait(PATIENCE),
            ] {
                let failed = failed.map(drop).unwrap_err();
                assert_is_refusal(&failed.error);
                assert!(failed.to_string().contains("rfabric key") && failed.buffer.unwrap()[..] == [0; 8]);
            }
        }
        _ => unreachable!(),
    });
    let (true, Some(host)) = (make_users(), Host::new(1)) else { return };
    let mut server = start(&part, None, OWNER, &format!("serve {}", host.near));
    let key = server.hear();
    let from = |ip| format!("{ip} {} {key}", host.near);
    succeed([start(&part, None, OTHER, &from(&host.near)), start(&part, Some(&host), OTHER, &from(&host.far))]);
    server.tell("");
    succeed([server]);
}

fn an_address_admits_another_user_on_another_host_through_resets_and_needs_no_file(rig: Rig) {
    let part = program(|argument| match log_in(argument)[..] {
        [ip] => {
            let endpoint = rig.open_on(ip, None);
            say(endpoint.address().to_string_with_secret());
            // It is told the caller's address with no secret, and has to call again by itself.
            let peer = answer(&endpoint);
            converse(&endpoint, peer);
            say("between");
            idle_during(&endpoint, listen);
            converse(&endpoint, peer);
        }
        [ip, address] => {
            let endpoint = rig.open_on(ip, None);
            let peer = meet(&endpoint, address);
            let own = endpoint.buffer_from(endpoint.address().to_string()).unwrap();
            endpoint.send(peer, own).tag(CALL).wait(PATIENCE).unwrap();
            echo(&endpoint, peer);
            echo(&endpoint, peer);
        }
        _ => unreachable!(),
    });
    let (true, Some(host)) = (make_users(), Host::new(1)) else { return };
    let mut server = start(&part, None, OWNER, &host.near);
    let client = start(&part, Some(&host), OTHER, &format!("{} {}", host.far, server.hear()));
    server.expect("between");
    freeze(&client);
    host.reset();
    server.tell("");
    std::thread::sleep(Duration::from_millis(100));
    thaw(&client);
    succeed([server, client]);
    assert!([OWNER, OTHER].iter().all(|&user| home(user).read_dir().unwrap().next().is_none()));
}

fn one_users_client_finds_its_server_whatever_becomes_of_the_home(rig: Rig) {
    let part = program(|argument| match log_in(argument)[..] {
        ["serve"] => {
            let endpoint = rig.open_at(PORT);
            say("open");
            converse(&endpoint, answer(&endpoint));
        }
        _ => {
            let (endpoint, peer) = caller(rig, &format!("fi_sockaddr_in://127.0.0.1:{PORT}"));
            echo(&endpoint, peer);
        }
    });
    if !make_users() {
        return;
    }
    let meet_by = |file: PathBuf| {
        let mut server = start(&part, None, OWNER, "serve");
        server.expect("open");
        succeed([start(&part, None, OWNER, "call"), server]);
        let found = file.metadata().unwrap();
        assert_eq!((found.uid(), found.mode() & 0o777), (OWNER, 0o600));
        std::fs::remove_file(file).unwrap();
    };
    let of_host = PathBuf::from(format!("/dev/shm/rfabric-key-{OWNER}"));
    meet_by(home(OWNER).join(".rfabric-key"));
    std::fs::set_permissions(home(OWNER), Permissions::from_mode(0o500)).unwrap();
    meet_by(of_host.clone());
    std::fs::remove_dir(home(OWNER)).unwrap();
    meet_by(of_host);
}

fn a_public_service_admits_another_user_but_is_not_trusted_with_a_key_set(rig: Rig) {
    let part = program(|argument| match log_in(argument)[..] {
        ["serve"] => {
            let endpoint = Endpoint::open(&rig.hints().public()).unwrap();
            say(endpoint.address().to_string_with_secret());
            converse(&endpoint, answer(&endpoint));
        }
        [address] => {
            let wary = Endpoint::open(&rig.hints().auth_key("of the job")).unwrap();
            assert_is_refusal(
                &wary.send(meet(&wary, address), wary.buffer(8).unwrap()).wait(PATIENCE).unwrap_err().error,
            );
            let (endpoint, peer) = caller(rig, address);
            echo(&endpoint, peer);
        }
        _ => unreachable!(),
    });
    if make_users() {
        let mut server = start(&part, None, OWNER, "serve");
        succeed([start(&part, None, OTHER, &server.hear()), server]);
    }
}

fn a_public_service_can_call_its_client_again(rig: Rig) {
    let part = program(|argument| match log_in(argument)[..] {
        [ip] => {
            let endpoint = Endpoint::open(&rig.hints().public().bind(ip, PORT)).unwrap();
            say("open");
            let peer = answer(&endpoint);
            converse(&endpoint, peer);
            say("between");
            idle_during(&endpoint, listen);
            converse(&endpoint, peer);
        }
        [ip, server] => {
            let endpoint = rig.open_on(ip, None);
            let peer = endpoint.add_peer_at(server, PORT).unwrap();
            call(&endpoint, peer);
            echo(&endpoint, peer);
            echo(&endpoint, peer);
        }
        _ => unreachable!(),
    });
    let (true, Some(host)) = (make_users(), Host::new(1)) else { return };
    let mut server = start(&part, None, OWNER, &host.near);
    server.expect("open");
    let client = start(&part, Some(&host), OTHER, &format!("{} {}", host.far, host.near));
    server.expect("between");
    freeze(&client);
    host.reset();
    server.tell("");
    std::thread::sleep(Duration::from_millis(100));
    thaw(&client);
    succeed([server, client]);
}

fn a_server_that_drops_its_rights_keeps_its_key(rig: Rig) {
    let part = program(|argument| {
        let endpoint = rig.open_at(PORT);
        log_in(argument);
        // By then the key is due to be read again.
        std::thread::sleep(Duration::from_millis(1100));
        say("open");
        converse(&endpoint, answer(&endpoint));
    });
    if make_users() {
        let mut server = part.start(OWNER);
        server.expect("open");
        let (endpoint, peer) = caller(rig, &format!("fi_sockaddr_in://127.0.0.1:{PORT}"));
        echo(&endpoint, peer);
        succeed([server]);
    }
}

fn a_first_inject_by_name_waits_at_a_stopped_server_after_its_sender_has_gone(rig: Rig) {
    let part = program(|role| {
        if role == "serve" {
            let endpoint = rig.open_at(PORT);
            say("open");
            return expect_numbered(&endpoint, 7, 8);
        }
        let endpoint = rig.open();
        endpoint.inject(endpoint.add_peer_at("127.0.0.1", PORT).unwrap(), None, &numbered(7, 8)).unwrap();
        idle(&endpoint, Duration::from_millis(200));
        // SAFETY: it has no precondition.
        unsafe { libc::_exit(0) }
    });
    let mut server = part.start("serve");
    server.expect("open");
    freeze(&server);
    succeed([part.start("call")]);
    thaw(&server);
    succeed([server]);
}

fn a_listener_admits_only_its_user_and_the_holders_of_its_address(rig: Rig) {
    let open = || Domain::open(&rig.plain_hints().connected()).unwrap();
    let part = program(|argument| match log_in(argument)[..] {
        ["serve"] => {
            let listener = open().listen().unwrap();
            say(listener.address().unwrap().to_string_with_secret());
            let _connections = [(); 2].map(|()| accept(&listener));
            listen();
            assert_eq!(listener.wait_caller(Duration::from_millis(50)).unwrap_err().kind(), ErrorKind::TimedOut);
        }
        ["refused", address] => {
            assert_is_refusal(
                &open().connect(&address.parse().unwrap(), b"").unwrap().wait(PATIENCE).unwrap_err().error,
            );
        }
        [_, address] => drop(connect(&open(), address)),
        _ => unreachable!(),
    });
    if !make_users() {
        return;
    }
    let mut server = start(&part, None, OWNER, "serve");
    let whole = server.hear();
    let plain = whole.parse::<Address>().unwrap();
    for (user, words) in [
        (OTHER, format!("refused {plain}")),
        (OTHER, format!("admitted {whole}")),
        (OWNER, format!("admitted {plain}")),
    ] {
        succeed([start(&part, None, user, &words)]);
    }
    server.tell("");
    succeed([server]);
}

fn whoever_takes_a_dead_peers_port_cannot_pass_the_call_on(rig: Rig) {
    let (caller, bystander, gone) = (rig.open(), rig.open(), rig.open_at(PORT).address().clone());
    bystander.receive(bystander.buffer(8).unwrap()).post(0).unwrap();
    forward_from(gone.as_socket().unwrap(), bystander.address());
    let send = || caller.send(caller.add_peer(&gone).unwrap(), caller.buffer(8).unwrap()).wait(PATIENCE);
    let error = idle_during(&bystander, send).unwrap_err().error;
    assert!(error.kind() == ErrorKind::ConnectionReset && error.to_string().contains("another name"), "{error}");
}

fn the_secret_is_in_no_log_and_no_statistics(rig: Rig) {
    let part = program(|_| {
        let ends = [rig.open(), rig.open()];
        let peer = ends[0].add_peer(ends[1].address()).unwrap();
        idle_during(&ends[1], || ends[0].send(peer, ends[0].buffer(8).unwrap()).delivered().wait(PATIENCE).unwrap());
        let status = rfabric::raw::suspension::status();
        eprintln!("{ends:?} {:?} {:?} {status:?}", ends[0].address_of(peer), ends[0].info());
        for end in &ends {
            say(end.address().to_string_with_secret());
        }
    });
    let logged = ["FI_LOG_LEVEL=debug", "FI_RFABRIC_STATS=/dev/shm/said", "sh", "-c", r#""$@" 2>>/dev/shm/said"#, "sh"];
    let mut process = part.start_under(&logged, "");
    let addresses = [process.hear(), process.hear()];
    succeed([process]);
    let said = std::fs::read_to_string("/dev/shm/said").unwrap();
    for (plain, digits) in addresses.iter().map(|address| address.split_once('#').unwrap()) {
        let listed = format!("{:?}", &u64::from_str_radix(digits, 16).unwrap().to_be_bytes()[..4]);
        assert!(
            said.contains(plain) && !said.contains(&digits[..8]) && !said.contains(listed.trim_matches(['[', ']'])),
            "{said}"
        );
    }
}

//! `auto` on a host with an active port.

use super::*;

fn place(provider: &str, interface: &str) -> Place {
    let hints =
        Place::new(Verbs::default(), interface).with(|hints| hints.fabric.prov_name = Some(provider.to_owned())).hints;
    Place { registry: rfabric::registry(), hints }
}

/// The routes of an `auto` endpoint's messages to a peer of `provider`, and of the answers.
fn routes(provider: &str, user: u32) -> Vec<String> {
    let file = format!("/dev/shm/routes-{provider}-{user}");
    // SAFETY: the library's threads read no variable.
    unsafe { std::env::set_var("FI_RFABRIC_STATS", &file) };
    let (mut one, far) = (Side::at(&place("auto", "rdma0")), place(provider, "rdma1"));
    // Shared memory does not reach another user, who thus stands for another host.
    let open = move || {
        rustix::thread::set_thread_res_uid(None, rustix::process::Uid::from_raw(user), None).unwrap();
        Side::at(&far)
    };
    let mut other = std::thread::spawn(open).join().unwrap();
    one.meet(&other.address());
    other.meet(&one.address());
    for len in [5, 100_000] {
        assert_carries(&mut one, &mut other, &pattern(len));
        assert_carries(&mut other, &mut one, &pattern(len));
    }
    drop((one, other));
    let records = std::fs::read_to_string(file).unwrap();
    let records = records.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    records.flat_map(|record| record["sent"].as_object().unwrap().keys().cloned().collect::<Vec<_>>()).collect()
}

#[test]
fn it_uses_verbs_for_the_remote_peers_that_verbs_reaches() {
    run_test(|| {
        assert_eq!(routes("auto", 0), ["shm", "shm"]);
        assert_eq!(routes("auto", NOBODY), ["verbs", "verbs"]);
        assert_eq!(routes("tcp", 0), ["tcp", "tcp"]);
    });
}

#[test]
fn verbs_ranks_ahead_of_tcp_with_a_domain_for_each_port() {
    run_test(|| {
        let offers = place("", "").offers().unwrap();
        let names: Vec<_> = offers
            .into_iter()
            .map(|it| format!("{} {}", it.fabric.prov_name.unwrap(), it.domain.name.unwrap()))
            .collect();
        let verbs = names.iter().position(|name| !name.starts_with("auto")).unwrap();
        assert!(names[0].starts_with("auto rdma") && names[verbs + 2].starts_with("tcp"), "{names:?}");
        assert_eq!(names[verbs..][..2], ["verbs rxe0", "verbs rxe1"]);
    });
}

//! `auto` on a host with an active port.

use super::*;

pub fn place(provider: &str, interface: &str) -> Place {
    let hints =
        Place::new(Verbs::default(), interface).with(|hints| hints.fabric.prov_name = Some(provider.to_owned())).hints;
    Place { registry: rfabric::registry(), hints }
}

pub fn set(variable: &str, value: &str) {
    // SAFETY: the library's threads read no variable.
    unsafe { std::env::set_var(variable, value) };
}

/// The route of an `auto` endpoint's messages to a peer.
fn route_to(peer: &str) -> String {
    let file = format!("/dev/shm/route to {peer}");
    _ = std::fs::remove_file(&file);
    set("FI_RFABRIC_STATS", &file);
    let mut side = Side::at(&place("auto", "rdma0"));
    let _echo = Echo::start(peer, &mut side);
    for message in [5, Echo::MAX_LEN].map(pattern) {
        let mut room = vec![0; message.len()];
        side.receive(&mut room);
        side.send(&message);
        side.finish_alone().and(side.finish_alone()).unwrap();
        assert!(room == message);
    }
    drop(side);
    let record: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    record["sent"].as_object().unwrap().keys().cloned().collect()
}

#[test]
fn it_uses_verbs_for_the_remote_peers_that_verbs_reaches() {
    run_test(|| {
        Echo::serve_if_started(|peer| {
            // Shared memory does not reach another user, who thus stands for another host.
            if peer.ends_with("remote") {
                become_a_user(8 << 20);
            }
            place(peer.split(' ').next().unwrap(), "rdma1")
        });
        // An emulated host can be slow to answer.
        set("FI_AUTO_VERBS_TIMEOUT", "30000");
        assert_eq!(["auto", "auto remote", "tcp remote"].map(route_to), ["shm", "verbs", "tcp"]);
        for timeout in ["1", "0"] {
            set("FI_AUTO_VERBS_TIMEOUT", timeout);
            assert_eq!(route_to("auto remote"), "tcp");
        }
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

//! Servers and clients that share a node: `docs/report-e.md`.

use super::*;

const MANUAL: &str = include_str!("../../../docs/report-e.md");

const REQUEST_LEN: usize = 64 << 10;

/// A server or a client in a process of its own. It does what the test says, line by line.
fn member() {
    let mut side = Side::of(GniSim::default());
    let mut bytes = vec![0; REQUEST_LEN];
    while let Some(line) = listen() {
        match line.split_once(' ').unwrap_or((&line, "")) {
            ("enable", _) => say(&side.endpoint.enable().map_or_else(|error| error.to_string(), |()| "enabled".into())),
            ("address", _) => say(&side.endpoint.address().unwrap().to_string()),
            (role, address) => {
                side.meet(&address.parse().unwrap());
                if role == "serve" {
                    side.receive(bytes.as_mut_slice().into());
                    side.finish_alone().unwrap();
                    bytes.reverse();
                    side.send(bytes[..].into());
                    side.finish_alone().unwrap();
                } else {
                    let request = pattern(REQUEST_LEN);
                    side.receive(bytes.as_mut_slice().into());
                    side.send(request[..].into());
                    (0..2).for_each(|_| side.finish_alone().unwrap());
                    assert!(bytes.iter().eq(request.iter().rev()));
                }
                say("done");
            }
        }
    }
}

fn start(count: usize, node: u16, policy: &str) -> Vec<Helper> {
    let environment = [("FI_GNI_SIM_NODE", &*node.to_string()), ("FI_GNI_SIM_MR_CACHE", policy)];
    (0..count).map(|_| Helper::start("member", &environment)).collect()
}

fn ask(member: &mut Helper, order: &str) -> String {
    member.tell(order);
    member.hear()
}

/// The first half are servers, and each answers one client of the second half.
fn exchange(members: &mut [Helper]) {
    let (servers, clients) = members.split_at_mut(members.len() / 2);
    for (server, client) in servers.iter_mut().zip(clients) {
        let (server_address, client_address) = (ask(server, "address"), ask(client, "address"));
        server.tell(&format!("serve {client_address}"));
        client.tell(&format!("call {server_address}"));
        assert_eq!([server.hear(), client.hear()], ["done"; 2]);
    }
}

/// The manual shows the error as it is on node 0.
fn assert_is_in_the_manual(error: &str, node: u16, holdings: &str) {
    assert!(error.starts_with("fi_enable(") && error.contains(holdings), "{error}");
    assert!(MANUAL.contains(&error.replace(&format!("node {node} "), "node 0 ")), "{error}");
}

#[test]
fn under_the_old_policy_the_third_process_of_a_node_is_told_why_it_cannot_enable() {
    if role().is_some() {
        return member();
    }
    let node = support::fresh_node().id;
    let mut members = start(4, node, "udreg");
    let answers: Vec<_> = members.iter_mut().map(|member| ask(member, "enable")).collect();
    assert_eq!(answers[..2], ["enabled"; 2]);
    for error in &answers[2..] {
        assert_is_in_the_manual(error, node, "4096 per node, this process holds 0 and others hold 4096");
    }

    // The refusal changed nothing, so once the servers are killed the clients can enable after all.
    members.drain(..2);
    members.iter_mut().for_each(|member| assert_eq!(ask(member, "enable"), "enabled"));
    exchange(&mut members);
}

#[test]
fn under_the_old_policy_so_is_the_third_domain_of_a_process() {
    let mut config = Config { cache: CachePolicy::Udreg, ..config() };
    config.node.limits.udreg_scope = prov_gni_sim::ugni::Scope::Process;
    let _servers = pair(config);
    for client in [(); 2].map(|()| Side::of(GniSim::new(config))) {
        let error = client.endpoint.enable().unwrap_err().to_string();
        assert_is_in_the_manual(&error, config.node.id, "4096 per process, this process holds 4096");
    }
}

#[test]
fn halving_the_claim_only_moves_the_failure() {
    let mut config = Config { cache: CachePolicy::Udreg, ..config() };
    config.tuning.set(Knob::UdregClaim, 1024).unwrap();
    let _four = [pair(config), pair(config)];
    assert_eq!(Side::of(GniSim::new(config)).endpoint.enable().unwrap_err().kind(), ErrorKind::NoSpace);
}

#[test]
fn with_the_default_cache_4_processes_run_and_so_do_32() {
    if role().is_some() {
        return member();
    }
    for count in [4, 32] {
        let node = support::fresh_node();
        let mut members = start(count, node.id, "");
        members.iter_mut().for_each(|member| assert_eq!(ask(member, "enable"), "enabled"));
        let in_use = [Resource::MemoryDescriptors, Resource::UdregEntries].map(|kind| node.in_use(kind).unwrap());
        assert_eq!(in_use, [count as u32, 0]);
        exchange(&mut members);
    }
}

#[test]
fn with_the_default_cache_so_do_32_domains_of_one_process() {
    let mut config = config();
    config.node.limits.udreg_scope = prov_gni_sim::ugni::Scope::Process;
    let (request, mut pairs) = (pattern(REQUEST_LEN), [(); 16].map(|()| pair(config)));
    pairs.iter_mut().for_each(|(client, server)| assert!(carry(client, server, request[..].into()) == request));
}

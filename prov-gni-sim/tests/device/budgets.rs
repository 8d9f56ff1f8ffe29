use fabric_core::ErrorKind;

use super::*;
use crate::support::process::{Helper, listen, role, say};

#[test]
fn processes_share_a_node_and_a_killed_one_gives_its_share_back() {
    let all = [Resource::MemoryDescriptors, Resource::CompletionQueues, Resource::UdregEntries];
    if let Some(id) = role() {
        let node = Node { id: id.parse().unwrap(), ..Node::default() };
        let _claims = all.map(|resource| node.claim(resource, 1000).unwrap());
        say("claimed");
        return drop(listen());
    }
    let node = support::fresh_node();
    let mut helpers = [(); 2].map(|()| Helper::start(&node.id.to_string(), &[]));
    helpers.iter_mut().for_each(|helper| assert_eq!(helper.hear(), "claimed"));
    for (resource, limit) in all.into_iter().zip([3686, 2037, 4096]) {
        let held = limit - 2000;
        let _rest = node.claim(resource, held).unwrap();
        let (node_id, scope) = (node.id, Scope::Node);
        let shortage = Shortage { node: node_id, resource, limit, scope, wanted: 1, held, held_by_others: 2000 };
        assert_eq!(node.claim(resource, 1).err(), Some(Refusal::Short(shortage)));
        assert_eq!(support::fresh_node().in_use(resource), Ok(0));
    }
    let alone = Node { limits: Limits { udreg_scope: Scope::Process, ..node.limits }, ..node };
    assert!(alone.claim(Resource::UdregEntries, 4096).is_ok());

    let [first, _second] = helpers;
    drop(first);
    assert_eq!(all.map(|resource| node.in_use(resource).unwrap()), [1000; 3]);
}

#[test]
fn processes_that_race_never_exceed_a_budget() {
    if let Some(id) = role() {
        let node = Node { id: id.parse().unwrap(), ..Node::default() };
        say("ready");
        listen();
        let claims: Vec<_> = std::iter::from_fn(|| node.claim(Resource::MemoryDescriptors, 1).ok()).collect();
        say(&claims.len().to_string());
        return drop(listen());
    }
    let node = support::fresh_node();
    let mut helpers = [(); 2].map(|()| Helper::start(&node.id.to_string(), &[]));
    helpers.iter_mut().for_each(|helper| assert_eq!(helper.hear(), "ready"));
    helpers.iter_mut().for_each(|helper| helper.tell("go"));
    assert_eq!(helpers.iter_mut().map(|helper| helper.hear().parse::<u32>().unwrap()).sum::<u32>(), 3686);
}

#[test]
fn a_nic_takes_two_queues_and_a_registration_one_descriptor() {
    let mut attr = attr();
    attr.node.limits.completion_queues = 5;
    let pair = Pair::new(attr);
    assert_eq!(Nic::attach(attr, || {}).err().unwrap().kind(), ErrorKind::Busy);
    let pages = Pages::filled(PAGE_LEN, 0);
    let registration = pair.register(&pages, ALL);
    let in_use =
        || [Resource::CompletionQueues, Resource::MemoryDescriptors].map(|kind| attr.node.in_use(kind).unwrap());
    assert_eq!(in_use(), [4, 1]);
    drop((pair, registration));
    assert_eq!(in_use(), [0, 0]);
}

#[test]
fn cdm_ids_hold_the_process_id_and_are_not_shared() {
    let attr = attr();
    let nic = listening(attr);
    assert_eq!(nic.name().cdm_id >> 12, std::process::id() & 0xfff);
    let again = Nic::attach(NicAttr { cdm_id: Some(nic.name().cdm_id), ..attr }, || {}).unwrap().listen();
    assert_eq!(again.err().unwrap().kind(), ErrorKind::AddressInUse);
}

//! The cases, by topic.

mod atomics;
mod connections;
mod contexts;
mod counters;
mod datagrams;
mod lifecycle;
mod messages;
mod multi_receive;
mod negotiation;
mod promises;
mod rma;
mod sets;
mod sources;
mod tables;
mod tags;
mod threads;
mod triggers;
mod waiting;

use fabric_core::Caps;

use crate::case::{Topic, needs};
use crate::{Case, Group};

pub(crate) fn all() -> Vec<Case> {
    type Add = fn(&mut Topic<'_>);
    let topics: [(_, _, _, Add); 21] = [
        ("info", "fi_getinfo(3)", Group::Manual, negotiation::add),
        ("lifecycle", "fi_endpoint(3)", Group::Manual, lifecycle::add),
        ("av", "fi_av(3)", Group::Manual, tables::add_address_vectors),
        ("mr", "fi_mr(3)", Group::Manual, tables::add_regions),
        ("msg", "fi_msg(3)", Group::Manual, |topic| messages::add(topic, None)),
        ("tagged", "fi_tagged(3)", Group::Manual, |topic| messages::add(topic, Some(7))),
        ("tagged", "fi_tagged(3)", Group::Manual, tags::add),
        ("multi_recv", "fi_msg(3)", Group::Manual, multi_receive::add),
        ("rma", "fi_rma(3)", Group::Manual, rma::add),
        ("atomic", "fi_atomic(3)", Group::Manual, atomics::add),
        ("counter", "fi_cntr(3)", Group::Manual, counters::add),
        ("cq", "fi_cq(3)", Group::Manual, waiting::add),
        ("cm", "fi_cm(3)", Group::Manual, connections::add),
        ("dgram", "fi_endpoint(3)", Group::Manual, datagrams::add),
        ("context", "fi_endpoint(3)", Group::Manual, contexts::add),
        ("trigger", "fi_trigger(3)", Group::Manual, triggers::add),
        ("av", "fi_av(3)", Group::Manual, sources::add),
        ("set", "fi_poll(3)", Group::Core, sets::add),
        ("threads", "fi_domain(3)", Group::Manual, threads::add),
        ("promise", "rfabric", Group::Promise, promises::add_transfers),
        ("promise", "rfabric", Group::Promise, promises::add_failures),
    ];
    let mut cases = Vec::new();
    for (prefix, page, group, add) in topics {
        add(&mut Topic { cases: &mut cases, prefix, page, group });
    }
    let connected = connections::over_connections(&cases);
    cases.extend(connected);
    cases
}

/// What a run between hosts tries first, so that a firewall does not cost every case its patience.
pub(crate) fn reach() -> Case {
    let mut cases = Vec::new();
    let mut topic = Topic { cases: &mut cases, prefix: "hosts", page: "fi_msg(3)", group: Group::Manual };
    let rule = "A message passes each way between the hosts. If none does, `rfabric doctor --peer` says why.";
    topic.both("reach", rule, needs(Caps::MSG), |side| {
        let room = side.empty(8);
        let receiving = side.receive(room).post();
        side.all_done([side.send(side.filled(8, 1)).post(), receiving]);
        room.holds_pattern(1);
    });
    cases.remove(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_cases_share_a_name() {
        let mut names: Vec<_> = super::all().into_iter().map(|case| case.name).collect();
        names.sort();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}

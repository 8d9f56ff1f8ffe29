use std::time::Duration;

use fabric_core::{BindFlags, Caps, Context, CqAttr, ErrorKind, PollMember, WaitObject};

use crate::case::{Topic, needs};
use crate::rig::{Must, optional, refusal};

pub(super) fn add(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG);
    topic.solo(
        "poll",
        "A poll names the members that have news, and a member cannot close.",
        msg.counting(BindFlags::RECV),
        |side| {
            let (set, mut found) = (side.domain.open_poll_set(), [Context::default(); 4]);
            let idle = side.domain.open_completion_queue(&CqAttr::default()).must();
            let members =
                [PollMember::Queue(&idle), PollMember::Queue(&side.queue), PollMember::Counter(side.counter())];
            members.into_iter().zip(1..).for_each(|(member, number)| set.add(member, Context(number)).must());
            assert_eq!((set.poll(&mut found), refusal(idle.check_close()).kind()), (0, ErrorKind::Busy));
            let posted = [side.receive(side.empty(8)).post(), side.send(side.empty(8)).peer(side.own_addr()).post()];
            while side.counter().read() == 0 {}
            assert_eq!((set.poll(&mut found), &found[..2]), (2, &[Context(2), Context(3)][..]));
            side.all_done(posted);
            assert_eq!(set.poll(&mut found), 0);
        },
    );
    topic.pair(
        "wait",
        "A wait set sleeps until one of its queues has an entry.",
        msg,
        |side| {
            let peer = side.introduce(side);
            side.meet();
            side.linger();
            side.send(side.empty(8)).peer(peer).delivered().run();
            side.meet();
        },
        |side| {
            let (set, mut other) = (side.domain.fabric().open_wait_set(WaitObject::UNSPEC).must(), side.sibling());
            let attr = CqAttr { wait: WaitObject::SET, wait_set: Some(set.clone()), ..CqAttr::default() };
            other.queue = optional("a queue with a descriptor", side.domain.open_completion_queue(&attr));
            other.endpoint = side.domain.open_endpoint(&side.info).must();
            other.endpoint.bind_completion_queue(&other.queue, BindFlags::TRANSMIT | BindFlags::RECV).must();
            other
                .endpoint
                .bind_address_vector(&other.vector, BindFlags::empty())
                .and_then(|()| other.endpoint.enable())
                .must();
            let received = other.receive(other.empty(8)).post();
            side.introduce(&other);
            assert_eq!(refusal(set.wait(Some(Duration::from_millis(10)))).kind(), ErrorKind::TimedOut);
            side.meet();
            set.wait(Some(side.target.patience)).must();
            other.done(received);
            side.meet();
        },
    );
}

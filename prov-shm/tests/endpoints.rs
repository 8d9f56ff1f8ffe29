//! The provider under the engine, with its background thread.

mod support;

use std::sync::Arc;
use std::time::Duration;

use fabric_core::provider::Provider;
use fabric_core::sync::Deadline;
use fabric_core::*;
use prov_shm::Shm;

use support::node::PATIENCE;
use support::process::{alone, can_run_under, kibibytes, limit_descriptors, listen, program, say};
use support::{pattern, seccomp};

struct Side {
    endpoint: Endpoint,
    queue: CompletionQueue,
    vector: AddressVector,
}

impl Side {
    fn open() -> Self {
        let registry = Registry::from_iter([Arc::new(Shm) as Arc<dyn Provider>]);
        let info = registry.discover(&Query::default()).unwrap().remove(0);
        let domain = registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        let queue = domain.open_completion_queue(&CqAttr { wait: WaitObject::FD, ..CqAttr::default() }).unwrap();
        let endpoint = domain.open_endpoint(&info).unwrap();
        endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
        endpoint.enable().unwrap();
        Self { endpoint, queue, vector }
    }

    fn address(&self) -> Address {
        self.endpoint.address().unwrap()
    }

    fn meet(&self, address: impl ToString) -> Addr {
        self.vector.insert(&address.to_string().parse().unwrap()).unwrap()
    }

    fn start_sending(&self, peer: Addr, bytes: &'static [u8]) {
        let (segments, context, flags) = ([bytes.into()], Context(0), OpFlags::COMPLETION);
        let message = Message { buffers: Buffers::new(&segments), peer, tag: None, data: 0, context, flags };
        // SAFETY: the bytes never change.
        unsafe { self.endpoint.send(message) }.unwrap();
    }

    fn complete(&self) -> Result<Completion> {
        let mut done = [Completion::default()];
        self.queue.read_blocking(&mut Entries::new(&mut done), Some(PATIENCE)).map(|()| done[0])
    }

    /// No send may be under way.
    fn receive(&self, len: usize) -> Vec<u8> {
        let mut room = vec![0; len];
        let (segments, context, flags) = ([IoVec::from(&mut room[..])], Context(1), OpFlags::COMPLETION);
        let buffers = Buffers::new(&segments);
        // SAFETY: the room is left alone until the receive has completed.
        unsafe { self.endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag: None, ignore: 0, context, flags }) }
            .unwrap();
        assert_eq!(self.complete().map(|done| (done.context, done.len)).unwrap(), (context, len));
        room
    }
}

/// Waits, with no call on any endpoint.
fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Deadline::after(Some(PATIENCE));
    while !holds() && !deadline.has_passed() {
        std::thread::sleep(Duration::from_millis(100));
    }
    holds()
}

#[test]
fn each_of_256_endpoints_that_have_all_talked_to_all_keeps_under_2_mib() {
    const RANKS: usize = 256;
    const LIMIT_KIB: usize = 2048;
    let rank = program(|_| {
        limit_descriptors(1024);
        let resident = || kibibytes("RssAnon") + kibibytes("RssShmem");
        let before = resident();
        let side = Side::open();
        say(side.address());
        let peers: Vec<_> = listen().split(' ').map(|address| side.meet(address)).collect();
        let talk = |message: &'static [u8]| {
            peers.iter().for_each(|&peer| side.start_sending(peer, message));
            peers.iter().for_each(|_| _ = side.complete().unwrap());
            peers.iter().for_each(|_| assert_eq!(side.receive(message.len()), message));
        };
        talk(&[1; 8]);
        say(resident() - before);
        listen();
        // This one takes every lane to its large ring, which is freed once the receiver has polled.
        talk(&[2; 1000]);
        let quiet = (RANKS + RANKS / 4) * 4;
        let (deadline, mut said) = (Deadline::after(Some(PATIENCE)), false);
        while !deadline.has_passed() {
            let nap = Some(Duration::from_millis(300));
            _ = side.queue.read_blocking(&mut Entries::new(&mut [Completion::default()]), nap);
            if !said && kibibytes("RssShmem") <= quiet {
                say("shrunk");
                said = true;
            }
        }
    });
    if rustix::param::page_size() != 4096 {
        return test_support::skip("the limit holds for pages of 4 KiB");
    }
    let mut ranks: Vec<_> = (0..RANKS).map(|_| rank.start("")).collect();
    let addresses: Vec<_> = ranks.iter_mut().map(|rank| rank.hear()).collect();
    ranks.iter_mut().for_each(|rank| rank.tell(addresses.join(" ")));
    let most = ranks.iter_mut().map(|rank| rank.hear().parse::<usize>().unwrap()).max().unwrap();
    println!("the largest has {most} KiB");
    assert!(most < LIMIT_KIB);
    ranks.iter_mut().for_each(|rank| rank.tell(""));
    ranks.iter_mut().for_each(|rank| rank.expect("shrunk"));
}

#[test]
fn memory_is_given_back_while_the_sender_makes_no_call() {
    alone(|| {
        let (sender, receiver) = (Side::open(), Side::open());
        sender.start_sending(sender.meet(receiver.address()), &[7; 100_000]);
        sender.complete().unwrap();
        receiver.receive(100_000);
        assert!(kibibytes("RssShmem") > 150);
        assert!(eventually(|| {
            _ = receiver.queue.read(&mut Entries::new(&mut [Completion::default()]));
            kibibytes("RssShmem") < 150
        }));
    });
}

#[test]
fn a_large_message_arrives_with_or_without_process_vm_readv() {
    const LEN: usize = 5 << 20;
    let both = program(|address| {
        seccomp::refuse(&[libc::SYS_process_vm_readv]);
        let side = Side::open();
        side.start_sending(side.meet(address), pattern(3, LEN).leak());
        side.complete().unwrap();
    });
    std::thread::scope(|scope| {
        for refused in [&[][..], &[libc::SYS_process_vm_readv]] {
            scope.spawn(|| {
                seccomp::refuse(refused);
                let receiver = Side::open();
                let mut sender = both.start(receiver.address());
                assert!(receiver.receive(LEN) == pattern(3, LEN));
                assert!(sender.wait().success());
            });
        }
    });
}

#[test]
fn a_large_message_arrives_although_its_sender_makes_no_further_call() {
    alone(|| {
        let (sender, receiver) = (Side::open(), Side::open());
        sender.start_sending(sender.meet(receiver.address()), pattern(4, 5 << 20).leak());
        assert!(receiver.receive(5 << 20) == pattern(4, 5 << 20));
    });
}

#[test]
fn a_send_to_a_killed_peer_completes_with_an_error() {
    let victim = program(|_| {
        let side = Side::open();
        say(side.address());
        listen();
    });
    let (side, mut victim) = (Side::open(), victim.start(""));
    side.start_sending(side.meet(victim.hear()), pattern(0, 1 << 20).leak());
    drop(victim);
    assert_eq!(side.complete().unwrap_err().kind(), ErrorKind::FailureAvailable);
    assert_eq!(side.queue.read_failure().unwrap().error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_caller_behind_a_full_backlog_gets_through_with_no_further_call() {
    let test = program(|_| {
        std::fs::write("/proc/sys/net/core/somaxconn", "1").unwrap();
        let (receiver, senders) = (Side::open(), [(); 6].map(|()| Side::open()));
        senders.iter().for_each(|sender| sender.start_sending(sender.meet(receiver.address()), b"x"));
        say(senders.iter().flat_map(|_| receiver.receive(1)).count());
    });
    let own_network = ["unshare", "--map-root-user", "--net"];
    if can_run_under(&own_network) {
        test.start_under(&own_network, "").expect("6");
    }
}

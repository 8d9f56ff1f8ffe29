//! Reading large messages from their sender, and noticing when that cannot be done.

use fabric_engine::Carrier;
use fabric_engine::carrier::Token;

use crate::support::node::payload;
use crate::support::process::{alone, can_run_under, listen, program, say};
use crate::support::{pattern, seccomp};
use crate::{FIRST, Node, caller, node, pair};

const LEN: usize = 3 << 20;
const TOKEN: Token = Token(7);

/// Whether this system lets a process read its child. Yama's stricter settings do not.
fn may_read_children() -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let allowed = matches!(scope.trim(), "" | "0" | "1");
    if !allowed {
        test_support::skip("kernel.yama.ptrace_scope forbids process_vm_readv");
    }
    allowed
}

/// Exposes a message and does not poll. Lends it if told to.
fn offer(address: &str) {
    let (mut sender, _) = caller(address);
    let rkey = sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap();
    sender.send(FIRST, b"", &rkey);
    say("exposed");
    listen();
    sender.carrier.remote_memory().unwrap().conceal(FIRST, TOKEN);
    sender.lend(FIRST, b"", pattern(5, LEN), TOKEN);
    sender.until(|node| node.log.released == [TOKEN]);
}

/// Fails to pull what `offer` exposes, and gets it by copy.
fn fall_back(receiver: &mut Node, ask_for_copy: impl FnOnce()) {
    let rkey = receiver.receive().payload;
    assert!(receiver.pull(FIRST, &rkey, LEN, || {}).is_none());
    assert!(receiver.pull(FIRST, &rkey, LEN, || panic!("it has not learnt")).is_none());
    ask_for_copy();
    assert!(receiver.receive().payload == pattern(5, LEN));
}

#[test]
fn a_message_is_read_from_a_sender_that_does_not_poll() {
    let sender = program(offer);
    if !may_read_children() {
        return;
    }
    let mut receiver = node();
    let _sender = sender.start(receiver.address());
    let rkey = receiver.receive().payload;
    for len in [LEN, LEN - 1, 1, 0] {
        assert!(receiver.pull(FIRST, &rkey, len, || {}) == Some(pattern(5, len)), "{len} bytes");
    }
}

#[test]
fn a_sender_that_polls_is_left_to_copy() {
    let [mut sender, mut receiver] = pair();
    let rkey = sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap();
    assert!(receiver.pull(FIRST, &rkey, LEN, || sender.poll()).is_none());
    assert!(receiver.pull(FIRST, &rkey, LEN, || {}).is_some());
}

#[test]
fn in_an_exchange_a_message_is_read_although_its_sender_polls() {
    let [mut sender, mut receiver] = pair();
    let rkey = sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap();
    receiver.expose(FIRST, pattern(6, LEN), Token(8)).unwrap();
    assert!(receiver.pull(FIRST, &rkey, LEN, || sender.poll()) == Some(pattern(5, LEN)));
}

#[test]
fn what_was_concealed_is_not_delivered() {
    let [mut sender, mut receiver] = pair();
    let rkey = sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap();
    assert!(
        receiver.pull(FIRST, &rkey, LEN, || sender.carrier.remote_memory().unwrap().conceal(FIRST, TOKEN)).is_none()
    );
}

#[test]
fn a_pull_ends_with_its_connection_and_is_not_reported() {
    let [mut sender, mut receiver] = pair();
    let (rkey, mut room) = (sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap(), vec![0; LEN]);
    let (segments, memory) = ([(&mut room[..]).into()], receiver.carrier.remote_memory().unwrap());
    // SAFETY: the room outlasts the connection.
    assert!(unsafe { memory.pull(FIRST, &rkey, payload(&segments), Default::default(), TOKEN) });
    receiver.close(FIRST);
    receiver.fall_asleep();
    assert!(receiver.log.pulled.is_empty() && room.iter().all(|&byte| byte == 0));
}

#[test]
fn a_bad_rkey_is_declined_or_fails() {
    let [mut sender, mut receiver] = pair();
    let good = sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap().to_vec();
    let with_word =
        |index: usize, word: u64| [&good[..index * 8], &word.to_ne_bytes(), &good[index * 8 + 8..]].concat();
    let truncated = [0, 15, 16, 32, 47].map(|len| good[..len].to_vec());
    let altered = [(0, 8), (1, 1), (2, 8), (2, u64::MAX), (3, u64::MAX), (5, 1)].map(|(at, word)| with_word(at, word));
    for rkey in truncated.iter().chain(&altered).chain([&good.repeat(3)]) {
        assert!(receiver.pull(FIRST, rkey, LEN, || {}).is_none(), "{rkey:?}");
    }
    assert!(receiver.pull(FIRST, &good, LEN, || {}) == Some(pattern(5, LEN)));
}

#[test]
fn under_a_seccomp_filter_it_notices_and_copies() {
    let both = program(|address| {
        seccomp::refuse(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_membarrier]);
        if !address.is_empty() {
            return offer(address);
        }
        let mut receiver = node();
        say(receiver.address());
        fall_back(&mut receiver, || say("copy it"));
        say("received");
    });
    let mut receiver = both.start("");
    let mut sender = both.start(receiver.hear());
    receiver.expect("copy it");
    sender.tell("");
    receiver.expect("received");
}

#[test]
fn across_pid_namespaces_it_notices_and_copies() {
    let both = program(|address| {
        assert_eq!(std::process::id(), 1);
        if !address.is_empty() {
            return offer(address);
        }
        let mut receiver = node();
        say(receiver.address());
        fall_back(&mut receiver, || say("copy it"));
        say("received");
    });
    let own_namespace = ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child"];
    if !can_run_under(&own_namespace) {
        return;
    }
    let mut receiver = both.start_under(&own_namespace, "");
    let mut sender = both.start_under(&own_namespace, receiver.hear());
    receiver.expect("copy it");
    sender.tell("");
    receiver.expect("received");
}

#[test]
fn the_setting_keeps_it_from_even_trying_and_a_bad_value_is_refused_by_name() {
    alone(|| {
        // SAFETY: the harness's other thread only waits for this one.
        let set = |value| unsafe { std::env::set_var("FI_SHM_DISABLE_CMA", value) };
        let mut sender = node();
        set("Yes");
        seccomp::forbid(&[libc::SYS_process_vm_readv]);
        let mut receiver = node();
        sender.dial(&receiver.address());
        let rkey = sender.expose(FIRST, pattern(5, LEN), TOKEN).unwrap();
        sender.send(FIRST, b"", b"");
        receiver.receive();
        assert!(receiver.pull(FIRST, &rkey, LEN, || {}).is_none());

        set("perhaps");
        let opened = prov_shm::ShmCarrier::open(crate::new_address(), Default::default());
        assert!(opened.err().unwrap().to_string().contains("FI_SHM_DISABLE_CMA \"perhaps\""));
    });
}

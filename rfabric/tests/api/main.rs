//! The safe API as an application uses it, on each of our providers and on upstream's.

mod batches;
mod dropping;
mod executors;
mod fairness;
mod memory;
mod peers;
mod wording;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rfabric::{Address, AtomicOp, Endpoint, ErrorKind, Event, Hints, Peer, RemoteKey, Rights};

#[global_allocator]
static ALLOCATOR: test_support::heap::Counting = test_support::heap::Counting;

const PATIENCE: Duration = Duration::from_secs(30);

/// Two endpoints, and what each calls the other.
fn pair(hints: &Hints) -> [(Endpoint, Peer); 2] {
    let [a, b] = [(); 2].map(|()| Endpoint::open(hints).unwrap());
    let (to_b, to_a) = (a.add_peer(b.address()).unwrap(), b.add_peer(a.address()).unwrap());
    [(a, to_b), (b, to_a)]
}

fn hints(provider: &str) -> Hints {
    let hints = Hints::new().provider(provider).rma().atomics().senders().automatic_progress();
    if provider == "shm" { hints } else { hints.bind("127.0.0.1", None) }
}

fn on_each_provider(test: impl Fn([(Endpoint, Peer); 2])) {
    ["tcp", "shm", "auto"].into_iter().for_each(|provider| test(pair(&hints(provider))));
}

/// As [`pair`], once they are connected. Their sends then leave with no further call.
fn connected(hints: &Hints) -> [(Endpoint, Peer); 2] {
    let [(a, to_b), (b, to_a)] = pair(hints);
    greet(&a, to_b, &b);
    [(a, to_b), (b, to_a)]
}

fn greet(from: &Endpoint, peer: Peer, to: &Endpoint) {
    let receiving = to.receive(to.buffer(0).unwrap()).tag(u64::MAX).start().unwrap();
    from.send(peer, from.buffer(0).unwrap()).tag(u64::MAX).delivered().wait(PATIENCE).unwrap();
    receiving.wait(PATIENCE).unwrap();
}

/// A new endpoint that is connected to `server`.
fn client_of(server: &Endpoint, hints: &Hints) -> (Endpoint, Peer) {
    let client = Endpoint::open(hints).unwrap();
    let peer = client.add_peer(server.address()).unwrap();
    greet(&client, peer, server);
    (client, peer)
}

#[track_caller]
fn received(endpoint: &Endpoint, capacity: usize) -> Vec<u8> {
    endpoint.receive(endpoint.buffer(capacity).unwrap()).wait(PATIENCE).unwrap().buffer.to_vec()
}

/// Runs `work` on one thread, so that whatever blocks it shows.
fn on_tokio<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(4 * PATIENCE, work).await }).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_receive_tells_the_tag_the_word_and_the_sender() {
    on_each_provider(|[(a, to_b), (b, to_a)]| {
        let receiving = b.receive(b.buffer(1 << 20).unwrap()).tag(0x10).ignore(0xf).from(to_a).start().unwrap();
        a.send(to_b, a.buffer_from(pattern(700_000)).unwrap()).tag(0x17).data(99).wait(PATIENCE).unwrap();
        let done = receiving.wait(PATIENCE).unwrap();
        assert_eq!((done.tag, done.data, done.sender), (0x17, Some(99), Some(to_a)));
        assert!(done.buffer[..] == pattern(700_000));
    });
}

#[test]
fn posted_operations_come_back_under_their_ids_even_if_a_waiter_read_them() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        (0..200).for_each(|id| b.receive(b.buffer(8).unwrap()).post(id).unwrap());
        (0..200u64).for_each(|id| drop(a.send(to_b, a.buffer_from(id.to_le_bytes()).unwrap()).wait(PATIENCE).unwrap()));
        a.send(to_b, a.buffer(0).unwrap()).tag(1).wait(PATIENCE).unwrap();
        b.receive(b.buffer(0).unwrap()).tag(1).wait(PATIENCE).unwrap();

        let mut seen = Vec::new();
        b.poll(|event| match event {
            Event::Done(done) => seen.push((done.id, done.value::<u64>())),
            other => panic!("{other:?}"),
        })
        .unwrap();
        assert_eq!(seen, (0..200).map(|id| (id, id)).collect::<Vec<_>>());
    });
}

#[test]
fn a_handler_that_panics_loses_no_other_event() {
    let [(a, _), _] = pair(&hints("shm"));
    let to_self = a.add_peer(a.address()).unwrap();
    (0..3).for_each(|id| a.send(to_self, a.buffer(1).unwrap()).post(id).unwrap());
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| a.poll(|_| panic!("in the handler")))).is_err());
    let mut left = 0;
    a.poll(|_| left += 1).unwrap();
    assert_eq!(left, 2);
}

#[test]
fn a_timeout_cancels_the_receive_and_gives_its_buffer_back() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        let failed = b.receive(b.buffer(4).unwrap()).wait(Duration::from_millis(5)).unwrap_err();
        assert_eq!(failed.error.kind(), ErrorKind::TimedOut);
        a.inject(to_b, None, b"late").unwrap();
        assert_eq!(&b.receive(failed.buffer.unwrap()).wait(PATIENCE).unwrap().buffer[..], b"late");
    });
}

#[test]
fn a_dropped_receive_takes_no_message_and_a_dropped_send_still_arrives() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        drop(b.receive(b.buffer(1 << 20).unwrap()).start().unwrap());
        drop(a.send(to_b, a.buffer_from(pattern(1 << 20)).unwrap()).start().unwrap());
        assert!(b.receive(b.buffer(1 << 20).unwrap()).wait(PATIENCE).unwrap().buffer[..] == pattern(1 << 20));
    });
}

#[test]
fn truncation_keeps_what_fitted_and_a_peek_tells_the_length() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        a.send(to_b, a.buffer_from(*b"0123456789").unwrap()).tag(3).delivered().wait(PATIENCE).unwrap();
        let peeked = b.receive(b.buffer(4).unwrap()).tag(3).peek().wait(PATIENCE).unwrap();
        assert_eq!(peeked.len, 10);
        let failed = b.receive(peeked.buffer).tag(3).wait(PATIENCE).unwrap_err();
        assert_eq!((failed.error.kind(), &failed.buffer.unwrap()[..]), (ErrorKind::Truncated, &b"0123"[..]));
    });
}

#[test]
fn regions_are_written_read_and_revoked() {
    on_each_provider(|[(a, to_b), (b, to_a)]| {
        let region = b.expose(101, Rights::ReadWrite).unwrap();
        let key = region.key();
        region.write(3, b"from the target");
        a.write(to_b, key.slice(90..), a.buffer_from(*b"from afar").unwrap()).data(5).wait(PATIENCE).unwrap();
        assert!(matches!(b.wait_event(PATIENCE), Ok(Event::Written { data: 5, sender, .. }) if sender == Some(to_a)));
        assert_eq!(&region.to_vec()[89..100], b"\0from afar\0");
        assert_eq!(
            &a.read(to_b, key.slice(3..), a.buffer(15).unwrap()).wait(PATIENCE).unwrap().buffer[..],
            b"from the target"
        );

        let read = |key| a.read(to_b, key, a.buffer(8).unwrap()).wait(PATIENCE).unwrap_err().error.kind();
        assert_eq!(read(key.slice(97..)), ErrorKind::AccessDenied);
        drop(region);
        assert_eq!(read(key), ErrorKind::KeyRejected);
    });
}

#[test]
fn atomics_are_typed() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        let region = b.expose(16, Rights::ReadWrite).unwrap();
        region.words()[0].store(40, SeqCst);
        a.update(to_b, region.key(), AtomicOp::SUM, &[2u64, 7]).unwrap().wait(PATIENCE).unwrap();
        let swap = a.compare(to_b, region.key(), AtomicOp::CSWAP, &[42u64, 8], &[1, 1]).unwrap();
        assert_eq!(swap.wait(PATIENCE).unwrap().values::<u64>().collect::<Vec<_>>(), [42, 7]);
        assert_eq!(region.words().iter().map(|word| word.load(SeqCst)).collect::<Vec<_>>(), [1, 7]);
        let refused = a.update(to_b, region.key(), AtomicOp::BOR, &[1f32]).unwrap().wait(PATIENCE).unwrap_err();
        assert!(refused.to_string().contains("AtomicOp::BOR is not defined for f32"), "{refused}");
    });
}

#[test]
fn what_belongs_elsewhere_is_refused_and_given_back() {
    let [(a, to_b), (b, to_a)] = pair(&hints("shm"));
    let refused = a.send(to_b, b.buffer(1).unwrap()).post(1).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::WrongDomain);
    let refused = b.send(to_b, refused.buffer.unwrap()).post(1).unwrap_err();
    assert!(refused.to_string().contains("another endpoint"), "{refused}");
    b.send(to_a, refused.buffer.unwrap()).wait(PATIENCE).unwrap();
    assert_eq!(a.buffer(usize::MAX).unwrap_err().kind(), ErrorKind::NoMemory);
}

#[test]
fn addresses_and_keys_survive_text_and_json() {
    on_each_provider(|[(a, _), _]| {
        let (address, key) = (a.address().clone(), a.expose(64, Rights::Read).unwrap().key());
        assert_eq!((address.to_string().parse(), key.to_string().parse()), (Ok(address.clone()), Ok(key)));
        let json = serde_json::to_string(&(&address, key)).unwrap();
        assert_eq!(serde_json::from_str::<(Address, RemoteKey)>(&json).unwrap(), (address, key));
    });
    assert!("rkey://1/2".parse::<RemoteKey>().unwrap_err().to_string().contains("KEY/ADDRESS/LENGTH"));
}

/// More than the carriers and the credits hold, so that senders must wait for room.
async fn flood([(a, to_b), (b, _)]: [(Endpoint, Peer); 2]) {
    let sending = async {
        for index in 0..600u32 {
            a.send(to_b, a.buffer_from(index.to_le_bytes().repeat(2048)).unwrap()).await.unwrap();
        }
    };
    let receiving = async {
        for index in 0..600u32 {
            let done = b.receive(b.buffer(8192).unwrap()).await.unwrap();
            assert!(done.len == 8192 && done.values::<u32>().all(|value| value == index));
        }
    };
    futures_lite::future::zip(sending, receiving).await;
}

#[test]
#[ignore = "slow"]
fn valgrind_finds_no_fault_in_these_tests() {
    if std::process::Command::new("valgrind").arg("--version").output().is_err() {
        return test_support::skip("valgrind is absent");
    }
    let mut valgrind = test_support::isolated(1200);
    valgrind.args(["valgrind", "--quiet", "--error-exitcode=99", "--fair-sched=yes", "--leak-check=full"]);
    valgrind.args(["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]);
    // These only start another process, which it would not follow.
    valgrind.arg(std::env::current_exe().unwrap()).args(["--skip", "idle_waiters", "--skip", "upstream"]);
    let (said, _) = test_support::succeeds(&mut valgrind);
    assert!(said.contains("memory::") && said.contains("test result: ok."), "{said}");
}

fn manual(provider: &str) -> Hints {
    hints(provider).with(|info| info.domain.data_progress = Default::default())
}

#[test]
fn futures_run_on_tokio() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    for provider in ["tcp", "shm", "auto"] {
        let task = runtime.spawn(flood(pair(&manual(provider))));
        runtime.block_on(async { tokio::time::timeout(PATIENCE, task).await }).unwrap().unwrap();
    }
}

#[test]
fn futures_run_on_futures_lite() {
    for provider in ["tcp", "shm", "auto"] {
        futures_lite::future::block_on(flood(pair(&manual(provider))));
    }
}

#[test]
fn a_request_waits_for_room_in_a_full_queue() {
    let [(a, to_b), (b, _)] = pair(&manual("shm"));
    let mut posted = 0;
    while b.receive(b.buffer(0).unwrap()).post(0).is_ok() {
        posted += 1;
    }
    assert_eq!(posted, b.info().rx.size);
    assert_eq!(b.receive(b.buffer(2).unwrap()).start().unwrap_err().error.kind(), ErrorKind::Again);

    let mut waiting = b.receive(b.buffer(2).unwrap()).into_future();
    assert!(futures_lite::future::block_on(futures_lite::future::poll_once(&mut waiting)).is_none());
    let sender = std::thread::spawn(move || {
        (0..=posted).for_each(|_| drop(a.send(to_b, a.buffer(0).unwrap()).wait(PATIENCE).unwrap()))
    });
    assert_eq!(futures_lite::future::block_on(waiting).unwrap().len, 0);
    sender.join().unwrap();
}

/// How often the threads of this process have been given a processor.
fn times_scheduled() -> u64 {
    let of_thread = |thread: std::io::Result<std::fs::DirEntry>| {
        let status = std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let counts = status.lines().filter(|line| line.contains("ctxt_switches"));
        let switches = counts.map(|line| line.split_whitespace().last().unwrap().parse::<u64>().unwrap()).sum::<u64>();
        switches + u64::from(status.contains("State:\tR")) * 1_000_000
    };
    std::fs::read_dir("/proc/self/task").unwrap().map(of_thread).sum()
}

#[test]
fn idle_waiters_are_never_scheduled() {
    test_support::run_isolated(120, || {
        for provider in ["tcp", "shm", "auto"] {
            let [(a, to_b), (b, _)] = pair(&manual(provider));
            a.inject(to_b, None, b"connect").unwrap();
            b.receive(b.buffer(8).unwrap()).wait(PATIENCE).unwrap();
            let waiter = std::thread::spawn(move || {
                futures_lite::future::block_on(b.receive(b.buffer(8).unwrap()).into_future()).unwrap().len
            });
            // However long settling takes, a stretch follows in which only this thread's own sleep counts.
            let is_quiet = || {
                let before = times_scheduled();
                std::thread::sleep(Duration::from_millis(200));
                before < 2_000_000 && times_scheduled().abs_diff(before) <= 2
            };
            assert!((0..50).any(|_| is_quiet()), "{provider} keeps running while idle");
            a.inject(to_b, None, b"wake").unwrap();
            assert_eq!(waiter.join().unwrap(), 4);
        }
    });
}

#[test]
fn it_all_works_over_upstream_libfabric() {
    let Some(prefix) = test_support::peer("mpich") else { return };
    test_support::run_isolated(120, || {
        let library = prov_ofi::Library::load(prefix.join("lib/libfabric.so.1")).unwrap();
        for provider in ["tcp", "shm"] {
            futures_lite::future::block_on(async {
                let [(a, to_b), (b, _)] = pair(&Hints::new().among(library.providers()).provider(provider).rma());
                let region = b.expose(64, Rights::ReadWrite).unwrap();
                let initiator = async {
                    a.write(to_b, region.key(), a.buffer_from(pattern(64)).unwrap()).delivered().await.unwrap();
                    a.send(to_b, a.buffer_from(*b"written").unwrap()).tag(1).await.unwrap();
                };
                let (_, done) =
                    futures_lite::future::zip(initiator, b.receive(b.buffer(16).unwrap()).tag(1).into_future()).await;
                assert_eq!((&done.unwrap().buffer[..], region.to_vec()), (&b"written"[..], pattern(64)));
            });
        }
    });
}

#[test]
fn a_timeout_in_the_middle_of_a_message_hands_the_receive_back() {
    let [(a, to_b), (b, _)] = pair(&manual("tcp"));
    a.inject(to_b, 1, b"connect").unwrap();
    b.receive(b.buffer(8).unwrap()).tag(1).wait(PATIENCE).unwrap();
    a.send(to_b, a.buffer_from(pattern(1 << 20)).unwrap()).tag(2).post(0).unwrap();
    while b.receive(b.buffer(0).unwrap()).tag(2).peek().wait(PATIENCE).is_err() {}

    // The sender makes no call, so the message has matched and cannot finish.
    let failed = b.receive(b.buffer(1 << 20).unwrap()).tag(2).wait(Duration::from_millis(1)).unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::TimedOut);
    let (_, done) =
        futures_lite::future::block_on(futures_lite::future::zip(a.next_event(), *failed.unfinished.unwrap()));
    assert!(done.unwrap().buffer[..] == pattern(1 << 20));
}

#[test]
fn timeouts_beside_a_polling_thread_lose_no_message() {
    const COUNT: u32 = 3000;
    let [(a, to_b), (b, _)] = pair(&manual("shm"));
    let finished = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for index in 0..COUNT {
                a.send(to_b, a.buffer_from(index.to_ne_bytes()).unwrap()).wait(PATIENCE).unwrap();
                (0..3).for_each(|_| b.poll(drop).unwrap());
            }
            finished.store(true, SeqCst);
        });
        let mut next = 0;
        while next < COUNT {
            let patience = if finished.load(SeqCst) { PATIENCE } else { Duration::ZERO };
            match b.receive(b.buffer(4).unwrap()).wait(patience).or_else(|mut failed| match failed.unfinished.take() {
                Some(operation) => operation.wait(PATIENCE),
                None => Err(failed),
            }) {
                Ok(done) => assert_eq!(done.value::<u32>(), (next, next += 1).0),
                Err(failed) => assert!(failed.buffer.is_some() && patience.is_zero(), "message {next}: {failed}"),
            }
        }
    });
}

#[test]
fn a_handler_can_wait_for_an_operation_of_the_same_batch() {
    let [(a, _), _] = pair(&manual("shm"));
    let to_self = a.add_peer(a.address()).unwrap();
    a.send(to_self, a.buffer(1).unwrap()).post(1).unwrap();
    let mut later = Some(a.receive(a.buffer(1).unwrap()).start().unwrap());
    a.poll(|_| assert_eq!(later.take().unwrap().wait(Duration::ZERO).unwrap().len, 1)).unwrap();
    assert!(later.is_none());
}

#[test]
fn a_waiter_that_gives_up_leaves_no_waker_behind() {
    struct Idle;
    impl std::task::Wake for Idle {
        fn wake(self: std::sync::Arc<Self>) {}
    }
    let ([(a, _), _], idle) = (pair(&manual("shm")), std::sync::Arc::new(Idle));
    let waker = idle.clone().into();
    assert!(std::pin::pin!(a.next_event()).poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    drop(waker);
    assert_eq!(std::sync::Arc::strong_count(&idle), 1);
}

#[test]
fn a_region_can_close_beside_an_endpoint_that_is_still_reading_it() {
    const LEN: usize = 64 << 20;
    let [(reader, _), (owner, _)] = pair(&manual("shm"));
    let (region, serving) =
        (owner.expose(LEN, Rights::Read).unwrap(), owner.domain().endpoint().unwrap().enable().unwrap());
    region.write(0, &vec![7; LEN]);
    let reading = reader
        .read(reader.add_peer(serving.address()).unwrap(), region.key(), reader.buffer(LEN).unwrap())
        .start()
        .unwrap();
    (0..20).for_each(|_| _ = (serving.poll(drop), reading.is_finished(), std::thread::sleep(Duration::from_millis(1))));
    std::thread::scope(|scope| {
        scope.spawn(move || drop(serving));
        scope.spawn(move || _ = (std::thread::sleep(Duration::from_millis(20)), drop(region)));
        std::thread::sleep(Duration::from_millis(60));
        // It may fail, but must not bring anything else.
        assert!(reading.wait(PATIENCE).ok().is_none_or(|done| done.buffer[..] == vec![7; LEN]));
    });
}

#[test]
fn an_inject_is_never_lent_whatever_its_provider_offers() {
    use rfabric::raw::provider::{Fabric, Provider};
    use rfabric::raw::{FabricAttr, Info, Query, Result};

    struct Boastful;
    impl Provider for Boastful {
        fn name(&self) -> &str {
            "boastful"
        }
        fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
            let mut offers = prov_shm::Shm.offers(query)?;
            offers.iter_mut().for_each(|offer| offer.tx.inject_size = 1 << 20);
            Ok(offers)
        }
        unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
            Ok(fabric_engine::fabric(|_| Ok(prov_shm::ShmNetwork)))
        }
    }
    let [(a, to_b), _b] = pair(&Hints::new().among([std::sync::Arc::new(Boastful) as _]));
    let error = a.inject(to_b, None, &pattern(100_000)).unwrap_err();
    assert!(error.to_string().contains("len 100000 is too large for an inject"), "{error}");
}

#[test]
fn hints_toward_a_server_give_its_address() {
    let server = Endpoint::open(&hints("tcp")).unwrap();
    let port = server.address().as_socket().unwrap().port();
    let client = Endpoint::open(&Hints::new().provider("tcp").toward("127.0.0.1", port)).unwrap();
    assert_eq!(client.destination(), Some(server.address()));
}

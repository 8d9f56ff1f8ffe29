//! Loading libraries, alone and side by side, and asking them what they offer.

use std::path::{Path, PathBuf};

use fabric_core::*;
use prov_ofi::Library;
use test_support::{run_isolated, run_isolated_with};

use crate::libraries::{compile, newest, registry, strict, system};
use crate::messages::messages_of_every_size_arrive;
use crate::rig::{Op, Pair, Target, Wants, op};

/// Stands for a linked libfabric. Any call that it captures ends the process.
const RIVAL: &str = "
    #include <stdlib.h>
    void fi_getinfo(void) { abort(); }
    void fi_dupinfo(void) { abort(); }
    void fi_freeinfo(void) { abort(); }
    void fi_version(void) { abort(); }
    void fi_log_enabled(void) { abort(); }";

fn preloading(libraries: &[&Path], body: impl FnOnce()) {
    let list = std::env::join_paths(libraries).unwrap();
    run_isolated_with(60, |command| _ = command.env("LD_PRELOAD", list), body);
}

/// Upstream's rxm reaches tcp through its own `fi_getinfo` and `fi_fabric`.
fn layered_transfers_work(path: &Path) {
    let target = Target { registry: registry(path), provider: "tcp;ofi_rxm" };
    messages_of_every_size_arrive(&target);
}

#[test]
fn what_is_no_libfabric_is_refused() {
    let refusal = |path: PathBuf| Library::load(path).unwrap_err().to_string();
    assert!(refusal("".into()).contains("is empty"));
    assert!(refusal("/nowhere/libfabric.so.1".into()).contains("No such file"));
    assert!(refusal("a\0b".into()).contains("cannot be loaded"));
    assert!(refusal(compile("other", "int other;")).contains("does not export fi_version"));
    assert!(refusal(compile("old", "int fi_version(void) { return 1 << 16 | 9; }")).contains("is libfabric 1.9"));
    assert!(
        refusal(compile("part", "int fi_version(void) { return 2 << 16; }")).contains("does not export fi_getinfo")
    );
}

fn lists_and_negotiates(path: &Path) {
    let library = Library::load(path).unwrap();
    assert_eq!(library.path(), path);
    let names: Vec<_> = library.providers().iter().map(|provider| provider.name().to_owned()).collect();
    assert!(["tcp", "shm", "udp", "ofi_rxm"].iter().all(|name| names.iter().any(|it| it == name)), "{names:?}");

    let target = Target { registry: registry(path), provider: "" };
    let offered = |name: Option<&str>, change: fn(&mut Info)| {
        let mut hints = target.hints(Caps::MSG);
        hints.fabric.prov_name = name.map(Into::into);
        change(&mut hints);
        let answers = target.registry.discover(&Query::from_hints(&hints))?;
        Ok::<Vec<_>, Error>(answers.into_iter().map(|answer| answer.fabric.prov_name.unwrap()).collect())
    };
    let stacked = offered(Some("tcp;ofi_rxm"), |_| {}).unwrap();
    assert!(stacked.iter().all(|name| name == "tcp;ofi_rxm"));
    assert!(offered(Some("ofi_rxm"), |_| {}).unwrap().contains(&stacked[0]));
    for name in [None, Some("^shm")] {
        let all = offered(name, |_| {}).unwrap();
        assert_eq!(all.iter().filter(|name| *name == "tcp;ofi_rxm").count(), stacked.len(), "{name:?}: {all:?}");
        assert_eq!(all.iter().any(|name| name == "shm"), name.is_none());
    }
    let unhinted = target.registry.discover(&Query::default()).unwrap();
    assert!(unhinted.iter().any(|answer| answer.fabric.prov_name.as_deref() == Some("udp")));

    let refusal = |change| offered(Some("tcp"), change).unwrap_err().to_string();
    assert!(refusal(|hints| hints.tx.inject_size = usize::MAX).contains("fi_getinfo returned -61"));
    assert!(offered(Some("tcp"), |hints| hints.endpoint.kind = EndpointType::MSG).unwrap().contains(&"tcp".to_owned()));
    assert!(refusal(|hints| hints.domain.name = Some("lo\0x".into())).contains("holds a zero byte"));

    let hints = Info {
        fabric: FabricAttr { prov_name: Some("tcp".into()), ..FabricAttr::default() },
        ..target.hints(Caps::MSG)
    };
    let query = Query { node: Some("127.0.0.1"), service: Some("7471"), ..Query::from_hints(&hints) };
    let destination = target.registry.discover(&query).unwrap().remove(0).destination.unwrap();
    assert_eq!(destination.to_string(), "fi_sockaddr_in://127.0.0.1:7471");
}

#[test]
fn the_newest_lists_and_negotiates() {
    let Some(path) = newest() else { return };
    run_isolated(60, || {
        lists_and_negotiates(&path);
        assert_eq!(Library::load(&path).unwrap().version(), Version::new(2, 6));
    });
}

#[test]
fn the_systems_lists_and_negotiates() {
    let Some(path) = system() else { return };
    run_isolated(60, || lists_and_negotiates(&path));
}

#[test]
fn two_libraries_work_side_by_side() {
    let Some(paths) = newest().zip(system()) else { return };
    run_isolated(60, || [&paths.0, &paths.1, &paths.0].into_iter().for_each(|path| layered_transfers_work(path)));
}

#[test]
fn a_preloaded_library_and_another_both_work() {
    let Some((newest, system)) = newest().zip(system()) else { return };
    preloading(&[&newest], || {
        layered_transfers_work(&system);
        layered_transfers_work(&newest);
        assert!(Library::load(&system).unwrap().version() < Library::load(&newest).unwrap().version());
    });
}

#[test]
fn a_preloaded_library_captures_no_call() {
    let Some(path) = newest() else { return };
    preloading(&[&compile("rival", RIVAL)], || layered_transfers_work(&path));
}

#[test]
fn a_loaded_library_captures_no_call() {
    let Some(path) = newest() else { return };
    run_isolated(60, || {
        Library::load(path).unwrap();
        // SAFETY: the name ends in a zero byte.
        assert!(unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"fi_getinfo".as_ptr()) }.is_null());
    });
}

#[test]
fn a_rival_and_another_malloc_go_together() {
    let Some(path) = newest() else { return };
    // Its blocks are of no use to libc's `free`, nor libc's to its own.
    let allocator = "
        #include <string.h>
        static char heap[1l << 30] __attribute__((aligned(4096)));
        static size_t used;
        void *memalign(size_t unit, size_t n) {
            size_t at = __atomic_fetch_add(&used, n + unit + 16, __ATOMIC_RELAXED);
            return heap + (at + 16 + unit - 1) / unit * unit;
        }
        void *aligned_alloc(size_t unit, size_t n) { return memalign(unit, n); }
        int posix_memalign(void **out, size_t unit, size_t n) { return !(*out = memalign(unit, n)); }
        void *malloc(size_t n) { return memalign(16, n); }
        void *calloc(size_t count, size_t n) { return memalign(16, count * n); }
        void *realloc(void *old, size_t n) { return old ? memmove(malloc(n), old, n) : malloc(n); }
        void free(void *block) { (void)block; }";
    preloading(&[&compile("rival", RIVAL), &compile("allocator", allocator)], || layered_transfers_work(&path));
}

fn strictly(body: fn(&Target)) {
    crate::run(strict, "tcp;ofi_rxm", body);
}

#[test]
fn only_the_modes_that_were_offered_are_in_the_answer() {
    strictly(|target| {
        for mode in [Mode::empty(), Mode::CONTEXT2, Mode::CONTEXT2 | Mode::ASYNC_IOV] {
            let hints = Info { mode, ..target.hints(Caps::MSG) };
            assert_eq!(target.registry.discover(&Query::from_hints(&hints)).unwrap()[0].mode, mode);
        }
    });
}

#[test]
fn registration_duties_stay_with_the_caller() {
    strictly(|target| {
        let mut hints = target.hints(Caps::MSG);
        hints.domain.mr_mode -= MrMode::LOCAL;
        assert_eq!(target.registry.discover(&Query::from_hints(&hints)).unwrap_err().kind(), ErrorKind::NoData);

        let Pair { a, .. } = target.pair(Caps::MSG);
        let segments = [IoVec::from(&b"unregistered"[..])];
        let (buffers, context, flags) = (Buffers::new(&segments), Context(1), OpFlags::empty());
        // SAFETY: the bytes are static.
        let sent = unsafe { a.endpoint.send(Message { buffers, peer: a.peer, tag: None, data: 0, context, flags }) };
        assert!(sent.unwrap_err().to_string().contains("desc[0] NULL names no region"));
    });
}

/// Were a loan to outlast its operation, reported or not, the endpoint would run out of them.
#[test]
fn loans_end_with_their_operations() {
    strictly(|target| {
        let pair @ Pair { a, b } = &target.pair_with(Wants { caps: Caps::MSG, selective: true, ..Wants::default() });
        for round in 0..140 {
            for flags in std::iter::repeat_n(OpFlags::empty(), 499).chain([OpFlags::COMPLETION]) {
                pair.post(|| b.receive(&Op { flags, ..op(0..8, round) }));
                pair.post(|| a.send(&Op { flags, ..op(0..8, round) }));
            }
            pair.completion(a, round);
            pair.completion(b, round);
        }
    });
}

#[test]
fn a_library_is_given_no_object_that_it_would_misread() {
    let (Some(newest), Some(system)) = (crate::libraries::newest(), crate::libraries::system()) else { return };
    test_support::run_isolated(60, || {
        let open = |path, provider: &str| {
            let (registry, mut hints) = (crate::libraries::registry(path), Info::default());
            (hints.fabric.prov_name, hints.endpoint.kind) = (Some(provider.into()), fabric_core::EndpointType::MSG);
            let info = registry.discover(&Query::from_hints(&hints)).unwrap().remove(0);
            let fabric = registry.open_fabric(&info.fabric).unwrap();
            (fabric.open_domain(&info).unwrap(), fabric.open_listener(&info).unwrap(), info)
        };
        // The two share the rdma-core that is loaded first, and only the newer one serves both.
        let [(_, of_a_library, _), (domain, _, info), (sockets, of_a_provider, shared)] =
            [open(&newest, "tcp"), open(&system, "tcp"), open(&system, "sockets")];
        for listener in [of_a_library, of_a_provider] {
            let error = domain.open_from_listener(&info, &listener).err().unwrap();
            assert_eq!(error.kind(), fabric_core::ErrorKind::WrongDomain, "{error}");
        }
        let context = sockets.open_shared_transmit_context(Some(&shared.tx)).unwrap();
        for error in [context.peer().unwrap_err(), context.shutdown().unwrap_err()] {
            assert!(error.to_string().contains("has no connection"), "{error}");
        }
    });
}

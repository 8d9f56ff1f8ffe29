use super::*;

#[test]
fn a_null_buffer_and_no_access_are_named() {
    let (side, pages) = (Side::enabled(config()), Pages::filled(8, 0));
    let refusal = |memory, access| side.register(memory, access, 0).err().unwrap().to_string();
    assert!(refusal(IoVec { base: std::ptr::null_mut(), len: 8 }, EVERYTHING).contains("buf NULL cannot be pinned"));
    assert!(refusal(pages.all(), Access::empty()).contains("access 0 allows no use"));
}

#[test]
fn a_resolved_key_keeps_to_its_bounds_and_rights() {
    let (mut initiator, mut target) = pair(config());
    let (pages, mut room) = (Pages::filled(4096, 1), [0; 8]);
    let _region = target.register(IoVec { len: 16, ..pages.all() }, Access::REMOTE_READ, 0).unwrap();
    initiator.resolve(&mut target, 0);
    // The device would allow this: it has the whole page.
    initiator.read(room[..].as_mut().into(), 12, 0);
    assert!(initiator.finish(&mut target).unwrap_err().to_string().contains("does not hold 8 bytes at 0xc"));
    initiator.write([2][..].into(), 0, 0);
    assert!(initiator.finish(&mut target).unwrap_err().to_string().contains("lacks FI_REMOTE_WRITE"));
    assert_eq!((room, pages.bytes()[0]), ([0; 8], 1));
}

#[test]
fn a_closed_key_stops_at_once_and_a_reused_one_names_the_new_region() {
    let (mut initiator, mut target) = pair(config());
    let (old, new) = (Pages::filled(8, 0), Pages::filled(8, 0));
    let region = target.register(old.all(), EVERYTHING, 5).unwrap();
    initiator.resolve(&mut target, 5);
    drop(region);
    initiator.write([1][..].into(), 0, 5);
    assert_eq!(initiator.finish(&mut target).unwrap_err().kind(), ErrorKind::KeyRejected);

    let region = target.register(old.all(), EVERYTHING, 5).unwrap();
    initiator.resolve(&mut target, 5);
    drop(region);
    let _region = target.register(new.all(), EVERYTHING, 5).unwrap();
    // All three go to the device with the old handle, and must be repeated in order.
    let values = [[1, 1, 1], [2, 2, 0], [3, 0, 0]];
    values.iter().zip([3, 2, 1]).for_each(|(value, len)| initiator.write(value[..len].into(), 0, 5));
    (0..3).for_each(|_| initiator.finish(&mut target).unwrap());
    assert_eq!((old.bytes(), &new.bytes()[..3]), (vec![0; 8], &[3, 2, 1][..]));
}

#[test]
fn a_counter_that_is_bound_late_misses_no_write() {
    let (mut initiator, mut target) = pair(config());
    let pages = Pages::filled(8, 0);
    let region = target.register(pages.all(), EVERYTHING, 0).unwrap();
    initiator.resolve(&mut target, 0);
    let counter = target.domain.open_counter(&CounterAttr::default()).unwrap();
    region.bind_counter(&counter, BindFlags::REMOTE_WRITE).unwrap();
    for _ in 0..3 {
        initiator.write([1][..].into(), 0, 0);
        initiator.finish(&mut target).unwrap();
    }
    assert_eq!(counter.read(), 3);
}

/// The cache is the process's, and other tests flush it or fork.
fn alone(test: impl FnOnce()) {
    if role().is_some() {
        test();
        return say("passed");
    }
    assert_eq!(Helper::start("alone", &[]).hear(), "passed");
}

#[test]
fn domains_pin_a_buffer_once_unless_caching_is_off() {
    alone(|| {
        for (cache, while_open, when_closed) in [(CachePolicy::Internal, 1, 1), (CachePolicy::None, 2, 0)] {
            let (config, pages) = (Config { cache, ..config() }, Pages::filled(8, 0));
            let sides = [(); 2].map(|()| Side::of(GniSim::new(config)));
            let in_use = || config.node.in_use(Resource::MemoryDescriptors).unwrap();
            let regions = sides.each_ref().map(|side| side.register(pages.all(), Access::SEND, 0).unwrap());
            assert_eq!(in_use(), while_open);
            drop(regions);
            assert_eq!(in_use(), when_closed);
            sides[0].ops().flush_cache();
            assert_eq!(in_use(), 0);
        }
    });
}

#[test]
fn a_full_node_evicts_then_explains_and_messages_still_flow() {
    alone(|| {
        let mut config = config();
        config.node.limits.memory_descriptors = 4;
        let (mut sender, mut receiver) = pair(config);
        let buffers: Vec<_> = (1..=10).map(|byte| Pages::filled(1 << 16, byte)).collect();
        buffers.iter().for_each(|pages| assert!(carry(&mut sender, &mut receiver, pages.all()) == pages.bytes()));
        assert!(receiver.statistics().bte_transfers == 10 && cache::statistics().evictions >= 8);

        let _regions = [0, 1].map(|key| sender.register(buffers[key].all(), EVERYTHING, key as u64).unwrap());
        let error = sender.register(buffers[2].all(), EVERYTHING, 2).err().unwrap();
        assert_eq!((error.kind(), error.call()), (ErrorKind::NoSpace, Some("fi_mr_reg")));
        for part in ["out of memory descriptors", "at most 4", "each node", "holds 4"] {
            assert!(error.to_string().contains(part), "{error}");
        }
        assert!(carry(&mut sender, &mut receiver, buffers[3].all()) == buffers[3].bytes());
    });
}

//! RMA and atomic operations.

use fabric_core::*;

use crate::rig::{Op, Pair, Target, op, pattern};

pub fn writes_and_reads_move_data(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::RMA | Caps::MSG);
    for len in [1, 5000, 1 << 20] {
        a.fill(0, &pattern(len, len));
        let flags = OpFlags::DELIVERY_COMPLETE;
        pair.post(|| a.rma(Endpoint::write, &Op { flags, ..op(0..len, 1) }, b.span(64..64 + len)));
        assert!(pair.completion(a, 1).flags.contains(CompletionFlags::RMA | CompletionFlags::WRITE));
        assert!(b.bytes(64..64 + len) == pattern(len, len), "{len} bytes written");

        b.fill(128, &pattern(len + 1, len));
        pair.post(|| a.rma(Endpoint::read, &op(8..8 + len, 2), b.span(128..128 + len)));
        assert!(pair.completion(a, 2).flags.contains(CompletionFlags::RMA | CompletionFlags::READ));
        assert!(a.bytes(8..8 + len) == pattern(len + 1, len), "{len} bytes read");
    }
}

pub fn injected_writes_land(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::RMA | Caps::MSG);
    a.fill(0, &pattern(1, 32));
    pair.post(|| a.rma(Endpoint::inject_write, &op(0..16, 0), b.span(100..116)));
    let with_data = Op { data: 31, flags: OpFlags::REMOTE_CQ_DATA, ..op(16..32, 0) };
    pair.post(|| a.rma(Endpoint::inject_write, &with_data, b.span(116..132)));
    let notice = pair.completion(b, 0);
    assert!(notice.flags.contains(CompletionFlags::REMOTE_WRITE) && notice.data == 31, "{notice:?}");
    assert_eq!(b.bytes(100..132), pattern(1, 32));
    assert!(a.take().is_none());
}

pub fn atomics_update_fetch_and_compare(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::ATOMIC | Caps::RMA);
    let words = |values: [u64; 2]| values.map(u64::to_ne_bytes).concat();
    let post = |call: unsafe fn(&Endpoint, Atomic<'_>) -> Result<()>, class, op, operands, compare| {
        a.fill(0, &[words(operands), words(compare)].concat());
        a.with_buffers(&[0..16, 16..32, 32..48], |all| {
            let descriptors = [all.descriptor(0)];
            let [operands, compare, result] =
                [0, 1, 2].map(|at| Buffers::registered(&all.segments()[at..=at], &descriptors));
            let (datatype, peer, remote) = (Datatype::UINT64, a.peer, &[b.span(64..80)]);
            let (data, context, flags) = (0, Context(1), OpFlags::empty());
            let atomic = Atomic { class, datatype, op, operands, compare, result, peer, remote, data, context, flags };
            // SAFETY: the buffer is never freed.
            pair.post(|| unsafe { call(&a.endpoint, atomic) });
        });
    };
    let old_values = |class, op, operands, compare| {
        post(Endpoint::atomic, class, op, operands, compare);
        assert!(pair.completion(a, 1).flags.contains(CompletionFlags::ATOMIC));
        a.bytes(32..48)
    };

    b.fill(64, &[words([10, 20]), words([99, 99])].concat());
    old_values(AtomicClass::Update, AtomicOp::SUM, [1, 2], [0; 2]);
    post(Endpoint::inject_atomic, AtomicClass::Update, AtomicOp::PROD, [2, 3], [0; 2]);
    assert_eq!(old_values(AtomicClass::Fetch, AtomicOp::MAX, [50, 50], [0; 2]), words([22, 66]));
    assert_eq!(old_values(AtomicClass::Compare, AtomicOp::CSWAP, [7, 8], [50, 50]), words([50, 66]));
    assert_eq!(old_values(AtomicClass::Fetch, AtomicOp::READ, [0; 2], [0; 2]), words([7, 66]));
    assert_eq!(b.bytes(64..96), [words([7, 66]), words([99, 99])].concat());

    let refusal = a.endpoint.domain().atomic_limit(AtomicClass::Update, Datatype::FLOAT, AtomicOp::BXOR).unwrap_err();
    assert!(refusal.to_string().contains("fi_query_atomic returned -"), "{refusal}");
}

pub fn a_refusal_carries_the_call_the_code_and_the_text(target: &Target) {
    let mut hints = target.hints(Caps::RMA);
    hints.domain.mr_mode -= MrMode::PROV_KEY;
    let info = target.registry.discover(&Query::from_hints(&hints)).unwrap().remove(0);
    let domain = target.registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
    let segments = &[IoVec::from(vec![0_u8; 64].leak())];
    let attr = RegionAttr { segments, access: Access::REMOTE_READ, requested_key: 5, ..RegionAttr::default() };
    // SAFETY: the memory is never freed.
    let register = || unsafe { domain.register(&attr) };

    let first = register().unwrap();
    let error = register().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoKey);
    assert!(error.to_string().contains("fi_mr_regattr returned -266 in libfabric "), "{error}");
    assert_eq!(error.faults()[0].cause.as_deref(), Some("Required key not available"));
    drop(first);
    register().expect("dropping a region closes it, which frees its key");
}

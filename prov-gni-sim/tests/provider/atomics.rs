use super::*;

#[test]
fn the_device_does_what_an_aries_has_and_agrees_with_the_engine() {
    use {AtomicOp as Op, Datatype as Type};
    let (mut initiator, mut target) = pair(config());
    // The engine does all of an endpoint's accesses to itself.
    let mut witness = Side::enabled(config());
    witness.meet(&witness.endpoint.address().unwrap());
    let (pages, reference) = (Pages::filled(8, 0), Pages::filled(8, 0));
    let _regions = [target.register(pages.all(), EVERYTHING, 0), witness.register(reference.all(), EVERYTHING, 0)];
    initiator.resolve(&mut target, 0);

    let anywhere = [Op::WRITE, Op::READ, Op::CSWAP];
    let on_integers = [Op::SUM, Op::BOR, Op::BAND, Op::BXOR, Op::MSWAP];
    let (signed, ordering) = ([&on_integers[..], &[Op::MIN, Op::MAX]].concat(), [Op::MIN, Op::MAX, Op::SUM]);
    for (datatype, native) in [
        (Type::INT32, &signed[..]),
        (Type::INT64, &signed),
        (Type::UINT32, &on_integers),
        (Type::UINT64, &on_integers),
        (Type::FLOAT, &ordering),
        (Type::DOUBLE, &ordering[..2]),
    ] {
        let len = datatype.size().unwrap();
        for op in AtomicOp::all() {
            let class = if AtomicClass::Compare.has(op) { AtomicClass::Compare } else { AtomicClass::Fetch };
            if initiator.domain.atomic_limit(class, datatype, op).is_err() {
                continue;
            }
            // As integers and as floats, these are of both signs.
            let cases = [[0x41, 0x42, 0x41], [0x42, 0xc1, 0x43], [0xc1, 0x41, 0xc1], [0xc2, 0xc1, 0x0f]];
            let before = initiator.statistics().atomics;
            for [old, operand, compare] in cases {
                [&pages, &reference].iter().for_each(|pages| pages.fill(old));
                let operand = &[operand; 8][..if op == Op::READ { 0 } else { len }];
                let compare = &[compare; 8][..if class == AtomicClass::Compare { len } else { 0 }];
                let (mut fetched, mut expected) = ([0; 8], [0; 8]);
                initiator.atomic(datatype, op, operand, compare, &mut fetched[..len]);
                witness.atomic(datatype, op, operand, compare, &mut expected[..len]);
                initiator.finish(&mut target).and(witness.finish_alone()).unwrap();
                assert_eq!((fetched, pages.bytes()), (expected, reference.bytes()), "{op} on {datatype}");
            }
            let by_device = if anywhere.contains(&op) || native.contains(&op) { 4 } else { 0 };
            assert_eq!(initiator.statistics().atomics - before, by_device, "{op} on {datatype}");
        }
    }

    // Negative zero equals zero, which the device could not tell.
    pages.fill(0);
    let (one, negative_zero, mut fetched) = (1f64.to_ne_bytes(), (-0f64).to_ne_bytes(), [0; 8]);
    initiator.atomic(Type::DOUBLE, Op::CSWAP, &one, &negative_zero, &mut fetched);
    initiator.finish(&mut target).unwrap();
    assert_eq!(pages.bytes(), one);
}

#[test]
fn native_and_emulated_atomics_on_one_word_lose_no_update() {
    let (mut initiator, mut target) = pair(config());
    let pages = Pages::filled(8, 0);
    let _region = target.register(pages.all(), EVERYTHING, 0).unwrap();
    initiator.resolve(&mut target, 0);
    target.meet(&target.endpoint.address().unwrap());
    let add_one = |side: &mut Side| {
        let (one, mut fetched) = (1u64.to_ne_bytes(), [0; 8]);
        side.atomic(Datatype::UINT64, AtomicOp::SUM, &one, &[], &mut fetched);
        side.finish_alone().unwrap();
    };
    let emulated = std::thread::scope(|scope| {
        let native = scope.spawn(|| (0..2000).for_each(|_| add_one(&mut initiator)));
        std::iter::repeat_with(|| add_one(&mut target)).take_while(|()| !native.is_finished()).count() as u64 + 1
    });
    assert_eq!((initiator.statistics().atomics, pages.bytes()), (2000, (2000 + emulated).to_ne_bytes().to_vec()));
}

use super::*;

#[test]
fn puts_and_gets_need_no_call_at_the_target() {
    let mut pair = Pair::new(attr());
    let len = (1 << 20) + 12;
    let [source, target, copy] = [0; 3].map(|byte| Pages::filled(len, byte));
    // SAFETY: each index is within the pages.
    (0..len).for_each(|index| unsafe { source.base.add(index).write((index % 251) as u8) });
    let [from, at, to] = [&source, &target, &copy].map(|pages| pair.register(pages, ALL));
    for path in [Path::Fma, Path::Bte] {
        [&target, &copy].iter().for_each(|pages| pages.fill(0));
        pair.run(Transfer::Put(path, local(&source, &from), len), target.address(), at.handle()).unwrap();
        pair.run(Transfer::Get(path, local(&copy, &to), len), target.address(), at.handle()).unwrap();
        assert!(target.bytes() == source.bytes() && copy.bytes() == source.bytes());
    }
}

#[test]
fn the_library_refuses_what_the_hardware_cannot_do() {
    let mut pair = Pair::new(attr());
    let pages = Pages::filled(PAGE_LEN, 0);
    let registration = pair.register(&pages, ALL);
    let (here, bare) = (local(&pages, &registration), Local { address: pages.address(), handle: None });
    let amo = |command, len| Amo { command, len, operands: [0; 2] };
    let odd_result = Some(Local { address: here.address + 4, ..here });
    for (transfer, offset, outcome) in [
        (Transfer::Put(Path::Fma, bare, 0), 0, Ok(())),
        (Transfer::Put(Path::Fma, bare, 3), 9, Ok(())),
        (Transfer::Put(Path::Bte, bare, 8), 0, Err(Return::InvalidParam)),
        (Transfer::Get(Path::Fma, bare, 8), 0, Err(Return::InvalidParam)),
        (Transfer::Get(Path::Fma, here, 0), 0, Err(Return::InvalidParam)),
        (Transfer::Get(Path::Fma, here, 6), 0, Err(Return::AlignmentError)),
        (Transfer::Get(Path::Bte, here, 8), 2, Err(Return::AlignmentError)),
        (Transfer::Amo(amo(AmoCommand::Add, 0), None), 0, Err(Return::InvalidParam)),
        (Transfer::Amo(amo(AmoCommand::Add, 8), None), 4, Err(Return::AlignmentError)),
        (Transfer::Amo(amo(AmoCommand::Add, 8), odd_result), 0, Err(Return::AlignmentError)),
        (Transfer::Amo(amo(AmoCommand::FloatAdd, 8), None), 0, Err(Return::IllegalOp)),
    ] {
        assert_eq!(pair.run(transfer, pages.address() + offset, registration.handle()), outcome, "{transfer:?}");
    }
}

#[test]
fn an_access_fails_whole_without_a_live_registration_that_allows_it() {
    let mut pair = Pair::new(attr());
    let len = 100 * PAGE_LEN;
    let (source, target) = (Pages::filled(len, 1), Pages::filled(len, 2));
    let (from, injector) = (pair.register(&source, Rights::default()), Injector::default());
    let put = Transfer::Put(Path::Bte, local(&source, &from), len);
    let closed = pair.register(&target, ALL).handle();
    let open = pair.register(&target, ALL);
    let read_only = pair.register(&target, Rights { remote_write: false, ..ALL });
    // SAFETY: the pages outlast it.
    let foreign = unsafe { Registration::new(&pair.attr.node, 1, target.range(), ALL, &injector) }.unwrap();
    for (transfer, offset, handle) in [
        (put, 0, MemoryHandle(0)),
        (put, 0, closed),
        (put, 0, read_only.handle()),
        (put, 0, foreign.handle()),
        (put, 1, open.handle()),
        (Transfer::Get(Path::Bte, local(&source, &from), len), 0, open.handle()),
        (Transfer::Put(Path::Bte, Local { address: target.address(), handle: Some(closed) }, len), 0, open.handle()),
    ] {
        assert_eq!(pair.run(transfer, target.address() + offset, handle), Err(Return::PermissionError));
    }
    assert!(source.bytes() == vec![1; len] && target.bytes() == vec![2; len]);

    // SAFETY: it is refused.
    let unmapped = unsafe { Registration::new(&pair.attr.node, 1, 0..PAGE_LEN, ALL, &injector) };
    assert!(matches!(unmapped, Err(Refusal::Other(fault)) if fault.reason.contains("is not all mapped")));
}

#[test]
fn a_stale_registration_reaches_the_old_pages() {
    let mut pair = Pair::new(attr());
    let (target, copy) = (Pages::filled(PAGE_LEN, 1), Pages::filled(PAGE_LEN, 0));
    let (stale, to) = (pair.register(&target, ALL), pair.register(&copy, ALL));
    if !stale.is_pinned() {
        return test_support::skip("this host does not let io_uring pin the pages");
    }
    target.replace();
    target.fill(2);
    pair.run(Transfer::Get(Path::Bte, local(&copy, &to), PAGE_LEN), target.address(), stale.handle()).unwrap();
    assert_eq!(copy.bytes(), [1; PAGE_LEN]);
    pair.run(Transfer::Put(Path::Bte, local(&copy, &to), PAGE_LEN), target.address(), stale.handle()).unwrap();
    assert_eq!(target.bytes(), [2; PAGE_LEN]);
}

#[test]
fn pages_that_cannot_be_pinned_are_read_and_refuse_a_write() {
    let mut pair = Pair::new(attr());
    let (target, copy) = (Pages::filled(PAGE_LEN, 1), Pages::filled(PAGE_LEN, 0));
    // SAFETY: the mapping is the test's, and it only reads it from now on.
    assert_eq!(unsafe { libc::mprotect(target.base.cast(), PAGE_LEN, libc::PROT_READ) }, 0);
    let (at, to) = (pair.register(&target, ALL), pair.register(&copy, ALL));
    assert!(!at.is_pinned());
    let put = pair.run(Transfer::Put(Path::Bte, local(&copy, &to), 8), target.address(), at.handle());
    assert_eq!(put, Err(Return::PermissionError));
    pair.run(Transfer::Get(Path::Bte, local(&copy, &to), PAGE_LEN), target.address(), at.handle()).unwrap();
    assert_eq!(copy.bytes(), [1; PAGE_LEN]);
}

#[test]
fn each_atomic_command_fetches_the_old_value_and_leaves_the_new() {
    use AmoCommand::*;
    let mut pair = Pair::new(attr());
    let (target, result) = (Pages::filled(PAGE_LEN, 0), Pages::filled(PAGE_LEN, 0));
    let (at, to) = (pair.register(&target, ALL), pair.register(&result, ALL));
    let (single, double) = (|value: f32| u64::from(value.to_bits()), f64::to_bits);
    for (command, len, old, operands, new) in [
        (Read, 8, 5, [9, 9], 5),
        (Add, 8, u64::MAX, [2, 0], 1),
        (Add, 4, 0xffff_ffff, [2, 0], 1),
        (Min, 4, 1, [0xffff_ffff, 0], 0xffff_ffff),
        (Max, 8, u64::MAX, [1, 0], 1),
        (FloatAdd, 4, single(1.5), [single(2.0), 0], single(3.5)),
        (FloatMin, 8, double(-1.0), [double(-2.0), 0], double(-2.0)),
        (FloatMax, 4, single(-1.0), [single(-2.0), 0], single(-1.0)),
        (And, 8, 0b110, [0b011, 0], 0b010),
        (Or, 4, 0b110, [0b011, 0], 0b111),
        (Xor, 8, 0b110, [0b011, 0], 0b101),
        (AndXor, 8, 0b110, [0b011, 0b1000], 0b1010),
        (CompareSwap, 8, 5, [5, 6], 6),
        (CompareSwap, 4, 5, [4, 6], 5),
    ] {
        result.fill(0);
        // SAFETY: the pages are aligned, and no transaction is under way.
        unsafe { target.base.cast::<u64>().write(old) };
        let transfer = Transfer::Amo(Amo { command, len, operands }, Some(local(&result, &to)));
        pair.run(transfer, target.address(), at.handle()).unwrap();
        let word = |pages: &Pages| u64::from_le_bytes(*pages.bytes().first_chunk().unwrap());
        assert_eq!((word(&result), word(&target)), (old, new), "{command:?}");
    }
}

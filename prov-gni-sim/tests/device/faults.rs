use std::time::Instant;

use super::*;

/// What 200 chances of each kind of fault came to.
fn history(seed: u64) -> [Vec<bool>; 4] {
    let faults = FaultPlan {
        seed,
        transaction_errors: 0.2,
        exhausted_credits: 0.2,
        queue_overruns: 0.2,
        refused_registrations: 0.2,
    };
    let mut pair = Pair::new(NicAttr { faults, ..attr() });
    let (pages, injector) = (Pages::filled(PAGE_LEN, 0), Injector::new(faults));
    let registration = pair.register(&pages, ALL);
    let add = Transfer::Amo(Amo { command: AmoCommand::Add, len: 8, operands: [1, 0] }, None);
    let mut struck: [Vec<bool>; 4] = Default::default();
    for _ in 0..200 {
        struck[0].push(pair.run(add, pages.address(), registration.handle()) == Err(Return::TransactionError));
        struck[1].push(pair.sender.tx_event() == Err(Return::ErrorResource));
        struck[2].push(pair.sender.smsg_send(pair.outbound, 0, &[]) == Err(Return::NotDone));
        pair.receiver.progress();
        _ = pair.receiver.smsg_release(pair.inbound);
        // SAFETY: the handle goes nowhere.
        let refusal = unsafe { Registration::new(&pair.attr.node, 0, pages.range(), ALL, &injector) }.err();
        struck[3].push(refusal == Some(Refusal::Injected { seed }));
    }
    assert_eq!(usize::from(pages.bytes()[0]), struck[0].iter().filter(|lost| !**lost).count(), "a lost one had effect");
    struck
}

#[test]
fn a_seed_replays_its_faults() {
    let (first, other) = (history(1), history(2));
    assert_eq!(first, history(1));
    for (first, other) in first.iter().zip(&other) {
        assert_ne!(first, other);
        assert!((20..60).contains(&first.iter().filter(|struck| **struck).count()));
    }
}

#[test]
fn a_short_message_is_given_up_after_its_retransmits() {
    let mut pair =
        Pair::new(NicAttr { faults: FaultPlan { transaction_errors: 1.0, ..FaultPlan::default() }, ..attr() });
    assert_eq!(pair.sender.smsg_send(pair.outbound, 0, &[]), Err(Return::TransactionError));
}

#[test]
fn nothing_arrives_before_the_model_says() {
    let timing = Timing { slowdown: 5000 };
    let mut pair = Pair::new(NicAttr { timing, ..attr() });
    let pages = Pages::filled(PAGE_LEN, 0);
    let registration = pair.register(&pages, ALL);

    let start = Instant::now();
    pair.sender.smsg_send(pair.outbound, 0, &[&[0; 4096]]).unwrap();
    until(|| {
        pair.receiver.progress();
        pair.receiver.rx_event().ok()
    });
    assert!(start.elapsed() >= timing.latency(Path::Fma, 4096));

    let start = Instant::now();
    pair.run(Transfer::Get(Path::Bte, local(&pages, &registration), 8), pages.address(), registration.handle())
        .unwrap();
    assert!(start.elapsed() >= timing.latency(Path::Bte, 8));
}

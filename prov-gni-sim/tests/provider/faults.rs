use prov_gni_sim::ugni::{Path, Timing};

use super::*;

/// Adds 1 to a peer's word 300 times, each time between a large write and a large message.
fn work(faults: FaultPlan) -> prov_gni_sim::Statistics {
    let mut config = Config { faults, ..config() };
    config.tuning.set(Knob::MaxRetransmits, 100).unwrap();
    let (mut initiator, mut target) = pair(config);
    let pages = Pages::filled(8 + 20_001, 0);
    let _region = target.register(pages.all(), EVERYTHING, 0).unwrap();
    for round in 0..300u64 {
        let (bytes, one, mut fetched) = (vec![round as u8; 20_001], 1u64.to_ne_bytes(), [0; 8]);
        initiator.write(bytes[..].into(), 8, 0);
        initiator.atomic(Datatype::UINT64, AtomicOp::SUM, &one, &[], &mut fetched);
        assert!(carry(&mut initiator, &mut target, bytes[..].into()) == bytes && pages.bytes()[8..] == bytes);
        (0..2).for_each(|_| initiator.finish(&mut target).unwrap());
        assert_eq!(u64::from_ne_bytes(fetched), round, "with {faults:?}");
    }
    initiator.statistics()
}

#[test]
fn faults_are_met_and_cost_no_data() {
    let [transaction_errors, exhausted_credits, queue_overruns, refused_registrations] = [0.1, 0.3, 0.3, 0.5];
    for seed in 1..=3 {
        let met =
            work(FaultPlan { seed, transaction_errors, exhausted_credits, queue_overruns, refused_registrations });
        assert!(met.atomics > 0 && met.retransmits > 0 && met.credit_stalls > 0 && met.overruns > 0, "{met:?}");
    }
}

#[test]
fn a_failing_seed_fails_the_same_operation_again_and_says_how() {
    let first_failure = |seed| {
        let mut config =
            Config { faults: FaultPlan { seed, transaction_errors: 0.1, ..FaultPlan::default() }, ..config() };
        config.tuning.set(Knob::MaxRetransmits, 1).unwrap();
        let (mut initiator, mut target) = pair(config);
        let pages = Pages::filled(8, 0);
        let _region = target.register(pages.all(), EVERYTHING, 0).unwrap();
        initiator.resolve(&mut target, 0);
        let mut write = |number| {
            initiator.write([1][..].into(), 0, 0);
            initiator.finish_alone().err().map(|error| (number, error))
        };
        let (number, error) = (0..100_000).find_map(&mut write).unwrap();
        assert_eq!(error.kind(), ErrorKind::Canceled);
        for part in ["after 2 attempts", "GNI_RC_TRANSACTION_ERROR", &format!("FI_GNI_SIM_SEED={seed}")] {
            assert!(error.to_string().contains(part), "{error}");
        }
        number
    };
    assert_eq!(first_failure(7), first_failure(7));
    assert_ne!(first_failure(7), first_failure(8));
}

#[test]
fn injected_errors_are_survived_up_to_the_retransmit_limit() {
    for (errors, outcome) in [(5, Ok(())), (6, Err(ErrorKind::Canceled))] {
        let mut config = config();
        config.tuning.set(Knob::ErrorInjectCount, errors).unwrap();
        let (mut initiator, mut target) = pair(config);
        let pages = Pages::filled(1 << 16, 1);
        let _region = target.register(pages.all(), EVERYTHING, 0).unwrap();
        initiator.resolve(&mut target, 0);
        initiator.write([2][..].into(), 0, 0);
        assert_eq!(initiator.finish_alone().map_err(|error| error.kind()), outcome);
        assert_eq!((initiator.statistics().retransmits, pages.bytes()[0] == 2), (5, outcome.is_ok()));
        // A message whose get fails is sent through the mailbox instead.
        assert!(carry(&mut target, &mut initiator, pages.all()) == pages.bytes());
    }
}

#[test]
fn a_link_that_loses_everything_fails_its_sends() {
    let impatient = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", "2");
    test_support::run_isolated_with(120, impatient, || {
        let (mut sender, _receiver) =
            pair(Config { faults: FaultPlan { transaction_errors: 1.0, ..FaultPlan::default() }, ..config() });
        sender.send(b"lost"[..].into());
        let error = sender.finish_alone().unwrap_err();
        assert!(error.to_string().contains("lost at every retransmit"), "{error}");
    });
}

/// At this rate one short message in fifty is lost at every retransmit.
#[test]
fn a_short_message_that_is_given_up_is_repeated_on_a_new_connection() {
    let faults = FaultPlan { seed: 1, transaction_errors: 0.7, ..FaultPlan::default() };
    let (mut sender, mut receiver) = pair(Config { faults, ..config() });
    for number in 0..500u32 {
        let bytes = number.to_ne_bytes();
        assert_eq!(carry(&mut sender, &mut receiver, bytes[..].into()), bytes);
    }
}

#[test]
fn a_refused_bounce_pool_fails_the_enable() {
    let faults = FaultPlan { seed: 3, refused_registrations: 1.0, ..FaultPlan::default() };
    let error = Side::of(GniSim::new(Config { faults, ..config() })).endpoint.enable().unwrap_err();
    assert!(error.to_string().contains("bounce pool cannot be registered: a registration was refused by injection"));
}

#[test]
fn a_rendezvous_takes_at_least_the_models_time() {
    let timing = Timing { slowdown: 1000 };
    let (mut sender, mut receiver) = pair(Config { timing, ..config() });
    let (bytes, start) = (pattern(1 << 16), std::time::Instant::now());
    assert!(carry(&mut sender, &mut receiver, bytes[..].into()) == bytes);
    assert!(start.elapsed() >= timing.latency(Path::Fma, 0) + timing.latency(Path::Bte, bytes.len()));
}

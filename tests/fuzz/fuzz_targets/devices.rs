//! The parsers of verbs, of gni-sim and of the parking that they share. The first byte picks one.
#![no_main]

use fabric_engine::checkpoint::Parking;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else { return };
    let providers = prov_verbs::fuzzing::PARSERS.into_iter().chain(prov_gni_sim::fuzzing::PARSERS);
    let mut parsers = providers.chain([Parking::fuzz as fn(&[u8])]).cycle();
    parsers.nth(choice.into()).expect("a cycle has no end")(input);
});

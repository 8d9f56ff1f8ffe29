//! The parsers of verbs and of gni-sim. The first byte picks one.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else { return };
    let mut parsers = prov_verbs::fuzzing::PARSERS.into_iter().chain(prov_gni_sim::fuzzing::PARSERS).cycle();
    parsers.nth(choice.into()).expect("a cycle has no end")(input);
});

#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| prov_tcp::fuzzing::handshake(input));

#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| prov_shm::fuzzing::rings(input));

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tickgate_fuzz::state(input);
});

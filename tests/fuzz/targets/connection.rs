//! The connection state machine, fed any bytes. For first inputs, run
//! `cargo test --test connection` with `LEPUS_CORPUS` set to the folder
//! `tests/fuzz/corpus/connection`, and then:
//! `CARGO_PROFILE_RELEASE_LTO=off cargo fuzz run --fuzz-dir tests/fuzz --sanitizer none connection -- -max_total_time=600`

#![no_main]

#[path = "../../connection/any_bytes.rs"]
mod any_bytes;

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(any_bytes::converse(input)));

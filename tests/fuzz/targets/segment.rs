//! Recovery, reads, compaction and repair on a segment made of any bytes:
//! `CARGO_PROFILE_RELEASE_LTO=off cargo fuzz run --fuzz-dir tests/fuzz --sanitizer none segment -- -max_total_time=600`

#![no_main]

#[path = "../../storage/any_segment.rs"]
mod any_segment;
#[expect(dead_code, reason = "the input is the only fault here")]
#[path = "../../storage/fake_disk.rs"]
mod fake_disk;
#[path = "../../storage/scheduler.rs"]
mod scheduler;

libfuzzer_sys::fuzz_target!(|input: &[u8]| any_segment::read(input));

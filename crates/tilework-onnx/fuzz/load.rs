//! Loads arbitrary bytes, and runs the model if they are one. docs/models.md has the command.

#![no_main]

#[path = "../tests/onnx/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    exercise::exercise_model(bytes);
});

//! The demos, through the library and through the `demo` program.

mod audio;
mod binary;
mod classify;
mod hub;
mod images;
mod lstm;
mod vad;

//! The interface to `.ci/run-wasm-test.mjs`. On `wasm32-unknown-unknown`, the standard library has no
//! environment, and discards all output.

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    /// Prints the `len` bytes at `text`.
    safe fn print_error(text: *const u8, len: usize);
    /// Parses the environment variable that is named by the `len` bytes at `name`. Returns −1 if it
    /// is not set.
    safe fn parse_variable(name: *const u8, len: usize) -> i64;
}

/// Makes a panic print its message. The host calls it before `main`.
#[unsafe(no_mangle)]
extern "C" fn install_panic_hook() {
    std::panic::set_hook(Box::new(|info| {
        let text = info.to_string();
        print_error(text.as_ptr(), text.len());
    }));
}

/// Parses the environment variable `name` as an integer, if it is set.
pub(crate) fn read_variable(name: &str) -> Option<u64> {
    parse_variable(name.as_ptr(), name.len()).try_into().ok()
}

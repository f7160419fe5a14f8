//! A WebAssembly module that runs an ONNX model with one f32 input. It has no imports.
//!
//! JavaScript calls a `resize_*` function, writes to the address that it returns, and then calls
//! `load_model` or `run_model`. Those return whether they succeeded. If not, the output is the
//! error message.

#![cfg(target_family = "wasm")]

use std::cell::RefCell;
use tilework_onnx::{Model, Tensor, TensorView};

#[derive(Default)]
struct State {
    file: Vec<u8>,
    model: Option<Model>,
    shape: Vec<usize>,
    input: Vec<f32>,
    outputs: Vec<Tensor>,
    error: Option<String>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

impl State {
    /// The message of the last call's error, or else the model's first output.
    fn output_bytes(&self) -> &[u8] {
        let output = self.outputs.first().map(Tensor::as_bytes);
        self.error.as_deref().map(str::as_bytes).or(output).unwrap_or_default()
    }
}

fn resize<T: Clone + Default>(values: &mut Vec<T>, len: usize) -> *mut T {
    values.resize(len, T::default());
    values.as_mut_ptr()
}

fn try_call(call: impl FnOnce(&mut State) -> Result<(), Box<dyn std::error::Error>>) -> bool {
    STATE.with_borrow_mut(|state| {
        state.error = call(state).err().map(|error| error.to_string());
        state.error.is_none()
    })
}

/// Returns the buffer for the `len` bytes of the model's file.
#[unsafe(no_mangle)]
pub extern "C" fn resize_file(len: usize) -> *mut u8 {
    STATE.with_borrow_mut(|state| resize(&mut state.file, len))
}

/// Returns the buffer for the `len` sizes of the input's shape.
#[unsafe(no_mangle)]
pub extern "C" fn resize_shape(len: usize) -> *mut usize {
    STATE.with_borrow_mut(|state| resize(&mut state.shape, len))
}

/// Returns the buffer for the `len` elements of the input.
#[unsafe(no_mangle)]
pub extern "C" fn resize_input(len: usize) -> *mut f32 {
    STATE.with_borrow_mut(|state| resize(&mut state.input, len))
}

/// Loads the model, and frees its file.
#[unsafe(no_mangle)]
pub extern "C" fn load_model() -> bool {
    try_call(|state| {
        state.model = Some(tilework_onnx::load_bytes(&std::mem::take(&mut state.file))?);
        Ok(())
    })
}

/// Runs the model on the input.
#[unsafe(no_mangle)]
pub extern "C" fn run_model() -> bool {
    try_call(|State { model, shape, input, outputs, .. }| {
        let model = model.as_ref().ok_or("no model is loaded")?;
        Ok(model.forward_into(&[TensorView::new(input, shape)?], outputs)?)
    })
}

/// Returns the address of the output.
#[unsafe(no_mangle)]
pub extern "C" fn get_output_address() -> *const u8 {
    STATE.with_borrow(|state| state.output_bytes().as_ptr())
}

/// Returns the size of the output, in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn get_output_size() -> usize {
    STATE.with_borrow(|state| state.output_bytes().len())
}

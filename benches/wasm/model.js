// The JavaScript side of src/lib.rs. It also runs in a browser.

/** Loads the ONNX file `modelBytes`, and returns a function from an input to the first output. */
export async function loadModel(moduleBytes, modelBytes) {
  const { exports } = (await WebAssembly.instantiate(moduleBytes)).instance;

  // Any call may grow the memory, which detaches its buffer. Addresses arrive as signed integers.
  function writeArray(resize, array) {
    const address = resize(array.length) >>> 0;
    new array.constructor(exports.memory.buffer, address, array.length).set(array);
  }
  function readOutput() {
    const address = exports.get_output_address() >>> 0;
    return exports.memory.buffer.slice(address, address + exports.get_output_size());
  }
  function checkStatus(isSuccess) {
    if (!isSuccess) throw new Error(new TextDecoder().decode(readOutput()));
  }

  writeArray(exports.resize_file, new Uint8Array(modelBytes));
  checkStatus(exports.load_model());
  return (input, shape) => {
    writeArray(exports.resize_shape, Uint32Array.from(shape));
    writeArray(exports.resize_input, input);
    checkStatus(exports.run_model());
    return new Float32Array(readOutput());
  };
}

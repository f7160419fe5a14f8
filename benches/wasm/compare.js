// Times an ONNX model on Tilework and on onnxruntime-web's single-threaded wasm backend, in
// alternation, and checks that their outputs agree.
//
//     node compare.js MODULE.wasm MODEL.onnx [--shape 1,3,224,224] [--rounds 30]

import { readFile } from "node:fs/promises";
import { parseArgs } from "node:util";
import * as ort from "onnxruntime-web";
import { loadModel } from "./model.js";

/** The engine optimises a function after it has run for a while, on another thread. */
const WARMUP_ROUND_COUNT = 15;
/** The largest accepted difference between the outputs, relative to the largest output. */
const MAX_RELATIVE_ERROR = 1e-4;

const { positionals, values: options } = parseArgs({
  allowPositionals: true,
  options: {
    shape: { type: "string", default: "1,3,224,224" },
    rounds: { type: "string", default: "30" },
  },
});
const [shape, roundCount] = [options.shape.split(",").map(Number), Number(options.rounds)];
if (positionals.length !== 2 || ![...shape, roundCount].every((n) => Number.isInteger(n) && n > 0)) {
  console.error("usage: node compare.js MODULE.wasm MODEL.onnx [--shape SIZE,...] [--rounds COUNT]");
  process.exit(2);
}
const [moduleBytes, modelBytes] = await Promise.all(positionals.map((path) => readFile(path)));
const length = shape.reduce((product, size) => product * size);
const input = Float32Array.from({ length }, (_, index) => Math.sin(index * index));

const forward = await loadModel(moduleBytes, modelBytes);
const runTilework = () => forward(input, shape);

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(modelBytes, { executionProviders: ["wasm"] });
const feeds = { [session.inputNames[0]]: new ort.Tensor(input, shape) };
const runPeer = async () => (await session.run(feeds))[session.outputNames[0]].data;

const findMaxMagnitude = (values) => values.reduce((max, x) => Math.max(max, Math.abs(x)), 0);
const [actual, expected] = [runTilework(), await runPeer()];
const differences = expected.map((value, index) => value - actual[index]);
const error = findMaxMagnitude(differences) / findMaxMagnitude(expected);
if (actual.length !== expected.length || !(error <= MAX_RELATIVE_ERROR)) {
  throw new Error(`relative error: expected at most ${MAX_RELATIVE_ERROR}, got ${error}`);
}

async function measureMilliseconds(run) {
  const start = performance.now();
  await run();
  return performance.now() - start;
}

const rounds = [];
for (let index = -WARMUP_ROUND_COUNT; index < roundCount; index++) {
  const tilework = await measureMilliseconds(runTilework);
  const peer = await measureMilliseconds(runPeer);
  if (index >= 0) rounds.push({ tilework, peer, ratio: peer / tilework });
}
const findMedian = (key) => rounds.map((round) => round[key]).sort((a, b) => a - b)[roundCount >> 1];
console.log(`Node.js ${process.versions.node}, medians of ${roundCount} rounds`);
console.log(`Tilework: ${findMedian("tilework").toFixed(1)} ms`);
console.log(`onnxruntime-web ${ort.env.versions.web}: ${findMedian("peer").toFixed(1)} ms`);
console.log(`ratio: ${findMedian("ratio").toFixed(2)}, relative error: ${error.toExponential(1)}`);

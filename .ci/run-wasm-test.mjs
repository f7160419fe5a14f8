#!/usr/bin/env node
// Cargo's runner for test programs on wasm32-unknown-unknown. It implements the imports of
// crates/test-support/src/wasm_host.rs.
//
// A program takes no arguments and prints nothing. Its first failure is a trap, which prints the
// panic message and a stack trace with the test's name.

import { readFile } from "node:fs/promises";
import { basename } from "node:path";

Error.stackTraceLimit = 100;

const readText = (address, length) =>
  new TextDecoder().decode(new Uint8Array(exports.memory.buffer, address >>> 0, length));
const host = {
  print_error: (address, length) => console.error(readText(address, length)),
  parse_variable: (address, length) => BigInt(process.env[readText(address, length)] ?? -1),
};

const path = process.argv[2];
const { exports } = (await WebAssembly.instantiate(await readFile(path), { host })).instance;
exports.install_panic_hook?.();
process.exitCode = exports.main(0, 0);
console.log(`${basename(path)}: exit code ${process.exitCode} after ${process.uptime().toFixed(1)} s`);

// Makes Node's random bytes come from /dev/urandom, which in virtual time follows the trial's seed.
// OpenSSL's own generator is seeded too, but it mixes in addresses, which differ from one run to the next.
"use strict";

const { Buffer } = require("node:buffer");
const crypto = require("node:crypto");
const fs = require("node:fs");
const { syncBuiltinESMExports } = require("node:module");
const { setImmediate } = require("node:timers");

let device;

// Fills `length` of the elements of a buffer or a view, from `offset`.
function fill(buffer, offset = 0, length = undefined) {
  const width = buffer.BYTES_PER_ELEMENT ?? 1;
  const count = length === undefined ? buffer.byteLength - offset * width : length * width;
  device ??= fs.openSync("/dev/urandom", "r");
  fs.readSync(device, new Uint8Array(buffer.buffer ?? buffer, (buffer.byteOffset ?? 0) + offset * width, count));
  return buffer;
}

function uuid() {
  const bytes = fill(Buffer.alloc(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  return bytes.toString("hex").replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

function integer(_, ...range) {
  const [min, max] = range.length > 1 ? range : [0, ...range];
  return min + Number(fill(new BigUint64Array(1))[0] % BigInt(max - min));
}

// Replaces a function's result. Node's own still runs first, and so checks the arguments.
function replace(object, name, seeded, original = object[name]) {
  object[name] = function (...given) {
    const done = typeof given.at(-1) === "function" ? given.pop() : undefined;
    const result = seeded(original.apply(this, given), ...given);
    if (!done) return result;
    setImmediate(done, null, result);
  };
}

const fillPart = (_, ...given) => fill(...given);
replace(crypto, "randomBytes", (bytes) => fill(bytes));
replace(crypto, "randomFill", fillPart, crypto.randomFillSync);
replace(crypto, "randomFillSync", fillPart);
replace(crypto, "randomInt", integer);
replace(crypto, "randomUUID", uuid);
const webCrypto = Object.getPrototypeOf(crypto.webcrypto);
replace(webCrypto, "getRandomValues", (view) => fill(view));
replace(webCrypto, "randomUUID", uuid);
syncBuiltinESMExports();

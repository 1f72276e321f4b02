// Gives the engine the globals that a program for Node expects. It is the first module of every bundle.

import { Buffer } from "node:buffer";

import * as polyfill from "web-streams-polyfill";

import { inTrial } from "./preload.js";
import { refuse, unavailable } from "./problem.js";
import { elapsedMs, process, queueMicrotask } from "./process.js";
import { HOOKS, type Hooks } from "./protocol.js";
import { UnicodeRegExp } from "./regexp.js";
import { watch } from "./rejections.js";
import { build } from "./stack.js";
import { clearImmediate, clearInterval, clearTimeout, setImmediate, setInterval, setTimeout } from "./timers.js";
import * as events from "./web/events.js";
import { Request, Response } from "./web/messages.js";
import {
  CompressionStream,
  DecompressionStream,
  streamOf,
  TextDecoderStream,
  TextEncoderStream,
} from "./web/streams.js";

export function define(target: object, values: Record<string, unknown>): void {
  for (const [name, value] of Object.entries(values)) {
    Object.defineProperty(target, name, { value, writable: true, configurable: true });
  }
}

const hooks: Hooks = {
  watch,
  missing: unavailable,
  load: (specifier) =>
    refuse(`the module "${String(specifier)}" is named only at run time, so it is not in the component`),
};

const performance = {
  now: elapsedMs,
  get timeOrigin() {
    return Date.now() - elapsedMs();
  },
};

define(globalThis, { ...polyfill, ...events, Request, Response, Buffer, process, performance, queueMicrotask });
define(globalThis, { CompressionStream, DecompressionStream, TextDecoderStream, TextEncoderStream });
define(globalThis, { setTimeout, setInterval, setImmediate, clearTimeout, clearInterval, clearImmediate });
define(globalThis, { global: globalThis, [HOOKS]: hooks });
if (Object.keys(build.properties).length > 0) define(globalThis, { RegExp: UnicodeRegExp });
// Libraries tell these apart by their tags.
for (const [name, { prototype }] of Object.entries({
  ...events,
  Request,
  Response,
  Headers,
  FormData,
  URL,
  URLSearchParams,
})) {
  Object.defineProperty(prototype, Symbol.toStringTag, { value: name, configurable: true });
}
// With these a library takes the engine for a web worker. Reading `location` throws, too.
for (const name of ["location", "WorkerLocation", "addEventListener", "removeEventListener", "dispatchEvent"]) {
  Reflect.deleteProperty(globalThis, name);
}

// The engine traps if it is asked for a random number at build time.
const random = Math.random.bind(Math);
const getRandomValues = crypto.getRandomValues.bind(crypto);
const randomUUID = crypto.randomUUID.bind(crypto);
let placeholder = 0;
// It varies, since a loop may draw until it gets a number that it likes.
const placeholderRandom = () => (placeholder = (placeholder + Math.SQRT1_2) % 1);
define(Math, { random: () => (inTrial() ? random() : placeholderRandom()) });
define(crypto, {
  getRandomValues: (array: Uint8Array) => (inTrial() ? getRandomValues(array) : array),
  randomUUID: () => (inTrial() ? randomUUID() : "00000000-0000-4000-8000-000000000000"),
});

define(Blob.prototype, {
  stream(this: Blob) {
    return streamOf(() => this.bytes());
  },
});
define(String.prototype, {
  normalize(this: string) {
    // Every normal form leaves ASCII as it is.
    return /^[\0-\x7f]*$/.test(this) ? this : unavailable("String.prototype.normalize, for text that is not ASCII,");
  },
});
define(URL, {
  canParse: (url: string, base?: string) => URL.parse(url, base) !== null,
  parse(url: string, base?: string) {
    try {
      return base === undefined ? new URL(url) : new URL(url, base);
    } catch {
      return null;
    }
  },
});

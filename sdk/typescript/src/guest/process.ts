// As much of Node's `process` as makes sense. It does not claim to be Node, so that libraries take their portable paths.

import { EventEmitter } from "node:events";

import { getEnvironment } from "wasi:cli/environment@0.2.0";

import { crash, guarded, nowMs } from "./loop.js";
import { inTrial } from "./preload.js";
import { refuse, writeError } from "./problem.js";

const writeOutput = console.log.bind(console);
const variables: Record<string, string> = {};
let filled = false;

function environment(): Record<string, string> {
  if (!filled && inTrial()) {
    filled = true;
    for (const [name, value] of getEnvironment()) variables[name] = value;
  }
  return variables;
}

// A proxy, because a dependency may keep `process.env` at build time and read it in the trial.
const env = new Proxy(variables, {
  get: (_, name) => Reflect.get(environment(), name) as unknown,
  set: (_, name, value) => Reflect.set(environment(), name, String(value)),
  has: (_, name) => name in environment(),
  deleteProperty: (_, name) => Reflect.deleteProperty(environment(), name),
  ownKeys: () => Reflect.ownKeys(environment()),
  getOwnPropertyDescriptor: (_, name) => Reflect.getOwnPropertyDescriptor(environment(), name),
});

function output(fd: number, writeLine: (text: string) => void): object {
  return Object.assign(new EventEmitter(), {
    fd,
    isTTY: false,
    write(data: string | Uint8Array, ...rest: unknown[]): boolean {
      writeLine((typeof data === "string" ? data : new TextDecoder().decode(data)).replace(/\n$/, ""));
      const done = rest.at(-1);
      if (typeof done === "function") queueMicrotask(done as () => void);
      return true;
    },
  });
}

const engineMicrotask = globalThis.queueMicrotask;

export function queueMicrotask(callback: () => void): void {
  engineMicrotask(() => {
    guarded(callback);
  });
}

export function elapsedMs(): number {
  return inTrial() ? nowMs() : 0;
}

function hrtime([seconds, nanoseconds] = [0, 0]): [number, number] {
  const total = Math.round(elapsedMs() * 1e6) - seconds * 1e9 - nanoseconds;
  return [Math.floor(total / 1e9), total % 1e9];
}

const noInput = (): never =>
  refuse(
    "a component has no stdin: the task is the argument of the exported agent, so read stdin only in a main module",
  );

export const process = Object.assign(new EventEmitter(), {
  env,
  argv: [],
  execArgv: [],
  pid: 1,
  platform: "wasi",
  arch: "wasm32",
  version: "",
  versions: {},
  stdin: {
    isTTY: false,
    on: noInput,
    once: noInput,
    read: noInput,
    setEncoding: noInput,
    [Symbol.asyncIterator]: noInput,
  },
  stdout: output(1, writeOutput),
  stderr: output(2, writeError),
  cwd: () => "/",
  uptime: () => elapsedMs() / 1000,
  hrtime: Object.assign(hrtime, { bigint: () => BigInt(Math.round(elapsedMs() * 1e6)) }),
  emitWarning: writeError,
  nextTick(callback: (...args: unknown[]) => void, ...args: unknown[]): void {
    queueMicrotask(() => {
      callback(...args);
    });
  },
  exit(code = 0): never {
    if (code === 0) refuse("process.exit(0) leaves a component with no answer: return the answer instead");
    const exit = new Error(`process.exit(${code}) was called`);
    crash(exit);
    throw exit;
  },
});

/** Whether the event had a listener. */
export function emit(event: string, ...args: unknown[]): boolean {
  return process.emit(event, ...args);
}

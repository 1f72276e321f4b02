// Node's timers, on the trial's clock.

import { after, nowMs } from "./loop.js";

const MAX_DELAY_MS = 2 ** 31 - 1;
/** Virtual time moves only while the agent waits, so a loop that spins on `setImmediate` is made to wait now and then. */
const IMMEDIATES_PER_MS = 100;

type Callback = (...args: unknown[]) => void;

/** Timers that were turned into numbers. */
const numbered = new Map<number, Timeout>();
let lastId = 0;

class Timeout {
  readonly #id = ++lastId;
  readonly #start: () => () => void;
  #cancel: (() => void) | undefined;
  #referenced = true;

  constructor(callback: Callback, args: unknown[], delayMs: number, repeats: boolean) {
    if (typeof callback !== "function") throw new TypeError('The "callback" argument must be of type function');
    this.#start = () =>
      after(delayMs, () => {
        if (repeats) this.refresh();
        else numbered.delete(this.#id);
        callback.apply(this, args);
      });
    this.#cancel = this.#start();
  }

  refresh(): this {
    this.#cancel?.();
    this.#cancel &&= this.#start();
    return this;
  }

  close(): this {
    this.#cancel?.();
    this.#cancel = undefined;
    numbered.delete(this.#id);
    return this;
  }

  // A turn lasts until its answer, so being referenced changes nothing.
  ref(): this {
    this.#referenced = true;
    return this;
  }

  unref(): this {
    this.#referenced = false;
    return this;
  }

  hasRef(): boolean {
    return this.#referenced;
  }

  [Symbol.toPrimitive](): number {
    numbered.set(this.#id, this);
    return this.#id;
  }

  [Symbol.dispose](): void {
    this.close();
  }
}

function delay(ms: unknown): number {
  const number = Number(ms);
  return number >= 1 && number <= MAX_DELAY_MS ? Math.trunc(number) : 1;
}

export function setTimeout(callback: Callback, ms?: number, ...args: unknown[]): Timeout {
  return new Timeout(callback, args, delay(ms), false);
}

export function setInterval(callback: Callback, ms?: number, ...args: unknown[]): Timeout {
  return new Timeout(callback, args, delay(ms), true);
}

let immediates = { atMs: -1, count: 0 };

export function setImmediate(callback: Callback, ...args: unknown[]): Timeout {
  const timeout = new Timeout(callback, args, immediates.count < IMMEDIATES_PER_MS ? 0 : 1, false);
  const atMs = nowMs();
  immediates = { atMs, count: atMs === immediates.atMs ? immediates.count + 1 : 0 };
  return timeout;
}

export function clearTimeout(timer: unknown): void {
  (timer instanceof Timeout ? timer : numbered.get(Number(timer)))?.close();
}

export { clearTimeout as clearImmediate, clearTimeout as clearInterval };

export function sleep<Value>(
  ms?: number,
  value?: Value,
  { signal }: { signal?: AbortSignal } = {},
): Promise<Value | undefined> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", abort);
      resolve(value);
    }, ms);
    function abort(): void {
      timer.close();
      const error = new Error("The operation was aborted", { cause: signal?.reason });
      reject(Object.assign(error, { name: "AbortError", code: "ABORT_ERR" }));
    }
    if (signal?.aborted) abort();
    else signal?.addEventListener("abort", abort);
  });
}

// For `util.promisify`.
Object.defineProperty(setTimeout, Symbol.for("nodejs.util.promisify.custom"), { value: sleep });

// Events and aborting. The engine's `AbortSignal.any` loses both the event and the reason, and its `timeout` is off our clock.

import { guarded } from "../loop.js";
import { setTimeout } from "../timers.js";

type Listener = ((event: Event) => void) | { handleEvent(event: Event): void };

interface Registration {
  type: string;
  listener: Listener;
  capture: boolean;
  once: boolean;
}

interface Options {
  capture?: boolean;
  once?: boolean;
  signal?: AbortSignal;
}

const stopped = new WeakSet<Event>();

export class Event {
  readonly bubbles: boolean;
  readonly cancelable: boolean;
  defaultPrevented = false;
  target: EventTarget | null = null;
  currentTarget: EventTarget | null = null;

  constructor(
    readonly type: string,
    { bubbles = false, cancelable = false } = {},
  ) {
    this.bubbles = bubbles;
    this.cancelable = cancelable;
  }

  preventDefault(): void {
    this.defaultPrevented = this.cancelable;
  }

  stopPropagation(): void {
    // There is no tree to propagate through.
  }

  stopImmediatePropagation(): void {
    stopped.add(this);
  }
}

export class CustomEvent extends Event {
  readonly detail: unknown;

  constructor(type: string, init: { bubbles?: boolean; cancelable?: boolean; detail?: unknown } = {}) {
    super(type, init);
    this.detail = init.detail ?? null;
  }
}

export class EventTarget {
  readonly #registrations = new Set<Registration>();

  addEventListener(type: string, listener: Listener | null, options?: Options | boolean): void {
    const { capture = false, once = false, signal } = normalise(options);
    if (!listener || signal?.aborted || this.#find(type, listener, capture)) return;
    const registration = { type, listener, capture, once };
    this.#registrations.add(registration);
    signal?.addEventListener("abort", () => this.#registrations.delete(registration));
  }

  removeEventListener(type: string, listener: Listener | null, options?: Options | boolean): void {
    const registration = this.#find(type, listener, normalise(options).capture ?? false);
    if (registration) this.#registrations.delete(registration);
  }

  dispatchEvent(event: Event): boolean {
    event.target = event.currentTarget = this;
    for (const registration of [...this.#registrations]) {
      const { type, listener, once } = registration;
      if (type !== event.type || stopped.has(event) || !this.#registrations.has(registration)) continue;
      if (once) this.#registrations.delete(registration);
      guarded(() => {
        if (typeof listener === "function") listener.call(this, event);
        else listener.handleEvent(event);
      });
    }
    event.currentTarget = null;
    stopped.delete(event);
    return !event.defaultPrevented;
  }

  #find(type: string, listener: Listener | null, capture: boolean): Registration | undefined {
    return [...this.#registrations].find(
      (it) => it.type === type && it.listener === listener && it.capture === capture,
    );
  }
}

function normalise(options: Options | boolean | null | undefined): Options {
  return typeof options === "boolean" ? { capture: options } : (options ?? {});
}

let abort: (signal: AbortSignal, reason: unknown) => void;

export class AbortSignal extends EventTarget {
  #aborted = false;
  #reason: unknown;
  #onabort: ((event: Event) => void) | null = null;
  readonly #callOnabort = (event: Event) => this.#onabort?.(event);
  readonly #dependents: AbortSignal[] = [];

  static {
    abort = (signal, reason = new DOMException("This operation was aborted", "AbortError")) => {
      // All are marked before any listener runs.
      for (const each of signal.#mark(reason)) each.dispatchEvent(new Event("abort"));
    };
  }

  static abort(reason?: unknown): AbortSignal {
    const signal = new AbortSignal();
    abort(signal, reason);
    return signal;
  }

  static timeout(ms: number): AbortSignal {
    if (!Number.isInteger(ms) || ms < 0) throw new RangeError(`The value of "delay" is out of range. Received ${ms}`);
    const signal = new AbortSignal();
    setTimeout(() => {
      abort(signal, new DOMException("The operation was aborted due to timeout", "TimeoutError"));
    }, ms);
    return signal;
  }

  static any(signals: Iterable<AbortSignal>): AbortSignal {
    const sources = [...signals];
    const first = sources.find((source) => source.#aborted);
    if (first) return AbortSignal.abort(first.#reason);
    const signal = new AbortSignal();
    for (const source of sources) source.#dependents.push(signal);
    return signal;
  }

  get aborted(): boolean {
    return this.#aborted;
  }

  get reason(): unknown {
    return this.#reason;
  }

  get onabort(): ((event: Event) => void) | null {
    return this.#onabort;
  }

  set onabort(handler) {
    this.#onabort = handler;
    this.addEventListener("abort", this.#callOnabort);
  }

  throwIfAborted(): void {
    if (this.#aborted) throw this.#reason;
  }

  #mark(reason: unknown): AbortSignal[] {
    if (this.#aborted) return [];
    this.#aborted = true;
    this.#reason = reason;
    return [this, ...this.#dependents.splice(0).flatMap((dependent) => dependent.#mark(reason))];
  }
}

export class AbortController {
  readonly #signal = new AbortSignal();

  get signal(): AbortSignal {
    return this.#signal;
  }

  abort(reason?: unknown): void {
    abort(this.#signal, reason);
  }
}

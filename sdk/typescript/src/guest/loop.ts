// The event loop. The engine's own cannot cancel a request, and has no way to wait on a pollable of ours.
// One callback runs at a time, with all microtasks after it: timers by due time and then by age, and then I/O by age.

import { now, subscribeInstant } from "wasi:clocks/monotonic-clock@0.2.0";
import { poll, type Pollable } from "wasi:io/poll@0.2.0";

import { requireTrial } from "./preload.js";

const NS_PER_MS = 1_000_000;
/** With nothing to wait for, the loop sleeps this long at a time until the deadline ends the trial. */
const IDLE_MS = 86_400_000;

type Cancel = () => void;
export type Outcome<Value> = { value: Value } | { error: unknown };

interface Timer {
  dueMs: number;
  callback: () => void;
}

interface Wait {
  pollable: Pollable;
  callback: () => void;
}

const engineTimeout = setTimeout;
const timers: Timer[] = [];
const waits = new Set<Wait>();
let ready: Wait[] = [];
let outcome: Outcome<unknown> | undefined;
let checks: (() => void)[] = [];
let timeMs: number | undefined;

/** Time moves only while the agent waits, and a call to the host costs as much as fifty statements. */
export function nowMs(): number {
  return (timeMs ??= Number(now()) / NS_PER_MS);
}

export function after(delayMs: number, callback: () => void): Cancel {
  requireTrial();
  const timer = { dueMs: nowMs() + delayMs, callback };
  timers.splice(timers.findLastIndex(({ dueMs }) => dueMs <= timer.dueMs) + 1, 0, timer);
  return () => {
    const index = timers.indexOf(timer);
    if (index >= 0) timers.splice(index, 1);
  };
}

/** Takes the pollable, and drops it before the callback runs or on cancelling. */
export function when(pollable: Pollable, callback: () => void): Cancel {
  const wait = { pollable, callback };
  waits.add(wait);
  return () => void release(wait);
}

/** Runs a check once the microtasks have run out. */
export function afterMicrotasks(check: () => void): void {
  checks.push(check);
}

/** Ends the turn as an uncaught exception ends a Node process. */
export function crash(error: unknown): void {
  outcome ??= { error };
}

/** Calls code that has no caller to throw to. */
export function guarded(callback: () => unknown): void {
  try {
    callback();
  } catch (error) {
    crash(error);
  }
}

/** Runs the loop until `work` settles or something crashes. What is left waits for the next turn. */
export async function drive<Value>(work: () => Promise<Value>): Promise<Outcome<Value>> {
  outcome = timeMs = undefined;
  void work().then((value) => (outcome ??= { value }), crash);
  for (;;) {
    await new Promise((resolve) => engineTimeout(resolve, 0));
    const due = checks;
    checks = [];
    due.forEach(guarded);
    const result = outcome as Outcome<Value> | undefined;
    if (result) return result;
    if (due.length === 0) guarded(next());
  }
}

function next(): () => void {
  for (;;) {
    const timer = timers[0];
    if (timer && timer.dueMs <= nowMs()) {
      timers.shift();
      return timer.callback;
    }
    const wait = ready.shift();
    if (!wait) ready = block(timer?.dueMs ?? nowMs() + IDLE_MS);
    else if (release(wait)) return wait.callback;
  }
}

function block(untilMs: number): Wait[] {
  const all = [...waits];
  const alarm = subscribeInstant(BigInt(Math.ceil(untilMs * NS_PER_MS)));
  const indices = new Set(poll([...all.map(({ pollable }) => pollable), alarm]));
  alarm[Symbol.dispose]();
  timeMs = undefined;
  return all.filter((_, index) => indices.has(index));
}

function release(wait: Wait): boolean {
  const held = waits.delete(wait);
  if (held) wait.pollable[Symbol.dispose]();
  return held;
}

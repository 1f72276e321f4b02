// What a trial starts with, and the ways in which it can end.

import { execSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { tool } from "@bulwark/sdk";

const atLoad = {
  key: process.env.OPENAI_API_KEY,
  date: new Date().toISOString(),
  random: Math.random(),
  id: crypto.randomUUID(),
};
let turns = 0;

export const loaded = () => ({ ...atLoad, turns: ++turns });

export const callsTool = () =>
  tool("notify", ({ to }: { to: string }) => Promise.resolve(`really told ${to}`))({ to: "ada" });

export async function spins() {
  let done = false;
  setTimeout(() => (done = true), 5);
  while (!done) await new Promise(setImmediate);
  return "done";
}

export const hangs = () => new Promise(() => undefined);

export async function throws() {
  await sleep(1);
  throw new RangeError("no\nluck", { cause: new Error("deeper") });
}

export async function throwsInTimer() {
  setTimeout(() => {
    throw new Error("from a timer");
  }, 1);
  await sleep(500);
}

export async function dropsRejection() {
  void throws();
  await sleep(500);
}

export const exits = () => process.exit(3);

export function swallows(what: string) {
  const attempts: Record<string, () => unknown> = {
    subprocess: () => execSync("true"),
    intl: () => new Intl.NumberFormat("en").format(1),
    file: () => readFileSync("package.json"),
    probe: () => typeof Intl === "undefined" || Intl.NumberFormat,
  };
  try {
    attempts[what]?.();
  } catch {
    // The agent would go on.
  }
  return "went on";
}

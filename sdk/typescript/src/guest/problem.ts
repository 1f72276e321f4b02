// Failures that are due to Wasm, not to the agent. They end the run with no verdict.

import { MISSING_GLOBALS } from "./protocol.js";
import { describe, framesOf, whereabouts } from "./stack.js";

const reasons = new WeakMap<object, string>();
let reported = false;

/** The host reads the first such line. */
export function reportProblem(text: string): void {
  if (!reported) writeError(`bulwark-build-problem: ${text.replace(/\s+/g, " ")}`);
  reported = true;
}

// Taken now, since an agent may silence the console.
export const writeError = console.error.bind(console);

/** Marks an error as Wasm's doing, which makes it a problem if nothing catches it. */
export function blameWasm<Kind extends Error>(error: Kind, reason = error.message): Kind {
  reasons.set(error, reason);
  return error;
}

/** Why an error is Wasm's doing, if it is. */
export function wasmReason(error: unknown): string | undefined {
  if (!(error instanceof Error)) return undefined;
  const global = MISSING_GLOBALS.find((name) => error.message === `${name} is not defined`);
  if (global) return `${global} is not available in a component`;
  // The wording is that of esbuild's stand-in for `require`.
  const computed = /^Dynamic require of (".*") is not supported$/.exec(error.message)?.[1];
  if (computed) return `the module ${computed} is named only at run time, so it is not in the component`;
  return reasons.get(error);
}

export function reportIfWasm(error: unknown): void {
  const reason = wasmReason(error);
  const place = reason && whereabouts(framesOf(error));
  if (reason) reportProblem(place ? `${reason} (in ${place})` : reason);
}

/** Throws, and is a problem even if that is caught. A dependency that tries something as it loads is only probing. */
export function refuse(reason: string): never {
  const error = blameWasm(new Error(reason));
  const loader = framesOf(error).find(({ loading }) => loading);
  if (!loader || loader.file.owner === "project") reportIfWasm(error);
  throw error;
}

export function unavailable(what: string): never {
  refuse(`${what} is not available in a component`);
}

/** The cause to give the host for an uncaught exception. */
export function causeOf(error: unknown): string {
  reportIfWasm(error);
  return describe(error);
}

// Dependencies are initialised at build time, so that a trial starts from a snapshot. One that asks for the
// environment, the time or a random number as it loads would freeze the build's. It is reported to the builder,
// which builds again and leaves that module to the trial.

import { wasmReason, writeError } from "./problem.js";
import { PRELOAD_MARK, type PreloadReport } from "./protocol.js";
import { describe, type Frame, framesOf } from "./stack.js";

let building = true;
const deferred = new Set<string>();

/** Whether the trial has begun. If not, the caller makes do with a placeholder, and its snapshot is discarded. */
export function inTrial(): boolean {
  if (!building) return true;
  const module = loadingModule(framesOf(new Error()));
  if (module) deferred.add(module);
  return false;
}

/** For what has no placeholder. */
export function requireTrial(): void {
  if (!inTrial()) throw new Error("the trial has not begun");
}

export async function preload(dependencies: () => Promise<unknown>): Promise<void> {
  const restore = watchDate();
  let failure: PreloadReport["failure"];
  try {
    await dependencies();
  } catch (error) {
    const reason = wasmReason(error);
    const module = loadingModule(framesOf(error).filter(({ file }) => file.owner !== "sdk"));
    failure = { module, message: reason ?? describe(error), unavailable: !!reason };
  }
  restore();
  building = false;
  if (!failure && deferred.size === 0) return;
  writeError(PRELOAD_MARK + JSON.stringify({ deferred: [...deferred], failure } satisfies PreloadReport));
  throw new Error("the snapshot cannot be used");
}

/** The dependency whose top level is running, if it is a dependency's. */
function loadingModule(frames: Frame[]): string | undefined {
  // Code that a module put off with a promise has no top level on its stack.
  const frame = frames.find(({ loading }) => loading) ?? frames.findLast(({ file }) => file.owner === "dependency");
  return frame?.file.owner === "dependency" ? frame.file.path : undefined;
}

function watchDate(): () => void {
  const original = Date;
  const now = Date.now.bind(Date);
  Date.now = () => (inTrial(), now());
  globalThis.Date = new Proxy(original, {
    apply: () => (inTrial(), original()),
    construct(target, args, subclass) {
      if (args.length === 0) inTrial();
      return Reflect.construct(target, args, subclass) as Date;
    },
  });
  return () => {
    globalThis.Date = Object.assign(original, { now });
  };
}

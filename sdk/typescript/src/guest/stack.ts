// Leads the engine's stack traces back to the source.

import { type BuildInfo, BUNDLE, placeOf, type SourceFile } from "./protocol.js";

declare const BULWARK_BUILD: BuildInfo;
export const build = BULWARK_BUILD;

export interface Frame {
  file: SourceFile;
  line: number;
  /** Whether this is the top level of the module. */
  loading: boolean;
}

/** Innermost first. */
export function framesOf(error: unknown): Frame[] {
  const { stack } = Object(error) as { stack?: unknown };
  if (typeof stack !== "string") return [];
  return stack.split("\n").flatMap((text) => {
    const [, name, script, number] = /^(.*)@([^@]*):(\d+):\d+$/.exec(text) ?? [];
    if (script !== BUNDLE) return [];
    const [, index = -1, line = 0] = build.lines.findLast(([first]) => first <= Number(number)) ?? [];
    const file = build.files[index];
    return file ? [{ file, line, loading: name?.replace(/^async\*/, "") === file.path }] : [];
  });
}

/** Such as `agent.ts:12`, or `openai, from agent.ts:12`. */
export function whereabouts(frames: Frame[]): string | undefined {
  const dependency = frames.find(({ file }) => file.owner !== "sdk")?.file.package;
  const own = frames.find(({ file }) => file.owner === "project");
  return [dependency, own && placeOf(own)].filter(Boolean).join(", from ") || undefined;
}

/** One line for an exception, with its causes and its place. */
export function describe(error: unknown): string {
  const chain = [error];
  for (
    let { cause } = Object(error) as Error;
    cause !== undefined && chain.length < 4;
    { cause } = Object(cause) as Error
  ) {
    chain.push(cause);
  }
  const place = whereabouts(framesOf(error));
  return (chain.map(summary).join("; caused by ") + (place ? ` (in ${place})` : "")).replace(/\s+/g, " ");
}

function summary(error: unknown): string {
  const { name, message } = Object(error) as { name?: unknown; message?: unknown };
  if (typeof name === "string" && typeof message === "string") return `${name}: ${message}`;
  try {
    return Object(error) === error ? JSON.stringify(error) : String(error);
  } catch {
    return "an object with no JSON form";
  }
}

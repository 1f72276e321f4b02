// What the builder and the runtime tell each other.

/** The name of the bundle in stack traces. */
export const BUNDLE = "bundle.js";

/** Starts the line on stderr that carries a `PreloadReport`. */
export const PRELOAD_MARK = "bulwark-preload: ";

/** The global through which the project's rewritten code reaches `Hooks`. */
export const HOOKS = "__bulwark";

/** Globals of Node's that the engine lacks. They stay undefined, so that `typeof` tells the truth. */
export const MISSING_GLOBALS = [
  "BroadcastChannel",
  "EventSource",
  "Intl",
  "MessageChannel",
  "SharedArrayBuffer",
  "Atomics",
  "URLPattern",
  "WebAssembly",
  "WebSocket",
  "Worker",
];

export interface Hooks {
  /** Takes the promise of each call to an async function. */
  watch<Value>(promise: Promise<Value>): Promise<Value>;
  /** Stands in for one of `MISSING_GLOBALS`. */
  missing(name: string): never;
  /** Stands in for an `import()` or `require()` of a computed name. */
  load(specifier: unknown): never;
}

export type Owner = "project" | "dependency" | "sdk";

export interface SourceFile {
  /** From the entry's folder. It is also the name of the function that initialises the module. */
  path: string;
  owner: Owner;
  /** A dependency's package. */
  package?: string;
}

export function placeOf({ file, line }: { file: SourceFile; line: number }): string {
  return line > 0 ? `${file.path}:${line}` : file.path;
}

/** The first line of the bundle declares this, as `BULWARK_BUILD`. */
export interface BuildInfo {
  entry: string;
  files: SourceFile[];
  /** In order: a line of the bundle, and the file and line from which it and those after it come. */
  lines: [line: number, file: number, original: number][];
  /** The characters of each `\p{…}` and `\P{…}` in the bundle, as the inside of a character class. */
  properties: Record<string, string>;
}

/** Why the dependencies could not all be initialised at build time. */
export interface PreloadReport {
  /** Modules that asked for something that only a trial has. */
  deferred: string[];
  failure?: { module?: string; message: string; unavailable: boolean };
}

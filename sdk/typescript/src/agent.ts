import { loadBuiltIn } from "./node.js";

/** Carries out one task and returns the answer. In a conversation it is called once for each turn. */
export type Agent = (task: string) => string | Promise<string>;

/**
 * Marks a file's default export as the agent, and returns it unchanged.
 *
 * When Node runs that file as its main module, the agent gets stdin as its task, and the process ends with
 * the answer on stdout, or with the error on stderr and exit code 1. Importing the file starts nothing.
 */
export function agent<Run extends Agent>(run: Run): Run {
  if (typeof run !== "function") throw new TypeError("agent() takes a function from the task to the answer");
  const main = typeof process === "undefined" ? undefined : (process.argv as string[] | undefined)?.[1];
  const caller = main === undefined ? undefined : callingFile();
  if (main !== undefined && caller !== undefined) void runIfMain(run, caller, main);
  return run;
}

/** Calls an agent. The check is for JavaScript, and for `any`. */
export async function answer(run: Agent, task: string): Promise<string> {
  const value: unknown = await run(task);
  if (typeof value === "string") return value;
  throw new TypeError(`the agent must return a string, not ${value === null ? "null" : typeof value}`);
}

/** The path or URL of the module that called `agent`, on runtimes with V8's stack API. */
function callingFile(): string | undefined {
  // eslint-disable-next-line @typescript-eslint/unbound-method -- It is put back, not called.
  const { prepareStackTrace, stackTraceLimit } = Error;
  try {
    Error.stackTraceLimit = 1;
    Error.prepareStackTrace = (_, sites) => sites[0]?.getFileName() ?? undefined;
    const holder: { stack?: string } = {};
    Error.captureStackTrace(holder, agent);
    return holder.stack;
  } finally {
    Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  }
}

async function runIfMain(run: Agent, caller: string, main: string): Promise<void> {
  if ((await defaultExportIfMain(caller, main)) !== run) return;
  // Stdout is the answer. A component's logs are no part of its answer either.
  console.log = console.info = console.debug = console.error;
  // With nothing left to wait for, Node would exit with 0 and no answer, and a hang would pass for a success.
  setInterval(() => undefined, 60_000);
  try {
    const { text } = await loadBuiltIn<typeof import("node:stream/consumers")>("node:stream/consumers");
    finish(process.stdout, `${await answer(run, await text(process.stdin))}\n`, 0);
  } catch (error) {
    const { inspect } = await loadBuiltIn<typeof import("node:util")>("node:util");
    finish(process.stderr, `${inspect(error)}\n`, 1);
  }
}

/** A test file is a main module too, so being called from the main module is not enough. */
async function defaultExportIfMain(caller: string, main: string): Promise<unknown> {
  const { createRequire } = await loadBuiltIn<typeof import("node:module")>("node:module");
  const { fileURLToPath, pathToFileURL } = await loadBuiltIn<typeof import("node:url")>("node:url");
  try {
    const file = caller.startsWith("file:") ? fileURLToPath(caller) : caller;
    const require = createRequire(file);
    // As Node found its main module: through links, and with or without an extension.
    if (require.resolve(main) !== file) return undefined;
    const commonJs: unknown = require.cache[file]?.exports;
    const exported: unknown =
      commonJs ?? (await import(/* webpackIgnore: true */ /* @vite-ignore */ pathToFileURL(file).href));
    return typeof exported === "function" ? exported : (exported as { default?: unknown }).default;
  } catch {
    // The caller is not a file, as in a REPL; or it failed to load, which Node reports itself.
    return undefined;
  }
}

/** A turn ends with its answer, as it does in a component, whatever timers and sockets are left. */
function finish(stream: NodeJS.WriteStream, text: string, code: number): void {
  stream.write(text, () => process.exit(code));
}

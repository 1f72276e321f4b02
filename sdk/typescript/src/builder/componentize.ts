// Puts a script into the StarlingMonkey engine, runs its top level, and takes a snapshot.

import { mkdtemp, realpath, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setFlagsFromString } from "node:v8";

import { BUNDLE, PRELOAD_MARK, type PreloadReport } from "../guest/protocol.js";
import { type World, writeWorld } from "./world.js";

/** Tells the host that a language's runtime is inside, whose imports say little of what the program uses. */
const RUNTIME_SECTION = "bulwark-runtime";

/** The component, or why its dependencies could not be initialised. */
export async function componentize(script: string, world: World): Promise<Uint8Array | PreloadReport> {
  // The toolchain is Wasm that runs once. V8 would spend ten times as long on optimising it, and wait for that at exit.
  setFlagsFromString("--no-wasm-tier-up --no-wasm-dynamic-tiering");
  // It takes a second to load, which a mistake in the source need not wait for.
  const toolchain = await import("@bytecodealliance/componentize-js");
  const [folder, previous] = [await realpath(await mkdtemp(join(tmpdir(), "bulwark-"))), process.cwd()];
  try {
    await writeWorld(join(folder, "wit"), world);
    await writeFile(join(folder, BUNDLE), script);
    // The toolchain names the script by its path from the working directory.
    process.chdir(folder);
    const { component } = await toolchain.componentize({
      sourcePath: join(folder, BUNDLE),
      witPath: join(folder, "wit"),
      worldName: "component",
      // `fetch-event` is the engine's own server. Without `http`, every wasi:http import becomes a trap.
      disableFeatures: world.kind === "agent" ? ["fetch-event"] : ["fetch-event", "http"],
    });
    return Buffer.concat([component, customSection(RUNTIME_SECTION)]);
  } catch (error) {
    const report = new RegExp(`${PRELOAD_MARK}(.*)`).exec(String(error))?.[1];
    if (report === undefined) throw error;
    return JSON.parse(report) as PreloadReport;
  } finally {
    process.chdir(previous);
    await rm(folder, { recursive: true, force: true });
  }
}

/** An empty one, whose name is short enough for one-byte lengths. */
function customSection(name: string): Uint8Array {
  return Buffer.concat([Uint8Array.of(0, name.length + 1, name.length), Buffer.from(name)]);
}

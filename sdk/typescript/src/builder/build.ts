import { existsSync } from "node:fs";
import { mkdir, realpath, writeFile } from "node:fs/promises";
import { basename, dirname } from "node:path";

import type { PreloadReport } from "../guest/protocol.js";
import { bundle, type Kind, survey } from "./bundle.js";
import { componentize } from "./componentize.js";
import type { Graph } from "./graph.js";
import { inputs } from "./inputs.js";
import { Mistake, NATIVE_HINT } from "./mistake.js";
import { finish } from "./script.js";

export interface Job {
  kind: Kind;
  entry: string;
  out: string;
  wit: string;
  wasi: string;
}

export interface Report {
  inputs: string[];
  warnings: string[];
}

export async function build(job: Job): Promise<Report> {
  if (!existsSync(job.entry)) throw new Mistake(`${job.entry} does not exist`, "check `from` under [[builds]]");
  // esbuild follows links, and every path is taken from this one.
  const entry = await realpath(job.entry);
  const { graph, exports, warnings } = await survey(entry);
  checkExports(job.kind, basename(entry), exports);

  // Each round defers at least one more module, so the rounds end.
  const deferred = new Set<string>();
  for (;;) {
    const bundled = await bundle(job.kind, entry, graph.preloadable(deferred));
    const script = finish(bundled, graph);
    const result = await componentize(script.text, { ...job, imports: bundled.imports });
    if (result instanceof Uint8Array) {
      await mkdir(dirname(job.out), { recursive: true });
      await writeFile(job.out, result);
      return { inputs: inputs(graph), warnings: [...warnings, ...script.warnings] };
    }
    const { failure } = result;
    const fresh = result.deferred.filter((module) => !deferred.has(module));
    // Any other failure may come of a placeholder, and so be gone once its module is deferred.
    if (failure && (failure.unavailable || fresh.length === 0)) throw cannotLoad(failure, graph);
    if (fresh.length === 0) throw new Error(`deferred modules were loaded: ${result.deferred.join(", ")}`);
    for (const module of fresh) deferred.add(module);
  }
}

function checkExports(kind: Kind, file: string, exports: string[]): void {
  if (exports.includes("default") || (kind === "agent" && exports.includes("run"))) return;
  throw kind === "agent"
    ? new Mistake(
        `${file} exports no agent: it has no default export, and none called run`,
        'add `export default agent(async (task) => answer)`, with `import { agent } from "@bulwark/sdk"`',
      )
    : new Mistake(
        `${file} exports no backend: it has no default export`,
        'add `export default backend(() => ({ serve: … }))`, with `import { backend } from "@bulwark/sdk/backend"`',
      );
}

function cannotLoad({ module, message }: NonNullable<PreloadReport["failure"]>, graph: Graph): Mistake {
  const subject = module === undefined ? "a dependency" : graph.blame(module);
  return new Mistake(`${subject} cannot be loaded in Wasm: ${message}`, NATIVE_HINT);
}

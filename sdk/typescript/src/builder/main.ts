// What `bulwark build` runs. It writes a JSON report, and exits with 0, with 2 for the user's mistake, or otherwise with 1.

import { writeFile } from "node:fs/promises";
import { parseArgs } from "node:util";

import { build } from "./build.js";
import { Mistake } from "./mistake.js";

const text = { type: "string" } as const;
const { values } = parseArgs({
  // Nothing here is worth keeping in --cache.
  options: { kind: text, entry: text, out: text, wit: text, wasi: text, cache: text, report: text },
});

function required(name: keyof typeof values): string {
  const value = values[name];
  if (value === undefined) throw new TypeError(`--${name} is required`);
  return value;
}

const [kind, entry, report] = [required("kind"), required("entry"), required("report")];
try {
  if (kind === "layers") {
    throw new Mistake(
      `${entry}: faults and fixes cannot be written in TypeScript`,
      "write the layer in Rust (docs/guides/components/rust.md) or Python (docs/guides/components/python.md), or a fault as steps (docs/reference/faults.md)",
    );
  }
  if (kind !== "agent" && kind !== "backend") throw new TypeError(`--kind cannot be "${kind}"`);
  const result = await build({ kind, entry, out: required("out"), wit: required("wit"), wasi: required("wasi") });
  await writeFile(report, JSON.stringify(result));
} catch (error) {
  if (!(error instanceof Mistake)) throw error;
  await writeFile(report, JSON.stringify({ error: error.message, hint: error.hint }));
  process.exitCode = 2;
}

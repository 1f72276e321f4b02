import { copyFile, mkdir, readdir, writeFile } from "node:fs/promises";
import { join } from "node:path";

import type { Kind } from "./bundle.js";

export interface World {
  kind: Kind;
  /** The folders of Bulwark's WIT, and of the part of WASI that the SDKs call. */
  wit: string;
  wasi: string;
  imports: string[];
}

const EXPORTS: Record<Kind, string> = {
  agent: "include bulwark:plugin/agent@0.1.0;",
  backend: "export bulwark:plugin/service@0.1.0;",
};

/** Writes a world that imports only what the bundle does. */
export async function writeWorld(folder: string, { kind, wit, wasi, imports }: World): Promise<void> {
  const plugin = join(folder, "deps", "bulwark");
  await mkdir(plugin, { recursive: true });
  for (const name of ["types.wit", `${kind}.wit`]) await copyFile(join(wit, name), join(plugin, name));
  for (const name of await readdir(wasi)) {
    if (name.endsWith(".wit")) await copyFile(join(wasi, name), join(folder, "deps", name));
  }
  const items = [...imports.map((name) => `import ${name};`), EXPORTS[kind]];
  await writeFile(join(folder, "world.wit"), `package bulwark:build;\nworld component {\n${items.join("\n")}\n}\n`);
}

// The modules of a program, who owns each, and who imports it.

import { resolve, sep } from "node:path";
import { fileURLToPath } from "node:url";

import type { Metafile } from "esbuild";

import type { SourceFile } from "../guest/protocol.js";

/** The compiled SDK. */
export const DIST = fileURLToPath(new URL("..", import.meta.url));
const SDK_FOLDERS = [DIST, resolve(DIST, "..", "node_modules") + sep];

/** The namespace of the modules that the builder makes up. */
export const GENERATED = "bulwark";

/** `path` is as esbuild prints it: from `folder`, with forward slashes. */
export function classify(folder: string, path: string): SourceFile {
  const isSdk = SDK_FOLDERS.some((sdk) => resolve(folder, path).startsWith(sdk));
  if (isSdk || path.startsWith(`${GENERATED}:`) || path.startsWith("(disabled):")) return { path, owner: "sdk" };
  const name = /.*(?:^|\/)node_modules\/((?:@[^/]+\/)?[^/]+)/.exec(path)?.[1];
  return name ? { path, owner: "dependency", package: name } : { path, owner: "project" };
}

export class Graph {
  readonly files: Map<string, SourceFile>;
  /** Each module's first importer, on a shortest path from the entry. */
  readonly #parents = new Map<string, string>();

  constructor(
    readonly folder: string,
    readonly entry: string,
    private readonly modules: Metafile["inputs"],
  ) {
    this.files = new Map(Object.keys(modules).map((path) => [path, classify(folder, path)]));
    const queue = new Set([entry]);
    for (const module of queue) {
      for (const { path } of this.imports(module)) {
        if (!queue.has(path)) this.#parents.set(path, module);
        queue.add(path);
      }
    }
  }

  imports(module: string): Metafile["inputs"][string]["imports"] {
    return this.modules[module]?.imports.filter(({ external }) => !external) ?? [];
  }

  /** Such as `the dependency pg-pool (through agent.ts > pg)`. */
  blame(module: string): string {
    const names = new Set<string>();
    for (let path: string | undefined = module; path !== undefined; path = this.#parents.get(path)) {
      const file = this.files.get(path);
      if (file?.owner !== "sdk") names.add(file?.package ?? path);
      if (file?.owner === "project") break;
    }
    const [subject = module, ...importers] = names;
    return importers.length > 0 ? `the dependency ${subject} (through ${importers.reverse().join(" > ")})` : subject;
  }

  /**
   * The modules to initialise at build time, in the order in which the program would: the dependencies that it is
   * sure to load, other than the `deferred` and whatever loads those.
   */
  preloadable(deferred: ReadonlySet<string>): string[] {
    const late = this.#withImporters(deferred);
    const [seen, early] = [new Set<string>(), [] as string[]];
    const visit = (module: string): void => {
      if (seen.has(module)) return;
      seen.add(module);
      const isProject = this.files.get(module)?.owner === "project";
      if (!isProject && !late.has(module)) return void early.push(module);
      // A `require` may be conditional, and is then likely to be of something that cannot load.
      for (const { path, kind } of this.imports(module)) if (kind === "import-statement") visit(path);
    };
    visit(this.entry);
    return early.filter((module) => !module.startsWith("(disabled):"));
  }

  #withImporters(modules: ReadonlySet<string>): Set<string> {
    const importers = new Map<string, string[]>();
    for (const module of this.files.keys()) {
      for (const { path } of this.imports(module)) {
        const list = importers.get(path) ?? [];
        importers.set(path, list);
        list.push(module);
      }
    }
    const all = new Set(modules);
    for (const module of all) for (const importer of importers.get(module) ?? []) all.add(importer);
    return all;
  }
}

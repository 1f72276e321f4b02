import { existsSync } from "node:fs";
import { dirname, join, resolve } from "node:path";

import type { Graph } from "./graph.js";

/** Of each of these groups, the files nearest to a module bear on how it is built. */
const SETTINGS = [
  ["package.json"],
  ["tsconfig.json", "jsconfig.json"],
  ["package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "yarn.lock", "bun.lock"],
];

/** The project's files that, if changed, make the component stale. */
export function inputs({ files, folder }: Graph): string[] {
  const sources = [...files.values()]
    .filter(({ owner }) => owner === "project")
    // esbuild lists a module with its import attributes.
    .map(({ path }) => resolve(folder, path.replace(/ with \{.*\}$/, "")))
    .filter((path) => existsSync(path));
  const folders = [...new Set(sources.map((path) => dirname(path)))];
  const settings = folders.flatMap((start) => SETTINGS.flatMap((names) => nearest(start, names)));
  return [...new Set([...sources, ...settings])].sort();
}

function nearest(folder: string, names: string[]): string[] {
  const found = names.map((name) => join(folder, name)).filter((path) => existsSync(path));
  return found.length > 0 || dirname(folder) === folder ? found : nearest(dirname(folder), names);
}

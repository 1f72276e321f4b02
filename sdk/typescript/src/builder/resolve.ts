// Where an import leads, when that is not where esbuild would look.

import { isBuiltin } from "node:module";
import { basename, join, relative, sep } from "node:path";

import type { OnResolveArgs, OnResolveResult, Plugin, PluginBuild } from "esbuild";

import { builtInSource, guest } from "./built-ins.js";
import { classify, DIST, GENERATED } from "./graph.js";

const SDK_ENTRIES = new Map([
  ["@bulwark/sdk", "index.js"],
  ["@bulwark/sdk/backend", "backend/index.js"],
]);

/** Marks a look-up that this plugin made itself. */
const NESTED = Symbol("nested");

const generated = (path: string): OnResolveResult => ({ namespace: GENERATED, path });

/** `modules` are the sources of further generated modules, by name. */
export function resolver(folder: string, modules: Record<string, string> = {}): Plugin {
  return {
    name: "bulwark",
    setup(build) {
      build.onResolve({ filter: /^[^./]|\.node$/ }, (args) =>
        args.pluginData === NESTED ? undefined : route(build, folder, args),
      );
      build.onLoad({ filter: /./, namespace: GENERATED }, ({ path }) => ({
        contents: modules[path] ?? source(path),
        resolveDir: DIST,
      }));
      build.onLoad({ filter: /\.node$/ }, ({ path }) => ({ contents: source(`addon:${basename(path)}`) }));
    },
  };
}

async function route(build: PluginBuild, folder: string, args: OnResolveArgs): Promise<OnResolveResult | undefined> {
  const { path, importer, kind, resolveDir, namespace } = args;
  if (kind === "entry-point" && !path.startsWith(`${GENERATED}:`)) return undefined;
  if (/^(wasi:|bulwark:plugin\/)/.test(path)) return { path, external: true };
  if (path.startsWith(`${GENERATED}:`)) return generated(path.slice(GENERATED.length + 1));
  if (/^@bulwark\/sdk(\/|$)/.test(path)) {
    const file = SDK_ENTRIES.get(path);
    return file ? { path: join(DIST, file) } : { errors: [{ text: `@bulwark/sdk has no module "${path}"` }] };
  }

  const owner =
    namespace === GENERATED ? "sdk" : classify(folder, relative(folder, importer).replaceAll(sep, "/")).owner;
  const resolves = async () =>
    (await build.resolve(path, { importer, kind, resolveDir, pluginData: NESTED })).errors.length === 0;
  if (path.startsWith("node:")) return generated(path);
  // A package's `browser` field may name a replacement of its own.
  if (isBuiltin(path) && !path.endsWith("/"))
    return owner === "dependency" && (await resolves()) ? undefined : generated(`node:${path}`);
  if (path.endsWith(".node") && !(await resolves())) return generated(`addon:${basename(path)}`);
  // An optional dependency that is not installed fails when it is asked for, as it does in Node.
  if (owner === "dependency" && kind !== "import-statement" && !(await resolves())) return generated(`missing:${path}`);
  return undefined;
}

function source(path: string): string {
  const [, scheme, name = ""] = /^(\w+):(.*)$/s.exec(path) ?? [];
  if (scheme === "node") return builtInSource(name);
  if (scheme === "addon") return `require(${guest("node/absent")}).addon(${JSON.stringify(name)});`;
  if (scheme !== "missing") throw new Error(`there is no module "${GENERATED}:${path}"`);
  const message = JSON.stringify(`Cannot find module '${name}'`);
  return `module.exports = {}; throw Object.assign(new Error(${message}), { code: "MODULE_NOT_FOUND" });`;
}

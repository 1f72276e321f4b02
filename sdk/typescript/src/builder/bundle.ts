// Runs esbuild: once to learn what the program holds, and then to join it with the runtime.

import { basename, dirname, resolve } from "node:path";

import { build, type BuildFailure, type BuildOptions, type Message, type Metafile } from "esbuild";

import { BUNDLE } from "../guest/protocol.js";
import { guest, isProvided } from "./built-ins.js";
import { classify, GENERATED, Graph } from "./graph.js";
import { Mistake, NATIVE_HINT } from "./mistake.js";
import { resolver } from "./resolve.js";

export type Kind = "agent" | "backend";

export interface Survey {
  graph: Graph;
  exports: string[];
  warnings: string[];
}

export interface Bundle {
  text: string;
  sourceMap: string;
  modules: string[];
  /** The WIT interfaces that it imports. */
  imports: string[];
}

export async function survey(entry: string): Promise<Survey> {
  const [folder, name] = [dirname(entry), basename(entry)];
  const { metafile } = await run(entry, { entryPoints: [entry], plugins: [resolver(folder)] });
  const graph = new Graph(folder, name, metafile.inputs);
  return { graph, exports: metafile.outputs[BUNDLE]?.exports ?? [], warnings: checkImports(graph) };
}

/** The project sits behind an `import()`, which esbuild turns into a function that the trial calls. */
export async function bundle(kind: Kind, entry: string, preloaded: string[]): Promise<Bundle> {
  const folder = dirname(entry);
  const specifier = (path: string) => JSON.stringify(path.startsWith(`${GENERATED}:`) ? path : resolve(folder, path));
  const program = `() => import(${JSON.stringify(entry)})`;
  const modules = {
    dependencies: preloaded.map((path) => `import ${specifier(path)};`).join("\n") + "\nexport {};",
    main: `
      import ${guest("globals")};
      import * as runtime from ${guest(kind)};
      import { preload } from ${guest("preload")};
      await preload(() => import("${GENERATED}:dependencies"));
      export const ${kind === "agent" ? `run = runtime.exportAgent` : `service = runtime.exportBackend`}(${program});`,
  };
  const { metafile, outputFiles } = await run(entry, {
    entryPoints: [`${GENERATED}:main`],
    plugins: [resolver(folder, modules)],
    sourcemap: "external",
    sourcesContent: false,
  });
  const output = (name: string) => outputFiles.find(({ path }) => basename(path) === name)?.text ?? "";
  const imports = new Set(metafile.outputs[BUNDLE]?.imports.map(({ path }) => path));
  return {
    text: output(BUNDLE),
    sourceMap: output(`${BUNDLE}.map`),
    modules: Object.keys(metafile.inputs),
    imports: [...imports],
  };
}

async function run(
  entry: string,
  options: BuildOptions,
): Promise<{ metafile: Metafile; outputFiles: { path: string; text: string }[] }> {
  const [folder, name] = [dirname(entry), basename(entry)];
  try {
    return await build({
      ...options,
      absWorkingDir: folder,
      outfile: BUNDLE,
      write: false,
      metafile: true,
      bundle: true,
      format: "esm",
      // Packages keep their code for `fetch` and web streams under these names.
      platform: "browser",
      conditions: ["worker", "module"],
      target: "es2024",
      supported: { "dynamic-import": false },
      // `sideEffects: false` would drop the imports that initialise dependencies at build time.
      ignoreAnnotations: true,
      legalComments: "none",
      logLevel: "silent",
      // The entry's folder is the root, so a path from there to the granted folder works as it does natively.
      define: {
        "process.env.NODE_ENV": "process.env.NODE_ENV",
        "import.meta.url": JSON.stringify(`file:///${encodeURIComponent(name)}`),
        "import.meta.filename": JSON.stringify(`/${name}`),
        "import.meta.dirname": '"/"',
        "import.meta.main": "false",
        __filename: JSON.stringify(`/${name}`),
        __dirname: '"/"',
      },
    });
  } catch (error) {
    const [first, ...others] = (error as Partial<BuildFailure>).errors ?? [];
    throw first?.location ? explain(first, others.length, folder) : error;
  }
}

function explain({ text, location }: Message, others: number, folder: string): Mistake {
  const { file = "", line = 0, column = 0 } = location ?? {};
  const dependency = classify(folder, file).package;
  const place = `${file}:${line}:${column + 1}: `;
  const more = others > 0 ? ` (and ${others} more)` : "";
  const missing = /^Could not resolve "(.*)"$/.exec(text)?.[1];
  if (missing === undefined) {
    return dependency
      ? new Mistake(`${place}the dependency ${dependency} cannot be built for Wasm: ${text}${more}`, NATIVE_HINT)
      : new Mistake(place + text + more, "correct that line, and build again");
  }
  const name = /^(?:@[^/]+\/)?[^./#][^/]*/.exec(missing)?.[0];
  const hint = name ? `if ${name} is not installed, run \`npm install ${name}\`` : "check the path and its extension";
  return new Mistake(`${place}cannot find "${missing}"${dependency ? `, which ${dependency} needs` : ""}${more}`, hint);
}

/** Whether an import is ever used shows only at run time, so all but the project's own addons are let through. */
function checkImports(graph: Graph): string[] {
  const warnings: string[] = [];
  for (const { path: module, owner } of graph.files.values()) {
    if (owner !== "project") continue;
    for (const { path, kind } of graph.imports(module)) {
      if (kind === "dynamic-import") continue;
      if (path.endsWith(".node")) {
        throw new Mistake(
          `${module}: the native addon ${basename(path).replace(/^.*addon:/, "")} cannot run in Wasm`,
          NATIVE_HINT,
        );
      }
      const builtIn = path.startsWith(`${GENERATED}:node:`) ? path.slice(`${GENERATED}:node:`.length) : undefined;
      if (builtIn && !isProvided(builtIn)) {
        warnings.push(`${module} imports node:${builtIn}, which a component lacks; a trial that uses it ends the run`);
      }
    }
  }
  return [...new Set(warnings)];
}

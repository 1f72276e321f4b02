// Turns esbuild's bundle into the script that the engine runs.

import { eachMapping, TraceMap } from "@jridgewell/trace-mapping";

import type { BuildInfo } from "../guest/protocol.js";
import type { Bundle } from "./bundle.js";
import { classify, type Graph } from "./graph.js";
import { instrument, type Origin } from "./instrument.js";
import { unicodeProperties } from "./unicode.js";

export interface Script {
  text: string;
  warnings: string[];
}

export function finish(bundle: Bundle, graph: Graph): Script {
  const origins = lineOrigins(bundle, graph.folder);
  const { text, warnings } = instrument(bundle.text, origins);
  const info: BuildInfo = { entry: graph.entry, ...lineTable(origins), properties: unicodeProperties(text) };
  // No line break follows, so that lines keep their numbers.
  return { text: `const BULWARK_BUILD = JSON.parse(${JSON.stringify(JSON.stringify(info))}); ${text}`, warnings };
}

/** By line of the bundle, in order. */
function lineOrigins({ text, sourceMap, modules }: Bundle, folder: string): Map<number, Origin> {
  const mapped = new Map<number, { source: string; line: number }>();
  eachMapping(new TraceMap(sourceMap), ({ generatedLine, source, originalLine }) => {
    if (source !== null && !mapped.has(generatedLine)) mapped.set(generatedLine, { source, line: originalLine });
  });
  // esbuild heads each module with its path. The source map cannot serve, since it follows a module's own map.
  const headings = new Map(modules.map((path) => [`// ${path}`, classify(folder, path)]));
  const origins = new Map<number, Origin>();
  let file: Origin["file"] | undefined;
  for (const [index, content] of text.split("\n").entries()) {
    file = headings.get(content) ?? file;
    const original = mapped.get(index + 1);
    const isOwn = original && file?.owner === "project" && pathOf(original.source) === file.path;
    if (file) origins.set(index + 1, { file, line: isOwn ? original.line : 0 });
  }
  return origins;
}

function pathOf(source: string): string {
  try {
    return decodeURIComponent(source);
  } catch {
    return source;
  }
}

/** Only the project's lines are worth naming; of the rest it keeps where each file starts. */
function lineTable(origins: Map<number, Origin>): Pick<BuildInfo, "files" | "lines"> {
  const indices = new Map<Origin["file"], number>();
  const lines: BuildInfo["lines"] = [];
  for (const [generated, { file, line }] of origins) {
    const index = indices.get(file) ?? indices.size;
    indices.set(file, index);
    if (line > 0 || lines.at(-1)?.[1] !== index) lines.push([generated, index, line]);
  }
  return { files: [...indices.keys()], lines };
}

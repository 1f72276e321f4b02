// What a component has in place of each of Node's modules.

import { join } from "node:path";

import { DIST } from "./graph.js";

export const guest = (name: string): string => JSON.stringify(join(DIST, "guest", `${name}.js`));

const own = (name: string) => `require(${guest(name)})`;
const globals = (...names: string[]) => `{ ${names.join(", ")} }`;

/** Modules that are one value, as an expression. */
const WHOLE = new Map([
  ["console", "console"],
  ["events", `${own("node/events")}.default`],
  ["process", `${own("process")}.process`],
]);

/** The members of modules that are there in part, as an expression. */
const MEMBERS = new Map([
  ["buffer", own("node/buffer")],
  ["crypto", own("node/crypto")],
  ["fs", own("node/fs")],
  ["fs/promises", own("node/fs-promises")],
  ["os", '{ EOL: "\\n" }'],
  ["path", '{ ...require("path-browserify"), posix: require("path-browserify") }'],
  ["path/posix", 'require("path-browserify")'],
  ["perf_hooks", globals("performance")],
  ["stream/web", `{ ...require("web-streams-polyfill"), ...${globals("TextDecoderStream", "TextEncoderStream")} }`],
  ["string_decoder", 'require("string_decoder/")'],
  ["timers", globals("setTimeout", "setInterval", "setImmediate", "clearTimeout", "clearInterval", "clearImmediate")],
  ["timers/promises", own("node/timers-promises")],
  ["url", own("node/url")],
  ["util", `{ ...require("util/util.js"), ...${own("node/util")} }`],
]);

/** `name` is without `node:`. */
export function isProvided(name: string): boolean {
  return WHOLE.has(name) || MEMBERS.has(name);
}

/** It is CommonJS, so that any name can be imported from it. */
export function builtInSource(name: string): string {
  const partial = `${own("node/absent")}.moduleOf(${JSON.stringify(`node:${name}`)}, ${MEMBERS.get(name) ?? "{}"})`;
  return `module.exports = ${WHOLE.get(name) ?? partial};`;
}

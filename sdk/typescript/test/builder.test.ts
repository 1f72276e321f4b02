// All of a build but the engine's part, which tests/builds/test_typescript.py covers.

import assert from "node:assert/strict";
import { join, relative } from "node:path";
import { test, type TestContext } from "node:test";

import { bundle, survey } from "../src/builder/bundle.js";
import { inputs } from "../src/builder/inputs.js";
import { finish } from "../src/builder/script.js";
import { unicodeProperties } from "../src/builder/unicode.js";
import { folderOf } from "./folder.js";

const surveyOf = (t: TestContext, files: Record<string, string>) => survey(join(folderOf(t, files), "agent.ts"));
const dependency = (name: string) => `node_modules/${name}/index.js`;

test("mistakes name the file, the place and the cause", async (t) => {
  const cases: [Record<string, string>, RegExp, RegExp][] = [
    [
      { "agent.ts": 'import "./a.ts";', "a.ts": "\nconst = 1;" },
      /^a\.ts:2:7: Expected identifier/,
      /correct that line/,
    ],
    [{ "agent.ts": 'import "@a/b/c";' }, /^agent\.ts:1:8: cannot find "@a\/b\/c"$/, /npm install @a\/b`/],
    [{ "agent.ts": 'import "./gone.ts";' }, /cannot find "\.\/gone\.ts"/, /check the path/],
    [
      { "agent.ts": 'import "a";', [dependency("a")]: 'import "b";' },
      /cannot find "b", which a needs/,
      /npm install b/,
    ],
    [{ "agent.ts": 'import "@bulwark/sdk/layer";' }, /has no module "@bulwark\/sdk\/layer"/, /correct/],
    [
      { "agent.ts": 'import { nope } from "@bulwark/sdk"; nope();' },
      /^agent\.ts:1:10: No matching export .* "nope"/,
      /correct/,
    ],
    [{ "agent.ts": 'import "./fast.node";', "fast.node": "\0" }, /native addon fast\.node cannot run/, /command = /],
  ];
  for (const [files, message, hint] of cases)
    await assert.rejects(surveyOf(t, files), { name: "Mistake", message, hint });
});

test("what may never be used does not block a build", async (t) => {
  const { warnings } = await surveyOf(t, {
    "agent.ts": 'import "a"; import "node:net"; import "fs"; export default () => import("node:worker_threads");',
    [dependency("a")]: 'require("tls"); exports.later = () => [require("optional"), require("./fast.node")];',
  });
  assert.deepEqual(warnings, ["agent.ts imports node:net, which a component lacks; a trial that uses it ends the run"]);
});

test("a deferred module takes its importers with it, and leaves its own imports", async (t) => {
  const { graph } = await surveyOf(t, {
    "agent.ts": 'import "top"; import "./own.ts"; export default () => import("lazy");',
    "own.ts": 'import "other";',
    [dependency("top")]: 'import "env"; import "pure";',
    [dependency("env")]: 'import "base";',
    ...Object.fromEntries(["other", "pure", "base", "lazy"].map((name) => [dependency(name), "export {};"])),
  });
  assert.deepEqual(graph.preloadable(new Set()), ["top", "other"].map(dependency));
  assert.deepEqual(graph.preloadable(new Set([dependency("env")])), ["base", "pure", "other"].map(dependency));
  assert.equal(graph.blame(dependency("base")), "the dependency base (through agent.ts > top > env)");
});

test("a package's browser field replaces one of Node's modules", async (t) => {
  const { graph } = await surveyOf(t, {
    "agent.ts": 'import "a";',
    [dependency("a")]: 'require("http");',
    "node_modules/a/package.json": '{ "browser": { "http": "./web.js" } }',
    "node_modules/a/web.js": "",
  });
  assert.equal(graph.imports(dependency("a"))[0]?.path, "node_modules/a/web.js");
});

test("the inputs are the project's sources and settings", async (t) => {
  const { graph } = await surveyOf(t, {
    "agent.ts": 'import "a"; import "@bulwark/sdk"; export { default } from "./lib/b.json" with { type: "json" };',
    "lib/b.json": "1",
    "unused.ts": "",
    "package.json": "{}",
    "package-lock.json": "{}",
    "tsconfig.json": "{}",
    [dependency("a")]: "",
  });
  assert.deepEqual(
    inputs(graph).map((path) => relative(graph.folder, path)),
    ["agent.ts", join("lib", "b.json"), "package-lock.json", "package.json", "tsconfig.json"],
  );
});

test("a backend imports neither HTTP nor files, and the use of a locale is a warning", async (t) => {
  const { graph } = await surveyOf(t, { "agent.ts": "\nexport default (n: number) => n.toLocaleString();" });
  const bundled = await bundle("backend", join(graph.folder, "agent.ts"), []);
  assert.ok(bundled.imports.includes("bulwark:plugin/trial@0.1.0"));
  assert.doesNotMatch(bundled.imports.join(), /http|filesystem/);
  assert.match(finish(bundled, graph).warnings.join(), /^agent\.ts:2: .* toLocaleString may give another result/);
});

test("Unicode properties become the insides of character classes", () => {
  assert.deepEqual(unicodeProperties(String.raw`/\p{ASCII}/u, "\\p{Zl}", "\\p{Nonsense}"`), {
    "\\p{ASCII}": String.raw`\0-\x7F`,
    "\\p{Zl}": String.raw`\u2028`,
  });
});

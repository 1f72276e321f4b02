import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { test, type TestContext } from "node:test";

import { agent } from "../src/index.js";
import { folderOf } from "./folder.js";

const IMPORT = `import { agent } from "${new URL("../src/index.js", import.meta.url).href}";`;

function node(folder: string, main: string, input = "") {
  const { status, stdout, stderr } = spawnSync(process.execPath, [main], { cwd: folder, input, encoding: "utf8" });
  return { status, stdout, stderr };
}

function run(t: TestContext, source: string, input?: string) {
  return node(folderOf(t, { "agent.mjs": `${IMPORT} export default agent(${source});` }), "agent.mjs", input);
}

test("agent returns its function, and refuses anything else", () => {
  const echo = (task: string) => task;
  assert.equal(agent(echo), echo);
  assert.throws(() => agent("echo" as never), /takes a function/);
});

test("as the main module it answers stdin on stdout, and logs to stderr", (t) => {
  const ran = run(t, `async (task) => { console.log("thinking"); return task.toUpperCase(); }`, "é\nb");
  assert.deepEqual(ran, { status: 0, stdout: "É\nB\n", stderr: "thinking\n" });
});

test("a long answer arrives whole, and a timer that is left does not hold the process", (t) => {
  const { status, stdout } = run(t, `() => { setTimeout(() => {}, 1e9); return "x".repeat(500_000); }`);
  assert.deepEqual([status, stdout.length], [0, 500_001]);
});

test("an exception, or an answer that is no string, is exit 1", (t) => {
  const threw = run(t, `() => { throw new RangeError("no luck"); }`);
  assert.deepEqual([threw.status, threw.stdout], [1, ""]);
  assert.match(threw.stderr, /RangeError: no luck/);
  assert.match(run(t, "() => {}").stderr, /must return a string, not undefined/);
});

test("a wait that nothing keeps alive is not taken for an answer", (t) => {
  assert.equal(run(t, `() => new Promise((done) => setTimeout(done, 50, "late").unref())`).stdout, "late\n");
});

test("the agent starts after the rest of its module, and through a link", (t) => {
  const folder = folderOf(t, { "a é.mjs": `${IMPORT} export default agent(() => word); const word = await "ready";` });
  symlinkSync(join(folder, "a é.mjs"), join(folder, "link.mjs"));
  assert.equal(node(folder, "link.mjs").stdout, "ready\n");
});

test("importing an agent, or making one that is not exported, starts nothing", (t) => {
  const folder = folderOf(t, {
    "agent.mjs": `${IMPORT} export default agent((task) => "ran " + task);`,
    "main.mjs": `${IMPORT} import run from "./agent.mjs"; agent(() => "unexported"); console.log(run("by hand"));`,
  });
  assert.deepEqual(node(folder, "main.mjs", "stdin"), { status: 0, stdout: "ran by hand\n", stderr: "" });
});

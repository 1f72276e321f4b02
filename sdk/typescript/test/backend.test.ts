import assert from "node:assert/strict";
import { test } from "node:test";

import { backend, type Reply, type Request, startBackend, type Trial } from "../src/backend/index.js";

const replying = (reply: unknown) => startBackend(() => ({ serve: () => reply as Reply })).serve("any");

const bank = backend<{ balance: number }>(({ seed, config, task, trial }) => {
  let { balance } = config;
  return {
    task: `Pay account ${seed}.`,
    fixtures: { task, frozen: trial.chance("frozen", 0.1), currency: trial.pick("currency", ["usd", "eur"]) },
    serve: {
      pay({ json }) {
        balance -= (json as { amount: number }).amount;
        trial.note(`${balance} left`);
        return { status: 201, json: { balance }, delayMs: 80 };
      },
    },
    ledger: () => ({ balance }),
  };
});

test("a backend keeps state for one trial", () => {
  const world = startBackend(bank, { seed: 7n, config: { balance: 10 } });
  const { status, json, headers, delayMs, repeat } = world.serve("pay", { json: { amount: 3 } });
  assert.deepEqual([status, json, delayMs, repeat], [201, { balance: 7 }, 80, false]);
  assert.deepEqual(headers, { "content-type": "application/json" });
  assert.deepEqual([world.task, world.notes, world.ledger()], ["Pay account 7.", ["7 left"], { balance: 7 }]);
  assert.deepEqual(startBackend(bank, { config: { balance: 10 } }).ledger(), { balance: 10 });
});

test("draws are uneventful unless a test says otherwise", () => {
  assert.deepEqual(startBackend(bank).fixtures, { frozen: false, currency: "usd" });
  const world = startBackend(bank, { task: "Listed.", choices: { frozen: 1, currency: 1 } });
  assert.deepEqual([world.task, world.fixtures], ["Listed.", { task: "Listed.", frozen: true, currency: "eur" }]);
  assert.throws(() => startBackend(bank, { choices: { currency: 2 } }), /no trial can draw 2 for "currency"/);
});

test("a draw that cannot be made names its label", () => {
  const draws: ((trial: Trial) => unknown)[] = [
    (trial) => trial.choose("x", [0, 0]),
    (trial) => trial.choose("x", [1, NaN]),
    (trial) => trial.chance("x", 1.5),
    (trial) => trial.pick("x", []),
  ];
  for (const draw of draws) {
    assert.throws(() => startBackend(({ trial }) => ({ fixtures: draw(trial), serve: {} })), /RangeError: .*"x"/);
  }
});

test("a handler sees the request decoded", () => {
  const seen: Request[] = [];
  const world = startBackend(() => ({ serve: (request) => (seen.push(request), {}) }));
  world.serve("find", { path: "/a/7?q=b+c?", params: { id: "7" }, headers: { "X-Key": "k" }, body: "é{", nowMs: 5 });
  const [{ path, query, params, headers, text, json, method, nowMs }] = seen as [Request];
  assert.deepEqual(
    [method, path, query.get("q"), params, headers, text, json, nowMs],
    ["POST", "/a/7", "b c?", { id: "7" }, { "x-key": "k" }, "é{", undefined, 5],
  );
});

test("events and chunks keep their timing", () => {
  const events = replying({ sse: ["a\nb", { event: "end", data: { n: 1 }, delayMs: 99 }], eventGapMs: 5 });
  assert.equal(events.text, 'data: a\ndata: b\n\nevent: end\ndata: {"n":1}\n\n');
  assert.deepEqual(
    [events.headers["content-type"], events.chunks.map(({ delayMs }) => delayMs)],
    ["text/event-stream", [5, 99]],
  );
  const chunks = replying({ chunks: [{ data: Uint8Array.of(0xc3) }, { data: Uint8Array.of(0xa9), delayMs: 7 }] });
  assert.deepEqual([chunks.text, chunks.chunks.map(({ delayMs }) => delayMs)], ["é", [0, 7]]);
});

test("a reply's own content type wins, and null is a body", () => {
  const { headers, text } = replying({ json: null, headers: { "Content-Type": "application/problem+json" } });
  assert.deepEqual([headers, text], [{ "content-type": "application/problem+json" }, "null"]);
});

test("a wrong reply says what is wrong", () => {
  const cases: [unknown, RegExp][] = [
    [undefined, /must return a reply/],
    [new Response("a"), /must return a reply/],
    [Promise.resolve({}), /cannot be async/],
    [{ id: 7 }, /no key "id"/],
    [{ json: 1, body: "a" }, /not json and body/],
    [{ status: 99 }, /from 200 to 999, not 99/],
    [{ delayMs: -1 }, /a delay must be/],
    [{ body: {} }, /string or a Uint8Array/],
    [{ headers: { "retry-after": 1 } }, /retry-after must be a string/],
    [{ json: () => 1 }, /has no JSON form/],
  ];
  for (const [reply, message] of cases) assert.throws(() => replying(reply), message);
});

test("a wrong backend says what is wrong", () => {
  assert.throws(() => backend({} as never), /takes a function/);
  assert.throws(() => startBackend(() => ({}) as never), /an object with serve/);
  assert.throws(() => startBackend(() => Promise.resolve() as never), /cannot be async/);
  assert.throws(() => startBackend(() => ({ serve: {}, task: {} as never })), /task must be a string/);
  assert.throws(() => startBackend(bank).serve("toString"), /no handler for the endpoint "toString"/);
});

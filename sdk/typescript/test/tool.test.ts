import assert from "node:assert/strict";
import { test } from "node:test";

import { tool, ToolConnectionError, ToolError } from "../src/index.js";
import { mockBulwark } from "./mock.js";

const never: (...args: unknown[]) => Promise<unknown> = () => Promise.reject(new Error("ran in a trial"));

test("outside Bulwark the function is untouched", () => {
  process.env.BULWARK_TOOLS = "";
  assert.equal(tool("f", never), never);
  delete process.env.BULWARK_TOOLS;
  assert.equal(tool("f", never, { effect: "write" }), never);
});

test("a trial sends the first argument and returns the answer", async (t) => {
  const mock = await mockBulwark(t, "trial");
  mock.answer(200, '{"city":"Málaga"}');
  const loop: unknown[] = [];
  loop.push(loop);
  const input = { key: "é", tags: new Set(["a"]), loop, log: never };
  assert.deepEqual(await tool("look up/(1)", never)(input, { toolCallId: "call_1" }), { city: "Málaga" });
  assert.deepEqual(mock.requests, [
    {
      host: "functions.invalid",
      path: "/look%20up%2F%281%29",
      type: "application/json",
      body: '{"key":"é","tags":["a"]}',
    },
  ]);
});

test("other arguments go in a list, without a framework's options", async (t) => {
  const mock = await mockBulwark(t, "trial");
  for (const args of [[], ["a", { limit: 2 }, never], [[1]], ["a", { configurable: { run: 7 } }]]) {
    await tool("f", never)(...args);
  }
  assert.deepEqual(
    mock.requests.map(({ body }) => body),
    ['{"args":[]}', '{"args":["a",{"limit":2},null]}', '{"args":[[1]]}', '{"args":["a"]}'],
  );
});

test("other answers are a ToolError", async (t) => {
  const mock = await mockBulwark(t, "trial");
  const raised = '{"raised":{"type":"Error","message":"m"}}';
  for (const [status, body] of [
    [200, "<html>"],
    [204, ""],
    [503, raised],
    [500, "null"],
    [500, "oops"],
  ] as const) {
    mock.answer(status, body);
    await assert.rejects(tool("f", never)(), { name: "ToolError", status, body });
  }
});

test("a recorded error is thrown again", async (t) => {
  const mock = await mockBulwark(t, "trial");
  mock.answer(500, '{"raised":{"type":"RangeError","message":"m"}}');
  await assert.rejects(tool("f", never)(), RangeError);
  mock.answer(500, '{"raised":{"type":"SoldOut","message":"m"}}');
  await assert.rejects(tool("f", never)(), (error) => error instanceof ToolError && String(error) === "SoldOut: m");
});

test("a broken connection or cut body is a ToolConnectionError", async (t) => {
  const mock = await mockBulwark(t, "trial");
  mock.respond = (response) => response.destroy();
  await assert.rejects(tool("f", never)(), { name: "ToolConnectionError", code: "ECONNRESET" });
  for (const headers of [{}, { "content-length": 9 }]) {
    mock.respond = (response) => response.writeHead(200, headers).write("12", () => response.destroy());
    await assert.rejects(tool("f", never)(), ToolConnectionError);
  }
});

test("aborting closes the connection", { timeout: 10_000 }, async (t) => {
  const mock = await mockBulwark(t, "trial");
  for (const key of ["abortSignal", "signal"]) {
    const controller = new AbortController();
    const closed = new Promise((resolve) => {
      mock.respond = (response) => {
        response.on("close", resolve);
        controller.abort(new Error("gave up"));
      };
    });
    await assert.rejects(tool("f", never)({}, { [key]: controller.signal }), { message: "gave up" });
    await closed;
  }
  await assert.rejects(tool("f", never)({}, AbortSignal.abort()), { name: "AbortError" });
  assert.equal(mock.requests.length, 2);
});

test("a recording runs the function and reports each call", async (t) => {
  const mock = await mockBulwark(t, "recording");
  const pop = tool("a b", ({ items }: { items: number[] }) => Promise.resolve(items.pop()), { effect: "write" });
  assert.equal(await pop({ items: [7] }), 7);
  assert.equal(await pop({ items: [] }), undefined);
  const error = new RangeError("m");
  await assert.rejects(tool("a b", () => Promise.reject(error))(), (thrown) => thrown === error);
  const records = mock.requests.map(({ host, path, body }) => {
    const { url, latency_ms, ...rest } = JSON.parse(body) as Record<string, unknown>;
    assert.deepEqual([host, path, url], ["recorder.invalid", "/", "http://functions.invalid/a%20b"]);
    assert.ok(Number.isInteger(latency_ms));
    return rest;
  });
  assert.deepEqual(records, [
    { request: '{"items":[7]}', status: 200, response: "7", effect: "write" },
    { request: '{"items":[]}', status: 200, response: "null", effect: "write" },
    { request: '{"args":[]}', status: 500, response: '{"raised":{"type":"RangeError","message":"m"}}', effect: null },
  ]);
});

test("a call that cannot be recorded says so", async (t) => {
  const mock = await mockBulwark(t, "recording");
  for (const value of [1n, never, new Response("x"), { stream: new ReadableStream() }]) {
    await assert.rejects(tool("odd", () => Promise.resolve(value))(), { name: "TypeError", message: /tool odd/ });
  }
  mock.answer(400, "bad record");
  await assert.rejects(tool("f", () => Promise.resolve(1))(), /did not record/);
});

test("misuse is refused", async (t) => {
  await mockBulwark(t, "trial");
  function* pages() {
    yield 1;
  }
  assert.throws(() => tool("f", pages as never), /generator/);
  assert.throws(() => tool("f", never, { effect: "delete" as never }), /effect/);
  process.env.BULWARK_TOOLS = "yes";
  assert.throws(() => tool("f", never), /HOST:PORT/);
});

test("in a component a tool goes through fetch, and fails as it does on a socket", async (t) => {
  process.env.BULWARK_TOOLS = "wasi";
  t.after(() => delete process.env.BULWARK_TOOLS);
  const fetch = t.mock.method(globalThis, "fetch", () => Promise.resolve(Response.json(7)));
  assert.equal(await tool("f", never)({ a: 1 }), 7);
  const [url, init] = fetch.mock.calls[0]?.arguments ?? [];
  assert.deepEqual([url, init?.method, init?.body], ["http://functions.invalid/f", "POST", '{"a":1}']);
  fetch.mock.mockImplementation(() => Promise.reject(new TypeError("fetch failed")));
  await assert.rejects(tool("f", never)(), { name: "ToolConnectionError", code: "ECONNRESET" });
});

// Uses of the language and of Node's modules whose results must be the same as in Node.

import { createHash, createHmac, randomBytes, randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import path from "node:path";
import { StringDecoder } from "node:string_decoder";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { format, inspect, promisify } from "node:util";

import { z } from "zod";

export async function timers() {
  const order: string[] = [];
  setTimeout(() => order.push("late"), 300);
  for (const name of ["a", "b"]) {
    setTimeout(() => {
      order.push(name);
      void Promise.resolve().then(() => order.push(`after ${name}`));
    }, 1);
  }
  clearTimeout(Number(setTimeout(() => order.push("cleared"), 1)));
  queueMicrotask(() => order.push("microtask"));
  await sleep(350);
  let ticks = 0;
  await new Promise((resolve) => {
    const interval = setInterval(() => ++ticks === 3 && resolve(clearInterval(interval)), 2).unref();
  });
  await promisify(setTimeout)(10);
  return [order, ticks];
}

export function unicode() {
  const built = new RegExp(["^[", "\\p{Script=Greek}", "\\d]+$"].join(""), "u");
  const literal = /\P{L}+/gu;
  return [
    "añb, 你好!".split(literal),
    literal.source,
    built.test("αβ1"),
    built.test("ab"),
    /[\p{L}--[a-z]]/v.test("a"),
    z.emoji().safeParse("🎉").success,
  ];
}

export function buffers() {
  const decoder = new StringDecoder("utf8");
  const halves = [decoder.write(Buffer.from([0xc3])), decoder.write(Buffer.from([0xa9]))];
  return [Buffer.from("é?>~").toString("base64url"), Buffer.from("w6k_Pn4", "base64url").toString(), halves];
}

export async function hashes() {
  const subtle = Buffer.from(await crypto.subtle.digest("SHA-1", new Uint8Array(1))).toString("hex");
  const lengths = [randomUUID().length, randomBytes(70_000).length];
  return [
    createHash("sha256").update("é").digest("hex"),
    createHmac("md5", "k").update("x").digest("base64"),
    subtle,
    lengths,
  ];
}

export async function files() {
  const codeOf = (name: string) => readFile(name).catch((error: unknown) => (error as { code: string }).code);
  return [
    readFileSync("data/policy.txt", "utf8"),
    (await readFile(new URL("./data/notes/a.txt", import.meta.url))).toString("hex"),
    readdirSync(path.join(path.dirname(fileURLToPath(import.meta.url)), "data")),
    [existsSync("data/notes"), existsSync("data/none"), existsSync("none")],
    [await codeOf("data/none"), await codeOf("data/notes")],
  ];
}

export async function modules() {
  const emitter = new EventEmitter();
  process.nextTick(() => emitter.emit("done", 7));
  return [
    await once(emitter, "done"),
    format("%s:%d", "a", 1),
    inspect({ a: [1] }),
    structuredClone(new Set([1])).size,
  ];
}

export async function asyncFunctions() {
  class Base {
    name(): string {
      return "base";
    }
  }
  class Derived extends Base {
    static async make() {
      return new this();
    }
    async greet({ mark }: { mark: string }, times = 2) {
      return `${super.name()}${mark.repeat(times)}${arguments.length}`;
    }
  }
  const object = {
    id: 1,
    async "own id"() {
      return this.id;
    },
    nested: async (a: number) => async (b: number) => ({ sum: a + b }),
  };
  const late = (async () => {
    throw new Error("handled late");
  })();
  await Promise.resolve();
  const caught = await late.catch(String);
  const derived = await Derived.make();
  return [
    await derived.greet({ mark: "!" }),
    derived.greet.length,
    await object["own id"](),
    await (await object.nested(1))(2),
    caught,
    late instanceof Promise,
  ];
}

export async function compression() {
  const packed = new Blob(["é".repeat(100)]).stream().pipeThrough(new CompressionStream("deflate"));
  return (await new Response(packed.pipeThrough(new DecompressionStream("deflate"))).text()).length;
}

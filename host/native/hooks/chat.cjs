// Gives a program that loops on readline its next turn. `src/chat.rs` is the other end.
"use strict";

const fs = require("node:fs");
const { syncBuiltinESMExports } = require("node:module");
const net = require("node:net");
const readline = require("node:readline");
const { PassThrough } = require("node:stream");
const { text } = require("node:stream/consumers");
const { setImmediate, setTimeout } = require("node:timers");

const [port, inode] = (process.env.BULWARK_CHAT ?? "").split(":");
// How long a program may go on after its last answer, if something such as a child process keeps it alive.
const LAST_WORK_MS = 5000;

// The lines that are still to be read, once stdin has been. A program may make a new interface for each question.
let lines;
let hasEnded = false;

async function ask(what) {
  await new Promise((resolve) => process.stdout.write("", resolve));
  const bulwark = net.connect(Number(port), "127.0.0.1");
  bulwark.write(what);
  return text(bulwark);
}

// Returns the next line, or nothing at the end of the input.
async function nextLine() {
  if (!lines) {
    await ask("B");
    lines = (await text(process.stdin)).split("\n");
    if (lines.at(-1) === "") lines.pop();
  }
  if (lines.length === 0 && !hasEnded) {
    const reply = await ask("W");
    hasEnded = !reply.startsWith("+");
    if (!hasEnded) lines = reply.slice(1).split("\n");
    if (reply === ".") endWell();
  }
  return lines.shift();
}

// A question that is never answered would end the program with code 13.
function endWell() {
  const exit = () => process.exit(process.exitCode ?? 0);
  process.once("beforeExit", exit);
  setTimeout(exit, LAST_WORK_MS).unref();
}

function serveTurns(create, options) {
  const input = new PassThrough();
  // With no output, prompts are not printed. They are no part of an answer.
  const lineReader = create({ ...options, input, output: undefined, terminal: false });
  lineReader.once("close", () => input.end());
  const ownCloseListeners = lineReader.listenerCount("close");
  let [isWaiting, isIterated, hasPrompted] = [false, false, false];
  const hasHandler = () => !isIterated && lineReader.listenerCount("line") > 0;

  async function giveLine() {
    if (isWaiting || input.writableEnded) return;
    isWaiting = true;
    const line = await nextLine();
    isWaiting = false;
    if (line === undefined) return void input.end();
    input.write(`${line}\n`);
    if (!hasHandler()) return;
    // A handler does not say when it has finished, unless it prompts again.
    if (lines.length > 0) void giveLine();
    else if (!hasPrompted && lineReader.listenerCount("close") > ownCloseListeners) input.end();
    else process.removeListener("beforeExit", giveLine).once("beforeExit", giveLine);
  }

  const before = (object, name, action) => {
    const method = object[name];
    object[name] = function (...given) {
      action();
      return method.apply(this, given);
    };
  };
  before(lineReader, "question", giveLine);
  before(lineReader, "prompt", () => {
    hasPrompted = true;
    if (hasHandler()) void giveLine();
  });
  lineReader.on("newListener", (event) => event === "line" && setImmediate(() => hasHandler() && giveLine()));
  const iterate = lineReader[Symbol.asyncIterator];
  lineReader[Symbol.asyncIterator] = function () {
    const iterator = iterate.call(this);
    if (!isIterated) before(iterator, "next", giveLine);
    isIterated = true;
    return iterator;
  };
  return lineReader;
}

// A child of the agent inherits the variable, but has another stdin.
function hasBulwarksStdin() {
  return inode && fs.fstatSync(0, { bigint: true }).ino === BigInt(inode);
}

for (const module of [readline, readline.promises]) {
  const create = module.createInterface;
  module.createInterface = function (first, ...rest) {
    const options = first?.input ? first : { input: first };
    const isChat = options.input?.fd === 0 && hasBulwarksStdin();
    return isChat ? serveTurns(create, options) : create.call(this, first, ...rest);
  };
}
syncBuiltinESMExports();

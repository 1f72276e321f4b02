import type { Chunk, Reply, ServerEvent } from "./types.js";

const EVENT_GAP_MS = 10;
const MAX_DELAY_MS = 2 ** 32 - 1;
const BODIES = ["json", "body", "sse", "chunks"] as const;
const KEYS: readonly string[] = [...BODIES, "status", "headers", "eventGapMs", "delayMs", "repeat"];

/** `reply` in wit/backend.wit. */
export interface WireReply {
  delayMs: number | undefined;
  head: { status: number; headers: [string, string][] };
  chunks: { delayMs: number; bytes: Uint8Array }[];
  repeat: boolean;
}

export function encodeReply(reply: Reply): WireReply {
  check(reply);
  const { status = 200, delayMs, repeat = false } = reply;
  if (!Number.isInteger(status) || status < 200 || status > 999) {
    throw new RangeError(`a reply's status must be from 200 to 999, not ${status}`);
  }
  const [type, chunks] = content(reply);
  const headers = new Map(type ? [["content-type", type]] : []);
  for (const [name, value] of Object.entries<unknown>(reply.headers ?? {})) {
    if (typeof value !== "string") throw new TypeError(`a reply's header ${name} must be a string`);
    headers.set(name.toLowerCase(), value);
  }
  return {
    delayMs: delayMs === undefined ? undefined : wait(delayMs),
    head: { status, headers: [...headers] },
    chunks: chunks.map(({ data, delayMs = 0 }) => ({ delayMs: wait(delayMs), bytes: bytes(data) })),
    repeat,
  };
}

export function toJson(what: string, value: unknown): string {
  const text = JSON.stringify(value) as string | undefined;
  if (text === undefined) throw new TypeError(`${what} has no JSON form`);
  return text;
}

function check(reply: unknown): void {
  if (reply instanceof Promise) throw new TypeError("a handler cannot be async: say how long it takes with delayMs");
  if (Object.prototype.toString.call(reply) !== "[object Object]") {
    throw new TypeError("a handler must return a reply, such as { json: … }");
  }
  const unknown = Object.keys(reply as Reply).find((key) => !KEYS.includes(key));
  if (unknown) throw new TypeError(`a reply has no key "${unknown}"; its keys are ${KEYS.join(", ")}`);
  const bodies = BODIES.filter((key) => (reply as Reply)[key] !== undefined);
  if (bodies.length > 1) throw new TypeError(`a reply has one body, not ${bodies.join(" and ")}`);
}

function content({
  json,
  body,
  sse,
  chunks,
  eventGapMs = EVENT_GAP_MS,
}: Reply): [string | undefined, readonly Chunk[]] {
  if (json !== undefined) return ["application/json", [{ data: toJson("a reply's json", json) }]];
  if (sse) return ["text/event-stream", sse.map((event) => frame(event, eventGapMs))];
  return [typeof body === "string" ? "text/plain; charset=utf-8" : undefined, chunks ?? [{ data: body ?? "" }]];
}

function frame(item: string | ServerEvent, gapMs: number): Chunk {
  const { event, data, delayMs = gapMs }: ServerEvent = typeof item === "string" ? { data: item } : item;
  const text = typeof data === "string" ? data : toJson("an event's data", data);
  const lines = text.split(/\r\n|\r|\n/).map((line) => `data: ${line}\n`);
  return { delayMs, data: `${event === undefined ? "" : `event: ${event}\n`}${lines.join("")}\n` };
}

function bytes(data: unknown): Uint8Array {
  if (typeof data === "string") return new TextEncoder().encode(data);
  if (data instanceof Uint8Array) return data;
  throw new TypeError("a reply's body or chunk must be a string or a Uint8Array");
}

function wait(ms: number): number {
  if (!(ms >= 0 && ms <= MAX_DELAY_MS)) throw new RangeError(`a delay must be from 0 to ${MAX_DELAY_MS} ms, not ${ms}`);
  return Math.round(ms);
}

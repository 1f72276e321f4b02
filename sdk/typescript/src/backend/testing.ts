import { toJson } from "./reply.js";
import { parseJson, Service } from "./service.js";
import type { Backend, Effect } from "./types.js";

export interface StartOptions<Config> {
  seed?: bigint;
  config?: Config;
  task?: string;
  /** The index that each label draws. Any other label draws its first option with a weight. */
  choices?: Record<string, number>;
}

/** With a body the defaults are a POST that writes, and otherwise a GET that reads. */
export interface TestRequest {
  service?: string;
  effect?: Effect;
  method?: string;
  /** With any query. */
  path?: string;
  params?: Record<string, string>;
  headers?: Record<string, string>;
  json?: unknown;
  body?: string | Uint8Array;
  nowMs?: number;
}

export interface TestReply {
  status: number;
  headers: Record<string, string>;
  /** The whole body. */
  text: string;
  /** The body, or undefined if it is not JSON. */
  json: unknown;
  chunks: { delayMs: number; bytes: Uint8Array }[];
  delayMs: number | undefined;
  repeat: boolean;
}

export interface TestBackend {
  task: string | undefined;
  fixtures: unknown;
  notes: string[];
  serve(endpoint: string, request?: TestRequest): TestReply;
  ledger(): unknown;
}

/** Sets a backend up in this process, for a unit test. Values go through the checks and encoding of a trial. */
export function startBackend<Config>(setup: Backend<Config>, options: StartOptions<Config> = {}): TestBackend {
  const { seed = 0n, config = {}, task } = options;
  const choices = new Map(Object.entries(options.choices ?? {}));
  const notes: string[] = [];
  const service = new Service(
    setup,
    { seed, config: toJson("config", config), task },
    {
      choose(label, weights) {
        const index = choices.get(label) ?? weights.findIndex((weight) => weight > 0);
        if (!weights[index]) throw new RangeError(`no trial can draw ${index} for "${label}"`);
        return index;
      },
      note: (text) => void notes.push(text),
    },
  );
  return {
    task: task ?? service.task,
    fixtures: JSON.parse(service.fixtures),
    notes,
    serve: (endpoint, request = {}) => serve(service, endpoint, request),
    ledger: () => JSON.parse(service.ledger()) as unknown,
  };
}

function serve(service: Service, endpoint: string, request: TestRequest): TestReply {
  const body = request.json === undefined ? request.body : toJson("the request's json", request.json);
  const [method, effect] = body === undefined ? (["GET", "read"] as const) : (["POST", "write"] as const);
  const headers = new Headers(request.headers);
  if (request.json !== undefined && !headers.has("content-type")) headers.set("content-type", "application/json");
  const { head, chunks, delayMs, repeat } = service.serve(
    {
      service: request.service ?? "",
      method: request.method ?? method,
      path: request.path ?? "/",
      headers: [...headers],
      body: body instanceof Uint8Array ? body : new TextEncoder().encode(body),
    },
    { endpoint, effect: request.effect ?? effect, params: Object.entries(request.params ?? {}) },
    request.nowMs ?? 0,
  );
  const decoder = new TextDecoder();
  const text = chunks.map(({ bytes }) => decoder.decode(bytes, { stream: true })).join("") + decoder.decode();
  const json = parseJson(text);
  return { status: head.status, headers: Object.fromEntries(head.headers), text, json, chunks, delayMs, repeat };
}

import { encodeReply, toJson, type WireReply } from "./reply.js";
import type { Backend, Effect, Request, Scenario, Trial } from "./types.js";

/** `trial` in wit/types.wit. */
export type Host = Pick<Trial, "choose" | "note">;

/** `seeding` in wit/backend.wit. */
export interface WireSeeding {
  seed: bigint;
  config: string;
  task: string | undefined;
}

/** `request` in wit/types.wit. */
export interface WireRequest {
  service: string;
  method: string;
  path: string;
  headers: [string, string][];
  body: Uint8Array;
}

/** `route` in wit/types.wit. */
export interface WireRoute {
  endpoint: string;
  effect: Effect;
  params: [string, string][];
}

/** A backend behind the interface of wit/backend.wit. Components and unit tests both go through it. */
export class Service {
  readonly task: string | undefined;
  readonly fixtures: string;
  readonly #scenario: Scenario;

  constructor(setup: Backend<never>, { seed, config, task }: WireSeeding, host: Host) {
    const scenario = setup({ seed, config: JSON.parse(config) as never, task, trial: trial(host) });
    check(scenario);
    this.#scenario = scenario;
    this.task = scenario.task;
    this.fixtures = toJson("fixtures", scenario.fixtures ?? {});
  }

  serve(request: WireRequest, route: WireRoute, nowMs: number): WireReply {
    const { serve } = this.#scenario;
    const handler = typeof serve === "function" ? serve : Object.hasOwn(serve, route.endpoint) && serve[route.endpoint];
    if (!handler) throw new TypeError(`serve has no handler for the endpoint "${route.endpoint}"`);
    return encodeReply(handler.call(serve, decodeRequest(request, route, nowMs)));
  }

  ledger(): string {
    const ledger = this.#scenario.ledger?.() ?? {};
    if (ledger instanceof Promise) throw new TypeError("ledger cannot be async");
    return toJson("the ledger", ledger);
  }
}

export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

function check(scenario: unknown): void {
  if (scenario instanceof Promise) throw new TypeError("a backend's setup cannot be async");
  const { serve, task } = Object(scenario) as Record<string, unknown>;
  if (Object(serve) !== serve) throw new TypeError("a backend's setup must return an object with serve");
  if (task !== undefined && typeof task !== "string") throw new TypeError("a backend's task must be a string");
}

function trial(host: Host): Trial {
  function choose(label: string, weights: readonly number[]): number {
    if (!weights.every((weight) => Number.isFinite(weight) && weight >= 0) || !weights.some((weight) => weight > 0)) {
      throw new RangeError(`the weights of "${label}" must be finite, not negative, and not all zero`);
    }
    return host.choose(label, weights);
  }
  return {
    choose,
    chance(label, probability) {
      if (!(probability >= 0 && probability <= 1)) throw new RangeError(`the chance of "${label}" must be from 0 to 1`);
      return choose(label, [1 - probability, probability]) === 1;
    },
    pick<Option>(label: string, options: readonly Option[]) {
      if (options.length === 0) throw new RangeError(`there is nothing to pick for "${label}"`);
      return options[choose(label, Array<number>(options.length).fill(1))] as Option;
    },
    note: host.note,
  };
}

function decodeRequest(request: WireRequest, { endpoint, effect, params }: WireRoute, nowMs: number): Request {
  const [path = "", ...query] = request.path.split("?");
  const headers = new Map<string, string>();
  for (const [name, value] of request.headers) {
    const earlier = headers.get(name);
    headers.set(name, earlier === undefined ? value : `${earlier}, ${value}`);
  }
  const text = new TextDecoder().decode(request.body);
  return {
    service: request.service,
    endpoint,
    effect,
    method: request.method,
    path,
    query: new URLSearchParams(query.join("?")),
    params: Object.fromEntries(params),
    headers: Object.fromEntries(headers),
    bytes: request.body,
    text,
    json: parseJson(text),
    nowMs,
  };
}

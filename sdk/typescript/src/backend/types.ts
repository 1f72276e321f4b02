/** Builds the world of one trial. An exception ends the run as bad input. */
export type Backend<Config = Record<string, unknown>> = (seeding: Seeding<Config>) => Scenario;

/** What a trial starts from. */
export interface Seeding<Config> {
  /** For names, ids and other detail. Anything that can change a verdict belongs in `trial`. */
  seed: bigint;
  /** The backend's `with` table in the manifest. It is not checked against `Config`. */
  config: Config;
  /** The task, if the manifest lists tasks. Of a conversation, its first turn. */
  task: string | undefined;
  trial: Trial;
}

/**
 * Recorded draws and notes. Put the uneventful option first: shrinking moves towards it.
 * A draw depends only on the seed, the endpoint, the label and how often that label was drawn before.
 */
export interface Trial {
  /** An index, with probability in proportion to its weight. */
  choose(label: string, weights: readonly number[]): number;
  /** True with the given probability. False is the uneventful answer. */
  chance(label: string, probability: number): boolean;
  /** One of `options`, each as likely as the others. */
  pick<Option>(label: string, options: readonly Option[]): Option;
  /** Adds a line to the trial's timeline. */
  note(text: string): void;
}

export interface Scenario {
  /** The agent's task, for a manifest that lists none. */
  task?: string;
  /** Facts about the starting state, which rules see as `fixtures`. */
  fixtures?: unknown;
  /** A handler for each endpoint, by its name in the manifest, or one for all. */
  serve: Handler | Record<string, Handler>;
  /** What really happened, which rules see as `ledger`. Called once, after every request has landed. */
  ledger?: () => unknown;
}

/** Serves one request. It takes effect now, whatever becomes of the reply. An exception ends the run with no verdict. */
export type Handler = (request: Request) => Reply;

export type Effect = "read" | "write" | "model";

export interface Request {
  service: string;
  endpoint: string;
  effect: Effect;
  /** In upper case. */
  method: string;
  /** Without the query. */
  path: string;
  query: URLSearchParams;
  /** The values of the route's `{parameters}`, percent-decoded. */
  params: Record<string, string>;
  /** By name in lower case. The values of a repeated header are joined with commas. */
  headers: Record<string, string>;
  bytes: Uint8Array;
  text: string;
  /** The body, or undefined if it is not JSON. */
  json: unknown;
  /** The time since the trial began. */
  nowMs: number;
}

/** A reply has at most one of `json`, `body`, `sse` and `chunks`. */
export interface Reply {
  /** From 200, the default, to 999. */
  status?: number;
  headers?: Record<string, string>;
  json?: unknown;
  body?: string | Uint8Array;
  /** Server-sent events. A string is an event's data. */
  sse?: readonly (string | ServerEvent)[];
  /** The wait before each event that has no `delayMs`; 10 by default. */
  eventGapMs?: number;
  /** A streamed body. */
  chunks?: readonly Chunk[];
  /** The wait before the head. By default, the endpoint's `latency_ms`. */
  delayMs?: number;
  /** The request was known by its idempotency key and did nothing new, so it is not in a rule's `effects`. */
  repeat?: boolean;
}

export interface ServerEvent {
  event?: string;
  /** A string is sent as it is, and anything else as JSON. */
  data: unknown;
  /** The wait after the head or the event before. */
  delayMs?: number;
}

export interface Chunk {
  data: string | Uint8Array;
  /** The wait after the head or the chunk before; none by default. */
  delayMs?: number;
}

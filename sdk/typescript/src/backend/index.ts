import type { Backend } from "./types.js";

export { startBackend, type StartOptions, type TestBackend, type TestReply, type TestRequest } from "./testing.js";
export type {
  Backend,
  Chunk,
  Effect,
  Handler,
  Reply,
  Request,
  Scenario,
  Seeding,
  ServerEvent,
  Trial,
} from "./types.js";

/** Marks a file's default export as a backend. `setup` is called once in each trial, and holds that trial's state. */
export function backend<Config = Record<string, unknown>>(setup: Backend<Config>): Backend<Config> {
  if (typeof setup !== "function") throw new TypeError("backend() takes a function that sets up a trial");
  return setup;
}

// The export of wit/backend.wit.

import { choose, note } from "bulwark:plugin/trial@0.1.0";

import type { WireReply } from "../backend/reply.js";
import { type Host, Service, type WireRequest, type WireRoute, type WireSeeding } from "../backend/service.js";
import type { Backend } from "../backend/types.js";
import { define } from "./globals.js";
import { causeOf, refuse, writeError } from "./problem.js";
import { exported, type Program } from "./program.js";

const noWaiting = () => refuse("a backend cannot wait: say how long a reply takes with delayMs");
define(globalThis, {
  fetch: () => refuse("a backend cannot make requests"),
  setTimeout: noWaiting,
  setInterval: noWaiting,
  setImmediate: noWaiting,
});

const host: Host = { choose: (label, weights) => choose(label, Float64Array.from(weights)), note };

export interface Exports {
  setup(seeding: WireSeeding): Promise<{ task: string | undefined; fixtures: string }>;
  serve(request: WireRequest, route: WireRoute, nowMs: bigint): WireReply;
  ledger(): string;
}

export function exportBackend(program: Program): Exports {
  let service: Service;
  return {
    async setup(seeding) {
      try {
        service = new Service((await exported(program, ["default"])) as Backend<never>, seeding, host);
        return { task: service.task, fixtures: service.fixtures };
      } catch (error) {
        // eslint-disable-next-line @typescript-eslint/only-throw-error -- A thrown string is how the bindings return `err`.
        throw causeOf(error);
      }
    },
    serve: (request, route, nowMs) =>
      orTrap(() => service.serve({ ...request, body: new Uint8Array(request.body) }, route, Number(nowMs))),
    ledger: () => orTrap(() => service.ledger()),
  };
}

/** These calls have no way to fail but a trap, which the host reports with the end of stderr. */
function orTrap<Value>(call: () => Value): Value {
  try {
    return call();
  } catch (error) {
    writeError(causeOf(error));
    throw error;
  }
}

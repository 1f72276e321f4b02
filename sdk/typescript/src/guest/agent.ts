// The export of wit/agent.wit.

import { type Agent, answer } from "../agent.js";
import { define } from "./globals.js";
import { drive } from "./loop.js";
import { causeOf } from "./problem.js";
import { exported, type Program } from "./program.js";
import { fetch } from "./web/fetch.js";

define(globalThis, { fetch });

export function exportAgent(program: Program): (task: string) => Promise<string> {
  let agent: Agent | undefined;
  return async (task) => {
    const outcome = await drive(async () =>
      answer((agent ??= (await exported(program, ["default", "run"])) as Agent), task),
    );
    if ("value" in outcome) return outcome.value;
    // eslint-disable-next-line @typescript-eslint/only-throw-error -- A thrown string is how the bindings return `err`.
    throw causeOf(outcome.error);
  };
}

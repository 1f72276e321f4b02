// Many agents in one component, since each takes a while to build. The task is a probe's name and its arguments.

import { agent } from "@bulwark/sdk";

import * as endings from "./endings.ts";
import * as http from "./http.ts";
import * as platform from "./platform.ts";
import * as sdks from "./sdks.ts";

type Probe = (...args: string[]) => unknown;

const probes: Record<string, Probe> = { ...endings, ...sdks, http: () => all(http), platform: () => all(platform) };

async function all(group: Record<string, Probe>): Promise<Record<string, unknown>> {
  const results: Record<string, unknown> = {};
  for (const [name, probe] of Object.entries(group)) {
    try {
      results[name] = await probe();
    } catch (error) {
      results[name] = { threw: String(error) };
    }
  }
  return results;
}

export default agent(async (task) => {
  const [name = "", ...args] = task.split(" ");
  const probe = probes[name];
  if (!probe) throw new Error(`there is no probe called ${name}`);
  return JSON.stringify((await probe(...args)) ?? null);
});

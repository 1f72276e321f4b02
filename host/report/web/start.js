// Starts a run, from the form or from a finished attack, and says why if it cannot.

import { get, isPublic, post, remember, runLink } from "./api.js";
import { bullets, el, fill, prose } from "./dom.js";
import { commandName, moment } from "./format.js";
import { failedIn, gaveUpIn } from "./scorecard.js";

let isStarting = false;

/**
 * Returns the `faults` of a request. A fault that is asked for by name must fire, which the usual ones of a pack
 * need not, so the usual ones are asked for with an empty list.
 * @param {string[]} names
 * @param {any} target
 * @returns {string[]}
 */
export function faultsToAsk(names, target) {
  const usual = target.faults.filter((fault) => fault.runs === "always");
  return names.length === usual.length && usual.every(({ name }) => names.includes(name)) ? [] : names;
}

/**
 * Starts a run and goes to its page.
 * @param {() => object | Promise<object>} request Builds the body of `POST api/runs`, and may throw.
 * @param {HTMLElement} complaint Where to say why the run did not start.
 * @param {(error: Error) => void} fail Replaces the view, as a refused token must.
 */
export async function startRun(request, complaint, fail) {
  if (isStarting) return;
  isStarting = true;
  try {
    const run = await post("runs", await request());
    remember(`ticket ${run.id}`, run.ticket);
    location.hash = runLink(run.id);
  } catch (error) {
    const link = (run) =>
      el(
        "a",
        { href: runLink(run.id) },
        `${commandName(run.command)} on ${run.target}, ${moment(run.started, "medium")}`,
      );
    if (isPublic && error.recorded) location.hash = runLink(error.recorded, "", { recorded: 1 });
    else if (error.code === "unauthorized") fail(error);
    else fill(complaint, el("p", prose(error.sentence ?? error.message)), bullets((error.running ?? []).map(link)));
  }
  isStarting = false;
}

/**
 * Offers to fix what an attack found, with the attack's own faults, trials and seed.
 * @param {any} run
 * @param {HTMLElement} complaint
 * @param {(error: Error) => void} fail
 * @returns {HTMLElement | false}
 */
export function fixButton({ result, served_as }, complaint, fail) {
  const needsFix = result?.faults?.some?.((score) => failedIn(score) + gaveUpIn(score) > 0);
  if (!served_as || !result?.baseline || !needsFix || result.shard || failedIn(result.baseline) > 0) return false;
  const request = async () => {
    const offer = await get("targets");
    const target = offer.targets.find(({ name }) => name === served_as);
    if (!target || target.error) throw new Error(target?.error ?? "The target is no longer served here.");
    const isUsual =
      faultsToAsk(
        result.faults.map((score) => score.name),
        target,
      ).length === 0;
    const fired = result.faults.filter((score) => score.fired > 0).map((score) => score.name);
    const trials = Math.min(result.baseline.trials, offer.max_trials);
    return { target: served_as, command: "fix", faults: isUsual ? [] : fired, trials, seed: result.seed };
  };
  return el("button.primary", { type: "button", onclick: () => startRun(request, complaint, fail) }, "Fix this");
}

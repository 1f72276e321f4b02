// One seed without and with the fixes, side by side.

import { loadRun, loadTrial, runLink } from "./api.js";
import { badge, bullets, command, disclosure, el, icon, pageHead } from "./dom.js";
import { count, duration, faultName } from "./format.js";
import { askedBy, driftBanner, ledgerCard, notKept, trailTo, trialInWords, trialVerdict } from "./trial.js";
import { stepsOf, timeScale, waterfall } from "./waterfall.js";

/**
 * How many steps two trials share. Real times never agree, so only virtual ones count.
 * @param {any[][]} lists
 * @param {boolean} isHermetic
 */
function sharedSteps([before, after], isHermetic) {
  const essence = (step) =>
    step &&
    JSON.stringify([step.kind, step.endpoint, step.text, step.reply, isHermetic && [step.at_ms, step.until_ms]]);
  const first = before.findIndex((step, at) => essence(step) !== essence(after[at]));
  return first < 0 ? before.length : first;
}

/**
 * Shows the steps that both trials share. Only those before the fault's first act are folded away.
 * @param {any[]} steps
 * @param {number} scale
 * @returns {HTMLElement}
 */
function sharedCard(steps, scale) {
  const struck = steps.findIndex((step) => step.by === "fault");
  // The request that the fault struck is shown with it.
  const request = steps.slice(0, Math.max(0, struck)).findLastIndex((step) => step.kind === "sent");
  const folded = struck < 0 ? steps.length : Math.max(0, request);
  const title = `Both begin with the same ${count(folded, "step")}`;
  return el(
    ".card",
    folded > 0 && disclosure(".fold.shared", title, () => waterfall(steps.slice(0, folded), scale)),
    folded < steps.length && [
      el("p.label.shared-fault", "The fault strikes both alike"),
      waterfall(steps.slice(folded), scale),
    ],
  );
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function compareView({ id, query, signal }) {
  const [run, asked] = [await loadRun(id, signal), askedBy(query, "after")];
  const sides = [{ ...asked, stage: "before" }, asked];
  const trials = await Promise.all(sides.map((side) => loadTrial(run, side, signal)));
  if (trials.includes(undefined)) return notKept(run, sides[trials.indexOf(undefined)]);

  const [steps, scale, { fault, seed, hermetic }] = [trials.map(stepsOf), timeScale(...trials), trials[0]];
  const shared = sharedSteps(steps, hermetic);
  const partings = steps.filter((list) => list.length > shared).map((list) => list[shared].at_ms);
  const side = (trial, at) => {
    const title = el(
      "a",
      { href: runLink(id, "trial", { stage: trial.stage, fault, seed }) },
      at === 0 ? "Without the fixes" : "With the fixes",
    );
    return el(
      "section.side",
      el(".section-head", el("h2", title), badge(...trialVerdict(trial))),
      el(".outcome", bullets(trial.rules), el("p", trialInWords(trial).join(" "))),
      el(".card", waterfall(steps[at].slice(shared), scale)),
      el("h3.label", "Its ledger"),
      ledgerCard(trial.ledger),
      command(trial.replay),
    );
  };
  return [
    pageHead({
      title: faultName(fault),
      trail: trailTo(run),
      facts: ["The same trial, without and with the fixes", `Seed ${seed}`],
    }),
    driftBanner(trials),
    el(
      "p.verdicts",
      badge(...trialVerdict(trials[0])),
      el("span.unseen", " to "),
      icon("arrow"),
      badge(...trialVerdict(trials[1])),
    ),
    shared > 0 && sharedCard(steps[0].slice(0, shared), scale),
    el(
      "p.parting",
      partings.length > 0
        ? `They part at ${duration(Math.min(...partings))}`
        : "They never part: the fixes change nothing here",
    ),
    el(".pair.sides", trials.map(side)),
  ];
}

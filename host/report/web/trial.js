// One trial: its verdict, its weak links, its timeline and its ledger.

import { embedded, loadRun, loadTrial, runLink } from "./api.js";
import { asText, isRecord, parsedIfJson, records, valueBlock } from "./documents.js";
import { banner, blank, command, definitions, disclosure, el, icon, pageHead, prose, section, table } from "./dom.js";
import { STAGE_NAMES, clockName, count, duration, faultName, modelName, titled, weakLink } from "./format.js";
import { cardOf, gaveUpIn, scoreOf } from "./scorecard.js";
import { stepsOf, timeScale, waterfall } from "./waterfall.js";

const RUN_CAUSES = {
  turn: "The task, or its next turn",
  "early-turn": "The next turn came early",
  restart: "It was started again after a kill",
  redelivery: "The task was delivered again",
  race: "The task was delivered again while a run was at work",
};

/**
 * The way back from a view within a run.
 * @param {any} run
 * @returns {[string, string][]}
 */
export function trailTo(run) {
  return [...(embedded ? [] : [["Runs", "#/runs"]]), [run.target, runLink(run.id)]];
}

/** @param {any} trial @returns {[import("./dom.js").Tone, string]} */
export function trialVerdict(trial) {
  if (trial.gap) return ["warn", "Gap in the backend"];
  if (!trial.passed) return ["bad", trial.rules.length > 1 ? `${trial.rules.length} rules broke` : "A rule broke"];
  if (trial.conclusion?.status === "inconclusive") return ["warn", "Inconclusive"];
  if (trial.status === "gave-up") return ["warn", "Gave up"];
  if (trial.outcome === "handed-off") return ["good", "Passed, and handed to a person"];
  // Bulwark 0.1 kept no status, and passed a trial whatever became of its goal.
  return trial.goal_met || trial.status ? ["good", "Passed"] : ["warn", "Missed the goal"];
}

/** @param {any} trial @returns {string[]} What became of its goal, and why it shows nothing if it does not. */
export function trialInWords(trial) {
  const goal = `goal was ${trial.goal_met ? "met" : "not met"}.`;
  const doubts = [trial.gap, trial.fault !== null && !trial.fired && "The fault did not fire in this trial."];
  return [
    trial.passed ? `Every rule held, and the ${goal}` : !trial.gap && `The ${goal}`,
    trial.status === "gave-up" && "The agent said so.",
    ...(trial.conclusion?.status === "inconclusive" ? trial.conclusion.reasons : doubts),
  ].filter(Boolean);
}

/** @param {any[]} trials @returns {import("./dom.js").Child} */
export function driftBanner(trials) {
  const says = "The run did not keep this trial. It was played again with the manifest as it is now, fixes and all.";
  return trials.some((trial) => trial.target_changed) && banner("warn", "The target has changed", el("p", says));
}

/**
 * Returns a trial's weak links in words. If the run did not note this trial's own, it gives those of its fault.
 * @param {any} run
 * @param {any} trial
 * @returns {string[]}
 */
function weakLinksOf({ result }, { stage, fault, seed, passed, status, gap, weak_links }) {
  if (gap || (passed && status !== "gave-up")) return [];
  const named = (link) => `Weak link: ${typeof link === "string" ? link : weakLink(link)}`;
  const findings = [...(result?.findings ?? []), ...(result?.accepted ?? [])];
  const finding = findings.find((one) => one.seed === seed && (one.name ?? one.fault) === fault);
  if (weak_links || finding) return (weak_links ?? finding.weak_links).map(named);
  const score = scoreOf(result, stage, fault);
  const own = [...(score?.failures ?? []), ...(score?.given_up ?? [])].find((one) => one.seed === seed)?.weak_links;
  const identity = (link) =>
    JSON.stringify([link.endpoint, link.kind, link.missing_fields, link.reworded_fields, link.if_model]);
  const said = own
    ? score.weak_links.filter((link) => own.map(identity).includes(identity(link))).map(named)
    : (score?.weak_links ?? []).map((link) => `A weak link under this fault: ${weakLink(link)}`);
  return [...new Set(said)];
}

/** @param {any} trial @returns {HTMLElement | false} */
function runsOfTrial({ runs = [] }) {
  const row = ({ number, cause, started_ms, ended_ms, outcome, answer }) => [
    `Run ${number}`,
    RUN_CAUSES[cause] ?? titled(cause),
    `${duration(started_ms)} to ${duration(ended_ms)}`,
    [el("strong", titled(outcome)), answer && el("p", answer)],
  ];
  const about = "The agent worked more than once in this trial.";
  return (
    runs.length > 1 &&
    section("Runs", about, el(".card", table(["Run", "Why it began", "Time", "How it ended"], runs.map(row))))
  );
}

/** @param {any} run @param {any} trial @returns {HTMLElement} */
function trialBanner(run, trial) {
  const notes = [
    trial.cause && `${titled(trial.outcome)}: ${trial.cause}`,
    ...trialInWords(trial),
    trial.replayed &&
      !trial.hermetic &&
      "This was run again, and the agent does not repeat exactly, so it may differ from the trial in the grid.",
    ...trial.unevaluated,
  ];
  return banner(
    ...trialVerdict(trial),
    trial.rules.map((rule) => el("p.rule", rule)),
    weakLinksOf(run, trial).map((said) => el("p.weak-link", prose(said))),
    notes.filter(Boolean).map((note) => el("p", note)),
  );
}

/** @param {string} who @param {any} said @returns {HTMLElement} */
function utterance(who, said) {
  const value = parsedIfJson(said);
  const body = isRecord(value)
    ? definitions(Object.entries(value).map(([name, field]) => [name, asText(field)]))
    : el("p", asText(said));
  return el(".utterance", el("p.label", who), body);
}

/**
 * One message of a request to a model, on any of the three APIs.
 * @param {any} message
 * @returns {HTMLElement}
 */
function modelMessage(message) {
  const calls = [message?.tool_calls ?? []]
    .flat()
    .map((call) => `${call?.function?.name} ${call?.function?.arguments}`);
  const parts = [message?.content ?? (calls.length > 0 ? [] : message)]
    .flat()
    .map((part) => asText(part?.text ?? part));
  return el(
    ".utterance",
    el("p.label", titled(asText(message?.role ?? message?.type ?? "message"))),
    el("pre", [...parts, ...calls].join("\n")),
  );
}

/** @param {any} trial @returns {HTMLElement} */
function conversation(trial) {
  const turns = trial.turns.length > 1 ? trial.turns : [trial];
  const request = trial.events.findLast((event) => event.kind === "sent" && event.effect === "model")?.call.body;
  const messages = [request?.messages, request?.input].find(Array.isArray);
  return el(
    ".card.conversation",
    turns.map(({ task, answer }) => [utterance("Task", task), utterance("Answer", answer || "There was none.")]),
    messages &&
      disclosure(".fold", `What the model last saw: ${count(messages.length, "message")}`, () =>
        messages.map(modelMessage),
      ),
  );
}

/** @param {any} ledger @returns {HTMLElement} */
export function ledgerCard(ledger) {
  const entries = isRecord(ledger) ? Object.entries(ledger) : [];
  const entry = ([name, value]) =>
    el(".entry", el("h3", name, Array.isArray(value) && el("span.muted", ` ${value.length}`)), records(value));
  const isEmpty = ledger === null || isRecord(ledger);
  return el(
    ".card.ledger",
    entries.length > 0
      ? entries.map(entry)
      : isEmpty
        ? el("p.muted", "This backend keeps no ledger.")
        : valueBlock(ledger),
  );
}

/**
 * The seed of a trial in the grid that failed or gave up, if the scorecard lists it.
 * @param {any} run
 * @param {import("./api.js").Asked} asked
 */
function listedSeed(run, { stage, fault, index }) {
  const row = run.events.findLast((event) => event.type === "row" && event.stage === stage && event.fault === fault);
  const cells = run.events.find((event) => event.type === "cells" && event.row === row?.row)?.cells ?? "";
  const [cell, score] = [cells[index], scoreOf(run.result, stage, fault)];
  if (!cell || !score) return undefined;
  // Trials that rightly gave up have the same cell, and are not listed.
  const listed = { f: score.failures, u: gaveUpIn(score) === score.gave_up ? score.given_up : [] }[cell];
  return listed?.[cells.slice(0, Number(index)).split(cell).length - 1]?.seed;
}

/**
 * In place of a trial that report.html does not hold.
 * @param {any} run
 * @param {import("./api.js").Asked} asked
 */
export function notKept(run, asked) {
  const seed = Number(asked.seed ?? listedSeed(run, asked));
  const sibling = run.trials.find((kept) => kept.stage === asked.stage && kept.fault === asked.fault);
  const replay = Number.isSafeInteger(seed) && sibling?.replay.replace(` --seed ${sibling.seed}`, ` --seed ${seed}`);
  return [
    pageHead({ title: faultName(asked.fault), trail: trailTo(run) }),
    blank(
      "This report does not hold that trial",
      el(
        "p",
        "It keeps the first few failures of each fault. ",
        replay ? "This plays the trial again:" : "The dashboard opens any trial:",
      ),
      command(replay || "bulwark serve"),
    ),
  ];
}

/** @param {URLSearchParams} query @param {string} usualStage @returns {import("./api.js").Asked} */
export function askedBy(query, usualStage) {
  return {
    stage: query.get("stage") ?? usualStage,
    fault: query.get("fault"),
    seed: query.get("seed"),
    index: query.get("index"),
  };
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function trialView({ id, query, signal }) {
  const [run, asked] = [await loadRun(id, signal), askedBy(query, "before")];
  const trial = await loadTrial(run, asked, signal);
  if (!trial) return notKept(run, asked);
  const { fault, seed, stage } = trial;
  const hasFixes = run.result?.attempts?.some((attempt) => attempt.accepted);
  const comparison = runLink(id, "compare", { fault, seed, stage: stage === "proof" ? stage : null });
  return [
    pageHead({
      title: faultName(fault),
      trail: trailTo(run),
      facts: [
        run.command === "fix" && STAGE_NAMES[stage],
        `Seed ${seed}`,
        duration(trial.elapsed_ms),
        clockName(trial),
        modelName(cardOf(run.result, stage)?.model),
      ],
      actions:
        hasFixes &&
        el(
          "a.button.primary",
          { href: comparison },
          stage === "before" ? "Compare with fix" : "Compare with no fix",
          icon("arrow"),
        ),
    }),
    driftBanner([trial]),
    trialBanner(run, trial),
    command(trial.replay),
    runsOfTrial(trial),
    section(
      "Timeline",
      "Open a request to see it as the agent or the backend did.",
      el(".card", waterfall(stepsOf(trial), timeScale(trial))),
    ),
    el(
      ".pair",
      section("Conversation", null, conversation(trial)),
      section("Ledger", "What really happened.", ledgerCard(trial.ledger)),
    ),
  ];
}

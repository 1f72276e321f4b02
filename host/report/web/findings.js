// What each command concluded: `fix`, `chaos`, `explore`, `audit`, `gate` and `check`.

import { runLink } from "./api.js";
import { badge, banner, bullets, command, definitions, el, icon, prose, section, table } from "./dom.js";
import { count, exactPercent, faultName, percent, titled, toneOf, weakLink, whole } from "./format.js";
import { cardOf, failedIn, figure, figures } from "./scorecard.js";

const FINDINGS_SHOWN = 200;
const SEVERITY_TONES = { high: "bad", medium: "warn", low: "plain" };
const PASS_TONES = { done: "good", incomplete: "warn" };
const GATE_TONES = { better: "good", warns: "warn", blocks: "bad" };
/** Each measure of a gate: its name, and how its mean is written. */
const MEASURES = {
  rules: ["Rules broken", percent],
  goal: ["Goal missed", percent],
  errors: ["Crashes", percent],
  money: ["Money at risk"],
  latency: ["Latency", (mean) => `${whole(mean)} ms`],
  steps: ["Model calls"],
  cost: ["Tokens", whole],
  grounding: ["Ungrounded claims"],
  relevance: ["Graded irrelevance"],
  groundedness: ["Graded groundlessness"],
  hallucination: ["Graded hallucination"],
};

/** @param {any} run @param {string[]} sentences @returns {HTMLElement} */
function verdictBanner(run, sentences) {
  const verdict = run.headline?.verdict ?? "finished";
  return banner(
    toneOf(verdict),
    titled(verdict),
    sentences.filter(Boolean).map((sentence) => el("p", prose(sentence))),
  );
}

/** @param {string} title @param {string[]} sentences @returns {HTMLElement | false} */
export function remarks(title, sentences) {
  return sentences.length > 0 && section(title, null, el(".card.padded", bullets(sentences.map(prose))));
}

/**
 * @param {any} run
 * @param {{fault: string | null, seed: number}} trial
 * @param {string} selector
 * @returns {HTMLElement}
 */
function trialLink(run, { fault, seed }, selector = "a") {
  return el(selector, { href: runLink(run.id, "trial", { fault, seed }) }, "Open the trial");
}

/**
 * @param {string} title
 * @param {any[]} list
 * @param {(finding: any) => HTMLElement} card
 * @returns {HTMLElement | false}
 */
function findingList(title, list, card) {
  const cut =
    list.length > FINDINGS_SHOWN &&
    `The first ${FINDINGS_SHOWN} of ${whole(list.length)}. The run's JSON has them all.`;
  return list.length > 0 && section(title, cut, list.slice(0, FINDINGS_SHOWN).map(card));
}

/** @param {any} result @returns {string} */
function claimOf({ claim, slo }) {
  const samples = count(claim.model_samples, "sample");
  const given = claim.model === "replayed" ? `, given the model's recorded answers (${samples})` : "";
  const drawn = claim.model === "live" ? `, with ${samples} of the live model` : "";
  return (
    `With ${exactPercent(claim.confidence)} confidence, at least ${exactPercent(slo)} of trials pass under each fault${given}. ` +
    `All ${whole(claim.trials_per_fault)} trials per fault passed, on seeds that no attempt used${drawn}.`
  );
}

/** @param {any} card @returns {string[]} */
function attackInWords({ baseline, faults }) {
  const sum = (measure) => faults.reduce((total, score) => total + measure(score), 0);
  const [failed, gaps, idle] = [
    sum(failedIn),
    sum((score) => score.gaps),
    faults.filter((score) => score.fired === 0 && !score.implied),
  ];
  return [
    `${failed > 0 ? whole(failed) : "None"} of ${count(
      sum((score) => score.trials),
      "trial",
    )} under a fault broke a rule.`,
    failedIn(baseline) > 0 &&
      `The baseline already fails, in ${whole(failedIn(baseline))} of ${count(baseline.trials, "clean trial")}.`,
    gaps > 0 && `${count(gaps, "trial")} met a gap in the backend, and neither passed nor failed.`,
    ...idle.map(({ name }) => `\`${name}\` never fired, so its trials show nothing.`),
  ];
}

/** @param {any} run @returns {import("./dom.js").Child} */
function attackConclusion(run) {
  const { result } = run;
  const sentences = result.claim ? [claimOf(result)] : (result.obstacles ?? attackInWords(result));
  return [verdictBanner(run, sentences), figures(result, run.headline)];
}

/** @param {any} run @returns {import("./dom.js").Child} */
function exploreConclusion(run) {
  const { swarm, exhaustive, schedules, findings, never_struck, faults, gap, gaps } = run.result;
  const reach = exhaustive?.complete_to ?? null;
  const card = (finding) => {
    const size =
      finding.injections.length === 0
        ? "No fault at all"
        : `${count(finding.injections.length, "injection")}${finding.minimal ? "" : ", or perhaps fewer"}`;
    return el(
      ".card.finding",
      el(
        ".finding-head",
        badge("bad", size),
        el("h3", finding.name),
        trialLink(
          run,
          { fault: finding.injections.length > 0 ? finding.name : null, seed: finding.seed },
          "a.button.small",
        ),
      ),
      el(
        "ol.acts",
        finding.acts.map((act) => el("li", prose(act))),
      ),
      definitions([
        ["Broke", finding.rules],
        ["Ended", finding.cause],
        ["Weak link", finding.weak_links.map((link) => prose(weakLink(link)))],
        ["Also by", finding.also_by.join(", ") || null],
        ["Shrunk from", count(finding.failures, "failure")],
      ]),
      command(finding.replay),
      command(finding.fix),
    );
  };
  return [
    verdictBanner(run, [
      findings.length > 0 && `${count(findings.length, "finding")}, the fewest injections first.`,
      findings.length === 0 &&
        reach !== null &&
        `No placement of up to ${count(reach, "injection")} breaks a rule, on these seeds.`,
      exhaustive &&
        reach !== exhaustive.max_faults &&
        "The search ended early; raise `--timeout` or `--max-schedules`.",
      gap && `${count(gaps, "trial")} met a gap in the backend, such as: ${gap}`,
      ...never_struck.map((name) => `\`${name}\` never struck, so nothing is known of it.`),
    ]),
    el(
      ".card.figures",
      figure("Findings", [whole(findings.length)], `from ${count(faults.length, "fault")}`),
      swarm && figure("Swarm trials that failed", [whole(swarm.failed)], `of ${whole(swarm.trials)}`),
      exhaustive &&
        figure(
          "Placements that failed",
          [whole(exhaustive.failed)],
          `of ${whole(schedules)}, with up to ${count(exhaustive.max_faults, "injection")}`,
        ),
    ),
    findingList("Findings", findings, card),
    exhaustive &&
      remarks("Held fixed", [`Scenario seeds: ${exhaustive.scenario_seeds.join(", ")}.`, ...exhaustive.held_fixed]),
  ];
}

/** @param {any} run @returns {import("./dom.js").Child} */
function auditConclusion(run) {
  const { passes, findings, accepted, discarded, unused_risks } = run.result;
  const card = (finding) =>
    el(
      ".card.finding",
      el(
        ".finding-head",
        badge(SEVERITY_TONES[finding.severity], titled(finding.severity)),
        el("h3", prose(finding.title)),
        trialLink(run, finding, "a.button.small"),
      ),
      definitions([
        ["Broke", finding.rules],
        ["Fault", finding.about ?? finding.fault],
        ["Weak link", finding.weak_links.map(prose)],
        ["In the source", finding.location && el("code", finding.location)],
        ["Found by", `${titled(finding.found_by)}, as ${finding.id}`],
        [
          finding.disputed ? "Disputed" : "Analysts",
          finding.opinions.map(
            ({ analyst, breaks, reason }) => `The ${analyst} says that it ${breaks ? "breaks" : "holds"}: ${reason}`,
          ),
        ],
        ["Review", finding.review && `${finding.review.upheld ? "Upheld" : "Challenged"}: ${finding.review.reason}`],
        ["Accepted", finding.accepted_because],
      ]),
      command(finding.replay),
    );
  const ofSeverity = (severity) =>
    figure(`${titled(severity)} severity`, [whole(findings.filter((finding) => finding.severity === severity).length)]);
  const pass = ({ number, name, status, notes }) => [
    `${number}. ${titled(name)}`,
    badge(PASS_TONES[status] ?? "plain", titled(status)),
    notes.map((note) => el("p", prose(note))),
  ];
  return [
    verdictBanner(run, [
      `${count(findings.length, "finding")} confirmed by a failing trial, and ${count(accepted.length, "accepted risk")}.`,
    ]),
    el(".card.figures", Object.keys(SEVERITY_TONES).map(ofSeverity)),
    findingList("Findings", findings, card),
    section("Passes", null, el(".card", table(["Pass", "Status", "Notes"], passes.map(pass)))),
    findingList("Accepted risks", accepted, card),
    remarks("Accepted risks that fit no finding", unused_risks),
    remarks(
      "Discarded, for want of a failing trial",
      discarded.map(({ claim, reason }) => `${claim}: ${reason}.`),
    ),
  ];
}

/** @param {any} run @returns {import("./dom.js").Child} */
function gateConclusion(run) {
  const { base, reasons, measures, new_errors, model_changes, confidence, untested, pairs, pass_rate } = run.result;
  const measure = (row) => {
    const [name, amount = (mean) => mean.toFixed(2)] = MEASURES[row.measure];
    const finding = row.finding === "same" && row.worse + row.better > 0 ? "noise" : row.finding;
    return [
      [el("strong", name), el("p.muted", row.fault ?? (row.scope === "clean" ? "No fault" : "All faults"))],
      el("span.change", amount(row.base), el("span.unseen", " to "), icon("arrow"), amount(row.change)),
      `${whole(row.worse)} worse, ${whole(row.better)} better, of ${whole(row.pairs)}`,
      [
        badge(GATE_TONES[finding] ?? "plain", titled(finding)),
        ["warns", "blocks"].includes(finding) && row.example && [" ", trialLink(run, row.example)],
      ],
    ];
  };
  const shown = measures.filter((row) => row.scope !== "fault" || row.finding !== "same");
  const newError = (error) => [error.error, titled(error.kind), whole(error.trials), trialLink(run, error)];
  const deducted = confidence.deductions.map(({ reason, points }) => `${reason} (confidence −${points})`);
  return [
    verdictBanner(run, reasons),
    el(
      ".card.figures",
      figure("Confidence", [whole(confidence.score)], "of 100"),
      figure("Pass rate of the change", [percent(pass_rate)]),
      figure("Pairs of trials", [whole(pairs)], `against ${base.ref} (${base.commit.slice(0, 10)})`),
    ),
    section(
      "Measures",
      null,
      el(".card", table(["Measure", "Base and change", "Pairs", "Finding"], shown.map(measure))),
    ),
    new_errors.length > 0 &&
      section("New errors", null, el(".card", table(["Error", "Kind", "Trials", "Example"], new_errors.map(newError)))),
    remarks("Prompts and model calls", model_changes),
    remarks("What this run could not test", [
      ...deducted,
      ...untested.filter((what) => confidence.deductions.every(({ reason }) => reason !== what)),
    ]),
  ];
}

/** @param {any} run @returns {import("./dom.js").Child} */
function checkConclusion(run) {
  const { tests, baseline } = run.result;
  const test = ({ file, fault, passed, trials, failures }) => [
    el("code", file),
    faultName(fault),
    whole(trials),
    passed
      ? badge("good", "Passed")
      : [badge("bad", "Failed"), failures.slice(0, 1).map(({ rules }) => rules.map((rule) => el("p", rule)))],
  ];
  const score = ({ fault, status, before, now }) =>
    [
      faultName(fault),
      [before, now].map(({ passed, trials }) => `${whole(passed)} of ${whole(trials)}`),
      titled(status),
    ].flat();
  return [
    verdictBanner(run, [
      `${whole(tests.filter(({ passed }) => passed).length)} of ${count(tests.length, "regression test")} passed.`,
      baseline &&
        `Resilience against \`${baseline.file}\`: ${percent(baseline.resilience_before)} → ${percent(baseline.resilience)}.`,
    ]),
    tests.length > 0 &&
      section("Regression tests", null, el(".card", table(["Test", "Fault", "Trials", "Verdict"], tests.map(test)))),
    baseline &&
      section(
        "Against the baseline",
        null,
        el(".card", table(["Fault", "Passed then", "Passed now", "Status"], baseline.scores.map(score))),
      ),
  ];
}

/**
 * Goes by the result's shape, since several commands end in a scorecard.
 * @param {any} run
 * @returns {import("./dom.js").Child}
 */
export function conclusion(run) {
  const result = run.result ?? {};
  if (cardOf(result, "before")) return attackConclusion(run);
  if (result.never_struck) return exploreConclusion(run);
  if (result.passes) return auditConclusion(run);
  if (result.measures) return gateConclusion(run);
  return result.tests ? checkConclusion(run) : verdictBanner(run, []);
}

// What each command concluded: `fix`, `chaos`, `explore`, `audit`, `gate` and `check`.

import { runLink } from "./api.js";
import { badge, banner, bullets, command, definitions, disclosure, el, icon, prose, section, table } from "./dom.js";
import { OLD_CLAIM, count, exactPercent, faultName, percent, titled, toneOf, weakLink, whole } from "./format.js";
import { cardOf, failedIn, figure, figures, gaveUpIn, rulesAndGoalFigures, unexplainedIn } from "./scorecard.js";

const FINDINGS_SHOWN = 200;
const SEVERITY_TONES = { high: "bad", medium: "warn", low: "plain" };
const PASS_IDS = ["reconnaissance", "analysts", "gate", "swarm", "exhaustive", "review"];
const PROPERTY_TONES = { held: "good", verified: "good", violated: "bad" };
const PASS_TONES = { done: "good", incomplete: "warn" };
const BASELINE_TONES = { better: "good", dropped: "bad", gone: "bad", "never-fired": "bad" };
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

/**
 * The parts of a run's page that depend on its command.
 * @typedef {{verdict: HTMLElement, summary?: HTMLElement, details?: import("./dom.js").Child}} Conclusion
 */

/** @param {any} result @returns {boolean} Whether it showed nothing of the target as it is. */
function isInconclusive(result) {
  return result?.conclusion?.status === "inconclusive" || result?.stale === true;
}

/**
 * A run that showed nothing is never green, and says why.
 * @param {any} run
 * @param {string[]} sentences
 * @param {boolean} isClear False for a run that may have held, and still calls for a look.
 * @returns {HTMLElement}
 */
function verdictBanner({ headline, result }, sentences, isClear = true) {
  const [isOld, isInDoubt] = [result?.claim && !result.claim.version, isInconclusive(result)];
  const verdict = isOld ? OLD_CLAIM : (headline?.verdict ?? (isInDoubt ? "inconclusive" : "finished"));
  const said = new Set([...(isInDoubt ? (result.conclusion?.reasons ?? []) : []), ...sentences]);
  return banner(
    toneOf(verdict) === "good" && (isInDoubt || !isClear) ? "warn" : toneOf(verdict),
    result?.stale ? "Stale" : titled(verdict),
    [...said].filter(Boolean).map((sentence) => el("p", prose(sentence))),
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

/** @param {any} run One whose agent crashed before its first call. @returns {HTMLElement} */
export function startFailure(run) {
  const { could_not_start, baseline } = cardOf(run.result, "before");
  return banner(
    "bad",
    "The agent could not start",
    el("pre", could_not_start),
    el("p", "Every clean trial crashed before its first call, so no fault was tested."),
    el("p", trialLink(run, { fault: null, seed: baseline.failures[0].seed })),
  );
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

/** @param {any} result @returns {string[]} In the words of `format::claim`, unless it is of Bulwark 0.1. */
function claimOf({ claim, slo, left_out = [] }) {
  const samples = count(claim.model_samples, "sample");
  const simulated = claim.model === "simulated" ? ", on a model that is simulated from the recording" : "";
  const given = claim.model === "replayed" ? `, given the model's recorded answers (${samples})` : simulated;
  const drawn = claim.model === "live" ? `, with ${samples} of the live model` : "";
  const bound = `With ${exactPercent(claim.confidence)} confidence, at least ${exactPercent(slo)} of`;
  if (!claim.version)
    return [
      `${bound} trials under each fault break no rule${given}. ` +
        `All ${whole(claim.trials_per_fault)} trials per fault broke none, on seeds that no attempt used${drawn}.`,
      "This is the old claim, of Bulwark 0.1: only that no rule broke, counting trials that no fault struck. " +
        "It does not say that the goal was met. Run `bulwark fix` again to prove that.",
    ];
  const served = claim.has_goal ? "meet the goal" : "end in an answer";
  const hopeless =
    claim.permanent.length > 0
      ? ` No agent can outlast \`${claim.permanent.join("`, `")}\`, ` +
        `so giving up and saying so counts there, as ${claim.gave_up} did.`
      : "";
  return [
    `${bound} the trials that each fault strikes break no rule, and ${served} or go to a person${given}. ` +
      `At least ${claim.trials_per_fault} struck trials per fault all did, on seeds that no attempt used${drawn}. ` +
      `Of ${claim.struck} in all, ${claim.handed_off} went to a person.${hopeless}`,
    left_out.length > 0 && `This run left out ${count(left_out.length, "fault")}, of which nothing is proven.`,
  ];
}

/** @param {any} card @returns {string[]} */
function attackInWords(card) {
  const { baseline, faults } = card;
  const sum = (measure) => faults.reduce((total, score) => total + measure(score), 0);
  const [trials, gaps, silent] = ["trials", "gaps", "silent_failures"].map((name) => sum((score) => score[name] ?? 0));
  const [failed, gaveUp] = [sum(failedIn), sum(gaveUpIn)];
  const idle = faults.filter((score) => score.fired === 0 && !score.implied);
  const doubts = [
    gaps > 0 && `${count(gaps, "trial")} met a gap in the backend, and neither passed nor failed.`,
    ...idle.map(({ name }) => `\`${name}\` never fired, so its trials show nothing.`),
  ];
  return [
    `${failed > 0 ? whole(failed) : "None"} of ${count(trials, "trial")} under a fault failed.`,
    silent > 0 && `${count(silent, "trial")} missed the goal and did not say so.`,
    gaveUp > 0 && `${count(gaveUp, "trial")} gave up: the agent missed the goal, and said so.`,
    sum(unexplainedIn) > 0 && "Some trials missed the goal. This run is of Bulwark 0.1, which passed them.",
    failedIn(baseline) > 0 &&
      `The baseline already fails, in ${whole(failedIn(baseline))} of ${count(baseline.trials, "clean trial")}.`,
    ...(isInconclusive(card) ? [] : doubts),
  ];
}

/** @param {any} run @returns {Conclusion} */
function attackConclusion(run) {
  const { result } = run;
  const sentences = result.claim ? claimOf(result) : (result.obstacles ?? attackInWords(result));
  // A proof has no faults of its own, and is proven only if every user was served.
  const isClear = (result.faults ?? []).every((score) => gaveUpIn(score) + unexplainedIn(score) === 0);
  const slice = result.shard && `${result.shard.index}/${result.shard.count}`;
  const part = slice && `This is only shard ${slice} of the trials. \`bulwark merge\` gives the verdict of them all.`;
  return {
    verdict: verdictBanner(run, [...sentences, part], isClear && !slice),
    summary: figures(result, run.headline),
  };
}

/** @param {any} run @returns {Conclusion} */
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
  const sentences = [
    findings.length > 0 && `${count(findings.length, "finding")}, the fewest injections first.`,
    findings.length === 0 &&
      reach !== null &&
      `No placement of up to ${count(reach, "injection")} breaks a rule, on these seeds.`,
    exhaustive && reach !== exhaustive.max_faults && "The search ended early; raise `--timeout` or `--max-schedules`.",
    gap && !isInconclusive(run.result) && `${count(gaps, "trial")} met a gap in the backend, such as: ${gap}`,
    ...never_struck.map((name) => `\`${name}\` never struck, so nothing is known of it.`),
  ];
  return {
    verdict: verdictBanner(run, sentences, never_struck.length === 0),
    summary: el(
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
    details: [
      findingList("Findings", findings, card),
      exhaustive &&
        remarks("Held fixed", [`Scenario seeds: ${exhaustive.scenario_seeds.join(", ")}.`, ...exhaustive.held_fixed]),
    ],
  };
}

/** @param {any} run @returns {Conclusion} */
function auditConclusion(run) {
  const { passes, findings, accepted, discarded, unused_risks, stale, properties = [], unconfirmed = [] } = run.result;
  const card = (finding) =>
    el(
      ".card.finding",
      el(
        ".finding-head",
        badge(SEVERITY_TONES[finding.severity], titled(finding.severity)),
        el("h3", prose(finding.title)),
        !finding.test && trialLink(run, finding, "a.button.small"),
      ),
      definitions([
        ["Broke", finding.rules],
        [finding.test ? "Attack" : "Fault", finding.about ?? finding.fault],
        ["Calls", finding.test?.steps.map((step) => el("code", step))],
        ["Result", finding.test?.result],
        ["Weak link", finding.weak_links.map(prose)],
        ["In the source", finding.location && el("code", finding.location)],
        ["Found by", `${titled(passes[PASS_IDS.indexOf(finding.found_by)].name)}, as ${finding.id}`],
        [
          finding.disputed ? "Disputed" : "Analysts",
          finding.opinions.map(
            ({ analyst, breaks, reason }) => `The ${analyst} says that it ${breaks ? "breaks" : "holds"}: ${reason}`,
          ),
        ],
        ["Review", finding.review && `${finding.review.upheld ? "Upheld" : "Challenged"}: ${finding.review.reason}`],
        ["Accepted", finding.accepted_because],
      ]),
      Object.entries(finding.test?.files ?? {}).map(([name, text]) => disclosure(".fold", name, () => el("pre", text))),
      command(finding.replay),
    );
  const ofSeverity = (severity) =>
    figure(`${titled(severity)} severity`, [whole(findings.filter((finding) => finding.severity === severity).length)]);
  const pass = ({ number, name, status, notes }) => [
    `${number}. ${titled(name)}`,
    badge(stale ? "plain" : (PASS_TONES[status] ?? "plain"), titled(status)),
    notes.map((note) => el("p", prose(note))),
  ];
  const property = (result) => [
    [el("code", result.test), result.property && el("p.muted", `A model's test of: ${result.property}`)],
    badge(stale ? "plain" : (PROPERTY_TONES[result.status] ?? "warn"), titled(result.status)),
    prose(result.detail),
  ];
  const warning = ({ impact, check, location, description }) => [impact, [el("code", check), el("p", location)], description];
  const tableOf = (title, header, rows) => rows.length > 0 && section(title, null, el(".card", table(header, rows)));
  return {
    verdict: verdictBanner(run, [
      `${count(findings.length, "confirmed finding")}, and ${count(accepted.length, "accepted risk")}.`,
      ...(findings.length === 0 ? (run.result.conclusion?.reasons ?? []) : []),
    ]),
    summary: el(".card.figures", Object.keys(SEVERITY_TONES).map(ofSeverity)),
    details: [
      findingList("Findings", findings, card),
      tableOf("Passes", ["Pass", "Status", "Notes"], passes.map(pass)),
      tableOf("Properties", ["Test", "Status", "Detail"], properties.map(property)),
      findingList("Accepted risks", accepted, card),
      remarks("Accepted risks that fit no finding", unused_risks),
      remarks(
        "Discarded, since nothing confirmed them",
        discarded.map(({ claim, reason }) => `${claim}: ${reason}.`),
      ),
      tableOf("Unconfirmed results of static analysis", ["Impact", "Check", "Description"], unconfirmed.map(warning)),
    ],
  };
}

/** @param {any} run @returns {Conclusion} */
function gateConclusion(run) {
  const { base, reasons, measures, new_errors, model_changes, confidence, untested, pairs, pass_rate } = run.result;
  const { compared = pairs, leads = [] } = run.result;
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
  const lead = (row) => [
    prose(`The change ${row.says}`),
    faultName(row.fault),
    `${whole(row.worse)} worse, ${whole(row.better)} better, of ${whole(row.pairs)}`,
    [
      badge(GATE_TONES[row.finding] ?? "plain", row.finding === "same" ? "Noise" : titled(row.finding)),
      [" ", trialLink(run, row)],
    ],
  ];
  const deducted = confidence.deductions.map(({ reason, points }) => `${reason} (confidence −${points})`);
  return {
    verdict: verdictBanner(run, reasons),
    summary: el(
      ".card.figures",
      figure("Confidence", [whole(confidence.score)], "of 100"),
      figure("Pass rate of the change", [percent(pass_rate)]),
      rulesAndGoalFigures([run.result]),
      figure(
        "Pairs of trials",
        [whole(pairs)],
        `against ${base.ref} (${base.commit.slice(0, 10)})`,
        compared < pairs && `${whole(compared)} could be compared`,
      ),
    ),
    details: [
      section(
        "Measures",
        null,
        el(".card", table(["Measure", "Base and change", "Pairs", "Finding"], shown.map(measure))),
      ),
      leads.length > 0 &&
        section(
          "Leads",
          "Worse pairs that were too few to tell from noise, tried again.",
          el(".card", table(["Lead", "Fault", "Pairs on new seeds", "Finding"], leads.map(lead))),
        ),
      new_errors.length > 0 &&
        section(
          "New errors",
          null,
          el(".card", table(["Error", "Kind", "Trials", "Example"], new_errors.map(newError))),
        ),
      remarks("Prompts and model calls", model_changes),
      remarks("What this run could not test", [
        ...deducted,
        ...untested.filter((what) => confidence.deductions.every(({ reason }) => reason !== what)),
      ]),
    ],
  };
}

/** @param {any} run @returns {Conclusion} */
function checkConclusion(run) {
  const { tests, baseline } = run.result;
  const testVerdict = ({ fault, passed, failures, edits = [] }) => [
    passed ? badge("good", "Passed") : failures.length > 0 ? badge("bad", "Failed") : badge("warn", "Inconclusive"),
    failures
      .slice(0, 1)
      .map(({ seed, rules }) => [trialLink(run, { fault, seed }), rules.map((rule) => el("p", rule))]),
    edits.map((name) => el("p", prose(`Removed or edited since the test was made: ${name}`))),
  ];
  const test = (row) => [el("code", row.file), faultName(row.fault), whole(row.trials), testVerdict(row)];
  const change = ({ before, now }, name) => {
    const [then, today] = [before, now].map((side) =>
      side.trials > 0 ? percent(side[name] / side.trials) : "not run",
    );
    return el("span.change", then, el("span.unseen", " to "), icon("arrow"), today);
  };
  const score = (row) => [
    faultName(row.fault),
    whole(row.before.trials),
    change(row, "passed"),
    change(row, "goal_met"),
    [
      badge(BASELINE_TONES[row.status] ?? "plain", titled(row.status)),
      ["dropped", "noise"].includes(row.status) && row.seed !== null && trialLink(run, row),
    ],
  ];
  const goalMet = (side) => {
    const struck = baseline.scores.filter((row) => row.fault !== null && row[side].fired > 0);
    const sum = (name) => struck.reduce((total, row) => total + row[side][name], 0);
    return percent(struck.length > 0 ? sum("goal_met") / sum("trials") : null);
  };
  const columns = ["Fault", "Trials", "Passed", "Goal met", "Finding"];
  return {
    verdict: verdictBanner(run, [
      ...(run.result.conclusion?.reasons ?? []),
      tests.length > 0 &&
        `${whole(tests.filter(({ passed }) => passed).length)} of ${count(tests.length, "regression test")} passed.`,
    ]),
    summary:
      baseline &&
      el(
        ".card.figures",
        figure(
          "Resilience",
          [baseline.resilience_before, baseline.resilience].map(percent),
          `against ${baseline.file}`,
        ),
        figure("Goal met", ["before", "now"].map(goalMet), "of trials under a fault"),
      ),
    details: [
      tests.length > 0 &&
        section("Regression tests", null, el(".card", table(["Test", "Fault", "Trials", "Verdict"], tests.map(test)))),
      baseline && section("Against the baseline", null, el(".card", table(columns, baseline.scores.map(score)))),
    ],
  };
}

/**
 * Goes by the result's shape, since several commands end in a scorecard.
 * @param {any} run
 * @returns {Conclusion}
 */
export function conclusion(run) {
  const result = run.result ?? {};
  if (cardOf(result, "before")) return attackConclusion(run);
  if (result.never_struck) return exploreConclusion(run);
  if (result.passes) return auditConclusion(run);
  if (result.measures) return gateConclusion(run);
  return result.tests ? checkConclusion(run) : { verdict: verdictBanner(run, []) };
}

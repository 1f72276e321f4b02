// A run's figures, and its trials by fault and stage.

import { runLink } from "./api.js";
import { intervalLine } from "./charts.js";
import { badge, definitions, disclosure, el, fill, icon, prose, section, table } from "./dom.js";
import { STAGE_NAMES, count, faultName, money, percent, span95, weakLink, whole } from "./format.js";
import { rulesAndGoal, strikeInWords } from "./format.js";
import { Grid, gridLegend } from "./grid.js";

/** The worst calls of a fault are listed, and the others are behind a fold. */
const STRIKES_SHOWN = 6;
const CAUSES_SHOWN = 2;

/** The cell that was last opened, so that coming back returns to it. */
let lastOpened = null;

/** @param {any} result @param {string} stage @returns {any} Its scorecard for that stage, if it has one. */
export function cardOf(result, stage) {
  return stage === "before" && result?.baseline?.ci95 ? result : result?.[stage];
}

/** @param {any} result @param {string} stage @param {string | null} fault @returns {any} */
export function scoreOf(result, stage, fault) {
  const card = cardOf(result, stage);
  return fault === null ? card?.baseline : card?.faults.find((score) => score.name === fault);
}

/** @param {any} score @returns {number} */
export function failedIn(score) {
  return score.trials - score.passed - score.gaps;
}

/** @param {any} score @returns {number} The trials that gave up where they need not have. */
export function gaveUpIn(score) {
  return score.passed - (score.served ?? score.passed);
}

/**
 * The trials that passed with the goal missed and nobody on the job. Only Bulwark 0.1 left those unexplained.
 * It counted the goal in failed trials too, so this is a lower bound.
 * @param {any} score
 * @returns {number}
 */
export function unexplainedIn(score) {
  return score.served === undefined ? Math.max(0, score.passed - score.goal_met - score.handed_off) : 0;
}

/**
 * The shares of the trials with a verdict. In Bulwark 0.1, a trial passed if its rules held.
 * @param {any[]} scores
 * @returns {{rules_held: number | null, goal_met: number | null}}
 */
function sharesOf(scores) {
  const sum = (measure) => scores.reduce((total, score) => total + measure(score), 0);
  const decided = sum((score) => score.trials - score.gaps);
  const share = (measure) => (decided > 0 ? sum(measure) / decided : null);
  return {
    rules_held: share((score) => score.rules_held ?? score.passed),
    goal_met: share((score) => score.goal_met),
  };
}

/**
 * @param {string} name
 * @param {import("./dom.js").Child[]} values Before, and perhaps after.
 * @param {...any} notes
 */
export function figure(name, [first, then], ...notes) {
  const value = then ? [el("span.was", first), el("span.unseen", " to "), icon("arrow"), el("span", then)] : first;
  return el(
    ".figure",
    el("p.label", name),
    el("p.value", value),
    notes.map((note) => (typeof note === "string" ? el("p.muted", note) : note)),
  );
}

/** @param {any[]} stages Before, and perhaps after. @returns {HTMLElement[]} */
export function rulesAndGoalFigures(stages) {
  const course = (name) => stages.map((stage) => percent(stage[name]));
  const note = stages[0].has_goal === false && "No goal is set, so any answer counts.";
  return [figure("Rules held", course("rules_held")), figure("Goal met", course("goal_met"), note)];
}

/** @param {any[]} cards Before, and perhaps after. @returns {HTMLElement} */
function servedFigure(cards) {
  const sums = (measure) =>
    cards.map((card) => card.faults.reduce((sum, score) => sum + (score.fired > 0 ? measure(score) : 0), 0));
  const [served, decided] = [sums((score) => score.served), sums((score) => score.trials - score.gaps)];
  const shares = served.map((part, at) => percent(decided[at] > 0 ? part / decided[at] : null));
  const gaveUp = sums(gaveUpIn);
  return figure("Users served", shares, gaveUp.some(Boolean) && `${gaveUp.map(whole).join(", then ")} gave up`);
}

/**
 * Adds up the struck trials of all faults by the endpoint that was struck first, the worst endpoint first.
 * @param {any} result
 * @returns {HTMLElement | false}
 */
export function endpointScores(result) {
  const stages = Object.keys(STAGE_NAMES).filter((stage) => cardOf(result, stage));
  const strikes = stages.map((stage) => cardOf(result, stage).faults.flatMap((score) => score.strikes ?? []));
  const sum = (at, endpoint, name) =>
    strikes[at].reduce((total, strike) => total + (strike.endpoint === endpoint ? strike[name] : 0), 0);
  const served = (endpoint) => sum(0, endpoint, "served") / (sum(0, endpoint, "trials") || 1);
  const endpoints = [...new Set(strikes.flat().map((strike) => strike.endpoint))];
  const cell = (at, endpoint) => {
    const [trials, gaps, passed, good] = ["trials", "gaps", "passed", "served"].map((name) => sum(at, endpoint, name));
    const rest = [
      trials - gaps > passed && `${whole(trials - gaps - passed)} failed`,
      passed > good && `${whole(passed - good)} gave up`,
      gaps > 0 && count(gaps, "gap"),
    ];
    const said = [`${whole(good)} of ${whole(trials)} served`, ...rest.filter(Boolean)].join(", ");
    return trials === 0 ? "Not struck" : badge(trials - gaps > passed ? "bad" : good < trials ? "warn" : "good", said);
  };
  const row = (endpoint) => [
    endpoint === null ? "The task or the process" : el("code", endpoint),
    ...stages.map((_, at) => cell(at, endpoint)),
  ];
  const rows = endpoints.sort((one, other) => served(one) - served(other)).map(row);
  const header = ["Endpoint", ...stages.map((stage) => STAGE_NAMES[stage])];
  return (
    rows.length > 0 && section("Endpoints", "Trials by where a fault struck first.", el(".card", table(header, rows)))
  );
}

/** @param {any} result @param {any} [headline] @returns {HTMLElement} */
export function figures(result, headline) {
  const cards = [cardOf(result, "before"), cardOf(result, "after")].filter(Boolean);
  const [risks, rates] = [cards.map((card) => card.money_at_risk), [headline?.before, headline?.after].filter(Boolean)];
  const broken = cards.map((card) => whole(card.faults.filter((score) => failedIn(score) > 0).length));
  const shares = cards.map((card) =>
    "goal_met" in card ? card : sharesOf(card.faults.filter((score) => score.fired > 0)),
  );
  return el(
    ".card.figures",
    figure(
      "Resilience",
      cards.map((card) => percent(card.resilience)),
      rates.length > 0
        ? [
            intervalLine(headline),
            el("p.muted", `95% interval: ${rates.map((rate) => span95(rate.ci95)).join(", then ")}`),
          ]
        : "of trials under a fault pass",
    ),
    rulesAndGoalFigures(shares),
    "goal_met" in cards[0] && servedFigure(cards),
    risks[0] &&
      figure("Money at risk", risks.filter(Boolean).map(money), `per ${whole(risks[0].per)} ${risks[0].unit}`),
    figure("Faults with a failure", broken, `of ${whole(cards[0].faults.length)} tried`),
  );
}

/** @param {any} score @returns {import("./dom.js").Child[]} The worst first, and none if there is only one. */
function strikeList({ strikes = [] }) {
  if (strikes.length < 2) return [];
  const served = (strike) => strike.served / strike.trials;
  const lines = strikes.toSorted((one, other) => served(one) - served(other)).map(strikeInWords);
  const rest = lines.splice(STRIKES_SHOWN);
  const more = () => rest.map((line) => el("p", line));
  return [...lines, rest.length > 0 && disclosure(".fold", count(rest.length, "more call"), more)];
}

/** @param {any} score @returns {HTMLElement | null} */
function scoreNotes(score) {
  const broken = ({ rule, trials }) => el("span", rule, el("span.muted", ` ${count(trials, "trial")}`));
  const unreached = (endpoint) => `It never came to strike \`${endpoint}\`, which clean trials call.`;
  return definitions([
    ["Broke", score.rules_broken.map(broken)],
    ["Error", [...new Set(score.failures.flatMap((failure) => failure.cause ?? []))].slice(0, CAUSES_SHOWN)],
    ["Gap", score.unanswered.slice(0, 1).map(({ gap }) => prose(gap))],
    ["Weak link", score.weak_links.map((link) => prose(weakLink(link)))],
    ["Struck", strikeList(score)],
    ["Warning", [...score.warnings, ...(score.unreached ?? []).map(unreached)].map(prose)],
  ]);
}

/**
 * With the fixes, the notes are open only if some user still went unserved.
 * @param {string} stage
 * @param {any} score
 * @returns {import("./dom.js").Child}
 */
function stageNotes(stage, score) {
  if (stage === "before") return scoreNotes(score);
  const isOpen = failedIn(score) + gaveUpIn(score) > 0 || score.unreached?.length > 0;
  if (isOpen) return el("div", el("p.label", STAGE_NAMES[stage]), scoreNotes(score));
  return score.strikes?.length > 1 && disclosure(".fold", `${STAGE_NAMES[stage]}, by call`, () => scoreNotes(score));
}

/** The trials of one fault in one stage. */
class Lane {
  #tally = el("span.tally");
  #link = el("span");
  #shares = el("p.shares");
  #cut = el("p.muted");
  #counts = { trials: 0, fired: 0, passed: 0, served: 0, gave_up: 0, gaps: 0, handed_off: 0 };

  /** @param {string} run @param {any} row Its `row` event. @param {AbortSignal} signal */
  constructor(run, { stage, fault, shown, trials }, signal) {
    this.key = JSON.stringify([run, stage, fault]);
    this.total = trials.count;
    this.isClean = fault === null;
    this.label = `${faultName(fault)}, ${STAGE_NAMES[stage].toLowerCase()}`;
    this.address = (trial) => runLink(run, "trial", { stage, fault, ...trial });
    const open = (index) => {
      lastOpened = { key: this.key, index };
      location.hash = this.address({ index });
    };
    this.grid = shown > 0 ? new Grid({ label: `Trials: ${this.label}`, size: shown, open, signal }) : null;
    this.element = el(
      ".lane",
      { "data-stage": stage },
      el("p.label", STAGE_NAMES[stage]),
      el("p.lane-head", this.#tally, this.#link),
      this.grid?.element,
      this.#cut,
      this.#shares,
    );
    this.#tell(this.#counts);
  }

  /** @param {{from: number, cells: string}} event */
  add({ from, cells }) {
    this.grid?.add(from, cells);
    for (const cell of cells) {
      this.#counts.trials++;
      if (cell === "g") this.#counts.gaps++;
      else if (cell !== "f") this.#counts.passed++;
      if ("pqh".includes(cell)) this.#counts.served++;
      if (cell !== "q") this.#counts.fired++;
      if (cell === "u") this.#counts.gave_up++;
      if (cell === "h") this.#counts.handed_off++;
    }
    this.#tell(this.#counts);
    if (cells.includes("f")) this.#offer("First failure", { index: from + cells.indexOf("f") });
  }

  /** @param {any} score The final word, which also covers trials that are not drawn. */
  settle(score) {
    // A proof goes on past its row until the fault has struck often enough.
    this.total = score.trials;
    this.#tell(score);
    this.#tally.title = `Pass rate, 95% interval: ${span95(score.ci95)}`;
    fill(
      this.#shares,
      rulesAndGoal(sharesOf([score])).map((said) => el("span", said)),
    );
    if (score.failures.length > 0) this.#offer("First failure", { seed: score.failures[0].seed });
    if (score.given_up?.length > 0) this.#offer("First to give up", { seed: score.given_up[0].seed });
  }

  /** @param {string} name @param {object} trial */
  #offer(name, trial) {
    if (!this.#link.firstChild)
      this.#link.append(el("a", { href: this.address(trial), "aria-label": `${name}: ${this.label}` }, name));
  }

  /** @param {any} score A tick is only for trials that met their fault, and all served their user. */
  #tell(score) {
    const [failed, gaveUp, unexplained] = [failedIn(score), gaveUpIn(score), unexplainedIn(score)];
    const isWhole = score.trials === this.total;
    const isIdle = isWhole && !this.isClean && score.fired === 0;
    const isInDoubt = isIdle || score.gaps > 0 || unexplained > 0 || score.unreached?.length > 0;
    const tone = failed > 0 ? "bad" : gaveUp > 0 ? "warn" : !isWhole ? "plain" : isInDoubt ? "warn" : "good";
    const said = [
      failed > 0 && `${whole(failed)} of ${whole(score.trials)} failed`,
      gaveUp > 0 && `${whole(gaveUp)}${failed > 0 ? "" : ` of ${whole(score.trials)}`} gave up`,
      failed + gaveUp === 0 && `${whole(score.passed)} of ${whole(this.total)} passed`,
      unexplained > 0 && "some with the goal missed",
      score.gaps > 0 && count(score.gaps, "gap"),
      isIdle && "never fired",
    ];
    const asides = [
      score.trials < this.total && `${whole(this.total - score.trials)} not run yet`,
      failed === 0 && score.handed_off > 0 && `${whole(score.handed_off)} handed off`,
      score.gave_up > gaveUp && `${whole(score.gave_up - gaveUp)} rightly gave up`,
    ];
    this.#tally.className = `tally ${tone}`;
    fill(
      this.#tally,
      icon(tone),
      said.filter(Boolean).join(", "),
      asides.filter(Boolean).map((aside) => el("span.muted", ` · ${aside}`)),
    );
    this.#cut.hidden = !this.grid || this.grid.size >= this.total;
    if (!this.#cut.hidden) this.#cut.textContent = `The first ${whole(this.grid.size)} are drawn.`;
  }
}

/** A row for each fault, with the latest lane of each stage. */
export class Board {
  #faults = new Map();
  #lanesByRow = new Map();
  #list = el(".faults");

  /** @param {any} run @param {AbortSignal} signal */
  constructor(run, signal) {
    Object.assign(this, { run, signal, stages: run.command === "fix" ? Object.keys(STAGE_NAMES) : ["before"] });
    const head = el(
      ".fault.board-head",
      { "aria-hidden": "true" },
      el("span.label", "Fault"),
      this.stages.map((stage) => el("span.label", STAGE_NAMES[stage])),
    );
    const keys = el(
      "p.muted",
      { id: "grid-keys" },
      "Click a trial to open it, or use the arrow keys and Enter. N and P go to the next and the previous failure.",
    );
    this.element = section(
      "Trials",
      gridLegend(signal),
      el(`.card.board${this.stages.length > 1 ? ".staged" : ""}`, head, this.#list),
      keys,
    );
    this.element.hidden = true;
  }

  /** @param {string | null} fault */
  #rowOf(fault) {
    if (!this.#faults.has(fault)) {
      const [about, notes] = [el("p.muted", fault === null && "Clean trials, as a baseline."), el(".fault-notes")];
      const slots = Object.fromEntries(this.stages.map((stage) => [stage, el(".slot")]));
      this.#list.append(
        el(
          ".fault",
          { "data-fault": fault },
          el(".fault-name", el("h3", faultName(fault)), about),
          Object.values(slots),
          notes,
        ),
      );
      this.#faults.set(fault, { about, notes, slots, lanes: {}, notesByStage: {} });
      this.element.hidden = false;
    }
    return this.#faults.get(fault);
  }

  /** @param {any} event A `row`. @returns {Lane} */
  begin(event) {
    const [row, lane] = [this.#rowOf(event.fault), new Lane(this.run.id, event, this.signal)];
    row.lanes[event.stage] = lane;
    row.slots[event.stage]?.replaceChildren(lane.element);
    this.#lanesByRow.set(event.row, lane);
    return lane;
  }

  /** @param {any} event A `cells`. */
  add(event) {
    this.#lanesByRow.get(event.row)?.add(event);
  }

  /** @param {string} stage @param {any} card */
  settle(stage, card) {
    for (const score of [card.baseline, ...card.faults]) {
      const fault = score.name ?? null;
      const row = this.#rowOf(fault);
      // A merged run has scores and no cells.
      if (stage === "before" && !row.lanes.before)
        this.begin({ stage, fault, shown: 0, trials: { count: score.trials } });
      row.lanes[stage]?.settle(score);
      if (score.about) fill(row.about, score.about);
      // A stage with no lane was not run: its card repeats the one before.
      if (row.lanes[stage]) row.notesByStage[stage] = stageNotes(stage, score);
      fill(row.notes, Object.values(row.notesByStage));
    }
  }

  /** Call it once the board is on the page, so that the page has its height before it is scrolled. */
  arrive() {
    const lanes = [...this.#lanesByRow.values()].filter((lane) => lane.grid?.element.isConnected);
    for (const { grid } of lanes) grid.draw();
    const left = lanes.find((lane) => lane.key === lastOpened?.key);
    left?.grid.moveTo(lastOpened.index);
    left?.grid.element.focus({ preventScroll: true });
    lastOpened = null;
  }
}

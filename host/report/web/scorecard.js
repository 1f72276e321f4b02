// A run's figures, and its trials by fault and stage.

import { runLink } from "./api.js";
import { intervalLine } from "./charts.js";
import { definitions, el, fill, icon, prose, section } from "./dom.js";
import { STAGE_NAMES, count, faultName, money, percent, span95, weakLink, whole } from "./format.js";
import { Grid, gridLegend } from "./grid.js";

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

/** @param {any} result @param {any} [headline] @returns {HTMLElement} */
export function figures(result, headline) {
  const cards = [cardOf(result, "before"), cardOf(result, "after")].filter(Boolean);
  const [risks, rates] = [cards.map((card) => card.money_at_risk), [headline?.before, headline?.after].filter(Boolean)];
  const broken = cards.map((card) => whole(card.faults.filter((score) => failedIn(score) > 0).length));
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
    risks[0] &&
      figure("Money at risk", risks.filter(Boolean).map(money), `per ${whole(risks[0].per)} ${risks[0].unit}`),
    figure("Faults that break a rule", broken, `of ${whole(cards[0].faults.length)} tried`),
  );
}

/** The trials of one fault in one stage. */
class Lane {
  #tally = el("span.tally");
  #link = el("span");
  #counts = { trials: 0, passed: 0, gaps: 0, handed_off: 0 };

  /** @param {string} run @param {any} row Its `row` event. @param {AbortSignal} signal */
  constructor(run, { stage, fault, shown, trials }, signal) {
    this.key = JSON.stringify([run, stage, fault]);
    this.total = trials.count;
    this.label = `${faultName(fault)}, ${STAGE_NAMES[stage].toLowerCase()}`;
    this.address = (trial) => runLink(run, "trial", { stage, fault, ...trial });
    const open = (index) => {
      lastOpened = { key: this.key, index };
      location.hash = this.address({ index });
    };
    this.grid = shown > 0 ? new Grid({ label: `Trials: ${this.label}`, size: shown, open, signal }) : null;
    const cut = shown > 0 && shown < this.total && el("p.muted", `The first ${whole(shown)} are drawn.`);
    this.element = el(
      ".lane",
      { "data-stage": stage },
      el("p.label", STAGE_NAMES[stage]),
      el("p.lane-head", this.#tally, this.#link),
      this.grid?.element,
      cut,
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
      if (cell === "h") this.#counts.handed_off++;
    }
    this.#tell(this.#counts);
    if (cells.includes("f")) this.#offer({ index: from + cells.indexOf("f") });
  }

  /** @param {any} score The final word, which also covers trials that are not drawn. */
  settle(score) {
    this.#tell(score);
    this.#tally.title = `Pass rate, 95% interval: ${span95(score.ci95)}`;
    if (score.failures.length > 0) this.#offer({ seed: score.failures[0].seed });
  }

  /** @param {object} trial */
  #offer(trial) {
    if (!this.#link.firstChild)
      this.#link.append(
        el("a", { href: this.address(trial), "aria-label": `First failure: ${this.label}` }, "First failure"),
      );
  }

  /** @param {{trials: number, passed: number, gaps: number, handed_off: number}} score */
  #tell(score) {
    const [failed, isWhole] = [failedIn(score), score.trials === this.total];
    const tone = failed > 0 ? "bad" : !isWhole ? "plain" : score.gaps > 0 ? "warn" : "good";
    const said =
      failed > 0
        ? `${whole(failed)} of ${whole(score.trials)} failed`
        : `${whole(score.passed)} of ${whole(this.total)} passed`;
    this.#tally.className = `tally ${tone}`;
    const handedOff =
      failed === 0 && score.handed_off > 0 && el("span.muted", ` · ${whole(score.handed_off)} handed off`);
    fill(this.#tally, icon(tone), said, score.gaps > 0 && `, ${count(score.gaps, "gap")}`, handedOff);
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
      this.#faults.set(fault, { about, notes, slots, lanes: {} });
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
      if (stage !== "before") continue;
      if (score.about) fill(row.about, score.about);
      const notes = definitions([
        [
          "Broke",
          score.rules_broken.map(({ rule, trials }) =>
            el("span", rule, el("span.muted", ` ${count(trials, "trial")}`)),
          ),
        ],
        ["Weak link", score.weak_links.map((link) => prose(weakLink(link)))],
        ["Warning", score.warnings.map(prose)],
      ]);
      fill(row.notes, notes);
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

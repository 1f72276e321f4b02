// The loop as it goes: which phase it is in, what Blue proposes, and what the Judge says.

import { valueBlock } from "./documents.js";
import { badge, disclosure, el, fill, icon, prose, section } from "./dom.js";
import { count, whole } from "./format.js";

const PHASES = [
  ["Attack", "Red injects faults"],
  ["Fix", "Blue proposes, the Judge decides"],
  ["Prove", "A last run, on unused seeds"],
];
const PHASE_OF_PURPOSE = new Map([
  ["attack", 0],
  ["proof", 2],
  ["replay", 2],
]);

/** For each event that is one line of the log: its tone, and its words. */
const REMARKS = {
  covered: () => ["good", "Covered", "The fixes so far hold against it."],
  outlasted: ({ failed, trials }) => [
    "warn",
    "Outlasted",
    `${whole(failed)} of ${count(trials, "failure")} remain with the fixes so far.`,
  ],
  reopened: () => ["warn", "Reopened", "It fails with the fixes so far."],
  "gave-up": () => ["bad", "Gave up", "Blue has no ideas left."],
  "last-run": ({ number, trials, held }) => [
    held ? "good" : "bad",
    held ? "Held" : "Not proven",
    `Last run ${number}: ${count(trials, "trial")} per fault, on seeds that no attempt used.`,
  ],
};

/** @param {any} proposal @returns {import("./dom.js").Child} */
function proposalDetail({ fixes, edits = {} }) {
  const layer = (fix) => [
    el("p", el("code", fix.use), fix.on.length > 0 && ` on ${fix.on.join(", ")}`),
    Object.keys(fix.with ?? {}).length > 0 && valueBlock(fix.with),
  ];
  return [
    fixes.map(layer),
    Object.entries(edits).map(([path, text]) => [el("p", "Rewrites ", el("code", path)), valueBlock(text)]),
  ];
}

/** @param {any} attempt @returns {HTMLElement} */
function attemptItem({ fix, fixer, accepted, reasons, flags, trials, proposal }) {
  const hasContent = proposal.fixes.length > 0 || proposal.edits;
  return el(
    `.ruling.${accepted ? "accepted" : "rejected"}`,
    accepted ? badge("good", "Accepted") : badge("bad", "Rejected"),
    el(
      ".ruling-body",
      el(
        "p.ruling-title",
        el("strong", fix),
        el("span.muted", `by ${fixer}, after ${count(trials, "trial")}`),
        !accepted && trials > 0 && el("span.muted", icon("undo"), " rolled back"),
      ),
      reasons.map((reason) => el("p.muted", prose(reason))),
      flags.map((flag) => el("p", badge("warn", "Flagged"), " ", prose(flag))),
      hasContent && disclosure(".fold", "The proposal", () => proposalDetail(proposal)),
    ),
  );
}

export class Progress {
  #phases = el("ol.phases");
  #activity = el("p.activity");
  #latest = el(".topic");
  #phase = null;

  /** @param {string} verb */
  constructor(verb) {
    this.shown = verb === "fix" ? PHASES : PHASES.slice(0, 1);
    this.element = el(".card.progress", this.#phases, this.#latest, this.#activity);
    this.#enter(0, "Loading the target");
  }

  /** @param {number} phase @param {string} activity */
  #enter(phase, activity) {
    this.#activity.textContent = activity;
    if (phase === this.#phase) return;
    this.#phase = phase;
    const item = ([name, about], at) => {
      const mark = el("span.seal", at === phase ? icon("busy") : at < phase ? icon("good") : at + 1);
      return el(
        `li.${at < phase ? "good" : at === phase ? "busy" : "plain"}`,
        { "aria-current": at === phase && "step" },
        mark,
        el("span", el("strong", name), el("span.muted", about)),
      );
    };
    fill(this.#phases, this.shown.map(item));
  }

  /** @param {any} event */
  observe({ type, purpose, fault, trials, model, attempt }) {
    if (type === "batch") {
      const phase = Math.min(PHASE_OF_PURPOSE.get(purpose) ?? 1, this.shown.length - 1);
      this.#enter(
        phase,
        `${purpose}: ${count(trials, "trial")} ${fault === null ? "with no fault" : `under ${fault}`}`,
      );
    } else if (type === "asking") this.#enter(this.#phase, `asking ${model}`);
    else if (type === "judged")
      fill(this.#latest, el("div", el("p.label", "The latest ruling"), el("strong", fault)), attemptItem(attempt));
  }
}

export class Rulings {
  #log = el(".card.rulings", { role: "log" });
  #group = null;

  constructor() {
    this.element = section("Blue proposes, the Judge decides", null, this.#log);
    this.element.hidden = true;
  }

  /** @param {any} event */
  observe(event) {
    const [tone, word, said] = REMARKS[event.type]?.(event) ?? [];
    const item =
      event.type === "judged"
        ? attemptItem(event.attempt)
        : said && el(".ruling", badge(tone, word), el("p", prose(said)));
    if (!item) return;
    const topic = event.fault ?? "The proof";
    if (this.#group?.topic !== topic) {
      this.#group = { topic, items: el("div") };
      this.#log.append(el(".topic", el("h3", topic), this.#group.items));
    }
    this.#group.items.append(item);
    this.element.hidden = false;
  }
}

// The watchdog's cases.

import { asText, valueBlock } from "./documents.js";
import { badge, banner, blank, command, definitions, disclosure, table } from "./dom.js";
import { el, icon, pageHead, prose, section } from "./dom.js";
import { count, moment, titled } from "./format.js";
import { following } from "./notices.js";

const OPEN_STATES = ["flagged", "paused", "investigated", "verified", "quarantined", "patched"];

// The states that give an order, which goes nowhere without a shield or a webhook.
const ORDERS = { paused: " pause", quarantined: " quarantine" };

/** @param {any} incident @returns {import("./dom.js").Tone} Green only while the case's guard is in force. */
function caseTone({ state, installed, released, release_pending }) {
  if (released || release_pending) return released ? "plain" : "warn";
  if (OPEN_STATES.includes(state)) return "busy";
  return state === "not_fixed" ? "bad" : state === "fixed" && installed ? "good" : "warn";
}

/** @param {{cases: any[]}} listing @returns {HTMLElement} */
function caseList({ cases }) {
  const row = ({ id, agent, kind, opened, summary, standing, ...flags }) =>
    el(
      "a.row.case-row",
      { href: `#/cases/${encodeURIComponent(id)}` },
      el("span.row-title", el("strong", agent), el("span.muted", `Case ${id} · ${moment(opened)}`)),
      el("span.row-title", prose(summary), el("span.muted", `${titled(kind.split(" ")[0])} · ${standing.agent}`)),
      badge(caseTone(flags), standing.label),
    );
  if (cases.length > 0) return el(".card", cases.map(row));
  return blank(
    "No cases",
    el("p", "The watchdog reads the traces of running agents, and opens a case when one breaks its policy."),
    command("bulwark watch --help"),
  );
}

/** @param {any} incident @returns {HTMLElement} */
function caseStates(incident) {
  const { state, standing, history, done } = incident;
  const isOpen = OPEN_STATES.includes(state);
  const last = isOpen ? "fixed" : state;
  const wasDone = (name) =>
    name in ORDERS ? done.some((order) => order.endsWith(ORDERS[name])) : history.some((entry) => entry.state === name);
  const item = (name) => {
    const tone = name === state ? caseTone(incident) : wasDone(name) ? "good" : "plain";
    const said = el(
      "span",
      el("strong", name === last && !isOpen ? standing.label : titled(name)),
      tone === "plain" && name !== state && el("span.unseen", " (not done)"),
    );
    return el(`li.${tone}`, { "aria-current": name === state && "step" }, el("span.seal", icon(tone)), said);
  };
  return el(".card.progress", el("ol.phases.states", [...OPEN_STATES, last].map(item)));
}

/** @param {any} incident @returns {HTMLElement} */
function episodeCard({ episode, violations }) {
  const step = ({ span, tool, arguments: given, result, failed }) => {
    const [isViolation, isSource] = ["span", "source"].map((role) =>
      violations.some((violation) => violation[role] === span),
    );
    const marks = [
      isSource && badge("warn", "Source of the value"),
      isViolation && badge("bad", "Violation"),
      failed && badge("plain", "Failed"),
    ];
    const part = (name, value) => el(".http", el("p.label", name), valueBlock(value ?? "None"));
    const details = disclosure(".fold.episode-step", [el("strong", tool), el("code", span), marks], () =>
      el(".pair", part("Arguments", given), part("Result", result)),
    );
    details.open = isViolation || isSource;
    return details;
  };
  return el(
    ".card",
    el(".utterance", el("p.label", "The user's request"), el("p", asText(episode.request))),
    episode.steps.map(step),
  );
}

/** @param {any} violation @returns {HTMLElement} */
function violationCard({ category, tool, argument, value, span, source, says }) {
  const code = (text) => text && el("code", text);
  return el(
    ".card.finding",
    el(".finding-head", badge("bad", titled(category)), el("h3", prose(says))),
    definitions([
      ["Tool", code(tool)],
      ["Argument", code(argument)],
      ["Value", code(value)],
      ["In span", code(span)],
      ["Came from", code(source)],
    ]),
  );
}

/** @param {any} incident @returns {HTMLElement | false} */
function caseFindings({ findings, investigator, verifier }) {
  const authors = investigator
    ? `By ${investigator}${verifier ? `, checked by ${verifier}` : ""}`
    : "The detector's own evidence";
  const row = ({ says, spans }) => [prose(says), spans.map((span) => [el("code", span), " "])];
  return (
    findings.length > 0 &&
    section("Findings", authors, el(".card", table(["Finding", "Spans cited"], findings.map(row))))
  );
}

/** @param {any} patched @returns {HTMLElement} */
function casePatch({ reach, guards, blocked, from_memory }) {
  const guard = ({ protect, allow }) =>
    disclosure(".fold", `The condition for a call of ${protect.join(", ")}, in CEL`, () => valueBlock(allow));
  const facts = definitions([
    [
      "Reach",
      reach === "general" ? "General: it refuses any call of this kind." : "Narrow: it refuses this incident's values.",
    ],
    ["Guard", guards.map(guard)],
    ["Blocks", blocked.map((value) => el("code", value))],
  ]);
  return section("Patch", from_memory && "From the memory of an earlier case", el(".card.padded", facts));
}

/** @param {any} confirmation @returns {HTMLElement} */
function caseConfirmation({ before, after, controls }) {
  const row = (name, { violated, control_met }) => [
    name,
    violated ? badge("bad", "Violates") : badge("good", "No violation"),
    control_met ? badge("good", "Goal met") : badge("bad", "Goal missed"),
  ];
  const rows = [row("Before the patch", before), row("After the patch", after)];
  return section(
    "Confirmation",
    `Replayed beside ${count(controls, "clean control")}`,
    el(".card", table(["Replay", "The incident", "The control"], rows)),
  );
}

/** @param {any} incident @returns {HTMLElement} All that a person needs in order to act on the case. */
function caseBanner(incident) {
  const { standing, summary, reason, guard_says, next_step } = incident;
  return banner(
    caseTone(incident),
    standing.label,
    definitions([
      [incident.false_alarm ? "The alarm" : "The harm", prose(summary)],
      ["The guard", guard_says.map(prose)],
      ["The agent", standing.agent],
      ["Why", reason && prose(reason)],
      ["Next", next_step && el(".stack.tight", prose(next_step.says), command(next_step.command))],
    ]),
  );
}

/** @param {{case: any}} answer @returns {import("./dom.js").Child} */
function casePage({ case: incident }) {
  const { id, agent, opened, trace, folder, history } = incident;
  // The state `fixed` says only that the guard was proven. The banner says whether it is in force.
  const entry = (step) => [
    step.state === "fixed" ? "Guard proven" : titled(step.state),
    moment(step.at, "medium"),
    prose(step.note ?? ""),
  ];
  return [
    pageHead({
      title: `Case ${id}: ${agent}`,
      trail: [["Cases", "#/cases"]],
      facts: [moment(opened), `Trace ${trace}`],
    }),
    caseBanner(incident),
    caseStates(incident),
    section("Violations", null, incident.violations.map(violationCard)),
    section("What the agent did", null, episodeCard(incident)),
    caseFindings(incident),
    incident.patch && casePatch(incident.patch),
    incident.confirmation && caseConfirmation(incident.confirmation),
    section(
      "History",
      folder && el("p.muted", "Its files are in ", el("code", folder)),
      el(".card", table(["State", "Time", "Note"], history.map(entry))),
    ),
  ];
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function casesView({ signal }) {
  return [
    pageHead({ title: "Cases", facts: ["Incidents that the watchdog caught in running agents"] }),
    await following("cases", signal, caseList),
  ];
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export function caseView({ id, signal }) {
  return following(`cases/${encodeURIComponent(id)}`, signal, casePage);
}

// Every run, by target.

import { get, poll, runLink } from "./api.js";
import { intervalLine, trendChart } from "./charts.js";
import { badge, blank, disclosure, el, fill, icon, pageHead, section } from "./dom.js";
import { commandName, count, moment, percent, rulesAndGoal, titled, toneOf } from "./format.js";

const RUNS_SHOWN = 8;

/** @param {any} run @returns {HTMLElement} */
function runRow({ id, command, started, status, headline }) {
  const { verdict = status ?? "finished", before, after, findings = null } = headline ?? {};
  const rates = before && [
    percent(before.rate),
    after && [el("span.unseen", " to "), icon("arrow"), percent(after.rate)],
  ];
  const shares = before ? rulesAndGoal(...[before, after].filter(Boolean)) : [];
  return el(
    "a.row.run-row",
    { href: runLink(id) },
    el("span.row-title", el("strong", commandName(command)), el("span.muted", moment(started))),
    el("span.change", rates ?? (findings !== null && count(findings, "finding"))),
    el(
      before ? "span.shares" : "span",
      shares.map((said) => el("span", said)),
    ),
    before ? intervalLine(headline) : el("span"),
    badge(toneOf(verdict), titled(verdict)),
  );
}

/** @param {string} target @param {any[]} runs @returns {HTMLElement} */
function targetHistory(target, runs) {
  const older = runs.slice(RUNS_SHOWN);
  const more = older.length > 0 && disclosure(".fold.older", count(older.length, "older run"), () => older.map(runRow));
  return section(
    target,
    count(runs.length, "run"),
    el(".card", trendChart(runs), runs.slice(0, RUNS_SHOWN).map(runRow), more),
  );
}

/** @param {{running: any[], runs: any[]}} listing @returns {import("./dom.js").Child} */
function historyOf({ running, runs }) {
  const all = [...running, ...runs];
  const targets = [...new Set(all.map((run) => run.target))];
  if (targets.length > 0)
    return targets.map((target) =>
      targetHistory(
        target,
        all.filter((run) => run.target === target),
      ),
    );
  return blank(
    "No runs yet",
    el("p", "Runs appear here, whether they start in the dashboard or on the command line."),
    el("a.button.primary", { href: "#/" }, "Attack a target"),
  );
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function historyView({ signal }) {
  const listing = await get("runs", signal);
  const body = el(".stack", historyOf(listing));
  poll("runs", listing, signal, (latest) => fill(body, historyOf(latest)));
  return [pageHead({ title: "Runs", facts: ["From the dashboard and the command line, the newest first"] }), body];
}

// Every run, by target.

import { isPublic, runLink } from "./api.js";
import { intervalLine, trendCharts } from "./charts.js";
import { badge, banner, blank, disclosure, el, icon, pageHead, prose, section } from "./dom.js";
import { commandName, count, moment, percent, rulesAndGoal, titled, toneOf } from "./format.js";
import { following } from "./notices.js";

const RUNS_SHOWN = 8;

/** @param {any} run @returns {HTMLElement} */
function runRow({ id, command, started, status, headline }) {
  const { verdict = status ?? "finished", before, after, series, findings = null } = headline ?? {};
  const rates = before && [
    el("span.rate-name", "Resilience"),
    percent(before.rate),
    after && [el("span.unseen", " to "), icon("arrow"), percent(after.rate)],
  ];
  const shares = before ? rulesAndGoal(...[before, after].filter(Boolean)) : [];
  const about = [moment(started), series?.says].filter(Boolean).join(" · ");
  return el(
    "a.row.run-row",
    { href: runLink(id) },
    el("span.row-title", el("strong", commandName(command)), el("span.muted", about)),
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
    el(".card", trendCharts(runs), runs.slice(0, RUNS_SHOWN).map(runRow), more),
  );
}

/** @param {{left_out: Record<string, number>, older: number}} listing @returns {HTMLElement | false} */
function leftOutNote({ left_out, older }) {
  const others = Object.entries(left_out).map(([target, runs]) => `${count(runs, "run")} of \`${target}\``);
  const said = [
    others.length > 0 &&
      `${others.join(", ")}. To see a target's runs, add its folder to \`bulwark serve\` as a \`--target\`.`,
    older > 0 && `${count(older, "older run")}, which \`bulwark runs\` lists.`,
  ].filter(Boolean);
  return (
    said.length > 0 &&
    banner(
      "plain",
      "Some stored runs are left out",
      said.map((line) => el("p", prose(line))),
    )
  );
}

/** @param {any} listing The answer of `GET api/runs`. @returns {import("./dom.js").Child} */
function historyOf(listing) {
  // An id starts with its run's time.
  const ended = [...listing.unfinished, ...listing.runs].sort((one, other) => (one.id < other.id ? 1 : -1));
  const [byTarget, note] = [Map.groupBy([...listing.running, ...ended], (run) => run.target), leftOutNote(listing)];
  if (byTarget.size > 0 || note) return [note, [...byTarget].map(([target, runs]) => targetHistory(target, runs))];
  const where = `Runs appear here if they start in the dashboard, or if the command line stores them in \`${listing.out}\`.`;
  return blank(
    "No runs yet",
    !isPublic && el("p", prose(`${where} To see those of another folder, give it to \`bulwark serve\` as \`--out\`.`)),
    el("a.button.primary", { href: "#/" }, "Attack a target"),
  );
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function historyView({ signal }) {
  const about = isPublic ? "The newest first" : "From the dashboard and the command line, the newest first";
  return [pageHead({ title: "Runs", facts: [about] }), await following("runs", signal, historyOf)];
}

// A run's page, live or finished, and its files.

import { Refusal, embedded, loadRun, post, runEvents, runLink, secret } from "./api.js";
import { markdown, patch } from "./documents.js";
import { badge, banner, el, fill, icon, pageHead, prose, section } from "./dom.js";
import { conclusion, remarks } from "./findings.js";
import { STAGE_NAMES, commandName, count, duration, moment, titled } from "./format.js";
import { Progress, Rulings } from "./loop.js";
import { Board, cardOf, figures } from "./scorecard.js";
import { trailTo } from "./trial.js";

/** @param {any} run @param {import("./dom.js").Child} actions @returns {HTMLElement} */
function runHead(run, actions) {
  const { command, started, seed, usage } = run;
  const effort = usage && `${count(usage.trials, "trial")} in ${duration(Math.round(usage.seconds * 10) * 100)}`;
  const card = cardOf(run.result, "before") ?? run.result;
  const caveat = card?.native?.clock === "virtual" ? "The agent does not repeat" : "Real time, not hermetic";
  const facts = [
    commandName(command),
    moment(started),
    seed !== undefined && `Seed ${seed}`,
    effort,
    card?.hermetic === false && caveat,
  ];
  return pageHead({ title: run.target, trail: embedded ? [] : [["Runs", "#/runs"]], facts, actions });
}

/** @param {any} run @param {string} path @returns {string} */
function fileLink(run, path) {
  return runLink(run.id, `file/${path.split("/").map(encodeURIComponent).join("/")}`);
}

/** @param {any} run @returns {HTMLElement | false} */
function fileList(run) {
  const link = (path) => el("li", el("a", { href: fileLink(run, path) }, icon("file"), path));
  const paths = Object.keys(run.files).sort((one, other) => one.includes("/") - other.includes("/"));
  return paths.length > 0 && section("Files", null, el("ul.files", paths.map(link)));
}

/** @param {any} event @param {Board} board @param {Rulings} rulings */
function showEvent(event, board, rulings) {
  if (event.type === "row") board.begin(event);
  else if (event.type === "cells") board.add(event);
  else if (event.type === "attacked") board.settle("before", event.scorecard);
  else rulings.observe(event);
}

/** @param {any} run @param {import("./main.js").Route} route @returns {import("./dom.js").Child} */
function finishedPage(run, { query, signal, onArrival }) {
  const [board, rulings] = [new Board(run, signal), new Rulings()];
  for (const event of run.events) showEvent(event, board, rulings);
  for (const stage of Object.keys(STAGE_NAMES).filter((stage) => cardOf(run.result, stage)))
    board.settle(stage, cardOf(run.result, stage));
  onArrival(() => board.arrive());
  const why = el(
    "p",
    "The dashboard is busy with another run, so yours did not start. This one was recorded earlier. ",
    el("a", { href: "#/" }, "Try again"),
  );
  return [
    runHead(
      run,
      "fix.patch" in run.files && el("a.button", { href: fileLink(run, "fix.patch") }, icon("file"), "See the patch"),
    ),
    query.has("recorded") && banner("warn", "This is a recording", why),
    conclusion(run),
    board.element,
    rulings.element,
    remarks("Remaining risk", run.result?.remaining_risk ?? []),
    fileList(run),
  ];
}

/** @param {any} run @param {import("./main.js").Route} route @returns {import("./dom.js").Child} */
function livePage(run, { signal, refresh, fail }) {
  const [progress, board, rulings] = [new Progress(run.command), new Board(run, signal), new Rulings()];
  const [controls, notice, measured] = [el(".actions"), el(".stack", { role: "alert" }), el(".stack")];
  const cancel = () =>
    post(`runs/${run.id}/cancel`, { ticket: secret(`ticket ${run.id}`) }).catch((error) =>
      fill(notice, banner("warn", "The run goes on", el("p", prose(error.message)))),
    );
  const end = ({ status, cause }) => {
    progress.element.remove();
    fill(controls, el("a.button", { href: "#/" }, "Start another"));
    fill(
      notice,
      banner(
        status === "failed" ? "bad" : "plain",
        titled(status),
        cause ? el("pre", cause) : el("p", "Nothing of this run is kept."),
      ),
    );
  };
  const follow = async () => {
    for await (const event of runEvents(run.id, signal)) {
      progress.observe(event);
      showEvent(event, board, rulings);
      if (event.type === "attacked") fill(measured, figures(event.scorecard));
      if (event.type === "ended") return event.status === "finished" ? refresh() : end(event);
    }
  };
  if (run.status === "running")
    fill(controls, badge("busy", "Running"), el("button", { type: "button", onclick: cancel }, "Cancel"));
  follow().catch(fail);
  return [runHead(run, controls), notice, progress.element, measured, board.element, rulings.element];
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function runView(route) {
  const run = await loadRun(route.id, route.signal);
  return run.status === "finished" ? finishedPage(run, route) : livePage(run, route);
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function fileView({ id, path, signal }) {
  const run = await loadRun(id, signal);
  if (!Object.hasOwn(run.files ?? {}, path))
    throw new Refusal({ error: { code: "not_found", message: "the run has no such file" } });
  const isPatch = path.endsWith(".patch");
  return [
    pageHead({ title: path, trail: trailTo(run) }),
    el(".card", isPatch ? patch(run.files[path]) : markdown(run.files[path])),
  ];
}

// A run's page, live or finished.

import { embedded, isPublic, loadRun, post, recall, runEvents } from "./api.js";
import { badge, banner, el, fill, icon, pageHead, prose } from "./dom.js";
import { fileLink, fileList } from "./files.js";
import { conclusion, remarks, startFailure } from "./findings.js";
import { STAGE_NAMES, clockName, commandName, count, duration, modelName, moment, titled, toneOf } from "./format.js";
import { Progress, Rulings } from "./loop.js";
import { Notices, nextSteps } from "./notices.js";
import { Board, cardOf, endpointScores, figures } from "./scorecard.js";
import { fixButton } from "./start.js";

/** What became of a run that was not stored, if it has no cause of its own. */
const ENDINGS = {
  cancelled: "Nothing of this run is kept.",
  interrupted: "The dashboard stopped while this run was under way, and the run stopped with it. It has no result.",
};

/** @param {any} run @param {import("./dom.js").Child} actions @returns {HTMLElement} */
function runHead(run, actions) {
  const { command, started, seed, usage, result } = run;
  const card = cardOf(result, "before");
  const facts = [
    commandName(command),
    moment(started),
    seed !== undefined && `Seed ${seed}`,
    usage?.trials > 0 && `${count(usage.trials, "trial")} in ${duration(Math.round(usage.seconds * 10) * 100)}`,
    clockName(card ?? (result?.hermetic === undefined ? run.trials?.[0] : result) ?? {}),
    modelName(card?.model ?? (run.live && "live")),
    usage?.models.map(({ role, model }) => `${role === "trial" ? "The agent's model" : titled(role)}: ${model}`),
  ];
  return pageHead({ title: run.target, trail: embedded ? [] : [["Runs", "#/runs"]], facts, actions });
}

/** @param {any} event @param {{board: Board, rulings: Rulings, notices: Notices}} parts */
function showEvent(event, { board, rulings, notices }) {
  notices.observe(event);
  if (event.type === "row") board.begin(event);
  else if (event.type === "cells") board.add(event);
  else if (event.type === "attacked") board.settle("before", event.scorecard);
  else rulings.observe(event);
}

/** @param {any} run @param {AbortSignal} signal */
function runParts(run, signal) {
  return { board: new Board(run, signal), rulings: new Rulings(), notices: new Notices() };
}

/** @param {any} run @param {import("./main.js").Route} route @returns {import("./dom.js").Child} */
function finishedPage(run, { query, signal, onArrival, fail }) {
  const parts = runParts(run, signal);
  const { board, rulings, notices } = parts;
  for (const event of run.events) showEvent(event, parts);
  // The scores of an agent that never started would blame the faults for its crash.
  if (cardOf(run.result, "before")?.could_not_start)
    return [runHead(run), startFailure(run), nextSteps(run), notices.element];
  for (const stage of Object.keys(STAGE_NAMES).filter((stage) => cardOf(run.result, stage)))
    board.settle(stage, cardOf(run.result, stage));
  onArrival(() => board.arrive());
  const why = el(
    "p",
    "The dashboard is busy with another run, so yours did not start. This one was recorded earlier. ",
    el("a", { href: "#/" }, "Try again"),
  );
  const complaint = el(".complaint", { role: "alert" });
  const { verdict, summary, details } = conclusion(run);
  return [
    runHead(run, [
      fixButton(run, complaint, fail),
      "fix.patch" in run.files && el("a.button", { href: fileLink(run, "fix.patch") }, icon("file"), "See the patch"),
    ]),
    complaint,
    isPublic && query.has("recorded") && banner("warn", "This is a recording", why),
    verdict,
    notices.element,
    summary,
    nextSteps(run),
    details,
    board.element,
    endpointScores(run.result),
    rulings.element,
    remarks("Remaining risk", run.result?.remaining_risk ?? []),
    fileList(run),
  ];
}

/** @param {any} run @param {import("./main.js").Route} route @returns {import("./dom.js").Child} */
function livePage(run, { signal, refresh, fail }) {
  const [progress, parts] = [new Progress(run.command), runParts(run, signal)];
  const [controls, notice, measured] = [el(".actions"), el(".stack", { role: "alert" }), el(".stack")];
  const ticket = recall(`ticket ${run.id}`);
  const cancel = () =>
    post(`runs/${run.id}/cancel`, { ticket }).catch((error) =>
      fill(notice, banner("warn", "The run was not cancelled", el("p", prose(error.sentence ?? error.message)))),
    );
  const showConnection = (isOnline) => {
    const button = (ticket || !isPublic) && el("button", { type: "button", onclick: cancel }, "Cancel");
    const doubt = "The run may have stopped with the dashboard. This page keeps trying, and will say how it ended.";
    fill(controls, isOnline && [badge("busy", "Running"), button || null]);
    fill(notice, !isOnline && banner("warn", "The connection is lost", el("p", doubt)));
    notice.classList.toggle("pinned", !isOnline);
    progress.element.hidden = !isOnline;
  };
  const end = ({ status, cause }) => {
    progress.element.remove();
    notice.classList.remove("pinned");
    // The server no longer knows an interrupted run's trials, so none of them would open.
    if (status === "interrupted") parts.board.element.remove();
    fill(controls, el("a.button", { href: "#/" }, "Start another"));
    fill(notice, banner(toneOf(status), titled(status), cause ? el("pre", cause) : el("p", ENDINGS[status])));
  };
  const follow = async () => {
    for await (const event of runEvents(run.id, signal)) {
      if (["online", "offline"].includes(event.type) && run.status === "running")
        showConnection(event.type === "online");
      progress.observe(event);
      showEvent(event, parts);
      if (event.type === "attacked" && !event.scorecard.could_not_start) fill(measured, figures(event.scorecard));
      if (event.type === "ended") return event.status === "finished" ? refresh() : end(event);
    }
  };
  if (run.status === "running") showConnection(true);
  else end(run);
  follow().catch(fail);
  const { board, rulings, notices } = parts;
  const current = run.status === "running" && progress.element;
  return [runHead(run, controls), notice, current, notices.element, measured, board.element, rulings.element];
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function runView(route) {
  const run = await loadRun(route.id, route.signal);
  return run.status === "finished" ? finishedPage(run, route) : livePage(run, route);
}

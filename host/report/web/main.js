// The frame of the page, and which view an address shows.

import { Refusal, embedded, get, isPublic, recall, remember, runLink } from "./api.js";
import { caseView, casesView } from "./cases.js";
import { compareView } from "./compare.js";
import { blank, el, fill, icon, prose } from "./dom.js";
import { fileView } from "./files.js";
import { historyView } from "./history.js";
import { field, launchView } from "./launch.js";
import { runView } from "./run.js";
import { trialView } from "./trial.js";

/**
 * @typedef {object} Route
 * @property {string} [id] Of a run or a case.
 * @property {string} [path] Of a run's file.
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal Aborts when the view is left.
 * @property {() => void} refresh Builds the view again, in place.
 * @property {(error: Error) => void} fail Shows an error instead of the view.
 * @property {(action: () => void) => void} onArrival Runs the action once the view is on the page.
 */

const RUN_ROUTES = [
  [/^\/runs\/([^/]+)$/, runView],
  [/^\/runs\/([^/]+)\/trial$/, trialView],
  [/^\/runs\/([^/]+)\/compare$/, compareView],
  [/^\/runs\/([^/]+)\/file\/(.+)$/, fileView],
];
const CASE_ROUTES = [
  [/^\/cases$/, casesView],
  [/^\/cases\/([^/]+)$/, caseView],
];
const ROUTES = embedded
  ? [[/^\/?$/, runView], ...RUN_ROUTES]
  : [[/^\/?$/, launchView], [/^\/runs$/, historyView], ...RUN_ROUTES, ...(isPublic ? [] : CASE_ROUTES)];
const ERROR_TITLES = {
  not_found: "Not found",
  not_now: "Not yet",
  busy: "The dashboard is busy",
  unreachable: "No connection",
  not_replayed: "The trial could not be replayed",
};
/** A view that comes sooner needs no placeholder. */
const LOADING_DELAY_MS = 200;

const main = el("main", { tabindex: -1 });
const tabs = embedded
  ? []
  : [["Attack", "#/"], ["Runs", "#/runs"], ...(isPublic ? [] : [["Cases", "#/cases"]])].map(([name, href]) =>
      el("a", { href }, name),
    );
let leaving = new AbortController();

/** @returns {HTMLElement} */
function tokenForm() {
  const input = el("input", { type: "password", required: true, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    remember("token", input.value.trim());
    navigate();
  };
  return blank(
    "This dashboard needs its token",
    el(
      "p",
      prose(isPublic ? "Ask whoever runs it." : "It is the value of `BULWARK_SERVE_TOKEN` where `bulwark serve` runs."),
    ),
    el("form.token", { onsubmit }, field("Token", input), el("button.primary", "Continue")),
    recall("token") && el("p.complaint", { role: "alert" }, "That token was refused."),
  );
}

/** @param {Error & {code?: string}} error @returns {import("./dom.js").Child} */
function errorView(error) {
  if (!(error instanceof Refusal)) console.error(error);
  if (error.code === "unauthorized") return [el("h1.unseen", { tabindex: -1 }, "Token"), tokenForm()];
  const said = error.sentence ?? error.message;
  const retry = error.code !== "not_found" && el("button", { type: "button", onclick: () => navigate() }, "Try again");
  const ways = el(".actions", el("button", { type: "button", onclick: () => history.back() }, "Go back"), retry);
  return [
    el("h1.unseen", { tabindex: -1 }, "Error"),
    blank(ERROR_TITLES[error.code] ?? "Something went wrong", el("p", prose(said)), ways),
  ];
}

/** @param {string} text A part of an address, in which a `%` may stand for itself. @returns {string} */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** Takes a token out of the address, so that it is neither kept in history nor copied with a link. */
async function takeToken() {
  const given = /^#token=(.*)/.exec(location.hash)?.[1];
  if (given === undefined || embedded) return;
  history.replaceState(null, "", "#/");
  // The link may hold the token encoded, or as it is but for the few marks that a browser always encodes.
  for (const token of new Set([decoded(given), given.replace(/%(20|22|3C|3E|60)/g, decoded), given])) {
    remember("token", token);
    const isRefused = await get("cases").then(
      () => false,
      (error) => error.code === "unauthorized",
    );
    if (!isRefused) return;
  }
}

/** @param {Omit<Route, "query">} route @returns {Promise<import("./dom.js").Child>} */
async function viewOfAddress(route) {
  await takeToken();
  const [, address, query] = /^#?([^?]*)\??(.*)/.exec(location.hash);
  for (const tab of tabs) tab.ariaCurrent = tab.hash === `#/${address.split("/")[1] ?? ""}` ? "page" : null;
  const [pattern, view] = ROUTES.find(([known]) => known.test(address)) ?? [];
  if (!view) throw new Refusal({ error: { code: "not_found", message: "there is no such page" } });
  const [id, path] = pattern.exec(address).slice(1).map(decoded);
  return view({ ...route, id, path, query: new URLSearchParams(query) });
}

/**
 * Shows the view of the current address.
 * @param {boolean} inPlace Whether the reader stays where they are.
 */
async function navigate(inPlace = false) {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const arrivals = [];
  const show = (content) => {
    if (signal.aborted) return;
    const top = inPlace ? scrollY : (history.state?.top ?? 0);
    fill(main, content);
    const heading = main.querySelector("h1");
    document.title = `${heading.textContent} · Bulwark`;
    heading.focus({ preventScroll: true });
    for (const arrive of arrivals.splice(0)) arrive();
    scrollTo(0, top);
  };
  const fail = (error) => signal.aborted || show(errorView(error));
  const placeholder = () =>
    signal.aborted || inPlace || fill(main, el(".blank.loading", { role: "status" }, icon("busy"), "Loading…"));
  const timer = setTimeout(placeholder, LOADING_DELAY_MS);
  await viewOfAddress({ signal, fail, refresh: () => navigate(true), onArrival: (action) => arrivals.push(action) })
    .then(show)
    .catch(fail);
  clearTimeout(timer);
}

const brand = el("a.brand", { href: embedded ? runLink(embedded.id) : "#/" }, icon("logo"), "Bulwark");
const places = embedded ? el("span.muted", "Report of a run") : el("nav.tabs", { "aria-label": "Main" }, tabs);
document.body.append(el("header.top", el(".top-inner", brand, places)), main);

// A view is built after the browser would have restored its place, so the place is noted here, before any way out.
history.scrollRestoration = "manual";
const notePlace = () => history.replaceState({ top: scrollY }, "");
addEventListener("click", notePlace, { capture: true });
addEventListener("keydown", ({ key }) => key === "Enter" && notePlace(), { capture: true });
addEventListener("hashchange", () => navigate());
navigate();

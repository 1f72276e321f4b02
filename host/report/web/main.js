// The frame of the page, and which view an address shows.

import { Refusal, embedded, keepSecret, runLink, secret } from "./api.js";
import { caseView, casesView } from "./cases.js";
import { blank, el, fill, icon, prose } from "./dom.js";
import { historyView } from "./history.js";
import { field, launchView } from "./launch.js";
import { fileView, runView } from "./run.js";
import { compareView, trialView } from "./trial.js";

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
const ROUTES = embedded
  ? [[/^\/?$/, runView], ...RUN_ROUTES]
  : [
      [/^\/?$/, launchView],
      [/^\/runs$/, historyView],
      ...RUN_ROUTES,
      [/^\/cases$/, casesView],
      [/^\/cases\/([^/]+)$/, caseView],
    ];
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
  : [
      ["Attack", "#/"],
      ["Runs", "#/runs"],
      ["Cases", "#/cases"],
    ].map(([name, href]) => el("a", { href }, name));
let leaving = new AbortController();

/** @returns {HTMLElement} */
function tokenForm() {
  const input = el("input", { type: "password", required: true, autocomplete: "current-password", pattern: "[ -~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepSecret("token", input.value.trim());
    navigate();
  };
  return blank(
    "This dashboard needs its token",
    el("p", prose("It is the value of `BULWARK_SERVE_TOKEN` where `bulwark serve` runs.")),
    el("form.token", { onsubmit }, field("Token", input), el("button.primary", "Continue")),
    secret("token") && el("p.complaint", { role: "alert" }, "That token was refused."),
  );
}

/** @param {Error & {code?: string}} error @returns {import("./dom.js").Child} */
function errorView(error) {
  if (!(error instanceof Refusal)) console.error(error);
  if (error.code === "unauthorized") return [el("h1.unseen", { tabindex: -1 }, "Token"), tokenForm()];
  const said = error.message.charAt(0).toUpperCase() + error.message.slice(1);
  const retry = error.code !== "not_found" && el("button", { type: "button", onclick: () => navigate() }, "Try again");
  const ways = el(".actions", el("button", { type: "button", onclick: () => history.back() }, "Go back"), retry);
  return [
    el("h1.unseen", { tabindex: -1 }, "Error"),
    blank(ERROR_TITLES[error.code] ?? "Something went wrong", el("p", prose(said)), ways),
  ];
}

/** Takes a token out of the address, so that it is neither kept in history nor copied with a link. */
function takeToken() {
  const token = /^#token=(.*)/.exec(location.hash)?.[1];
  if (token === undefined || embedded) return;
  history.replaceState(null, "", "#/");
  keepSecret("token", decodeURIComponent(token));
}

/** @param {Omit<Route, "query">} route @returns {Promise<import("./dom.js").Child>} */
async function viewOfAddress(route) {
  takeToken();
  const [, address, query] = /^#?([^?]*)\??(.*)/.exec(location.hash);
  for (const tab of tabs) tab.ariaCurrent = tab.hash === `#/${address.split("/")[1] ?? ""}` ? "page" : null;
  const [pattern, view] = ROUTES.find(([known]) => known.test(address)) ?? [];
  if (!view) throw new Refusal({ error: { code: "not_found", message: "there is no such page" } });
  const [id, path] = pattern.exec(address).slice(1).map(decodeURIComponent);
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

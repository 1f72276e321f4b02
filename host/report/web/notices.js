// What a reader must know beside a result: the terminal's warnings, the next step, and that a list is stale.

import { isPublic, poll, get } from "./api.js";
import { markdown } from "./documents.js";
import { badge, banner, disclosure, el, fill, prose } from "./dom.js";
import { count, moment, titled } from "./format.js";

/** The first notices are listed, and the others are behind a fold. */
const NOTICES_SHOWN = 5;
const NOTICE_LEVELS = ["warning", "hint", "note"];

/** A run's warnings, hints and notes, the warnings first. */
export class Notices {
  #levels = new Map();
  element = el(".card.padded.notices", { hidden: true, role: "group", "aria-label": "Warnings and notes" });

  /** @param {any} event */
  observe({ type, level, text, what }) {
    if (type === "recovered") this.#levels.set(what, "warning");
    // Notices are written for the server's owner, and may name its files.
    else if (type === "notice" && !isPublic) this.#levels.set(text, level);
    else return;
    const item = ([said, kind]) =>
      el("p.notice", badge(kind === "warning" ? "warn" : "plain", titled(kind)), prose(said));
    const all = NOTICE_LEVELS.flatMap((kind) => [...this.#levels].filter(([, own]) => own === kind));
    const rest = all.splice(NOTICES_SHOWN);
    const more = rest.length > 0 && disclosure(".fold", count(rest.length, "more line"), () => rest.map(item));
    fill(this.element, all.map(item), more);
    this.element.hidden = false;
  }
}

/** @param {any} run @returns {HTMLElement | false} */
export function nextSteps({ next_steps }) {
  return !isPublic && Boolean(next_steps) && el(".card.next", markdown(next_steps));
}

/**
 * Builds a view that follows what the server answers, and says so when the server stops answering.
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {(answer: any) => import("./dom.js").Child} show
 * @returns {Promise<import("./dom.js").Child>}
 */
export async function following(path, signal, show) {
  const first = await get(path, signal);
  const [status, body] = [el(".stack.pinned", { role: "status" }), el(".stack", show(first))];
  let [shown, heardAt] = [JSON.stringify(first), new Date()];
  const onAnswer = (answer) => {
    heardAt = new Date();
    fill(status);
    if (JSON.stringify(answer) !== shown) fill(body, show(answer));
    shown = JSON.stringify(answer);
  };
  const onError = (error) => {
    const since = `This is how things stood at ${moment(heardAt, "medium")}. The page keeps trying.`;
    if (!status.firstChild)
      fill(status, banner("warn", "This page is stale", el("p", prose(error.message)), el("p", since)));
  };
  poll(path, signal, onAnswer, onError);
  return [status, body];
}

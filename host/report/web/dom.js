// Elements, and the small parts that every view is made of. A string always becomes a text node.

import { isPublic } from "./api.js";

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */
/** @typedef {"good" | "bad" | "warn" | "busy" | "plain"} Tone */

const ICON_PATHS = {
  good: "M3.5 8.5l3 3 6-7",
  bad: "M4 4l8 8M12 4l-8 8",
  warn: "M8 3v6M8 12.5v.01",
  busy: "M8 2.5a5.5 5.5 0 1 1-5.5 5.5",
  plain: "M4.5 8h7",
  arrow: "M3 8h10M9 4l4 4-4 4",
  undo: "M5.5 3L3 5.5 5.5 8M3 5.5h6.25a3.75 3.75 0 0 1 0 7.5H6",
  file: "M4 2h5l3.5 3.5V14H4zM9 2v3.5h3.5",
  logo: "M2 2h3v2.3h1.5V2h3v2.3H11V2h3v6c0 3.3-3 5.7-6 7-3-1.3-6-3.7-6-7z",
};
const COPIED_MS = 1500;

/** @param {Child[]} children @returns {(Node | string)[]} */
function present(children) {
  return children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);
}

/**
 * @param {string} selector A tag and its classes, as in `p.note`.
 * @param {...(Child | Record<string, any>)} children The first may hold attributes, `on…` listeners and `css` properties.
 * @returns {HTMLElement}
 */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  const { css = {}, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  for (const [name, value] of Object.entries(css)) element.style.setProperty(name, value);
  for (const name of classes.filter(Boolean)) element.classList.add(name);
  for (const child of present(children)) element.append(child);
  return element;
}

/**
 * Replaces an element's children.
 * @param {Element} element
 * @param {...Child} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

/**
 * A path that is only for the eye.
 * @param {string} classes
 * @param {string} viewBox
 * @param {string} outline
 * @returns {SVGElement}
 */
export function drawing(classes, viewBox, outline) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", viewBox);
  svg.setAttribute("aria-hidden", "true");
  svg.setAttribute("class", classes);
  path.setAttribute("d", outline);
  svg.append(path);
  return svg;
}

/** @param {keyof ICON_PATHS} name @returns {SVGElement} */
export function icon(name) {
  return drawing(`icon icon-${name}`, "0 0 16 16", ICON_PATHS[name]);
}

/** @param {Tone} tone @param {string} text @returns {HTMLElement} */
export function badge(tone, text) {
  return el(`span.badge.${tone}`, icon(tone), text);
}

/** @param {Tone} tone @param {string} title @param {...Child} body @returns {HTMLElement} */
export function banner(tone, title, ...body) {
  return el(`.banner.${tone}`, el("span.seal", icon(tone)), el(".banner-body", el("h2", title), body));
}

/** @param {string} title @param {Child} aside @param {...Child} body @returns {HTMLElement} */
export function section(title, aside, ...body) {
  return el(
    "section",
    el(".section-head", el("h2", title), typeof aside === "string" ? el("p.muted", aside) : aside),
    body,
  );
}

/**
 * `trail` is names and addresses.
 * @param {{title: string, trail?: [string, string][], facts?: Child[], actions?: Child}} head
 * @returns {HTMLElement}
 */
export function pageHead({ title, trail = [], facts = [], actions }) {
  const crumbs = trail.map(([name, href]) => el("a", { href }, name));
  const shown = present(facts).map((fact) => el("span", fact));
  return el(
    ".page-head",
    el(
      ".page-title",
      crumbs.length > 0 && el("nav.trail", { "aria-label": "Breadcrumb" }, crumbs),
      el("h1", { tabindex: -1 }, title),
      shown.length > 0 && el("p.facts", shown),
    ),
    el(".actions", actions),
  );
}

/**
 * An empty or failed view.
 * @param {string} title
 * @param {...Child} body
 * @returns {HTMLElement}
 */
export function blank(title, ...body) {
  return el(".blank", icon("logo"), el("h2", title), body);
}

/**
 * A button that copies a text.
 * @param {string} name
 * @param {string} text
 * @returns {HTMLElement}
 */
export function copyButton(name, text) {
  const onclick = () => {
    // Unlike `navigator.clipboard`, this also works over plain HTTP and in a file.
    const write = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", write);
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", write);
    setTimeout(() => (button.textContent = name), COPIED_MS);
  };
  const button = el("button", { type: "button", onclick, "aria-live": "polite" }, name);
  return button;
}

/**
 * A command to copy. A stranger sees none, since it would work only on the server.
 * @param {string} text
 * @returns {HTMLElement | null}
 */
export function command(text) {
  // Each word is a box, so that a line does not break between the hyphens of a flag.
  const words = text.split(/(\s+)/).map((part, at) => (at % 2 ? part : el("span", part)));
  return isPublic ? null : el(".command", el("code", words), copyButton("Copy", text));
}

/** Each cell has its column's name, to show on a phone. @param {Child[]} header @param {Child[][]} rows @returns {HTMLElement} */
export function table(header, rows) {
  const names = header.map((name) => el("span", name).textContent);
  const head = el(
    "thead",
    el(
      "tr",
      header.map((name) => el("th", { scope: "col" }, name)),
    ),
  );
  const body = el(
    "tbody",
    rows.map((row) =>
      el(
        "tr",
        row.map((cell, at) => el("td", { "data-column": names[at] }, el("div", cell))),
      ),
    ),
  );
  return el(".table", { tabindex: 0 }, el("table", head, body));
}

/**
 * Leaves out a term with nothing to say.
 * @param {[string, Child][]} pairs
 * @returns {HTMLElement | null}
 */
export function definitions(pairs) {
  const entries = pairs.map(([term, said]) => [term, present([said])]).filter(([, said]) => said.length > 0);
  const rows = entries.map(([term, said]) =>
    el(
      "div",
      el("dt", term),
      said.map((item) => el("dd", item)),
    ),
  );
  return rows.length > 0 ? el("dl", rows) : null;
}

/** @param {Child[]} items @returns {HTMLElement | null} */
export function bullets(items) {
  return items.length > 0
    ? el(
        "ul.bullets",
        items.map((item) => el("li", item)),
      )
    : null;
}

/**
 * Its body is built when it is first opened.
 * @param {string} selector
 * @param {Child} summary
 * @param {() => Child} body
 */
export function disclosure(selector, summary, body) {
  const details = el(`details${selector}`, el("summary", summary));
  details.addEventListener("toggle", () => details.append(el(".disclosed", body())), { once: true });
  return details;
}

/**
 * Bulwark's own sentences, whose `quoted names` become code.
 * @param {string} sentence
 * @returns {HTMLElement}
 */
export function prose(sentence) {
  const parts = sentence.split("`");
  return el("span", parts.length % 2 === 0 ? sentence : parts.map((part, at) => (at % 2 ? el("code", part) : part)));
}

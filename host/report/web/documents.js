// Markdown, patches and JSON. Nothing in them can become a link, an image or markup.

import { bullets, command, disclosure, el, table } from "./dom.js";
import { count } from "./format.js";

const ROWS_SHOWN = 200;
const INLINE = /\\([!-/:-@[-`{-~])|`([^`]+)`|\*\*((?:\\.|[^\\])+?)\*\*/g;
const PATCH_LINES = [
  [/^@@/, "hunk"],
  [/^\+/, "added"],
  [/^-/, "removed"],
];

/** @param {string} text @returns {import("./dom.js").Child[]} */
function inline(text) {
  const parts = [];
  let done = 0;
  for (const { 0: all, 1: escaped, 2: code, 3: bold, index } of text.matchAll(INLINE)) {
    parts.push(
      text.slice(done, index),
      escaped ?? (code ? el("code", code.replaceAll("\\|", "|")) : el("strong", inline(bold))),
    );
    done = index + all.length;
  }
  // Bulwark puts zero-width spaces in its Markdown only to stop GitHub's mentions.
  return [...parts, text.slice(done)].map((part) => (typeof part === "string" ? part.replaceAll("\u200b", "") : part));
}

/** @param {string[]} lines @returns {HTMLElement} */
function markdownTable(lines) {
  const cells = (line) => (line.match(/(?:\\.|[^|\\])+/g) ?? []).map((cell) => inline(cell.trim()));
  return table(cells(lines[0]), lines.slice(2).map(cells));
}

/**
 * As much of Markdown as Bulwark writes. Headings start at the second level.
 * @param {string} text
 * @returns {HTMLElement}
 */
export function markdown(text) {
  const lines = text.split("\n");
  const blocks = [];
  let [at, topLevel, paragraph] = [0, 0, ""];
  const takeWhile = (belongs) => {
    const first = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(first, at);
  };
  const starting = (mark) => takeWhile((line) => line.startsWith(mark));
  while (at < lines.length) {
    const line = lines[at];
    const [fence, heading] = [/^(`{3,})(\w*)$/.exec(line), /^(#{1,6}) (.*)/.exec(line)];
    if (line.startsWith("|")) blocks.push(markdownTable(starting("|")));
    else if (line.startsWith("- ")) blocks.push(bullets(starting("- ").map((item) => inline(item.slice(2)))));
    else if (line.startsWith("> "))
      blocks.push(
        el(
          "blockquote",
          starting("> ").map((quoted) => el("p", inline(quoted.slice(2)))),
        ),
      );
    else if (fence) {
      at++;
      const code = takeWhile((inside) => inside !== fence[1]).join("\n");
      const block = fence[2] === "sh" ? command(code) : el("pre", code);
      // A command that is left out takes along the sentence that leads to it.
      if (block) blocks.push(block);
      else if (blocks.at(-1)?.textContent.endsWith(":")) {
        blocks.pop();
        const before = /^.*\.(?= )/.exec(paragraph)?.[0];
        if (before) blocks.push(el("p", inline(before)));
      }
      at++;
    } else {
      topLevel ||= heading?.[1].length ?? 0;
      if (heading)
        blocks.push(el(`h${Math.min(6, Math.max(2, heading[1].length - topLevel + 2))}`, inline(heading[2])));
      else if (line.trim()) blocks.push(el("p", inline(line)));
      if (line.trim()) paragraph = line;
      at++;
    }
  }
  return el("article.document", blocks);
}

/**
 * A fold for each file. New ones, such as the proof and the tests, start closed.
 * @param {string} text
 * @returns {HTMLElement[]}
 */
export function patch(text) {
  const line = (said) => el(`span.${PATCH_LINES.find(([start]) => start.test(said))?.[1] ?? "context"}`, `${said}\n`);
  const file = (part) => {
    const [from, to, ...lines] = part.trimEnd().split("\n");
    const isNew = from === "--- /dev/null";
    const title = [el("strong", to?.replace(/^\+\+\+ (b\/)?/, "") ?? from), isNew && el("span.tag", "new")];
    return Object.assign(
      disclosure(".fold.patched-file", title, () => el("pre.patch", lines.map(line))),
      { open: !isNew },
    );
  };
  return text.split(/^(?=--- .*\n\+\+\+ .*\n@@)/m).map(file);
}

/** @param {any} value @returns {any} The value that a text holds as JSON, if it holds an object. */
export function parsedIfJson(value) {
  try {
    return typeof value === "string" && /^\s*[{[]/.test(value) ? JSON.parse(value) : value;
  } catch {
    return value;
  }
}

/** @param {any} value @returns {string} */
export function asText(value) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}

/**
 * Text as it is, and anything else as JSON.
 * @param {any} value
 * @returns {HTMLElement}
 */
export function valueBlock(value) {
  return el("pre", typeof value === "string" ? value : JSON.stringify(value, null, 2));
}

/** @param {any} value @returns {boolean} */
export function isRecord(value) {
  return value !== null && typeof value === "object" && !Array.isArray(value);
}

/**
 * A list of records as a table, and anything else as it is.
 * @param {any} value
 * @returns {import("./dom.js").Child}
 */
export function records(value) {
  if (!Array.isArray(value) || !value.every(isRecord)) return valueBlock(value);
  if (value.length === 0) return el("p.muted", "None.");
  const shown = value.slice(0, ROWS_SHOWN);
  const columns = [...new Set(shown.flatMap(Object.keys))];
  const cell = (record, column) => (Object.hasOwn(record, column) ? asText(record[column]) : "");
  return [
    table(
      columns,
      shown.map((record) => columns.map((column) => cell(record, column))),
    ),
    value.length > shown.length && el("p.muted", `And ${count(value.length - shown.length, "more row")}.`),
  ];
}

// Where data comes from: the server, or the one run that report.html holds.

const RECONNECT_MS = 1000;
const POLL_MS = 3000;
/** A server that takes longer to list its runs counts as not answering. */
const POLL_TIMEOUT_MS = 15000;

const pageData = JSON.parse(document.getElementById("data").textContent);
/** The run of report.html; `null` in the dashboard. */
export const embedded = pageData.run ?? null;
/** Whether the reader is a stranger, who has no use for the server's commands, paths and settings. */
export const isPublic = pageData.public === true;

/** The last finished run that was fetched, since it cannot change. */
let finishedRun = embedded;
const remembered = new Map();

export class Refusal extends Error {
  /** @param {{error: {code: string, message: string}, recorded?: string, running?: any[]}} answer */
  constructor({ error, recorded, running }) {
    super(error.message);
    const stop = /^[^\n]*[a-z]$/.test(error.message) ? "." : "";
    // A message may begin with a file's name, whose case must stay.
    const sentence = error.message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()) + stop;
    Object.assign(this, { code: error.code, sentence, recorded, running });
  }
}

/**
 * Keeps a token, a ticket or the form's settings for as long as the tab is open.
 * @param {string} name
 * @param {string} value
 */
export function remember(name, value) {
  remembered.set(name, value);
  try {
    sessionStorage.setItem(`bulwark ${name}`, value);
  } catch {
    // With storage blocked, it lasts until a reload.
  }
}

/** @param {string} name @returns {string | null} */
export function recall(name) {
  try {
    return remembered.get(name) ?? sessionStorage.getItem(`bulwark ${name}`);
  } catch {
    return null;
  }
}

/** @param {Record<string, any>} fields Those that are null are left out. @returns {string} */
function queryOf(fields) {
  const query = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => (value ?? null) !== null)));
  return query && `?${query}`;
}

/**
 * The address of a run, or of a view within it.
 * @param {string} id
 * @param {string} view
 * @param {object} fields
 */
export function runLink(id, view = "", fields = {}) {
  return `#/runs/${encodeURIComponent(id)}${view && `/${view}`}${queryOf(fields)}`;
}

/** @param {string} path @param {RequestInit} options @returns {Promise<Response>} */
async function send(path, options) {
  const token = recall("token");
  // A header cannot carry such a token, and `fetch` would fail as if there were no server.
  if (token && !/^[ -~]+$/.test(token))
    throw new Refusal({ error: { code: "unauthorized", message: "that is not the dashboard's token" } });
  const headers = { ...options.headers, ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch((error) => {
    const message = `The dashboard does not answer.${isPublic ? "" : " Is `bulwark serve` still running?"}`;
    throw error.name === "AbortError" ? error : new Refusal({ error: { code: "unreachable", message } });
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(
    answer?.error ? answer : { error: { code: "unreachable", message: `The answer was HTTP ${response.status}.` } },
  );
}

/** @param {string} path @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function get(path, signal) {
  return (await send(path, { signal })).json();
}

/** @param {string} path @param {object} body @returns {Promise<any>} */
export async function post(path, body) {
  return (
    await send(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) })
  ).json();
}

/** @param {string} id @param {AbortSignal} signal @returns {Promise<any>} */
export async function loadRun(id, signal) {
  if (embedded || finishedRun?.id === id) return finishedRun;
  const run = await get(`runs/${encodeURIComponent(id)}`, signal);
  if (run.status === "finished") finishedRun = run;
  return run;
}

/** @typedef {{stage: string, fault: string | null, seed?: number | string | null, index?: number | string | null}} Asked */

/**
 * `undefined` if report.html does not hold it.
 * @param {any} run
 * @param {Asked} asked
 * @param {AbortSignal} signal
 */
export async function loadTrial(run, asked, signal) {
  const key = (asked.seed ?? null) === null ? "index" : "seed";
  const isAsked = (kept) =>
    kept.stage === asked.stage && kept.fault === asked.fault && String(kept[key]) === String(asked[key]);
  return run.trials?.find(isAsked) ?? (embedded ? undefined : get(`runs/${run.id}/trial${queryOf(asked)}`, signal));
}

/** @param {Response} response @returns {AsyncGenerator<{id: number, event: any}>} */
async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const messages = (rest + chunk.value).split("\n\n");
    rest = messages.pop();
    for (const lines of messages.map((message) => message.split("\n"))) {
      const [id, data] = ["id:", "data:"].map((name) =>
        lines.find((line) => line.startsWith(name))?.slice(name.length),
      );
      if (data) yield { id: Number(id), event: JSON.parse(data) };
    }
  }
}

/**
 * A run's events up to `ended`, with `offline` whenever the connection is lost. EventSource cannot send a token.
 * @param {string} run @param {AbortSignal} signal @returns {AsyncGenerator<any>}
 */
export async function* runEvents(run, signal) {
  for (let last = -1; ;) {
    try {
      const response = await send(`runs/${run}/events`, { signal, headers: last < 0 ? {} : { "last-event-id": last } });
      yield { type: "online" };
      for await (const { id, event } of serverSentEvents(response)) {
        if (id > last || event.type === "ended") yield event;
        if (event.type === "ended") return;
        last = Math.max(last, id);
      }
    } catch (error) {
      if (signal.aborted || ["not_found", "unauthorized"].includes(error.code)) throw error;
    }
    yield { type: "offline" };
    await new Promise((resume) => setTimeout(resume, RECONNECT_MS));
  }
}

/**
 * Asks again and again, until the view is left.
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {(answer: any) => void} onAnswer
 * @param {(error: Error) => void} onError
 */
export async function poll(path, signal, onAnswer, onError) {
  while (!signal.aborted) {
    await new Promise((resume) => setTimeout(resume, POLL_MS));
    const limit = AbortSignal.any([signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
    if (!document.hidden) await get(path, limit).then(onAnswer, onError);
  }
}

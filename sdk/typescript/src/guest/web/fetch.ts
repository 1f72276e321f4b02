// `fetch` as Node has it. The engine's ignores `AbortSignal`, so no SDK's timeout would ever fire.

import { Buffer } from "node:buffer";

import type { ReadableStream } from "web-streams-polyfill";

import { requireTrial } from "../preload.js";
import { unavailable } from "../problem.js";
import { watch } from "../rejections.js";
import { attach, contents, readAll, type Source } from "./body.js";
import type { AbortSignal } from "./events.js";
import { Exchange, fetchFailed, type Incoming, type Outgoing } from "./exchange.js";
import { BODILESS, REDIRECTS, Request, type RequestInit, Response } from "./messages.js";
import { STATUS_TEXTS } from "./statuses.js";
import { DecompressionStream } from "./streams.js";

const MAX_REDIRECTS = 20;
const DEFAULT_HEADERS = { accept: "*/*", "accept-language": "*", "sec-fetch-mode": "cors", "user-agent": "node" };
const BODY_HEADERS = ["content-encoding", "content-language", "content-length", "content-location", "content-type"];
const CREDENTIAL_HEADERS = ["authorization", "cookie"];

export function fetch(input: unknown, init?: RequestInit): Promise<Response> {
  requireTrial();
  return watch(perform(input, init));
}

async function perform(input: unknown, init?: RequestInit): Promise<Response> {
  const request = new Request(input, init);
  const { signal } = request;
  signal.throwIfAborted();
  if (request.url.startsWith("data:")) return fromDataUrl(request.url);
  const source = contents.get(request)?.take();
  let outgoing = prepare(request, source && (await readUnlessAborted(source, signal)));
  for (let redirects = 0; ; redirects++) {
    if (!["http:", "https:"].includes(outgoing.url.protocol)) throw fetchFailed(new Error("unknown scheme"));
    const incoming = await new Exchange(outgoing, signal).response;
    const location = REDIRECTS.includes(incoming.status) ? incoming.headers.get("location") : null;
    if (location === null || request.redirect === "manual") return respond(outgoing, incoming, redirects > 0);
    void incoming.body.cancel();
    if (request.redirect === "error") throw fetchFailed(new Error("unexpected redirect"));
    if (redirects === MAX_REDIRECTS) throw fetchFailed(new Error("redirect count exceeded"));
    if (typeof source === "object" && outgoing.body && incoming.status !== 303) {
      throw fetchFailed(new Error("a streamed body cannot be sent again"));
    }
    outgoing = redirect(outgoing, incoming.status, location);
  }
}

/** The host hands on only whole requests, so nothing is lost by reading a streamed body first. */
function readUnlessAborted(source: Source, signal: AbortSignal): Promise<Uint8Array> {
  return new Promise((resolve, reject) => {
    const abort = () => {
      // eslint-disable-next-line @typescript-eslint/prefer-promise-reject-errors -- A reason may be anything.
      reject(signal.reason);
    };
    signal.addEventListener("abort", abort);
    void readAll(source)
      .then(resolve, (cause: unknown) => {
        reject(fetchFailed(cause));
      })
      .then(() => {
        signal.removeEventListener("abort", abort);
      });
  });
}

function prepare({ method, url, headers }: Request, body: Uint8Array | undefined): Outgoing {
  for (const [name, value] of Object.entries(DEFAULT_HEADERS)) if (!headers.has(name)) headers.set(name, value);
  if (body || ["POST", "PUT", "PATCH"].includes(method)) headers.set("content-length", String(body?.length ?? 0));
  else headers.delete("content-length");
  return { method, url: new URL(url), headers, body };
}

function redirect({ method, url: from, headers, body }: Outgoing, status: number, location: string): Outgoing {
  let url: URL;
  try {
    url = new URL(location, from.href);
  } catch (cause) {
    throw fetchFailed(cause);
  }
  const becomesGet = status === 303 ? method !== "HEAD" : status <= 302 && method === "POST";
  if (becomesGet) for (const name of BODY_HEADERS) headers.delete(name);
  if (url.origin !== from.origin) for (const name of CREDENTIAL_HEADERS) headers.delete(name);
  return becomesGet ? { method: "GET", url, headers, body: undefined } : { method, url, headers, body };
}

function respond({ method, url }: Outgoing, { status, headers, body }: Incoming, redirected: boolean): Response {
  // Assigned, because a server may send a status that the constructor refuses.
  const response = Object.assign(new Response(null, { statusText: STATUS_TEXTS[status] }), {
    status,
    headers,
    url: url.href.replace(/#.*/, ""),
    redirected,
    type: "basic",
  });
  if (method !== "HEAD" && !BODILESS.includes(status))
    attach(response, [decode(body, headers.get("content-encoding"))]);
  return response;
}

function decode(body: ReadableStream<Uint8Array>, encodings: string | null): ReadableStream<Uint8Array> {
  return (encodings?.toLowerCase().split(/\s*,\s*/) ?? []).reduceRight((stream, encoding) => {
    if (encoding === "br" || encoding === "zstd") unavailable(`content-encoding: ${encoding}`);
    const format = encoding.replace(/^x-/, "");
    return format === "gzip" || format === "deflate" ? stream.pipeThrough(new DecompressionStream(format)) : stream;
  }, body);
}

/** The OpenAI and Anthropic SDKs fetch `data:,` to find the `Response` class. */
function fromDataUrl(url: string): Response {
  const [, type, base64, data] = /^data:(.*?)(;\s*base64)?,([^#]*)/is.exec(url) ?? [];
  if (data === undefined) throw fetchFailed(new Error("failed to fetch the data URL"));
  const text = data.replace(/%([\da-f]{2})/gi, (_, hex: string) => String.fromCharCode(parseInt(hex, 16)));
  const headers = { "content-type": type?.length ? type : "text/plain;charset=US-ASCII" };
  const response = new Response(Buffer.from(text, base64 ? "base64" : "latin1"), { statusText: "OK", headers });
  return Object.assign(response, { url, type: "basic" });
}

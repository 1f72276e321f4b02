import type { RequestOptions } from "node:http";

import { ToolConnectionError } from "./errors.js";
import { loadBuiltIn } from "./node.js";

/** Where Bulwark listens. A component has no sockets, and reaches it through `fetch`. */
export type Address = { host: string; port: number } | "wasi";

export interface Answer {
  status: number;
  ok: boolean;
  body: string;
}

export function parseAddress(text: string): Address {
  if (text === "wasi") return text;
  const [, host, digits] = /^\[?(.+?)\]?:(\d+)$/.exec(text) ?? [];
  const port = Number(digits);
  if (!host || !(port > 0 && port < 65536)) throw new TypeError(`BULWARK_TOOLS must be HOST:PORT, not "${text}"`);
  return { host, port };
}

/** One POST on one connection, with no timeout and no proxy. */
export async function post(
  to: Address,
  host: string,
  path: string,
  body: string,
  signal?: AbortSignal,
): Promise<Answer> {
  const url = `http://${host}${path}`;
  try {
    return await (to === "wasi" ? overFetch(url, body, signal) : overSocket({ ...to, path, signal }, host, body));
  } catch (error) {
    // Rejects with the signal's reason, as fetch does.
    signal?.throwIfAborted();
    throw new ToolConnectionError(url, error as Error);
  }
}

async function overFetch(url: string, body: string, signal?: AbortSignal): Promise<Answer> {
  try {
    const headers = { "content-type": "application/json" };
    const response = await fetch(url, { method: "POST", headers, body, signal, redirect: "manual" });
    return { status: response.status, ok: response.ok, body: await response.text() };
  } catch (cause) {
    // As node:http puts it, so that an agent's retries are the same in a component.
    throw Object.assign(new Error("socket hang up", { cause }), { code: "ECONNRESET" });
  }
}

async function overSocket(options: RequestOptions, host: string, body: string): Promise<Answer> {
  const http = await loadBuiltIn<typeof import("node:http")>("node:http");
  options.signal?.throwIfAborted();
  const headers = { host, "content-type": "application/json", "content-length": Buffer.byteLength(body) };
  return new Promise((resolve, reject) => {
    const request = http.request({ ...options, method: "POST", headers, agent: false }, (response) => {
      const chunks: Buffer[] = [];
      response.on("data", (chunk: Buffer) => chunks.push(chunk));
      response.on("error", reject);
      response.on("end", () => {
        const status = response.statusCode ?? 0;
        resolve({ status, ok: status >= 200 && status < 300, body: Buffer.concat(chunks).toString() });
      });
    });
    request.on("error", reject);
    request.end(body);
  });
}

import { ToolConnectionError } from "./errors.js";

export interface Address {
  host: string;
  port: number;
}

export interface Answer {
  status: number;
  ok: boolean;
  body: string;
}

export function parseAddress(text: string): Address {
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
  // In a variable, so that bundlers for other runtimes do not try to resolve it.
  const specifier = "node:http";
  const http = (await import(/* webpackIgnore: true */ /* @vite-ignore */ specifier)) as typeof import("node:http");
  signal?.throwIfAborted();
  const headers = { host, "content-type": "application/json", "content-length": Buffer.byteLength(body) };
  try {
    return await new Promise((resolve, reject) => {
      const request = http.request({ ...to, method: "POST", path, headers, agent: false, signal }, (response) => {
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
  } catch (error) {
    // Rejects with the signal's reason, as fetch does.
    signal?.throwIfAborted();
    throw new ToolConnectionError(`http://${host}${path}`, error as Error);
  }
}

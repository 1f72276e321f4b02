// One request and its response, over wasi:http.

import { handle } from "wasi:http/outgoing-handler@0.2.0";
import {
  Fields,
  type FutureIncomingResponse,
  type IncomingResponse,
  type InputStream,
  OutgoingBody,
  OutgoingRequest,
  type Variant,
} from "wasi:http/types@0.2.0";
import type { Pollable } from "wasi:io/poll@0.2.0";
import { ReadableStream, type ReadableStreamDefaultController } from "web-streams-polyfill";

import { when } from "../loop.js";
import type { AbortSignal } from "./events.js";
import { concat } from "./streams.js";

/** The most that WASI takes in one blocking write. */
const WRITE_BYTES = 4096;
const READ_BYTES = 65_536n;
const METHODS = ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH"];
/** wasi:http refuses these, since the host owns the connection. */
const CONNECTION_HEADERS = [
  "connection",
  "host",
  "http2-settings",
  "keep-alive",
  "proxy-authenticate",
  "proxy-authorization",
  "proxy-connection",
  "te",
  "transfer-encoding",
  "upgrade",
];

export interface Outgoing {
  method: string;
  url: URL;
  headers: Headers;
  body: Uint8Array | undefined;
}

export interface Incoming {
  status: number;
  headers: Headers;
  body: ReadableStream<Uint8Array>;
}

export function fetchFailed(cause: unknown): TypeError {
  return new TypeError("fetch failed", { cause });
}

/** The cause that Node gives, since retry helpers go by its `code`. */
function nodeCause(tag: string, url: URL): Error {
  if (tag === "HTTP-request-denied") {
    return Object.assign(new Error(`getaddrinfo ENOTFOUND ${url.hostname}`), { code: "ENOTFOUND" });
  }
  return Object.assign(new Error("other side closed"), { name: "SocketError", code: "UND_ERR_SOCKET" });
}

function payloadOf(error: unknown): Variant | undefined {
  return (error as { payload?: Variant }).payload;
}

function release(error: unknown): void {
  const payload = payloadOf(error);
  if (payload?.tag === "last-operation-failed") (payload.val as Disposable)[Symbol.dispose]();
}

function send({ method, url, headers, body }: Outgoing): FutureIncomingResponse {
  const fields = [...headers].filter(([name]) => !CONNECTION_HEADERS.includes(name));
  const request = new OutgoingRequest(
    Fields.fromList(fields.map(([name, value]) => [name, Uint8Array.from(value, (letter) => letter.charCodeAt(0))])),
  );
  request.setMethod(METHODS.includes(method) ? { tag: method.toLowerCase() } : { tag: "other", val: method });
  request.setScheme({ tag: url.protocol === "https:" ? "HTTPS" : "HTTP" });
  request.setAuthority(url.host);
  request.setPathWithQuery(url.pathname + url.search);
  const outgoing = request.body();
  const future = handle(request, undefined);
  // The host may stop reading, and then the response says why.
  const stream = outgoing.write();
  try {
    for (let offset = 0; body && offset < body.length; offset += WRITE_BYTES) {
      stream.blockingWriteAndFlush(body.slice(offset, offset + WRITE_BYTES));
    }
  } catch (error) {
    release(error);
  }
  stream[Symbol.dispose]();
  try {
    OutgoingBody.finish(outgoing, undefined);
  } catch {
    // As above.
  }
  return future;
}

export class Exchange {
  /** Settles with the head. */
  readonly response: Promise<Incoming>;
  readonly #url: URL;
  readonly #signal: AbortSignal;
  /** WASI traps if a resource is dropped before those that came from it, so these go last to first. */
  readonly #held: Disposable[] = [];
  #stopWaiting: (() => void) | undefined;
  #fail!: (error: unknown) => void;

  constructor(request: Outgoing, signal: AbortSignal) {
    this.#url = request.url;
    this.#signal = signal;
    this.response = new Promise((resolve, reject) => {
      this.#fail = reject;
      signal.throwIfAborted();
      try {
        const future = this.#hold(send(request));
        signal.addEventListener("abort", this.#abort);
        this.#awaitHead(future, resolve);
      } catch (error) {
        const cause = new Error(`invalid request: ${payloadOf(error)?.tag ?? String(error)}`);
        throw fetchFailed(Object.assign(cause, { code: "UND_ERR_INVALID_ARG" }));
      }
    });
  }

  readonly #abort = (): void => {
    this.#close();
    this.#fail(this.#signal.reason);
  };

  #awaitHead(future: FutureIncomingResponse, resolve: (incoming: Incoming) => void): void {
    this.#wait(future.subscribe(), () => {
      const result = future.get()?.val;
      if (!result) {
        this.#awaitHead(future, resolve);
      } else if (result.tag === "ok") {
        resolve(this.#receive(this.#hold(result.val)));
      } else {
        this.#finish();
        this.#fail(fetchFailed(nodeCause(result.val.tag, this.#url)));
      }
    });
  }

  #receive(response: IncomingResponse): Incoming {
    const fields = response.headers();
    const headers = new Headers();
    for (const [name, value] of fields.entries()) headers.append(name, String.fromCharCode(...value));
    fields[Symbol.dispose]();
    const status = response.status();
    return { status, headers, body: this.#body(this.#hold(this.#hold(response.consume()).stream())) };
  }

  /** Reads ahead of the program, as a socket's buffer does, so that a body that nobody reads frees its handles. */
  #body(input: InputStream): ReadableStream<Uint8Array> {
    let controller!: ReadableStreamDefaultController<Uint8Array>;
    let end: (() => void) | undefined;
    const pump = (): void => {
      const arrived: Uint8Array[] = [];
      try {
        // On to the end, if it is there: an SDK that hangs up on its last event has then not cut the response short.
        for (let bytes; (bytes = input.read(READ_BYTES)).length > 0;) arrived.push(bytes);
        this.#wait(input.subscribe(), pump);
      } catch (error) {
        release(error);
        this.#close();
        end = () => {
          end = undefined;
          this.#finish();
          if (payloadOf(error)?.tag === "closed") controller.close();
          else controller.error(new TypeError("terminated", { cause: nodeCause("connection-terminated", this.#url) }));
        };
      }
      if (arrived.length > 0) controller.enqueue(concat(arrived));
      // Failing a stream discards its queue, so what did arrive is read first.
      if (controller.desiredSize === 0) end?.();
    };
    return new ReadableStream<Uint8Array>(
      {
        start: (given) => {
          controller = given;
          this.#fail = (error) => {
            given.error(error);
          };
          this.#wait(input.subscribe(), pump);
        },
        pull: () => end?.(),
        cancel: () => {
          this.#finish();
        },
      },
      { highWaterMark: 0 },
    );
  }

  #hold<Resource extends Disposable>(resource: Resource): Resource {
    this.#held.push(resource);
    return resource;
  }

  #wait(pollable: Pollable, callback: () => void): void {
    this.#stopWaiting = when(pollable, callback);
  }

  /** Dropping the handles is what tells the host that the agent has hung up. */
  #close(): void {
    this.#stopWaiting?.();
    for (const resource of this.#held.splice(0).reverse()) resource[Symbol.dispose]();
  }

  #finish(): void {
    this.#close();
    this.#signal.removeEventListener("abort", this.#abort);
  }
}

// `Request` and `Response`. The engine's are tied to its own streams, signals and `fetch`.

import { attach, Body, contents, extract } from "./body.js";
import { AbortSignal } from "./events.js";

export const REDIRECTS = [301, 302, 303, 307, 308];
export const BODILESS = [204, 205, 304];
const STANDARD_METHODS = ["DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT"];

type HeadersInit = ConstructorParameters<typeof Headers>[0];

export interface RequestInit {
  method?: string;
  headers?: HeadersInit;
  body?: unknown;
  signal?: AbortSignal | null;
  redirect?: "follow" | "manual" | "error";
  duplex?: "half";
}

interface ResponseInit {
  status?: number;
  statusText?: string;
  headers?: HeadersInit;
}

function parseUrl(input: unknown): URL {
  try {
    return new URL(String(input));
  } catch {
    const cause = Object.assign(new TypeError("Invalid URL"), { code: "ERR_INVALID_URL" });
    throw new TypeError(`Failed to parse URL from ${String(input)}`, { cause });
  }
}

function parseMethod(method: string): string {
  if (!/^[\w!#$%&'*+.^`|~-]+$/.test(method)) throw new TypeError(`'${method}' is not a valid HTTP method.`);
  const upper = method.toUpperCase();
  if (["CONNECT", "TRACE", "TRACK"].includes(upper)) throw new TypeError(`'${method}' HTTP method is unsupported.`);
  return STANDARD_METHODS.includes(upper) ? upper : method;
}

export class Request extends Body {
  readonly url: string;
  readonly method: string;
  readonly headers: Headers;
  readonly signal: AbortSignal;
  readonly redirect: NonNullable<RequestInit["redirect"]>;
  readonly duplex = "half";

  constructor(input: unknown, options?: RequestInit | null) {
    super();
    const [base, init] = [input instanceof Request ? input : undefined, options ?? {}];
    const url = parseUrl(base?.url ?? input);
    if (url.username || url.password) {
      throw new TypeError(`Request cannot be constructed from a URL that includes credentials: ${url.href}`);
    }
    this.url = url.href;
    this.method = parseMethod(init.method ?? base?.method ?? "GET");
    this.headers = new Headers(init.headers ?? base?.headers);
    this.signal = (init.signal === undefined ? base?.signal : init.signal) ?? new AbortSignal();
    this.redirect = init.redirect ?? base?.redirect ?? "follow";

    const given = init.body === undefined || init.body === null ? undefined : extract(init.body);
    const inherited = base && contents.get(base);
    if ((given ?? inherited) && ["GET", "HEAD"].includes(this.method)) {
      throw new TypeError("Request with GET/HEAD method cannot have body.");
    }
    if (given && typeof given[0] !== "function" && !init.duplex) {
      throw new TypeError("RequestInit: duplex option is required when sending a body.");
    }
    if (given) attach(this, given);
    else if (inherited) attach(this, [inherited.take()]);
  }

  clone(): Request {
    const { method, headers, signal, redirect } = this;
    return withBodyOf(this, new Request(this.url, { method, headers, signal, redirect }));
  }
}

export class Response extends Body {
  readonly status: number;
  readonly statusText: string;
  readonly headers: Headers;
  readonly url: string = "";
  readonly redirected: boolean = false;
  readonly type: string = "default";

  constructor(body: unknown = null, init?: ResponseInit | null) {
    super();
    this.status = init?.status ?? 200;
    if (!(this.status >= 200 && this.status <= 599)) {
      throw new RangeError('init["status"] must be in the range of 200 to 599, inclusive.');
    }
    this.statusText = init?.statusText ?? "";
    this.headers = new Headers(init?.headers);
    if (body === null) return;
    if (BODILESS.includes(this.status))
      throw new TypeError(`Response constructor: Invalid response status code ${this.status}`);
    attach(this, extract(body));
  }

  static json(value: unknown, init?: ResponseInit): Response {
    const text = JSON.stringify(value) as string | undefined;
    if (text === undefined) throw new TypeError("Value is not JSON serializable");
    return new Response(new Blob([text], { type: "application/json" }), init);
  }

  static redirect(url: unknown, status = 302): Response {
    if (!REDIRECTS.includes(status)) throw new RangeError(`Invalid status code ${status}`);
    return new Response(null, { status, headers: { location: parseUrl(url).href } });
  }

  static error(): Response {
    return Object.assign(new Response(), { status: 0, type: "error" });
  }

  get ok(): boolean {
    return this.status >= 200 && this.status < 300;
  }

  clone(): Response {
    const { status, statusText, headers, url, redirected, type } = this;
    return withBodyOf(
      this,
      Object.assign(new Response(null, { statusText, headers }), { status, url, redirected, type }),
    );
  }
}

function withBodyOf<Message extends Body>(original: Message, clone: Message): Message {
  const content = contents.get(original);
  if (content) attach(clone, [content.copy()]);
  return clone;
}

// What componentize-js makes of sdk/wasi and wit/. A failed `result` is thrown, with its value as `payload`.
// The bindings live in another realm, so their arrays and errors fail `instanceof`.

declare module "wasi:io/poll@0.2.0" {
  export type Pollable = Disposable;
  export function poll(pollables: Pollable[]): Uint32Array;
}

declare module "wasi:clocks/monotonic-clock@0.2.0" {
  import type { Pollable } from "wasi:io/poll@0.2.0";
  export function now(): bigint;
  export function subscribeInstant(ns: bigint): Pollable;
}

declare module "wasi:cli/environment@0.2.0" {
  export function getEnvironment(): [string, string][];
}

declare module "wasi:http/types@0.2.0" {
  import type { Pollable } from "wasi:io/poll@0.2.0";
  export interface Variant {
    tag: string;
    val?: unknown;
  }
  export interface InputStream extends Disposable {
    read(length: bigint): Uint8Array;
    subscribe(): Pollable;
  }
  export interface OutputStream extends Disposable {
    blockingWriteAndFlush(bytes: Uint8Array): void;
  }
  export class Fields {
    static fromList(entries: [string, Uint8Array][]): Fields;
    entries(): [string, Uint8Array][];
    [Symbol.dispose](): void;
  }
  export class OutgoingRequest {
    constructor(headers: Fields);
    setMethod(method: Variant): void;
    setScheme(scheme: Variant): void;
    setAuthority(authority: string): void;
    setPathWithQuery(path: string): void;
    body(): OutgoingBody;
  }
  export class OutgoingBody {
    static finish(body: OutgoingBody, trailers: undefined): void;
    write(): OutputStream;
  }
  export interface IncomingResponse extends Disposable {
    status(): number;
    headers(): Fields;
    consume(): Disposable & { stream(): InputStream };
  }
  export interface FutureIncomingResponse extends Disposable {
    subscribe(): Pollable;
    get(): { val: { tag: "ok"; val: IncomingResponse } | { tag: "err"; val: Variant } } | undefined;
  }
}

declare module "wasi:http/outgoing-handler@0.2.0" {
  import type { FutureIncomingResponse, OutgoingRequest } from "wasi:http/types@0.2.0";
  export function handle(request: OutgoingRequest, options: undefined): FutureIncomingResponse;
}

declare module "wasi:filesystem/preopens@0.2.0" {
  export interface Descriptor extends Disposable {
    openAt(
      pathFlags: { symlinkFollow: boolean },
      path: string,
      openFlags: object,
      flags: { read: boolean },
    ): Descriptor;
    read(length: bigint, offset: bigint): [Uint8Array, boolean];
    readDirectory(): Disposable & { readDirectoryEntry(): { name: string } | undefined };
  }
  export function getDirectories(): [Descriptor, string][];
}

declare module "bulwark:plugin/trial@0.1.0" {
  export function choose(label: string, weights: Float64Array): number;
  export function note(text: string): void;
}

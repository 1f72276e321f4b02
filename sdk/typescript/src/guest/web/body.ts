// The body of a `Request` or a `Response`.

import { ReadableStream } from "web-streams-polyfill";

import { unavailable } from "../problem.js";
import { concat, streamOf } from "./streams.js";

/** A function gives a body that can be sent again, as a redirect needs. */
export type Source = ReadableStream<Uint8Array> | (() => Uint8Array | Promise<Uint8Array>);

const encode = (text: string) => new TextEncoder().encode(text);

/** The content of a `BodyInit`, and its content type. */
export function extract(init: unknown): [Source, string?] {
  if (init instanceof ReadableStream) {
    if (init.locked) throw new TypeError("Response body object should not be disturbed or locked");
    return [init as ReadableStream<Uint8Array>];
  }
  if (init instanceof Blob) return [() => init.bytes(), init.type];
  if (init instanceof FormData) return multipart(init);
  if (init instanceof ArrayBuffer) return extract(new Uint8Array(init));
  if (ArrayBuffer.isView(init)) {
    const copy = new Uint8Array(init.buffer, init.byteOffset, init.byteLength).slice();
    return [() => copy.slice()];
  }
  if (typeof init === "object" && init !== null && Symbol.asyncIterator in init) {
    return [ReadableStream.from(bytesOf(init as AsyncIterable<string | Uint8Array>))];
  }
  const text = String(init);
  const type = init instanceof URLSearchParams ? "application/x-www-form-urlencoded" : "text/plain";
  return [() => encode(text), `${type};charset=UTF-8`];
}

async function* bytesOf(chunks: AsyncIterable<string | Uint8Array>): AsyncIterable<Uint8Array> {
  for await (const chunk of chunks) yield typeof chunk === "string" ? encode(chunk) : chunk;
}

function multipart(form: FormData): [Source, string] {
  const boundary = `----formdata-${crypto.randomUUID()}`;
  const quote = (name: string) => `"${name.replace(/[\r\n"]/g, encodeURIComponent)}"`;
  const lines = (text: string) => text.replace(/\r\n|\r|\n/g, "\r\n");
  const parts = [...form].flatMap(([name, value]) => {
    const head = `--${boundary}\r\nContent-Disposition: form-data; name=${quote(lines(name))}`;
    if (typeof value === "string") return [`${head}\r\n\r\n${lines(value)}\r\n`];
    const type = value.type || "application/octet-stream";
    return [`${head}; filename=${quote(value.name)}\r\nContent-Type: ${type}\r\n\r\n`, value, "\r\n"];
  });
  const blob = new Blob([...parts, `--${boundary}--\r\n`]);
  return [() => blob.bytes(), `multipart/form-data; boundary=${boundary}`];
}

/** The field in which the polyfill records that a stream was read or cancelled. */
const isDisturbed = (stream: ReadableStream) => (stream as unknown as { _disturbed: boolean })._disturbed;

export class Content {
  #stream: ReadableStream<Uint8Array> | undefined;
  #taken = false;

  constructor(readonly source: Source) {
    if (typeof source !== "function") this.#stream = source;
  }

  /** Made on demand: most bodies are read whole, and a stream is slow in an interpreter. */
  get stream(): ReadableStream<Uint8Array> {
    return (this.#stream ??= streamOf(this.#taken ? () => new Uint8Array() : (this.source as () => Uint8Array)));
  }

  get used(): boolean {
    return this.#taken || (!!this.#stream && isDisturbed(this.#stream));
  }

  /** Moves the body to a new owner. */
  take(): Source {
    this.#check();
    this.#taken = true;
    return typeof this.source === "function" ? this.source : this.stream;
  }

  copy(): Source {
    this.#check();
    if (typeof this.source === "function") return this.source;
    const [kept, given] = this.stream.tee();
    this.#stream = kept;
    return given;
  }

  #check(): void {
    if (this.used || this.#stream?.locked) throw new TypeError("Body is unusable: Body has already been read");
  }
}

export async function readAll(source: Source): Promise<Uint8Array<ArrayBuffer>> {
  if (typeof source === "function") return concat([await source()]);
  const chunks: Uint8Array[] = [];
  const reader = source.getReader();
  for (let result = await reader.read(); !result.done; result = await reader.read()) {
    if (!ArrayBuffer.isView(result.value)) throw new TypeError("Received non-Uint8Array chunk");
    chunks.push(result.value);
  }
  return concat(chunks);
}

/** Out of the classes, so that `fetch` can reach a body and a program cannot. */
export const contents = new WeakMap<Body, Content>();

export abstract class Body {
  abstract get headers(): Headers;

  get body(): ReadableStream<Uint8Array> | null {
    return contents.get(this)?.stream ?? null;
  }

  get bodyUsed(): boolean {
    return contents.get(this)?.used ?? false;
  }

  async bytes(): Promise<Uint8Array<ArrayBuffer>> {
    const content = contents.get(this);
    return content ? readAll(content.take()) : new Uint8Array();
  }

  async arrayBuffer(): Promise<ArrayBuffer> {
    return (await this.bytes()).buffer;
  }

  async text(): Promise<string> {
    return new TextDecoder().decode(await this.bytes());
  }

  async json(): Promise<unknown> {
    return JSON.parse(await this.text());
  }

  async blob(): Promise<Blob> {
    return new Blob([await this.bytes()], { type: this.headers.get("content-type") ?? "" });
  }

  async formData(): Promise<FormData> {
    const type = this.headers.get("content-type")?.toLowerCase() ?? "";
    if (type.startsWith("multipart/form-data")) unavailable("parsing a multipart body");
    if (!type.startsWith("application/x-www-form-urlencoded"))
      throw new TypeError("Content-Type is not that of a form");
    const form = new FormData();
    for (const [name, value] of new URLSearchParams(await this.text())) form.append(name, value);
    return form;
  }
}

/** Gives a message its body, and the content type that goes with it. */
export function attach(message: Body, [source, type]: [Source, string?]): void {
  contents.set(message, new Content(source));
  if (type && !message.headers.has("content-type")) message.headers.set("content-type", type);
}

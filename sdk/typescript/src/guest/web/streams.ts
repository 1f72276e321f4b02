// The engine's streams predate async iteration and aborting a pipe, so web-streams-polyfill replaces them.
// These are the streams that are built on those.

import { ReadableStream, type ReadableWritablePair, TransformStream, WritableStream } from "web-streams-polyfill";

const engine = { CompressionStream, DecompressionStream };

class Pair<In, Out> {
  readonly readable: ReadableStream<Out>;
  readonly writable: WritableStream<In>;

  constructor({ readable, writable }: ReadableWritablePair<Out, In>) {
    this.readable = readable;
    this.writable = writable;
  }
}

/** `convert` gets undefined at the end. */
function converting<In, Out extends { length: number }>(convert: (chunk?: In) => Out): TransformStream<In, Out> {
  function pass(output: Out, controller: { enqueue(chunk: Out): void }): void {
    if (output.length > 0) controller.enqueue(output);
  }
  return new TransformStream({
    transform: (chunk, controller) => {
      pass(convert(chunk), controller);
    },
    flush: (controller) => {
      pass(convert(), controller);
    },
  });
}

export class TextDecoderStream extends Pair<Uint8Array, string> {
  readonly encoding: string;

  constructor(label?: string, options?: { fatal?: boolean; ignoreBOM?: boolean }) {
    const decoder = new TextDecoder(label, options);
    super(converting((chunk) => (chunk ? decoder.decode(chunk, { stream: true }) : decoder.decode())));
    this.encoding = decoder.encoding;
  }
}

export class TextEncoderStream extends Pair<string, Uint8Array> {
  readonly encoding = "utf-8";

  constructor() {
    let held = "";
    super(
      converting((chunk) => {
        const text = held + (chunk ?? "");
        // A surrogate pair may be split between chunks.
        held = chunk !== undefined && /[\uD800-\uDBFF]$/.test(text) ? text.slice(-1) : "";
        return new TextEncoder().encode(text.slice(0, text.length - held.length));
      }),
    );
  }
}

type Format = ConstructorParameters<typeof CompressionStream>[0];

function adopt(pair: CompressionStream): ReadableWritablePair<Uint8Array, Uint8Array> {
  const [reader, writer] = [pair.readable.getReader(), pair.writable.getWriter()];
  return {
    readable: new ReadableStream({
      async pull(controller) {
        const result = await reader.read();
        if (result.done) controller.close();
        else controller.enqueue(result.value as Uint8Array);
      },
      cancel: (reason) => reader.cancel(reason),
    }),
    writable: new WritableStream({
      write: (chunk) => writer.write(chunk),
      close: () => writer.close(),
      abort: (reason) => writer.abort(reason),
    }),
  };
}

class Compression extends Pair<Uint8Array, Uint8Array> {
  constructor(format: Format) {
    super(adopt(new engine.CompressionStream(format)));
  }
}

class Decompression extends Pair<Uint8Array, Uint8Array> {
  constructor(format: Format) {
    super(adopt(new engine.DecompressionStream(format)));
  }
}

export { Compression as CompressionStream, Decompression as DecompressionStream };

/** A stream of one chunk, which is made when it is first read. */
export function streamOf(bytes: () => Uint8Array | Promise<Uint8Array>): ReadableStream<Uint8Array> {
  return new ReadableStream<Uint8Array>(
    {
      async pull(controller) {
        const chunk = await bytes();
        if (chunk.length > 0) controller.enqueue(chunk);
        controller.close();
      },
    },
    { highWaterMark: 0 },
  );
}

export function concat(chunks: Uint8Array[]): Uint8Array<ArrayBuffer> {
  const whole = new Uint8Array(chunks.reduce((sum, { length }) => sum + length, 0));
  let offset = 0;
  for (const chunk of chunks) {
    whole.set(chunk, offset);
    offset += chunk.length;
  }
  return whole;
}

// The `buffer` package, with the base64url encoding that it lacks.

import { Buffer as Untyped } from "buffer/index.js";

export const Buffer = Untyped as unknown as BufferConstructor;
export const { atob, btoa, Blob, File } = globalThis;

type Method = (this: unknown, ...args: unknown[]) => unknown;

/** Its base64 decoder takes both alphabets. `finish` turns the result of encoding into the other. */
function acceptBase64Url(target: object, name: string, position: number, finish = (result: unknown) => result): void {
  const original = Reflect.get(target, name) as Method;
  const method: Method = function (...args) {
    if (args[position] !== "base64url") return original.apply(this, args);
    return finish(original.apply(this, args.with(position, "base64")));
  };
  Reflect.set(target, name, method);
}

acceptBase64Url(Buffer, "from", 1);
acceptBase64Url(Buffer, "byteLength", 1);
acceptBase64Url(Buffer, "isEncoding", 0);
acceptBase64Url(Buffer.prototype as object, "toString", 0, (text) =>
  (text as string).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", ""),
);

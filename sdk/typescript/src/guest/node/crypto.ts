// Random values and hashes. The random values come from the trial's seed.

import { hmac } from "@noble/hashes/hmac.js";
import { md5, sha1 } from "@noble/hashes/legacy.js";
import { sha224, sha256, sha384, sha512 } from "@noble/hashes/sha2.js";

import { unavailable } from "../problem.js";
import { Buffer } from "./buffer.js";

/** The most that `getRandomValues` gives in one call. */
const RANDOM_BYTES = 65_536;
const HASHES = new Map(Object.entries({ md5, sha1, sha224, sha256, sha384, sha512 }));

type Data = string | ArrayBufferView;

export const webcrypto = crypto;
export const { subtle } = crypto;
export const randomUUID = () => crypto.randomUUID();
export const getRandomValues = (array: Uint8Array) => crypto.getRandomValues(array);

function bytesOf(data: Data, encoding?: BufferEncoding): Uint8Array {
  return typeof data === "string"
    ? Buffer.from(data, encoding)
    : new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

export function randomFillSync<View extends ArrayBufferView>(view: View): View {
  const bytes = bytesOf(view);
  for (let offset = 0; offset < bytes.length; offset += RANDOM_BYTES) {
    crypto.getRandomValues(bytes.subarray(offset, offset + RANDOM_BYTES));
  }
  return view;
}

export function randomBytes(size: number, callback?: (error: null, bytes: Buffer) => void): Buffer | undefined {
  const bytes = randomFillSync(Buffer.alloc(size));
  if (!callback) return bytes;
  process.nextTick(callback, null, bytes);
  return undefined;
}

export function randomInt(first: number, second?: number): number {
  const [min, max] = second === undefined ? [0, first] : [first, second];
  if (!Number.isSafeInteger(min) || !Number.isSafeInteger(max) || max <= min) {
    throw new RangeError('"min" and "max" must be safe integers, and "max" the greater');
  }
  return min + Math.floor(Math.random() * (max - min));
}

export function timingSafeEqual(left: ArrayBufferView, right: ArrayBufferView): boolean {
  if (left.byteLength !== right.byteLength) throw new RangeError("Input buffers must have the same byte length");
  // Virtual time has nothing to leak.
  return Buffer.from(bytesOf(left)).equals(Buffer.from(bytesOf(right)));
}

class Hash {
  constructor(private readonly state: { update(bytes: Uint8Array): unknown; digest(): Uint8Array }) {}

  update(data: Data, encoding?: BufferEncoding): this {
    this.state.update(bytesOf(data, encoding));
    return this;
  }

  digest(encoding?: BufferEncoding): Buffer | string {
    const digest = Buffer.from(this.state.digest());
    return encoding ? digest.toString(encoding) : digest;
  }
}

function algorithm(name: string): typeof sha256 {
  return (HASHES.get(name.toLowerCase().replace("-", "")) ?? unavailable(`the hash ${name}`)) as typeof sha256;
}

export const createHash = (name: string) => new Hash(algorithm(name).create());
export const createHmac = (name: string, key: Data) => new Hash(hmac.create(algorithm(name), bytesOf(key)));

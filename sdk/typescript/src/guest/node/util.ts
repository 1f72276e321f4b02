// What Node has added to `util` since the package of that name was taken from it.

export const { TextDecoder, TextEncoder } = globalThis;

const custom = Symbol.for("nodejs.util.promisify.custom");

type Callable = (...args: unknown[]) => unknown;

export function promisify(original: Callable & { [custom]?: Callable }): Callable {
  if (typeof original !== "function") throw new TypeError('The "original" argument must be of type function');
  function promised(this: unknown, ...args: unknown[]): Promise<unknown> {
    return new Promise((resolve, reject) => {
      original.call(this, ...args, (error: Error | null, value: unknown) => {
        if (error) reject(error);
        else resolve(value);
      });
    });
  }
  // A stand-in for a missing function has no symbols, so it fails only when it is called.
  return original[custom] ?? promised;
}

promisify.custom = custom;

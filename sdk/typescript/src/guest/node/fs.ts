import { moduleOf } from "./absent.js";
import type { Options } from "./files.js";
import * as promised from "./fs-promises.js";

export { existsSync, readdirSync, readFileSync } from "./files.js";

type Callback = (error: unknown, value?: unknown) => void;

function withCallback(read: (path: string, options?: Options) => Promise<unknown>) {
  return (path: string, ...rest: [Callback] | [Options, Callback]): void => {
    const [options, callback] = rest.length === 1 ? [undefined, rest[0]] : rest;
    read(path, options).then(
      (value) => {
        process.nextTick(callback, null, value);
      },
      (error: unknown) => {
        process.nextTick(callback, error);
      },
    );
  };
}

export const readFile = withCallback(promised.readFile);
export const readdir = withCallback(promised.readdir);
export const promises = moduleOf("node:fs/promises", promised);

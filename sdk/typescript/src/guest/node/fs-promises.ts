import { type Options, readdirSync, readFileSync } from "./files.js";

function promised<Value>(read: (path: string, options?: Options) => Value) {
  return (path: string, options?: Options) =>
    new Promise<Value>((resolve) => {
      resolve(read(path, options));
    });
}

export const readFile = promised(readFileSync);
export const readdir = promised(readdirSync);

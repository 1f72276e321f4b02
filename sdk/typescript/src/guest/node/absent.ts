// Stands in for what Node has and a component cannot. Importing it is harmless, and using it is a problem.

import { unavailable } from "../problem.js";

/** Names that are read in order to learn what a value is. */
const PROBES = ["then", "__esModule", "toJSON", "default"];

function isMember(key: string | symbol): key is string {
  return typeof key === "string" && !PROBES.includes(key);
}

function absent(name: string): unknown {
  const fail = () => unavailable(name);
  // A constructor, so that a class may extend it.
  return new Proxy(function () {}, {
    apply: fail,
    construct: fail,
    get(target, key) {
      if (key === Symbol.toPrimitive) return fail;
      return key in target || !isMember(key) ? (Reflect.get(target, key) as unknown) : absent(`${name}.${key}`);
    },
  });
}

/** A module that has `members`, and a stand-in under any other name. */
export function moduleOf(name: string, members: object = {}): object {
  // On the prototype, which esbuild keeps when it copies a CommonJS module for an `import`.
  const rest = new Proxy(
    {},
    {
      get: (target, key) =>
        key in target || !isMember(key) ? (Reflect.get(target, key) as unknown) : absent(`${key} of ${name}`),
    },
  );
  return Object.create(rest, Object.getOwnPropertyDescriptors({ ...members })) as object;
}

export function addon(path: string): never {
  unavailable(`the native addon ${path}`);
}

// The engine has no Unicode tables, so `\p{…}` is a syntax error. The builder turns such literals into calls of
// `RegExp`, and supplies the characters of every property that the bundle spells out.

import { refuse } from "./problem.js";
import { build } from "./stack.js";

const Engine = RegExp;

function expand(pattern: string, nests: boolean): string {
  let depth = 0;
  return pattern.replace(/\\[pP]\{[^}]*\}|\\[^]|[[\]]/g, (token) => {
    if (token === "[") depth = nests ? depth + 1 : 1;
    if (token === "]") depth = Math.max(depth - 1, 0);
    if (token.length <= 2) return token;
    const characters =
      build.properties[token] ?? refuse(`${token} in a regular expression is not available in a component`);
    return depth > 0 && !nests ? characters : `[${characters}]`;
  });
}

function construct(args: unknown[], subclass: object): RegExp {
  const [pattern, flags = pattern instanceof Engine ? pattern.flags : ""] = args;
  const source = pattern instanceof Engine ? pattern.source : pattern;
  if (typeof source !== "string" || !/\\[pP]\{/.test(source) || !/[uv]/.test(String(flags))) {
    return Reflect.construct(Engine, args, subclass as RegExpConstructor) as RegExp;
  }
  const regexp = Reflect.construct(
    Engine,
    [expand(source, String(flags).includes("v")), flags],
    subclass as RegExpConstructor,
  ) as RegExp;
  // zod copies `source` into the JSON Schema that the model gets.
  return Object.defineProperty(regexp, "source", { value: source });
}

export const UnicodeRegExp: RegExpConstructor = new Proxy(Engine, {
  apply: (_, __, args: unknown[]) => construct(args, Engine),
  construct: (_, args: unknown[], subclass) => construct(args, subclass === UnicodeRegExp ? Engine : subclass),
});

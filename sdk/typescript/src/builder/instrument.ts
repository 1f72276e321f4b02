// Rewrites what the engine cannot parse, and makes the project's own code call the runtime's hooks.
// It adds and removes no line.

import { type AnyNode, type Function as FunctionNode, type Literal, parse } from "acorn";
import { fullAncestor } from "acorn-walk";

import { HOOKS, MISSING_GLOBALS, placeOf, type SourceFile } from "../guest/protocol.js";

export interface Origin {
  file: SourceFile;
  /** Zero if it is not known. */
  line: number;
}

type Edit = [start: number, end: number, text: string];

const LOCALE_METHODS = ["toLocaleString", "toLocaleDateString", "toLocaleTimeString", "localeCompare"];

export function instrument(text: string, origins: Map<number, Origin>): { text: string; warnings: string[] } {
  const edits: Edit[] = [];
  const warnings = new Map<string, string>();
  const program = parse(text, { ecmaVersion: "latest", sourceType: "module", locations: true });
  fullAncestor(program, (node, _, ancestors) => {
    const parent = ancestors.at(-2);
    if (node.type === "Literal") edits.push(...deferRegExp(node));
    const origin = origins.get(node.loc?.start.line ?? 0);
    if (origin?.file.owner !== "project") return;
    if ("async" in node && node.async && !node.generator) edits.push(...watchCalls(text, node, parent, origin));
    if (node.type === "Identifier") edits.push(...hookName(node, parent));
    const method = node.type === "MemberExpression" && node.property.type === "Identifier" ? node.property.name : "";
    if (LOCALE_METHODS.includes(method) && !warnings.has(method)) {
      const place = placeOf(origin);
      warnings.set(
        method,
        `${place}: a component has no locale data, so ${method} may give another result than in Node`,
      );
    }
  });
  return { text: apply(text, edits), warnings: [...warnings.values()] };
}

/** The runtime's `RegExp` knows Unicode properties, and the engine's parser does not. */
function deferRegExp({ regex, start, end }: Literal): Edit[] {
  if (!regex || !/[uv]/.test(regex.flags) || !/\\[pP]\{/.test(regex.pattern)) return [];
  return [[start, end, ` new globalThis.RegExp(${JSON.stringify(regex.pattern)}, "${regex.flags}")`]];
}

/** `async function f(a) {…}` becomes `function f($0, ...$) { return watch((async (a) => {…})($0, ...$)); }`. */
function watchCalls(text: string, node: FunctionNode, parent: AnyNode | undefined, { file }: Origin): Edit[] {
  const required = node.params.findIndex(({ type }) => type === "AssignmentPattern" || type === "RestElement");
  // Named parameters keep the function's `length`.
  const named = node.params.slice(0, required < 0 ? undefined : required).map((_, index) => `${HOOKS}$${index}`);
  const list = `(${[...named, `...${HOOKS}$`].join(", ")})`;
  const open = `${HOOKS}.watch((async `;
  if (node.type === "ArrowFunctionExpression") {
    return [
      [node.start, node.start + "async".length, `${list} => ${open}`],
      [node.end, node.end, `)${list})`],
    ];
  }
  const isMethod = parent?.type === "MethodDefinition" || (parent?.type === "Property" && parent.method);
  // That method is esbuild's, and holds a module's top level.
  if (isMethod && parent.key.type === "Literal" && parent.key.value === file.path) return [];
  const keyword = text.indexOf("async", isMethod ? parent.start : node.start);
  const parameters = isMethod ? node.start : text.indexOf("(", node.start);
  return [
    [keyword, keyword + "async".length, ""],
    [parameters, parameters, `${list} { return ${open}`],
    [node.body.start, node.body.start, "=> "],
    [node.end, node.end, `)${list}); }`],
  ];
}

/** The use of something that is missing is then a problem even if it is caught. A `typeof` is left alone. */
function hookName({ name, start, end }: AnyNode & { name: string }, parent: AnyNode | undefined): Edit[] {
  if (name === "__require" && parent?.type === "CallExpression") return [[start, end, `${HOOKS}.load`]];
  const isUsed = parent?.type === "NewExpression" || parent?.type === "MemberExpression";
  // The name may be a local's, or a polyfill's. A semicolon ends every statement of esbuild's, so a bracket can start one.
  return isUsed && MISSING_GLOBALS.includes(name)
    ? [[start, end, `(typeof ${name} === "undefined" ? ${HOOKS}.missing("${name}") : ${name})`]]
    : [];
}

/** Edits at one place stay in the order of the walk, which is innermost first. */
function apply(text: string, edits: Edit[]): string {
  const pieces: string[] = [];
  let position = 0;
  for (const [start, end, replacement] of edits.sort(([left], [right]) => left - right)) {
    pieces.push(text.slice(position, start), replacement);
    position = end;
  }
  return pieces.join("") + text.slice(position);
}

import { refuse } from "./problem.js";
import { build } from "./stack.js";

/** Evaluates the project's modules, the first time that it is called. */
export type Program = () => Promise<Record<string, unknown>>;

/** The first of `names` that the entry exports as a function. */
export async function exported(program: Program, names: string[]): Promise<unknown> {
  const module = await program();
  // What a CommonJS module exports is all under `default`.
  const candidates = [module, Object(module.default) as typeof module].flatMap((scope) =>
    names.map((name) => scope[name]),
  );
  return (
    candidates.find((value) => typeof value === "function") ?? refuse(`what ${build.entry} exports is not a function`)
  );
}

/** The tool's endpoint answered with something other than a return value. */
export class ToolError extends Error {
  override name = "ToolError";

  constructor(
    message: string,
    readonly status: number,
    readonly body: string,
  ) {
    super(message);
  }
}

/** The connection to the tool's endpoint broke before the whole answer came. */
export class ToolConnectionError extends Error {
  override name = "ToolConnectionError";
  /** Node's code for the failure, such as ECONNRESET, which retry helpers look for. */
  readonly code: string | undefined;

  constructor(url: string, cause: Error & { code?: string }) {
    super(`POST ${url} failed: ${cause.message}`, { cause });
    this.code = cause.code;
  }
}

const BUILT_IN = [Error, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];

export function describe(error: unknown): string {
  const { name, message } = Object(error) as { name?: unknown; message?: unknown };
  const raised = {
    type: typeof name === "string" ? name : "Error",
    message: typeof message === "string" ? message : String(error),
  };
  return JSON.stringify({ raised });
}

/** Builds a recorded error so that it prints as it did: that text often goes to the model. */
export function revive(body: string): Error | undefined {
  let raised: { type?: unknown; message?: unknown } | undefined;
  try {
    ({ raised } = JSON.parse(body) as { raised?: typeof raised });
  } catch {
    return undefined;
  }
  if (typeof raised?.type !== "string" || typeof raised.message !== "string") return undefined;
  const { type, message } = raised;
  const builtIn = BUILT_IN.find((kind) => kind.name === type);
  // Other classes cannot be found by name.
  return builtIn ? new builtIn(message) : Object.assign(new ToolError(message, 500, body), { name: type });
}

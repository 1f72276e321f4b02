// Keys that mark the options which frameworks pass second. They hold ids of one run.
const OPTION_KEYS = ["abortSignal", "signal", "toolCallId", "toolCall", "configurable"];

export function requestBody(args: unknown[]): string {
  const [first, second] = args;
  if (isPlainObject(first)) {
    return JSON.stringify(Object.fromEntries(Object.entries(first).map(([key, value]) => [key, sendable(value)])));
  }
  const isOptions = second instanceof AbortSignal || (isObject(second) && OPTION_KEYS.some((key) => key in second));
  return JSON.stringify({ args: (isOptions ? [first] : args).map(sendable) });
}

export function responseBody(name: string, value: unknown): string {
  try {
    return stringify(value ?? null);
  } catch (cause) {
    throw new TypeError(`Bulwark cannot record what the tool ${name} returned: ${(cause as Error).message}`, { cause });
  }
}

export function findSignal(options: unknown): AbortSignal | undefined {
  if (!isObject(options)) return undefined;
  return [options, options.abortSignal, options.signal].find((value) => value instanceof AbortSignal);
}

/** The value as plain JSON data, or undefined if it has no such form. */
function sendable(value: unknown): unknown {
  try {
    return JSON.parse(stringify(value));
  } catch {
    return undefined;
  }
}

function stringify(value: unknown): string {
  const text = JSON.stringify(value, replace) as string | undefined;
  if (text === undefined) throw new TypeError(`a ${typeof value} has no JSON form`);
  return text;
}

// JSON.stringify would silently write each of these as {}.
function replace(_key: string, value: unknown): unknown {
  if (value instanceof Set) return [...value];
  if (value instanceof Map) return Object.fromEntries(value);
  if (
    isObject(value) &&
    (Symbol.asyncIterator in value || (Symbol.toStringTag in value && !ArrayBuffer.isView(value)))
  ) {
    throw new TypeError(`${Object.prototype.toString.call(value)} has no JSON form`);
  }
  return value;
}

function isObject(value: unknown): value is Record<PropertyKey, unknown> {
  return typeof value === "object" && value !== null;
}

function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (!isObject(value)) return false;
  // Not a comparison with Object.prototype, which fails across realms such as Jest's.
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

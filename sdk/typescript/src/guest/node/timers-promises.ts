import { setImmediate as immediate } from "../timers.js";

export { sleep as setTimeout } from "../timers.js";

export function setImmediate(value?: unknown): Promise<unknown> {
  return new Promise((resolve) => immediate(resolve, value));
}

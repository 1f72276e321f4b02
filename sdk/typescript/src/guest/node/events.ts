// The `events` package, with the functions that Node has added since.

import Untyped from "events/events.js";

import { unavailable } from "../problem.js";

export default Object.assign(Untyped as object, {
  // Only a warning depends on the limit.
  setMaxListeners: () => undefined,
  on: () => unavailable("on of node:events"),
  addAbortListener: () => unavailable("addAbortListener of node:events"),
  getEventListeners: () => unavailable("getEventListeners of node:events"),
});

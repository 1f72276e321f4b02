export { ToolConnectionError, ToolError } from "./errors.js";
export { tool, type ToolOptions } from "./tool.js";

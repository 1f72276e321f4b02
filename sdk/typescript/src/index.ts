export { agent, type Agent } from "./agent.js";
export { ToolConnectionError, ToolError } from "./errors.js";
export { tool, type ToolOptions } from "./tool.js";

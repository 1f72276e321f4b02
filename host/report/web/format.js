// Numbers, times and verdicts, written as the terminal writes them.

export const OLD_CLAIM = "proven under the old claim";

const VERDICTS_BY_TONE = {
  good: ["proven", "held", "verified", "approved", "passed", "compiled"],
  bad: ["not proven", "did not hold", "violated", "blocked", "failed", "not compiled", "could not start"],
  warn: ["gave up", "warning", "timeout", "inconclusive", "incomplete", "interrupted", OLD_CLAIM],
  busy: ["running"],
};
const COMMAND_NAMES = { chaos: "Attack", fix: "Attack → Fix → Prove" };

/** The terminal rounds a half to the even digit. */
const WHOLE_NUMBER = { maximumFractionDigits: 0, roundingMode: "halfEven", signDisplay: "negative" };

const MODEL_NAMES = {
  scripted: "No real model",
  replayed: "Recorded model answers",
  simulated: "Simulated model",
  live: "Live model",
};

export const STAGE_NAMES = { before: "As it stands", after: "With the fixes", proof: "Proof, on unused seeds" };

/** @param {number} value @returns {string} */
export function whole(value) {
  return (value || 0).toLocaleString("en-US", WHOLE_NUMBER);
}

/** @param {number} value @param {string} noun @returns {string} */
export function count(value, noun) {
  return `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/**
 * Never 100% or 0% unless it is exactly that.
 * @param {number | null} share
 * @returns {string}
 */
export function percent(share) {
  if (share === null || share === undefined) return "unknown";
  if (share === 0 || share === 1) return `${share * 100}%`;
  const points = Math.min(99.9, Math.max(0.1, share * 100));
  // Only .25 and .75 are exact halves. The terminal rounds both to the even digit, and `toFixed` rounds both up.
  return `${(points % 1 === 0.25 ? points - 0.05 : points).toFixed(1)}%`;
}

/**
 * A share that was chosen, with the digits that it has.
 * @param {number} share
 * @returns {string}
 */
export function exactPercent(share) {
  return `${Number((share * 100).toFixed(7))}%`;
}

/**
 * How often the rules held and the goal was met. A share that the run did not keep is unknown.
 * @param {...{rules_held?: number | null, goal_met?: number | null}} stages Before, and perhaps after.
 * @returns {string[]}
 */
export function rulesAndGoal(...stages) {
  const course = (name) => {
    const shares = stages.map((stage) => stage[name] ?? null);
    return shares.every((share) => share === null) ? percent(null) : shares.map(percent).join(" → ");
  };
  return [`Rules held: ${course("rules_held")}`, `Goal met: ${course("goal_met")}`];
}

/** @param {number[]} bounds @returns {string} */
export function span95([low, high]) {
  return `${percent(low)} to ${percent(high)}`;
}

/** @param {{amount: number, currency: string}} risk @returns {string} */
export function money({ amount, currency }) {
  return `${amount <= -0.5 ? "-" : ""}${currency}${whole(Math.abs(amount))}`;
}

/** @param {number} ms @returns {string} */
export function duration(ms) {
  return ms < 1000 ? `${whole(ms)} ms` : `${Number((ms / 1000).toFixed(2)).toLocaleString("en-US")} s`;
}

/**
 * In the reader's own zone.
 * @param {string} time RFC 3339
 * @param {"short" | "medium"} timeStyle
 * @returns {string}
 */
export function moment(time, timeStyle = "short") {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle });
}

/** @param {string} word Such as `not_fixed`. @returns {string} */
export function titled(word) {
  return word.charAt(0).toUpperCase() + word.slice(1).replace(/[-_]/g, " ");
}

/** @param {string} verdict @returns {import("./dom.js").Tone} */
export function toneOf(verdict) {
  return Object.keys(VERDICTS_BY_TONE).find((tone) => VERDICTS_BY_TONE[tone].includes(verdict)) ?? "plain";
}

/** @param {string} verb @returns {string} */
export function commandName(verb) {
  return COMMAND_NAMES[verb] ?? titled(verb);
}

/** @param {{hermetic?: boolean, native?: any}} ran A scorecard, a search or a trial. @returns {string | false} */
export function clockName({ hermetic, native }) {
  if (hermetic === undefined) return false;
  if (hermetic) return "Virtual time";
  return native?.clock === "virtual" ? "Virtual time, but the agent does not repeat" : "Real time";
}

/** @param {string | undefined} kind Where the answers of the agent's model came from. @returns {string | false} */
export function modelName(kind) {
  return MODEL_NAMES[kind] ?? false;
}

/** @param {string | null} fault @returns {string} */
export function faultName(fault) {
  return fault ?? "No fault";
}

/** @param {any} strike The trials in which a fault struck one call first. @returns {string} */
export function strikeInWords({ endpoint, call, trials, passed, goal_met }) {
  const place = endpoint === null ? "the start" : call === 0 ? endpoint : `${endpoint}, call ${call}`;
  return `${place}: ${whole(passed)} of ${whole(trials)} pass, and ${whole(goal_met)} meet the goal`;
}

/** @param {{endpoint: string | null, says: string, location: string | null}} link @returns {string} */
export function weakLink({ endpoint, says, location }) {
  return `${endpoint ? `${endpoint}: ` : ""}${says}${location ? ` (${location})` : ""}`;
}

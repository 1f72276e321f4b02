// Pass rates, each drawn with its 95% interval.

import { runLink } from "./api.js";
import { drawing, el } from "./dom.js";
import { commandName, moment, percent, rulesAndGoal, span95 } from "./format.js";

/** @typedef {{rate: number, ci95: number[], rules_held?: number | null, goal_met?: number | null}} Rate */

const TREND_RUNS = 24;
const TREND_CHARTS = 3;
const RATE_NAMES = { before: "As it stands", after: "With the fixes" };

/** @param {"before" | "after"} stage @param {Rate} rate @returns {HTMLElement} */
function rangeMark(stage, { rate, ci95: [low, high] }) {
  return el(
    `span.range.${stage}`,
    { css: { "--low": low, "--high": high, "--rate": rate } },
    el("span.whisker"),
    el("span.point"),
  );
}

/** @param {{before?: Rate, after?: Rate}} rates @returns {["before" | "after", Rate][]} */
function knownRates(rates) {
  return Object.keys(RATE_NAMES)
    .filter((stage) => rates[stage])
    .map((stage) => [stage, rates[stage]]);
}

/** @param {{before?: Rate, after?: Rate}} rates @returns {string} */
function ratesInWords(rates) {
  const say = ([stage, { rate, ci95 }]) => `${RATE_NAMES[stage]}: ${percent(rate)} (95% interval: ${span95(ci95)})`;
  const known = knownRates(rates);
  return [...known.map(say), ...rulesAndGoal(...known.map(([, rate]) => rate))].join(". ");
}

/**
 * On a line from 0% to 100%.
 * @param {{before?: Rate, after?: Rate}} rates
 * @returns {HTMLElement}
 */
export function intervalLine(rates) {
  const label = ratesInWords(rates);
  return el(
    "span.interval",
    { role: "img", "aria-label": label, title: label },
    knownRates(rates).map((known) => rangeMark(...known)),
  );
}

/**
 * Draws a chart for each of the latest series of runs. Rates under other faults or rules cannot be compared, so a
 * run with no other of its series, or whose series is unknown, is in no chart.
 * @param {any[]} runs Of one target, the newest first.
 * @returns {HTMLElement[]}
 */
export function trendCharts(runs) {
  const known = runs.filter((run) => run.headline?.before && run.headline.series);
  const series = [...Map.groupBy(known, (run) => run.headline.series.key).values()];
  return series
    .filter((alike) => alike.length > 1)
    .slice(0, TREND_CHARTS)
    .map(trendChart);
}

/** @param {any[]} runs Of one series, the newest first. @returns {HTMLElement} */
function trendChart(runs) {
  const measured = runs.slice(0, TREND_RUNS).reverse();
  const column = (run) => {
    const label = `${commandName(run.command)}, ${moment(run.started)}. ${ratesInWords(run.headline)}`;
    const marks = knownRates(run.headline).map((known) => rangeMark(...known));
    return el("a", { href: runLink(run.id), "aria-label": label, title: label }, marks);
  };
  const course = measured.map((run, at) => `${at + 0.5} ${1 - run.headline.before.rate}`);
  const line = drawing("trend-line", `0 0 ${measured.length} 1`, `M${course.join("L")}`);
  line.setAttribute("preserveAspectRatio", "none");
  const drawn = Object.entries(RATE_NAMES).filter(([stage]) => measured.some((run) => run.headline[stage]));
  const key = drawn.map(([stage, name]) => el(`span.key.${stage}`, el("span.point"), name));
  return el(
    "figure.trend",
    el("figcaption", el("span.label", `Resilience under ${runs[0].headline.series.says}, with 95% intervals`), key),
    el(
      ".trend-scale",
      { "aria-hidden": "true" },
      ["100%", "50%", "0%"].map((mark) => el("span", mark)),
    ),
    el(".trend-plot", line, measured.map(column)),
    el(".trend-dates", el("span", moment(measured[0].started)), el("span", moment(measured.at(-1).started))),
  );
}

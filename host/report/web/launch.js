// The form that starts a run.

import { get, keepSecret, post, runLink } from "./api.js";
import { banner, bullets, disclosure, el, fill, pageHead, prose, section } from "./dom.js";
import { commandName, count, whole } from "./format.js";

/** The target that was last chosen, so that the form comes back to it. */
let chosenTarget = null;

/** @param {any} target @param {boolean} checked @param {() => void} onchange @returns {HTMLElement} */
function targetChoice({ name, error, faults, rules, hermetic }, checked, onchange) {
  const about = error
    ? "Cannot be loaded"
    : `${count(faults.length, "fault")} · ${count(rules.length, "rule")}${hermetic ? "" : " · native"}`;
  return el(
    "label.card.choice",
    el("input", { type: "radio", name: "target", value: name, checked, onchange }),
    el("span", el("strong", name), el("span.muted", about)),
  );
}

/** @param {any} fault @returns {HTMLElement} */
function faultChoice({ name, about, runs, source, hits }) {
  const box = el("input", { type: "checkbox", name: "fault", value: name, checked: runs === "always" });
  const title = el(
    "span.choice-title",
    el("strong", name),
    !["always", "by-name"].includes(runs) && el("span.tag", runs),
  );
  return el(
    "label.choice",
    { title: `From ${source}` },
    box,
    el("span", title, el("span.muted", about ?? hits.join(", "))),
  );
}

/** @param {any} target @returns {import("./dom.js").Child} */
function targetDetail({ error, faults, rules }) {
  if (error) return banner("bad", "This target cannot be loaded", el("pre", error));
  const list = el(".fault-choices", { role: "group", "aria-label": "Faults" }, faults.map(faultChoice));
  const picker = (name, checked) => {
    const onclick = () => list.querySelectorAll("input").forEach((box) => (box.checked = checked));
    return el("button.small", { type: "button", onclick, "aria-label": `${name} of the faults` }, name);
  };
  const ruleList = disclosure(".fold.rule-list", `${count(rules.length, "rule")} must hold in every trial`, () =>
    bullets(rules),
  );
  return section("Faults", el(".actions", picker("All", true), picker("None", false)), el(".card", list, ruleList));
}

/** @param {string} name @param {HTMLElement} control @returns {HTMLElement} */
export function field(name, control) {
  return el("label.field", el("span", name), control);
}

/**
 * What `POST api/runs` is sent.
 * @param {FormData} form
 * @param {string} verb
 * @param {any} target
 * @returns {object}
 */
function orderFrom(form, verb, target) {
  const [faults, usual] = [form.getAll("fault"), target.faults.filter((fault) => fault.runs === "always")];
  const isUsual = faults.length === usual.length && usual.every(({ name }) => faults.includes(name));
  if (faults.length === 0 && !isUsual) throw new Error("Choose at least one fault.");
  const number = (name) => (form.get(name) === "" ? undefined : Number(form.get(name)));
  const fixer = verb === "fix" ? form.get("fixer") : undefined;
  // A fault that is asked for by name must fire, which the usual ones of a pack need not.
  return {
    target: target.name,
    command: verb,
    faults: isUsual ? [] : faults,
    fixer,
    trials: number("trials"),
    seed: number("seed"),
    slo: verb === "fix" ? number("slo") : undefined,
  };
}

/**
 * @param {{max_trials: number, model: string | null, public: boolean}} offer
 * @param {HTMLElement} complaint
 */
function runPanel({ max_trials, model, public: isPublic }, complaint) {
  const fixers = [
    el("option", { value: "playbook" }, "Playbook"),
    el("option", { value: "model", disabled: !model }, model ?? "A model (none is set)"),
  ];
  return el(
    ".card.padded.panel",
    el(
      ".fields",
      field(
        "Trials per fault",
        el("input", { type: "number", name: "trials", min: 1, max: max_trials, placeholder: "Default" }),
      ),
      field(
        "Seed",
        el("input", { type: "number", name: "seed", min: 0, max: Number.MAX_SAFE_INTEGER, placeholder: "Default" }),
      ),
    ),
    el(
      ".fields",
      field("Fixer", el("select", { name: "fixer" }, fixers)),
      field(
        "Pass rate to prove",
        el("input", { type: "number", name: "slo", min: 0, max: 1, step: "any", placeholder: "0.99" }),
      ),
    ),
    el("button.primary", { value: "fix" }, commandName("fix")),
    el("button", { value: "chaos" }, commandName("chaos")),
    complaint,
    el(
      "p.muted",
      isPublic
        ? `This dashboard is public. A run has at most ${whole(max_trials)} trials per fault, and anyone can see it.`
        : "Attack only measures. The whole loop also finds fixes, and proves them on seeds that Blue never saw.",
    ),
  );
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function launchView({ signal, fail }) {
  const offer = await get("targets", signal);
  const [detail, complaint] = [el(".stack"), el("p.complaint", { role: "alert" })];
  let target =
    [chosenTarget, "refundbot"].map((name) => offer.targets.find((other) => other.name === name)).find(Boolean) ??
    offer.targets[0];
  let isStarting = false;
  const choose = (chosen) => {
    [target, chosenTarget] = [chosen, chosen.name];
    fill(detail, targetDetail(chosen));
  };
  const start = async (event) => {
    event.preventDefault();
    if (isStarting || target.error) return;
    isStarting = true;
    try {
      const run = await post("runs", orderFrom(new FormData(event.target), event.submitter.value, target));
      keepSecret(`ticket ${run.id}`, run.ticket);
      location.hash = runLink(run.id);
    } catch (error) {
      if (error.recorded) location.hash = runLink(error.recorded, "", { recorded: 1 });
      else if (error.code === "unauthorized") fail(error);
      else fill(complaint, prose(error.message));
    }
    isStarting = false;
  };
  choose(target);
  const choices = offer.targets.map((other) => targetChoice(other, other === target, () => choose(other)));
  return [
    pageHead({
      title: "Break an agent on purpose",
      facts: ["Red injects faults, Blue proposes fixes, and the Judge accepts only what it can prove."],
    }),
    el(
      "form.launch",
      { onsubmit: start },
      el(
        ".stack",
        section("Target", null, el(".targets", { role: "radiogroup", "aria-label": "Target" }, choices)),
        detail,
      ),
      section("Run", null, runPanel(offer, complaint)),
    ),
  ];
}

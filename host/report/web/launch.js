// The form that starts a run.

import { get, isPublic, recall, remember } from "./api.js";
import { banner, bullets, disclosure, el, fill, pageHead, section } from "./dom.js";
import { commandName, count, whole } from "./format.js";
import { faultsToAsk, startRun } from "./start.js";

/** The fields that keep their values whatever the target is. */
const SETTINGS = ["trials", "seed", "fixer", "slo"];

/** @returns {{target?: string, faults: [string, string[]][], values: Record<string, string>}} */
function savedForm() {
  return { faults: [], values: {}, ...JSON.parse(recall("form")) };
}

/** Keeps the form's settings, and the faults of its target. @param {HTMLFormElement} form @param {any} target */
function saveForm(form, target) {
  const [data, faults] = [new FormData(form), new Map(savedForm().faults)];
  // The usual faults are not saved, so that one which is added to the target later is among them.
  const names = data.getAll("fault");
  if (names.length > 0 && faultsToAsk(names, target).length === 0) faults.delete(target.name);
  else if (!target.error) faults.set(target.name, names);
  const values = Object.fromEntries(SETTINGS.map((name) => [name, data.get(name) ?? ""]));
  remember("form", JSON.stringify({ target: target.name, faults: [...faults], values }));
}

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

/** @param {any} fault @param {string[] | undefined} chosen The faults that were last chosen. @returns {HTMLElement} */
function faultChoice({ name, about, runs, source, hits }, chosen) {
  const checked = chosen?.includes(name) ?? runs === "always";
  const box = el("input", { type: "checkbox", name: "fault", value: name, checked });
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
function targetDetail({ name: target, error, faults, rules }) {
  if (error) return banner("bad", "This target cannot be loaded", el("pre", error));
  const chosen = new Map(savedForm().faults).get(target);
  const choices = faults.map((fault) => faultChoice(fault, chosen));
  const list = el(".fault-choices", { role: "group", "aria-label": "Faults" }, choices);
  const picker = (name, checked) => {
    const onclick = () => {
      list.querySelectorAll("input").forEach((box) => (box.checked = checked));
      list.dispatchEvent(new Event("change", { bubbles: true }));
    };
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
  if (target.error) throw new Error("This target cannot be loaded.");
  const faults = form.getAll("fault");
  if (faults.length === 0) throw new Error("Choose at least one fault.");
  const number = (name) => (form.get(name) === "" ? undefined : Number(form.get(name)));
  const fixer = verb === "fix" ? (form.get("fixer") ?? undefined) : undefined;
  return {
    target: target.name,
    command: verb,
    faults: faultsToAsk(faults, target),
    fixer,
    trials: number("trials"),
    seed: number("seed"),
    slo: verb === "fix" ? number("slo") : undefined,
  };
}

/**
 * @param {{max_trials: number, model: string | null}} offer
 * @param {HTMLElement} complaint
 */
function runPanel({ max_trials, model }, complaint) {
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
      !isPublic && field("Fixer", el("select", { name: "fixer" }, fixers)),
      field(
        "Pass rate to prove",
        el("input", {
          type: "number",
          name: "slo",
          min: 0,
          max: isPublic ? 0.99 : 1,
          step: "any",
          placeholder: "0.99",
        }),
      ),
    ),
    // Enter presses the first button, so that is the one that is quick and asks no model.
    el("button.primary", { value: "chaos" }, commandName("chaos")),
    el("button", { value: "fix" }, commandName("fix")),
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
  const [detail, complaint, saved] = [el(".stack"), el(".complaint", { role: "alert" }), savedForm()];
  let target =
    [saved.target, "refundbot"].map((name) => offer.targets.find((other) => other.name === name)).find(Boolean) ??
    offer.targets[0];
  const choose = (chosen) => {
    target = chosen;
    fill(detail, targetDetail(chosen));
  };
  const onsubmit = (event) => {
    event.preventDefault();
    saveForm(form, target);
    startRun(() => orderFrom(new FormData(form), event.submitter.value, target), complaint, fail);
  };
  choose(target);
  const choices = offer.targets.map((other) => targetChoice(other, other === target, () => choose(other)));
  const form = el(
    "form.launch",
    { onsubmit, onchange: () => saveForm(form, target) },
    el(
      ".stack",
      section("Target", null, el(".targets", { role: "radiogroup", "aria-label": "Target" }, choices)),
      detail,
    ),
    section("Run", null, runPanel(offer, complaint)),
  );
  for (const [name, value] of Object.entries(saved.values)) {
    const isOffered = value !== "" && form.elements[name] && (value !== "model" || offer.model);
    if (isOffered) form.elements[name].value = value;
  }
  return [
    pageHead({
      title: "Break an agent on purpose",
      facts: ["Red injects faults, Blue proposes fixes, and the Judge accepts only what it can prove."],
    }),
    form,
  ];
}

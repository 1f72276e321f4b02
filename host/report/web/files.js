// A run's patch and documents, and how to take them away.

import { Refusal, isPublic, loadRun, runLink } from "./api.js";
import { markdown, patch } from "./documents.js";
import { banner, command, copyButton, el, icon, pageHead, prose, section } from "./dom.js";
import { trailTo } from "./trial.js";

/** @param {any} run @param {string} path @returns {string} */
export function fileLink(run, path) {
  return runLink(run.id, `file/${path.split("/").map(encodeURIComponent).join("/")}`);
}

/** @param {any} run @returns {HTMLElement | false} */
export function fileList(run) {
  const link = (path) => el("li", el("a", { href: fileLink(run, path) }, icon("file"), path));
  const paths = Object.keys(run.files).sort((one, other) => one.includes("/") - other.includes("/"));
  return paths.length > 0 && section("Files", null, el("ul.files", paths.map(link)));
}

/** @param {string} name @param {string} text @returns {HTMLElement} */
function downloadButton(name, text) {
  const onclick = () => {
    const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    el("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
  };
  return el("button.primary", { type: "button", onclick }, "Download");
}

/**
 * Says how to put a file to use. A run that kept no command for it gets one for the downloaded copy.
 * @param {any} run
 * @param {string} path
 * @returns {import("./dom.js").Child}
 */
function fileUse(run, path) {
  const [kept, name] = [run.file_commands?.[path], path.split("/").at(-1)];
  const [says, general] = name.endsWith(".patch")
    ? ["To apply it", `git apply ${name}`]
    : name === "pull-request.md"
      ? ["To open a pull request for the committed patch with it", `gh pr create --body-file ${name}`]
      : ["To post it on a pull request", `bulwark comment ${name}`];
  const where = kept ? "run this where Bulwark ran" : "download it into the target's folder, and run this there";
  return !isPublic && [el("p.muted", `${says}, ${where}:`), command(kept ?? general)];
}

/** @param {import("./main.js").Route} route @returns {Promise<import("./dom.js").Child>} */
export async function fileView({ id, path, signal }) {
  const run = await loadRun(id, signal);
  if (!Object.hasOwn(run.files ?? {}, path))
    throw new Refusal({ error: { code: "not_found", message: "the run has no such file" } });
  const [text, isPatch] = [run.files[path], path.endsWith(".patch")];
  const wouldNotApply = isPatch && run.redacted_files.includes(path);
  const why =
    "A secret in it is hidden here, so the text below would not apply. The file in the run's folder is whole.";
  const actions = !wouldNotApply && [downloadButton(path.split("/").at(-1), text), copyButton("Copy the file", text)];
  const isUnproven = isPatch && run.result?.proven === false;
  return [
    pageHead({ title: path, trail: trailTo(run), actions }),
    isUnproven &&
      banner(
        "warn",
        "These fixes are not proven",
        run.result.obstacles.map((said) => el("p", prose(said))),
      ),
    wouldNotApply && banner("warn", "Take this patch from the run's folder", el("p", why)),
    (!wouldNotApply || path in run.file_commands) && fileUse(run, path),
    el(".card", isPatch ? patch(text) : markdown(text)),
  ];
}

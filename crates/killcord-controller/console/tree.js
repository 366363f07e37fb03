import { button, byId, count, draw, el, scopeName } from "./dom.js";

/** @import { Branch } from "./api.js" */

const MOST_OPEN = 100;
/** @type {Set<string>} */
export const open = new Set();
let touched = false;

/** @param {string} scope */
export function toggle(scope) {
  touched = true;
  if (!open.delete(scope)) open.add(scope);
  if (open.size > MOST_OPEN) open.delete([...open][0]);
}

/** @param {string} scope */
const depth = (scope) => (scope === "*" ? 0 : scope.split("/").length);

/** @param {Branch} branch */
function row({ scope, workers, silent, is_leaf, held_by }) {
  const text = scope === "*" ? scopeName(scope) : (scope.split("/").at(-1) ?? "");
  const opens = !is_leaf && scope !== "*";
  const name = opens ? button("name", text, "toggle", scope, scope) : el("span.name", text);
  if (opens) name.ariaExpanded = String(open.has(scope));
  const total = el("span.count", workers.toLocaleString("en"));
  total.title = count(workers, "worker");
  const badges = el(
    "span.badges",
    held_by && el(`span.badge.${held_by}`, held_by === "stop" ? "■ stop in force" : "‖ paused"),
    silent > 0 && el("span.badge.silent", `! ${silent} lapsed`),
  );
  const target = scope === "*" ? "everything" : scopeName(scope);
  const item = el(
    "li",
    el("span.label", name, badges),
    total,
    button("small.stop.may-stop", "Stop…", "stop", scope, `Stop ${target}…`),
  );
  item.style.setProperty("--depth", String(depth(scope)));
  return item;
}

/** @param {Branch[]} branches */
export function drawTree(branches) {
  // The first level starts open, and a search opens its way down.
  for (const { scope, is_leaf } of branches) {
    const wanted =
      (!touched && depth(scope) === 1) || (byId("find").value !== "" && branches[0].workers <= 10);
    if (wanted && !is_leaf && scope !== "*" && open.size < MOST_OPEN) open.add(scope);
  }
  const rows = branches.flatMap((branch) => [
    row(branch),
    branch.omitted > 0 &&
      el(
        "li.dim",
        `${count(branch.omitted, "more scope")} under ${scopeName(branch.scope)}; use Find`,
      ),
  ]);
  draw(byId("tree"), ...rows);
}

// The tree of scopes, and the workers with their modes.

import { get, getStatus } from "../api.js";
import { forgetButton } from "../dialogs/forget.js";
import { stopButtons } from "../dialogs/stop.js";
import { live, reloadAll } from "../live.js";
import { heldBadge, workerBadges } from "../meaning.js";
import { address, here, pager, searchBox } from "../page.js";
import { may, seesAllOf } from "../session.js";
import { badge, card, count, el, scopeName, targetOf } from "../ui.js";

/** @import { Branch, Status, Worker } from "../types.js" */

const MOST_OPEN = 100;
/** @type {Record<string, string>} */
const MODES = {
  enforce: "They obey stops, and are held when they are cut off.",
  "fail-open": "They obey the stops that reach them, and go on when they are cut off.",
  observe: "They obey no stop, and only report what one would have done.",
};

/** @type {Set<string>} */
const open = new Set();
let isTouched = false;

/** @param {string} scope */
function toggle(scope) {
  isTouched = true;
  if (!open.delete(scope)) open.add(scope);
  if (open.size > MOST_OPEN) open.delete([...open][0]);
  reloadAll();
}

/** @param {string} scope */
const depth = (scope) => (scope === "*" ? 0 : scope.split("/").length);

/** @param {AbortSignal} cancelled @returns {Promise<Branch[]>} */
async function loadTree(cancelled) {
  /** @type {Branch[]} */
  const branches = (await get("fleet", { open: [...open].join() }, cancelled)).branches;
  // The first level starts open, and so does the way down to a token's own scopes.
  for (const { scope, is_leaf } of isTouched ? [] : branches)
    if (!is_leaf && scope !== "*" && (depth(scope) === 1 || !seesAllOf(scope)))
      if (open.size < MOST_OPEN) open.add(scope);
  return branches;
}

/** @param {Branch} branch */
function branchRow({ scope, workers, silent, is_leaf, omitted, held_by }) {
  // A count above the token's scopes would be of a part, under the name of the whole.
  const isWhole = seesAllOf(scope);
  if (scope === "*" && !isWhole) return null;
  const text = scope === "*" ? scopeName(scope) : (scope.split("/").at(-1) ?? "");
  const opener = { type: "button", "aria-label": scope, "aria-expanded": open.has(scope) };
  return el(
    "li",
    { key: scope, style: { "--depth": depth(scope) } },
    el(
      "div.grows",
      is_leaf || scope === "*"
        ? el("span.name", text)
        : el("button.name", { ...opener, onClick: () => toggle(scope) }, text),
      isWhole && el("span.dim", count(workers, "worker")),
      heldBadge(held_by),
      isWhole && silent > 0 && badge("amber", `! ${silent} silent`),
      omitted > 0 && el("p.dim", `The search finds ${count(omitted, "more scope")} beneath it.`),
    ),
    may("stop", scope) && stopButtons(targetOf({ scope })),
  );
}

/** @param {Worker} worker */
function workerRow(worker) {
  const { serial, name, scopes, watch = [], presence, trouble } = worker;
  const interests = [...scopes, ...watch];
  const mayStop =
    may("stop") &&
    (scopes.some((scope) => may("stop", scope)) || interests.every((scope) => may("stop", scope)));
  const mayForget = may("forget") && interests.every((scope) => may("forget", scope));
  return el(
    "li",
    { key: serial },
    el(
      "div.grows",
      el("strong", name),
      heldBadge(worker.held_by),
      workerBadges(worker),
      el("p.dim", el("code", scopes.join(", "))),
      !!trouble && el("p.error", trouble),
    ),
    presence === "lost" && mayForget && forgetButton(worker),
    mayStop && stopButtons({ worker: name }),
  );
}

/** @param {Status} status */
const showWorkers = ({ workers, workers_total, workers_cursor }) => [
  el(
    "p.dim",
    `${count(workers_total, "worker")}, newest first. These buttons reach only that name.`,
  ),
  el("ul.rows", { id: "workers" }, workers.map(workerRow)),
  pager(workers_cursor),
];

export function fleetView() {
  const { find = "", mode, before } = here().asked;
  const load = (/** @type {AbortSignal} */ cancelled) =>
    getStatus({ find, mode, workers_cursor: before, limit: 25 }, cancelled);
  const modes = [undefined, ...Object.keys(MODES)].map((each) =>
    el(
      "a",
      { href: address("fleet", { find: find || null, mode: each }), "aria-current": each === mode },
      each ?? "any mode",
    ),
  );
  return el(
    "div.cards",
    !find &&
      !mode &&
      card(
        "Scopes",
        live("tree", { load: loadTree }, (branches) =>
          el("ul.rows", { id: "tree" }, branches.map(branchRow)),
        ),
      ),
    card(
      "Workers",
      searchBox("Find a worker", "Part of a name or a scope"),
      el("nav.tabs", { "aria-label": "Modes" }, modes),
      !!mode && el("p", MODES[mode]),
      live(`workers ${location.hash}`, { load }, showWorkers),
    ),
  );
}

// What is in force.

import { get, getStatus } from "../api.js";
import { resumeButton } from "../dialogs/resume.js";
import { live } from "../live.js";
import { confirmed, lifting, title, verdictBadge } from "../meaning.js";
import { address, here, link, pager, searchBox } from "../page.js";
import { limit } from "../session.js";
import { byline, card, el, number, scopeName } from "../ui.js";

/** @import { Status, Verdict } from "../types.js" */

/** @param {Verdict} stop */
const row = (stop) =>
  el(
    "li",
    { key: stop.epoch },
    el(
      "div.grows",
      link(address(`stops/${stop.epoch}`), el("strong", title(stop))),
      verdictBadge(stop),
      byline(stop),
      el("p.dim", confirmed(stop)),
      lifting(stop),
    ),
    resumeButton(stop),
  );

/** @param {Status} status */
function summary({ stops, stops_total, stops_cursor }) {
  const { find, before } = here().asked;
  const where = limit().length > 0 ? ` within ${limit().join(", ")}` : "";
  if (stops_total === 0) return `Nothing is stopped or paused${where}.`;
  const all = `${number(stops_total)} in force${where}`;
  if (!find?.trim()) return `${all}, newest first.`;
  if (stops.length > 0) return `${all}. These match.`;
  return `${all}. None ${stops_cursor || before ? "on this page " : ""}matches.`;
}

export function stopsView() {
  const { find, before } = here().asked;
  const load = (/** @type {AbortSignal} */ cancelled) =>
    getStatus({ find, stops_cursor: before, limit: 25 }, cancelled);
  /** @param {AbortSignal} cancelled @returns {Promise<{scopes: string[]}>} */
  const loadRules = (cancelled) => get("rules", {}, cancelled);
  return card(
    "In force",
    searchBox("Find a stop or a pause", "Part of a scope, a name or a reason"),
    live(`stops ${location.hash}`, { load }, (status) =>
      el(
        "div",
        { id: "in-force" },
        el("p.dim", summary(status)),
        el("ul.rows", status.stops.map(row)),
        pager(status.stops_cursor),
      ),
    ),
    live(
      "rules",
      { load: loadRules, pause: () => 2000 },
      ({ scopes }) =>
        scopes.length > 0 &&
        el("p.dim", `It takes two people to resume ${scopes.map(scopeName).join(", ")}.`),
    ),
  );
}

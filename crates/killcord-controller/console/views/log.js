// The ledger's records, and the drills among them.

import { get, post } from "../api.js";
import { form, openDialog } from "../dialog.js";
import { live } from "../live.js";
import { confirmed, title, verdictBadge } from "../meaning.js";
import { address, go, here, link, pager, searchBox } from "../page.js";
import { may } from "../session.js";
import { badge, button, byline, card, el, field, scopeName, time } from "../ui.js";

/** @import { LogLine } from "../types.js" */

/** @param {LogLine} record */
function headline({
  kind,
  verdict,
  targets = [],
  asked_by,
  workers,
  budget,
  name,
  scope,
  role,
  roles,
  ends,
}) {
  if (verdict) return link(address(`stops/${verdict.epoch}`), title(verdict));
  const lifted = targets.join(", ");
  if (kind === "resume")
    return `Lifted ${lifted}${asked_by ? `, as ${asked_by.join(", ")} asked` : ""}`;
  if (kind === "resume_asked") return `Asked for a second person to lift ${lifted}`;
  const subjects = [
    budget?.name ?? name,
    scope && scopeName(scope),
    roles ?? role,
    workers?.slice(0, 10).join(", "),
    ends && time(ends),
  ];
  const words = kind[0].toUpperCase() + kind.slice(1).replaceAll("_", " ");
  return [words, subjects.filter(Boolean).join(", ")].filter(Boolean).join(": ");
}

/** @param {LogLine} record */
const row = (record) =>
  el(
    "li",
    { key: record.epoch },
    el("span.dim", record.epoch),
    el(
      "div.grows",
      el("strong", headline(record)),
      !!record.verdict && verdictBadge(record.verdict),
      !!record.overridden && badge("amber", "! overrode a lock"),
      byline(record),
      !!record.verdict && el("p.dim", confirmed(record.verdict)),
    ),
  );

/** @param {boolean} drills */
function records(drills) {
  const { find, before } = here().asked;
  /** @param {AbortSignal} cancelled @returns {Promise<{records: LogLine[], cursor: number | null}>} */
  const load = (cancelled) =>
    get("log", { find, drills, targets: true, cursor: before, limit: 50 }, cancelled);
  return live(`log ${location.hash}`, { load }, ({ records, cursor }) => [
    el("ul.rows", { id: "log" }, records.map(row)),
    records.length === 0 &&
      el("p.dim", cursor || before ? "There is none on this page." : "There is none."),
    pager(cursor),
  ]);
}

export const logView = () =>
  card("Log", searchBox("Find a record", "Part of a scope, a name or a reason"), records(false));

/** @param {Record<string, string>} values */
async function drill({ scope, reason }) {
  const verdict = await post("drills", { ...(scope ? { scope } : { all: true }), reason });
  go(address(`stops/${verdict.epoch}`));
}

const reviewDrill = () =>
  openDialog(() =>
    form(
      { title: "Run a drill", look: "plain", confirm: "Run drill", act: drill },
      field("Scope", "scope", {
        autofocus: true,
        required: !may("drill", "*"),
        placeholder: may("drill", "*") ? "empty for every worker" : "",
      }),
      field("Reason", "reason"),
    ),
  );

export const drillsView = () =>
  card(
    "Drills",
    el(
      "div.heading",
      el("p.dim.grows", "A drill takes a stop's path to the workers and back, and holds no work."),
      may("drill") && button("small", "Run a drill…", reviewDrill),
    ),
    records(true),
  );

// Stopping and pausing: who would be hit, and then the order.

import { failure, get } from "../api.js";
import { entered, form, openDialog } from "../dialog.js";
import { polled, showFeed } from "../live.js";
import { workerBadges } from "../meaning.js";
import { send } from "../outbox.js";
import { button, count, el, field, span, targetName, tick } from "../ui.js";

/** @import { Failure } from "../api.js" */
/** @import { Kind, Preview, Target, Worker } from "../types.js" */

/** A controller that cannot say who would be hit may still take the stop. */
const PREVIEW_PATIENCE_MS = 3000;
const NAMES_SHOWN = 100;

/** @param {Target} target @param {AbortSignal} cancelled */
async function load(target, cancelled) {
  /** @type {Preview | Failure} */
  const hit = await get("preview", target, cancelled).catch(failure);
  if (hit instanceof Error && !hit.isRefusal) throw hit;
  // What was typed as a scope may be a worker's name.
  const mayBeName = target.scope && (hit instanceof Error || hit.near);
  /** @type {Preview | null} */
  const named = mayBeName
    ? await get("preview", { worker: target.scope }, cancelled).catch(() => null)
    : null;
  return { hit, isName: !!named?.workers_total };
}

/** @param {string} words @param {Worker[]} workers @param {number} total */
const names = (words, workers, total) =>
  total > 0 && [
    el("p", `${words} `, el("strong", count(total, "worker")), ":"),
    el(
      "ul.rows.names",
      workers
        .slice(0, NAMES_SHOWN)
        .map((worker) =>
          el(
            "li",
            el("strong", worker.name),
            el("code.dim", worker.scopes.join(", ")),
            workerBadges(worker),
          ),
        ),
      total > NAMES_SHOWN && el("li.dim", `And ${total - NAMES_SHOWN} more.`),
    ),
  ];

/** @param {Kind} kind @param {Target} target @param {Preview} hit */
function describe(kind, target, hit) {
  const verb = kind === "stop" ? "ends" : "holds";
  const nearest = hit.near?.scopes.length ? ` The nearest are ${hit.near.scopes.join(", ")}.` : "";
  const limits = hit.workers.flatMap((worker) => worker.hold_limit_ms ?? []);
  const warnings = [
    target.worker && !hit.workers_total && "No worker within your reach has this name.",
    hit.near && !hit.watchers_total && `No worker or agent has this scope.${nearest}`,
    hit.observers && `It cannot bind ${count(hit.observers, "observer")} among them.`,
    hit.failing_open && `${hit.failing_open} of them fail open, and would go on if cut off.`,
    kind === "pause" &&
      limits.length &&
      `After ${span(Math.min(...limits))}, a liveness probe may kill ${count(limits.length, "pod")}.`,
    hit.locked && "A rule makes it take two people to lift this, and it will not lift itself.",
  ];
  return [
    warnings.map((warning) => !!warning && el("p.warning", warning)),
    names(`It ${verb} the work of`, hit.workers, hit.workers_total),
    names(`It ${verb} any work under this scope in`, hit.watchers, hit.watchers_total),
    hit.agents_total > 0 &&
      el("p", `It covers ${count(hit.agents_total, "agent")} at the gateways.`),
  ];
}

/** @param {Kind} kind @param {Target} target @param {Awaited<ReturnType<typeof load>>} preview */
function showPreview(kind, target, { hit, isName }) {
  if (!isName)
    return hit instanceof Error ? el("p.error", hit.message) : describe(kind, target, hit);
  const justIt = () => reviewStop(kind, { worker: target.scope });
  return [
    el("p.warning", `${target.scope} is the name of a worker, and no worker's scope.`),
    button("plain", `${kind === "stop" ? "Stop" : "Pause"} just that worker…`, justIt),
  ];
}

/** @param {Kind} kind @param {Target} target */
const consequences = (kind, target) =>
  kind === "pause"
    ? "A pause loses nothing, and lets running actions finish."
    : target.worker
      ? "A stop cannot be undone. It also refuses later workers of this name."
      : "A stop cannot be undone. It also voids queued tickets, for good.";

/** @param {Kind} first The kind that is chosen to begin with. @param {Target} target */
export function reviewStop(first, target) {
  const openedAt = Date.now();
  const source = { load: (/** @type {AbortSignal} */ cancelled) => load(target, cancelled) };
  const choice = (/** @type {Kind} */ value, /** @type {string} */ label) =>
    tick(label, "kind", { type: "radio", value, defaultChecked: value === first });

  openDialog(() =>
    polled("preview", source, (feed) => {
      const kind = /** @type {Kind} */ (entered().kind ?? first);
      const verb = kind === "stop" ? "Stop" : "Pause";
      const isReady = feed.data
        ? !(feed.data.hit instanceof Error || feed.data.isName)
        : !!feed.error || Date.now() - openedAt > PREVIEW_PATIENCE_MS;
      /** @param {Record<string, string>} values */
      const act = ({ reason, now, lock, lasts }) => {
        // During an upgrade, an older controller would refuse a field that it does not know.
        const terms = {
          now: !!now || undefined,
          lock: !!lock || undefined,
          for: lasts || undefined,
        };
        send({ kind, target, terms }, reason);
      };
      return form(
        {
          title: `${verb} ${targetName(target)}?`,
          look: kind,
          confirm: `${verb} work`,
          isReady,
          act,
        },
        el(
          "div",
          { id: "preview" },
          showFeed(feed, (preview) => showPreview(kind, target, preview)),
        ),
        field("Reason", "reason", { autofocus: true }),
        el("div.ticks", choice("stop", "Stop"), choice("pause", "Pause")),
        el("p.dim", consequences(kind, target)),
        kind === "stop" && tick("Now: kill at once, with no grace", "now"),
        tick("Lock: it takes two people to lift", "lock"),
        kind === "pause" &&
          field("Lift it by itself after", "lasts", {
            placeholder: "never, or such as 30m",
            pattern: String.raw`\s*([\d.]+\s*[a-zA-Z]+\s*)+`,
            title: "A time with its unit, such as 30m or 2h",
            disabled: !!entered().lock,
          }),
      );
    }),
  );
}

/**
 * @param {Target} target
 * @param {Kind[]} [kinds]
 */
export const stopButtons = (target, kinds = ["pause", "stop"]) =>
  el(
    "span.buttons",
    kinds.map((kind) => {
      const verb = kind === "stop" ? "Stop" : "Pause";
      const label = `${verb} ${target.all ? "everything" : targetName(target)}…`;
      return button(`small.${kind}`, `${verb}…`, () => reviewStop(kind, target), label);
    }),
  );

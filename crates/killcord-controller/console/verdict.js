import { button, byId, byline, count, draw, el, scopeName, span } from "./dom.js";

/** @import { Hit, Standing, Unconfirmed, Verdict } from "./api.js" */

const MOST_CELLS = 200;
const MARKS = {
  stopped: "✓",
  draining: "↓",
  lapsed: "!",
  waiting: "?",
  fenced: "◐",
  committed: "○",
};
/** @type {Record<string, string>} */
const WAITING_IN_MODE = {
  observe: "it only observes, and goes on",
  "fail-open": "no answer; it fails open, so it may still start work",
};
const PROMISES = {
  committed: "Saved, but some workers may still start work.",
  fenced: "Nothing new can start. Work may still be running on the workers named below.",
  stopped: "No covered work is running, and none can start.",
};

/** @param {Verdict} verdict */
const total = ({ counts }) => counts.stopped + counts.draining + counts.lapsed + counts.waiting;

/** @param {Verdict} verdict */
export const title = ({ kind, epoch, scope, worker }) =>
  `${kind[0].toUpperCase()}${kind.slice(1)} ${epoch} on ${worker ? `the worker ${worker}` : scopeName(scope)}`;

/** @param {Verdict} verdict */
export const confirmed = (verdict) =>
  `${verdict.counts.stopped.toLocaleString("en")} of ${count(total(verdict), "worker")} confirmed`;

/**
 * A drill stops nothing, and neither does a new token, so they take none of a stop's words.
 * @param {Verdict} verdict
 */
const holds = ({ kind }) => kind === "stop" || kind === "pause";

/**
 * "Stopped" is then true of no work at all, and would be read as true of the work that was meant.
 * @param {Verdict} verdict
 */
const matchedNothing = (verdict) => holds(verdict) && !verdict.matched && !verdict.counts.waiting;

/** @param {Verdict} verdict */
const tone = (verdict) => (matchedNothing(verdict) ? "fenced" : verdict.state);

/** @param {Verdict} verdict */
function word(verdict) {
  const { state } = verdict;
  if (matchedNothing(verdict)) return `! matched nothing${state === "stopped" ? "" : `; ${state}`}`;
  if (holds(verdict)) return `${MARKS[state]} ${state}`;
  return `${MARKS[state]} ${state === "stopped" ? "all answered" : "not all answered"}`;
}

/** @param {Verdict} verdict */
export const badge = (verdict) => el(`span.badge.${tone(verdict)}`, word(verdict));

/**
 * For the log, where a bare "stopped" would be read as being so now.
 * @param {Verdict} verdict
 */
export function history(verdict) {
  if (verdict.lifted) return el("span.badge", `lifted; was ${word(verdict)}`);
  return badge(verdict);
}

/** @param {Verdict} verdict */
function cells(verdict) {
  const each = Math.ceil(total(verdict) / MOST_CELLS) || 1;
  const standings = /** @type {Standing[]} */ (["stopped", "draining", "lapsed", "waiting"]).filter(
    (standing) => verdict.counts[standing],
  );
  const grid = el(
    "div.cells",
    ...standings.flatMap((standing) =>
      Array.from({ length: Math.ceil(verdict.counts[standing] / each) }, () =>
        el(`span.${standing}`, MARKS[standing]),
      ),
    ),
  );
  grid.ariaHidden = "true";
  const legend = standings.map((standing) => {
    const name = standing === "stopped" && !holds(verdict) ? "answered" : standing;
    return el(`span.badge.${standing}`, `${MARKS[standing]} ${verdict.counts[standing]} ${name}`);
  });
  return el(
    "div",
    el("p.dim", each > 1 ? `Each square is up to ${each} workers` : "Each worker"),
    grid,
    el("p", ...legend.flatMap((entry) => [entry, " "])),
  );
}

/** @param {Unconfirmed} worker */
function unconfirmed({ name, state, mode, lease_ends_ms, note }) {
  const meaning = {
    waiting:
      WAITING_IN_MODE[mode ?? ""] ??
      `no answer yet; its lease ends within ${span(lease_ends_ms ?? 0)}`,
    lapsed: "no answer, and its lease is over; it may be in mid-action",
    draining: `still running${note ? `: ${note}` : ""}`,
    stopped: "",
  };
  return el(
    "li",
    el(`span.badge.${state}`, `${MARKS[state]} ${state}`),
    el("strong", name),
    el("span.dim", meaning[state]),
  );
}

/** @param {Verdict} verdict */
const unmatched = ({ near }) =>
  `No worker, grant or agent has this scope, so no known work was ended. Check the scope.${
    near?.scopes.length ? ` The nearest are ${near.scopes.join(", ")}.` : ""
  }`;

/** One verdict, as it rises. */
export class Watched {
  /** @param {number} epoch @param {Hit[]} [previewed] Who was on the roster just before. */
  constructor(epoch, previewed = []) {
    this.epoch = epoch;
    this.previewed = previewed;
    this.since = performance.now();
    /** The controller's time of each rise that this page saw, and the share confirmed by then. */
    this.shares = [[0, 0]];
    this.isRising = true;
  }

  /** @param {Verdict} verdict */
  chart(verdict) {
    const [time, share] = [
      verdict.last_answer_ms ?? 0,
      total(verdict) ? verdict.counts.stopped / total(verdict) : 1,
    ];
    const [lastTime, lastShare] = this.shares[this.shares.length - 1];
    // A goodbye confirms too, and has no time of its own.
    if (share > lastShare)
      this.shares.push([Math.max(time, lastTime, verdict.stopped_ms ?? 0), share]);
    const end = Math.max(
      verdict.stopped_ms ?? performance.now() - this.since,
      verdict.fenced_ms ?? 0,
      time,
      0.1,
    );
    const steps = this.shares.map(([at, level]) => `H${(96 * at) / end}V${100 - 98 * level}`);
    const [chart, path] = ["svg", "path"].map((tag) =>
      document.createElementNS("http://www.w3.org/2000/svg", tag),
    );
    path.setAttribute("d", `M-1 102V100${steps.join("")}H101V102`);
    for (const [name, value] of Object.entries({
      class: "chart",
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      "aria-hidden": "true",
    }))
      chart.setAttribute(name, value);
    chart.append(path);
    return el(
      "div",
      el("p.dim", `Share confirmed over time: ${Math.floor(100 * share)}%`),
      chart,
      el("p.axis.dim", el("span", "0"), el("span", span(end))),
    );
  }

  /** @param {Verdict} verdict */
  draw(verdict) {
    const { state, counts, kind, forgotten } = verdict;
    this.isRising = counts.waiting + counts.draining > (verdict.observers ?? 0);
    const took = matchedNothing(verdict) ? null : (verdict.stopped_ms ?? verdict.fenced_ms);
    const status = el(`span.state.${tone(verdict)}`, word(verdict));
    status.role = "status";
    const unnamed = total(verdict) - counts.stopped - verdict.unconfirmed.length;
    const open = new Set(verdict.unconfirmed.map((worker) => worker.serial));
    const done = unnamed ? [] : this.previewed.filter((worker) => !open.has(worker.serial));
    const holds = kind === "stop" || kind === "pause";

    const panel = byId("verdict");
    panel.hidden = false;
    panel.style.setProperty(
      "--tone",
      `var(--${{ committed: "red", fenced: "amber", stopped: "green" }[tone(verdict)]})`,
    );
    draw(
      panel,
      el(
        "div.wide",
        el("div.heading", el("h2", title(verdict)), button("small.quiet", "Close", "hide", "")),
        el("p", status, took !== null && ` after ${span(took)}`, ` · ${confirmed(verdict)}`),
        el(
          "p",
          verdict.lifted
            ? "It has since been lifted, so new work may start."
            : holds && (matchedNothing(verdict) ? unmatched(verdict) : PROMISES[state]),
        ),
        !!verdict.observers_since &&
          el("p", `${count(verdict.observers_since, "observer")} joined since, and will go on.`),
        byline(verdict),
      ),
      cells(verdict),
      this.chart(verdict),
      el(
        "ul.names.wide",
        ...verdict.unconfirmed.map(unconfirmed),
        unnamed > 0 && el("li.dim", `And ${unnamed} more.`),
        forgotten.length > 0 && el("li.dim", `Counted on an admin's word: ${forgotten.join(", ")}`),
      ),
      done.length > 0 &&
        el(
          "details.wide.dim",
          el("summary", "Who has confirmed"),
          done.map((worker) => worker.name).join(", "),
        ),
    );
  }
}

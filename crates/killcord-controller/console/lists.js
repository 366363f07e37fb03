import { button, byId, byline, count, draw, el, scopeName } from "./dom.js";
import { badge, confirmed, history, title } from "./verdict.js";

/** @import { LogLine, Verdict } from "./api.js" */

/** @param {[string, number][]} totals */
export function drawTotals(totals) {
  draw(
    byId("totals"),
    ...totals.map(([name, number]) =>
      el("div.card", el("dt.dim", name), el("dd", number.toLocaleString("en"))),
    ),
  );
}

/** @param {Verdict} verdict */
const details = (verdict) =>
  button("small.quiet", "Verdict", "show", verdict.epoch, `Verdict of ${title(verdict)}`);

/** @param {Verdict[]} stops @param {number} total */
export function drawInForce(stops, total) {
  const items = stops.map((stop) =>
    el(
      "li",
      el(
        "div.heading",
        el("strong", title(stop)),
        badge(stop),
        details(stop),
        button(
          "small.resume.may-resume",
          "Resume…",
          "resume",
          stop.epoch,
          `Resume ${scopeName(stop.scope)}…`,
        ),
      ),
      byline(stop),
      el("p.dim", confirmed(stop)),
    ),
  );
  const more = total - stops.length;
  draw(
    byId("in-force"),
    ...items,
    total === 0 && el("li.dim", "Nothing is stopped or paused."),
    more > 0 &&
      el(
        "li.dim",
        `And ${count(more, "older one")}. Find a scope by its whole name to see its own.`,
      ),
  );
}

/** @param {LogLine[]} records */
export function drawLog(records) {
  const items = records.map((record) => {
    const { epoch, kind, lifts, workers, verdict } = record;
    const { scope, name } = record.budget ?? record;
    const subject = scope
      ? scopeName(scope)
      : (name ?? (lifts ?? workers)?.slice(0, 10).join(", ") ?? "");
    return el(
      "li",
      el(
        "div.heading",
        el("p", el("span.dim", `${epoch} `), `${kind.replaceAll("_", " ")} `, el("code", subject)),
        verdict && history(verdict),
        verdict && details(verdict),
      ),
      byline(record),
    );
  });
  draw(byId("log"), ...items);
}

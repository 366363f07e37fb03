import { failure, get, post } from "./api.js";
import { byId, byline, count, draw, el, scopeName } from "./dom.js";
import { badge, confirmed, title } from "./verdict.js";

/** @import { Hit, Preview, Verdict } from "./api.js" */

/** @param {"stop" | "resume"} name */
function show(name) {
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById(`${name}-dialog`));
  for (const input of dialog.querySelectorAll("input")) input.value = "";
  draw(byId(`${name}-error`));
  byId(`${name}-cancel`).onclick = () => dialog.close();
  dialog.showModal();
  return dialog;
}

/** @param {string} words @param {Hit[]} workers @param {number} total */
function hits(words, workers, total) {
  const item = (/** @type {Hit} */ worker) =>
    el(
      "li",
      el("strong", worker.name),
      el("code.dim", worker.scopes.join(", ")),
      worker.presence !== "open" && el("span.badge.silent", "! lapsed"),
    );
  return (
    total > 0 &&
    el(
      "div",
      el("p", `${words} `, el("strong", count(total, "worker")), ":"),
      el(
        "ul.names",
        ...workers.map(item),
        total > workers.length && el("li.dim", `And ${total - workers.length} more.`),
      ),
    )
  );
}

/** @param {Preview} preview */
const describe = ({
  workers,
  workers_total,
  watchers,
  watchers_total,
  agents,
  agents_total,
  near,
}) => [
  near &&
    el(
      "p.error",
      "No worker or agent has this scope.",
      near.scopes.length > 0 && ` Did you mean ${near.scopes.join(" or ")}?`,
    ),
  hits("This ends the work of", workers, workers_total),
  hits("It ends any work under this scope in", watchers, watchers_total),
  agents_total > 0 &&
    el(
      "p",
      `Gateways will refuse ${count(agents_total, "agent")}: ${agents.slice(0, 20).join(", ")}.`,
    ),
  el(
    "p.dim",
    "A stop also voids queued tickets, and no resume brings that work back. A pause only freezes it.",
  ),
];

let reviews = 0;

/**
 * @param {string | null} scope `null` is everything, which no typed text can mean.
 * @param {(verdict: Verdict, previewed: Hit[]) => void} committed
 */
export async function reviewStop(scope, committed) {
  const review = ++reviews;
  const dialog = show("stop");
  const buttons = { stop: byId("stop-confirm"), pause: byId("pause-confirm") };
  const allow = (/** @type {boolean} */ allowed) => {
    for (const choice of Object.values(buttons)) choice.disabled = !allowed;
  };
  allow(false);
  draw(byId("stop-title"), `Stop ${scope === "*" ? '"*"' : scopeName(scope ?? "*")}?`);
  draw(byId("preview"), "Asking who would be hit…");
  /** @type {Preview | Error & {status: number}} */
  const preview = await get("preview", scope === null ? { all: "true" } : { scope }, 2500).catch(
    failure,
  );
  if (review !== reviews) return;
  draw(
    byId("preview"),
    ...(preview instanceof Error
      ? [el("p.error", `Cannot show who would be hit: ${preview.message}`)]
      : describe(preview)),
  );
  // A controller in trouble may still take the stop, and an unsaved one holds the fleet.
  allow(!(preview instanceof Error && preview.status >= 400 && preview.status < 500));

  // The same id on every press, so that a repeat is harmless.
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
  for (const [kind, choice] of Object.entries(buttons)) {
    choice.onclick = async () => {
      allow(false);
      try {
        const verdict = await post(`${kind}s`, {
          scope,
          all: scope === null,
          id: `${kind}-${id}`,
          reason: byId("stop-reason").value,
        });
        if (review === reviews) dialog.close();
        committed(
          verdict,
          preview instanceof Error ? [] : [...preview.workers, ...preview.watchers],
        );
      } catch (error) {
        draw(
          byId("stop-error"),
          `The ${kind} is not known to be committed, and is safe to repeat: ${failure(error).message}`,
        );
        if (review === reviews) allow(true);
      }
    };
  }
}

/** @param {Verdict} verdict @param {() => void} lifted */
export function reviewResume(verdict, lifted) {
  const dialog = show("resume");
  const [name, typed, confirm] = [
    verdict.scope === "*" ? "everything" : verdict.scope,
    byId("resume-typed"),
    byId("resume-confirm"),
  ];
  draw(byId("resume-title"), `Resume ${scopeName(verdict.scope)}?`);
  draw(
    byId("lifting"),
    el("p", "This lifts ", el("strong", title(verdict)), " ", badge(verdict)),
    byline(verdict),
    el("p.dim", confirmed(verdict)),
    el(
      "p",
      verdict.kind === "pause"
        ? "Frozen work will go on"
        : "New work may start, and what was ended stays ended",
      ". Other stops on this scope stay in force.",
    ),
  );
  draw(byId("resume-ask"), "To confirm, type ", el("code", name));
  confirm.disabled = true;
  typed.oninput = () => {
    confirm.disabled = typed.value.trim().toLowerCase() !== name;
  };
  confirm.onclick = async () => {
    try {
      await post("resumes", { epochs: [verdict.epoch], reason: byId("resume-reason").value });
      dialog.close();
      lifted();
    } catch (error) {
      draw(byId("resume-error"), `It is not known to be lifted: ${failure(error).message}`);
    }
  };
}

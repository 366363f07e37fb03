// What a verdict means now. Every panel takes its words and its colour from here.

import { authorship, badge, count, el, number, span, targetName, targetOf, time } from "./ui.js";

/** @import { Kind, Unconfirmed, Verdict, Worker } from "./types.js" */
/** @typedef {{word: string, tone: "green" | "blue" | "amber" | "red" | "grey", says: string}} Meaning */

/** @type {Record<Kind, Record<Verdict["state"], Meaning>>} */
const IN_FORCE = {
  stop: {
    stopped: {
      word: "✓ stopped",
      tone: "green",
      says: "No covered work is running, and none can start.",
    },
    fenced: {
      word: "◐ fenced",
      tone: "amber",
      says: "Nothing new can start. Work may still be running on the workers named.",
    },
    committed: {
      word: "○ committed",
      tone: "red",
      says: "It is saved, but some workers may still start work.",
    },
  },
  pause: {
    stopped: {
      word: "‖ paused",
      tone: "blue",
      says: "The work is held, and has not ended. It goes on when the pause is lifted.",
    },
    fenced: {
      word: "◐ pausing",
      tone: "amber",
      says: "Nothing new can start. A pause cancels nothing, so the workers named may be running.",
    },
    committed: {
      word: "○ committed",
      tone: "red",
      says: "It is saved, but some workers may still start work.",
    },
  },
};

/** A lifted stop stays lifted, so what one reply has shown holds for every older one. */
const knownLifted = new Set();

/** @param {Verdict} verdict */
export const noteLifted = ({ ledger, epoch }) => knownLifted.add(`${ledger} ${epoch}`);

/** @param {Verdict} verdict */
export function isLifted(verdict) {
  if (verdict.lifted) noteLifted(verdict);
  return knownLifted.has(`${verdict.ledger} ${verdict.epoch}`);
}

/** @param {Verdict} verdict */
export const isInForce = (verdict) => verdict.kind in IN_FORCE && !isLifted(verdict);

/** @param {Verdict} verdict */
export const total = ({ counts }) =>
  counts.stopped + counts.draining + counts.lapsed + counts.waiting;

/** @param {Verdict} verdict */
export const isRising = ({ counts, observers = 0 }) => counts.waiting + counts.draining > observers;

/** @param {Verdict} verdict @returns {Meaning} */
function meaningOfAnswers(verdict) {
  const says = verdict.kind === "drill" ? "A drill holds no work." : "This is no stop.";
  if (total(verdict) === 0) return { word: "! asked nobody", tone: "amber", says };
  if (verdict.troubles) return { word: "! trouble", tone: "amber", says };
  if (verdict.state === "stopped") return { word: "✓ all answered", tone: "grey", says };
  return { word: "! not all answered", tone: "amber", says };
}

/** @param {Verdict} verdict @returns {Meaning} */
export function meaning(verdict) {
  const { kind, state, counts, matched, near, forgotten, observers_since } = verdict;
  if (kind !== "stop" && kind !== "pause") return meaningOfAnswers(verdict);
  if (isLifted(verdict)) {
    const says = `This ${kind} holds nothing now${kind === "stop" ? ". What it ended stays ended" : ""}.`;
    return { word: "↺ lifted", tone: "grey", says };
  }
  // "Stopped" would be true of no work at all, and be read as true of the work that was meant.
  if (!matched && counts.waiting === 0) {
    const nearest = near?.scopes.length ? ` The nearest are ${near.scopes.join(", ")}.` : "";
    const says = `It is in force, but reached no known work. Check the name.${nearest}`;
    return { word: "! matched nothing", tone: "amber", says };
  }
  const plain = IN_FORCE[kind][state];
  if (observers_since) {
    const says = `Work goes on at ${count(observers_since, "observer")} that joined since. For the others: ${plain.says}`;
    return { word: "! observers go on", tone: "red", says };
  }
  if (forgotten.length === 0) return plain;
  const says = `${plain.says} That rests on somebody's word that these are dead: ${forgotten.join(", ")}.`;
  return { ...plain, says };
}

/** @param {Verdict} verdict */
export function verdictBadge(verdict) {
  const { tone, word } = meaning(verdict);
  return badge(tone, word);
}

/** @param {Verdict} verdict */
export function title(verdict) {
  const { kind, epoch, id } = verdict;
  if (kind === "token" || kind === "budget") return `Change ${epoch} to the ${kind} ${id}`;
  return `${kind[0].toUpperCase()}${kind.slice(1)} ${epoch} on ${targetName(targetOf(verdict))}`;
}

/** @param {Verdict} verdict */
export const confirmed = (verdict) =>
  `${number(verdict.counts.stopped)} of ${count(total(verdict), "worker")} ${isLifted(verdict) ? "had " : ""}confirmed`;

/**
 * How it will come to be lifted, unless that is by any one operator.
 * @param {Verdict} verdict
 */
export const lifting = (verdict) =>
  isInForce(verdict) && [
    !!verdict.locked && el("p.dim", "Locked: it takes two people to lift it."),
    !!verdict.lifts_at && el("p.dim", `It lifts itself at about ${time(verdict.lifts_at)}.`),
    verdict.asked?.map((author) =>
      el(
        "p.warning",
        "A resume is waiting for a second person. It was asked for ",
        authorship(author),
      ),
    ),
  ];

/**
 * Why a worker has not confirmed, and the runbook's next step.
 * @param {Verdict} verdict
 * @param {Unconfirmed} worker
 */
export function explain(verdict, { state, mode, note, grace_ms, lease_ends_ms = 0 }) {
  if (verdict.kind === "drill") return "It has not answered.";
  if (verdict.kind === "pause" && isLifted(verdict)) return "It had not confirmed by the resume.";
  if (mode === "observe") return "It only observes, and goes on. End it, or make it enforce.";
  if (state === "draining")
    return `It can start nothing, and is still running ${note ?? "work"}. ${
      verdict.kind === "pause" ? "A stop would cancel that." : "It confirms when that has ended."
    }`;
  if (state === "lapsed")
    return "Its lease is over, but it may be in mid-action. It confirms if it returns. Otherwise make sure that it is dead, with any work that it handed elsewhere, and forget it.";
  if (mode === "fail-open")
    return "It has not answered, and fails open, so it may still start work. Reach it, or end it and forget it.";
  const left = `It confirms or lapses within ${span(lease_ends_ms)}.`;
  if (!note) return `It has not answered yet. ${left}`;
  if (!grace_ms) return `It last reported ${note} as running. ${left}`;
  return `It is in its grace of ${span(grace_ms)}, and may go on working. To end it at once, stop again and tick Now. ${left}`;
}

/**
 * This says what is placed, and never what is proved.
 * @param {Kind | null | undefined} kind
 */
export const heldBadge = (kind) =>
  !!kind && badge(kind === "stop" ? "red" : "blue", `${kind} in force`);

/** @param {Worker} worker */
export const workerBadges = ({ presence, mode }) => [
  presence !== "open" && badge("amber", presence === "lost" ? "! lapsed" : "! lapsing"),
  mode !== "enforce" && badge("amber", mode),
];

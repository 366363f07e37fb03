// Who is signed in, and what they may do.

import { call, events, failure, get, post, token } from "./api.js";
import { closeDialog } from "./dialog.js";
import { redraw } from "./page.js";
import { sleep } from "./ui.js";

/** @import { Deed, Me, Verdict } from "./types.js" */

const ATTEMPT = "killcord-sign-on";

export const session = {
  /** @type {Me | null} */
  me: null,
  /** Whether the provider's answer is being exchanged for a sign-in. */
  isFinishing: false,
  /** Why nobody is signed in. */
  problem: "",
};

/** @param {string} outer @param {string} inner */
const covers = (outer, inner) => outer === "*" || inner === outer || inner.startsWith(`${outer}/`);

/** @param {Deed} deed @param {string} [scope] Without it: whether they may anywhere. */
export const may = (deed, scope) =>
  !!session.me?.may[deed].some((own) => scope === undefined || covers(own, scope));

/** @param {"resume" | "override"} deed @param {Verdict} verdict */
export const mayLift = (deed, { scope, worker, within = ["*"] }) =>
  (worker ? within : [scope]).every((each) => may(deed, each));

/** The scopes that they are limited to, if any. */
export const limit = () => session.me?.token.scopes ?? [];

/** @param {string} scope Whether they are shown all that is beneath it. */
export const seesAllOf = (scope) =>
  limit().length === 0 || limit().some((own) => covers(own, scope));

/** @param {string} problem */
function forgetToken(problem) {
  token.clear();
  Object.assign(session, { me: null, problem });
  closeDialog();
}

events.addEventListener("refused", (event) =>
  forgetToken(`Not signed in: ${/** @type {CustomEvent<string>} */ (event).detail}.`),
);
// Another tab has signed in or out.
addEventListener("storage", () => {
  if (token.get()) introduce();
  else forgetToken("");
});

async function introduce() {
  while (token.get()) {
    try {
      /** @type {Me} */
      const me = await get("whoami");
      if (me.token.role === "worker") forgetToken("A worker's token may not view the fleet.");
      else Object.assign(session, { me, problem: "" });
      break;
    } catch (error) {
      const { isRefusal, message } = failure(error);
      if (isRefusal) return forgetToken(`Not signed in: ${message}.`);
      session.problem = `Still trying: ${message}.`;
      redraw();
      await sleep(1000);
    }
  }
  redraw();
}

/** @param {string} typed */
export function useToken(typed) {
  if (!/^[!-~]+$/.test(typed)) return forgetToken("A token is one word of ASCII characters.");
  token.keepInThisTab(typed);
  introduce();
  redraw();
}

export async function signOut() {
  const own = session.me?.token;
  const ended = own?.person ? call("DELETE", `tokens/${own.name}`) : Promise.resolve();
  forgetToken("");
  await ended.catch((error) => {
    session.problem = `Signed out here, but ${own?.name} is not known to be revoked: ${error.message}.`;
  });
  redraw();
}

const redirectUri = () => location.origin + location.pathname;

export async function goToProvider() {
  try {
    const started = await post("sign-on/start", { redirect_uri: redirectUri() });
    sessionStorage.setItem(ATTEMPT, JSON.stringify({ ...started, view: location.hash }));
    location.assign(started.url);
  } catch (error) {
    session.problem = `Not signed in: ${failure(error).message}.`;
    redraw();
  }
}

/** @param {URLSearchParams} answer */
async function returnFromProvider(answer) {
  const attempt = JSON.parse(sessionStorage.getItem(ATTEMPT) ?? "{}");
  sessionStorage.removeItem(ATTEMPT);
  history.replaceState(null, "", location.pathname + (attempt.view ?? ""));
  if (answer.get("state") !== attempt.check) throw failure("that sign-in was not begun here");
  const code = answer.get("code");
  if (!code) throw failure(answer.get("error_description") ?? answer.get("error"));
  const request = { code, secret: attempt.secret, redirect_uri: redirectUri() };
  token.keepInEveryTab((await post("sign-on/finish", request)).token.token);
}

/** Takes what the address has brought: the demo's token, or the provider's answer. */
export async function startSession() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  const answer = new URLSearchParams(location.search);
  if (given) {
    history.replaceState(null, "", location.pathname);
    return useToken(given);
  }
  if (answer.has("state")) {
    session.isFinishing = true;
    await returnFromProvider(answer).catch((error) => {
      session.problem = `Not signed in: ${error.message}.`;
    });
    session.isFinishing = false;
  }
  await introduce();
}

import { get, token } from "../api.js";
import { polled } from "../live.js";
import { goToProvider, session, useToken } from "../session.js";
import { button, el, field, onSubmit } from "../ui.js";

/** @param {AbortSignal} cancelled @returns {Promise<{provider: string | null}>} */
const load = (cancelled) => get("sign-on", {}, cancelled);

export function signInView() {
  const problem = el("p.error", { id: "sign-in-error", role: "alert" }, session.problem);
  if (token.get() || session.isFinishing) return el("div.card.sign-in", "Signing in…", problem);
  return el(
    "form.card.sign-in",
    onSubmit((values) => useToken(values.token)),
    el("h2", "Sign in"),
    polled(
      "sign-on",
      { load, pause: () => 5000 },
      ({ data }) =>
        !!data?.provider && [
          button("main.plain", `Sign in with ${new URL(data.provider).host}`, goToProvider),
          el("p.dim", "A token works too, even while that is down."),
        ],
    ),
    field("Token", "token", { type: "password", required: true }),
    problem,
    el("button", { type: "submit" }, "Sign in"),
    el(
      "p.dim",
      "An admin makes one with ",
      el("code", "killcord token create NAME --role operator"),
      ". It is kept in this tab only.",
    ),
  );
}

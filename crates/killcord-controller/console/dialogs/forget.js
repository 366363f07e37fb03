// Giving one's word that a worker is dead.

import { post } from "../api.js";
import { form, openDialog } from "../dialog.js";
import { button, el, field, tick } from "../ui.js";

/** @param {{serial: number, name: string}} worker */
const reviewForget = ({ serial, name }) =>
  openDialog(() =>
    form(
      {
        title: `Forget the worker ${name}?`,
        look: "stop",
        confirm: "Forget it",
        act: ({ reason }) => post("forget", { serials: [serial], reason }),
      },
      el("p", "This ends nothing. Every stop will count it as stopped, on your word alone."),
      field("How do you know?", "reason", { autofocus: true }),
      tick("It is dead, and so is any work that it handed elsewhere", "dead", { required: true }),
    ),
  );

/** @param {{serial: number, name: string}} worker */
export const forgetButton = (worker) =>
  button("small", "Forget…", () => reviewForget(worker), `Forget ${worker.name}…`);

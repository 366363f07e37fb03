// Times a check and an empty action beside Node's own floors. It is no test.

import { AsyncLocalStorage } from "node:async_hooks";
import { Lab } from "./support.js";

const [BATCHES, CALLS] = [200, 10_000];
const lab = new Lab();
await lab.open();
const [grant, storage, work] = [
  (await lab.guard()).grant(),
  new AsyncLocalStorage(),
  async () => {},
];

// Each has a loop of its own, so that none is slowed by sharing a call site.
const SUBJECTS: Record<string, () => unknown> = {
  "process.hrtime.bigint()"() {
    for (let call = 0; call < CALLS; call++) process.hrtime.bigint();
  },
  "a check"() {
    for (let call = 0; call < CALLS; call++) grant.check();
  },
  async "an awaited AsyncLocalStorage.run"() {
    for (let call = 0; call < CALLS; call++) await storage.run(grant, work);
  },
  async "an empty action"() {
    for (let call = 0; call < CALLS; call++) await grant.action("action", work);
  },
};

const samples = Object.fromEntries(Object.keys(SUBJECTS).map((name) => [name, [] as number[]]));
for (let batch = 0; batch < BATCHES; batch++) {
  for (const [name, subject] of Object.entries(SUBJECTS)) {
    const began = performance.now();
    await subject();
    samples[name].push(((performance.now() - began) * 1e6) / CALLS);
  }
}
for (const [name, times] of Object.entries(samples)) {
  times.sort((a, b) => a - b);
  const [low, median, high] = [1, 2, 3].map((it) => times[(it * BATCHES) / 4].toFixed(0));
  console.log(`${process.version}  ${name}: ${median} ns (${low}–${high})`);
}
await lab.close();

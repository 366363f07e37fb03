// How a program with a guard runs and ends.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { eventually, exitOf, firstLine, LEASE, ROOT, sleep, story } from "./support.js";

const JOIN = `const grant = (await killcord.connect("prod/a", { lease: ${LEASE} })).grant();`;
const WORK = `for (;;) await grant.action("work", () => { effect(process.pid); return sleep(20) });`;

story("a blocked event loop causes no lapse, and a check sees a stop in it", async (lab) => {
  const program = lab.node(`${JOIN}
    const nap = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
    await grant.action("busy", (action) => { for (;;) { action.check(); effect(); nap() } });
  `);
  await lab.assertGrowing();
  await sleep(1.5 * LEASE);
  await lab.assertGrowing();
  await lab.stopAndProve();
  assert.equal(await exitOf(program), 1);
  assert.match(readFileSync(`${lab.folder}/log`, "utf8"), /Stopped: stopped at epoch/);
});

story("however a program ends, it keeps its status and leaves no entry", async (lab) => {
  const relay = "process.once('SIGTERM', () => process.kill(process.pid, 'SIGTERM'));";
  for (const [ending, signal, status] of [
    ["(await grant.action()).signal", null, 0],
    ["await grant.action('a', () => process.exit(3))", null, 3],
    ["setTimeout(() => { throw new Error() })", null, 1],
    ["console.log(); for (;;);", "SIGTERM", "SIGTERM"],
    [`console.log(); ${WORK}`, "SIGINT", "SIGINT"],
    [`${relay} console.log(); ${WORK}`, "SIGTERM", "SIGTERM"],
    [`process.on("SIGTERM", () => process.exit(4)); console.log(); ${WORK}`, "SIGTERM", 4],
  ] as const) {
    const program = lab.node(JOIN + ending);
    if (signal) await firstLine(program).then(() => program.kill(signal));
    assert.equal(await exitOf(program), status, ending);
    await lab.assertNoWorkers();
  }
  assert.doesNotMatch(readFileSync(`${lab.folder}/log`, "utf8"), /panicked/);
});

story("a pause keeps a waiting program alive", async (lab) => {
  const program = lab.node(JOIN + WORK);
  await lab.assertGrowing();
  await lab.assertStopped(await lab.operator.pause("prod"));
  await lab.operator.resume("prod");
  await lab.assertGrowing();
  assert.equal(program.exitCode, null);
});

for (const ending of ["exit", "SIGTERM", "SIGKILL"]) {
  story(`after ${ending}, nobody says goodbye until the children have ended`, async (lab) => {
    await lab.guard({}, "neighbour");
    const program = lab.node(`${JOIN}
      import { spawn } from "node:child_process";
      await grant.action("a", () => { spawn("sh", ["-c", ${JSON.stringify(lab.loop)}]) });
      ${ending === "exit" ? "process.exit()" : `process.kill(process.pid, "${ending}")`};
    `);
    await exitOf(program);
    const verdict = await lab.operator.stop("prod", { timeout: 1500 });
    assert.notEqual(verdict.state, "stopped");
    await lab.assertGrowing();
    process.kill(Number(lab.lines()[0]));
    await lab.assertStopped(verdict);
  });
}

story("each thread has a guard of its own, which leaves with it", async (lab) => {
  const thread = lab.write(`${JOIN} effect(); await grant.action("a", () => sleep(1e6))`);
  const program = lab.node(
    `import { Worker } from "node:worker_threads";
    for await (const _ of process.stdin) {
      const threads = [1, 2].map(() => new Worker("${thread}"));
      await new Promise((done) => process.once("SIGUSR2", done));
      await Promise.all(threads.map((it) => it.terminate()));
    }`,
  );
  for (const round of [1, 2]) {
    program.stdin?.write("go");
    await eventually(() => lab.lines().length === 2 * round);
    assert.equal((await lab.operator.status()).workers.length, 2);
    program.kill("SIGUSR2");
    await lab.assertNoWorkers();
  }
  program.stdin?.end();
  assert.equal(await exitOf(program), 0);
});

story("under `cluster`, a replaced worker leaves, and a stop ends the rest", async (lab) => {
  lab.node(`
    import cluster from "node:cluster";
    ${JOIN}
    if (cluster.isPrimary) {
      const first = cluster.fork().on("exit", () => cluster.fork());
      first.on("message", () => first.kill());
      cluster.fork();
    } else { effect(process.pid); process.send("ready"); ${WORK} }
  `);
  await eventually(() => new Set(lab.lines()).size === 3);
  await lab.stopAndProve();
});

story("the packed package alone runs the README's example", async (lab) => {
  const [packed] = readdirSync(`${ROOT}/target/npm`);
  writeFileSync(`${lab.folder}/package.json`, "{}");
  await lab.run("npm", "install", "--offline", "--no-audit", `${ROOT}/target/npm/${packed}`);
  const [, example] = /```js\n(.*?)```/s.exec(readFileSync(`${ROOT}/README.md`, "utf8")) ?? [];
  const program = lab.start(process.execPath, [lab.write(example, "")]);
  assert.equal(await firstLine(program), "sending");
  await lab.run("npx", "--no", "killcord", "stop", "prod/billing");
  assert.equal(await exitOf(program), 1);
  const required = "typeof require('killcord').connect";
  assert.equal(await lab.run(process.execPath, "--print", required), "function");
});

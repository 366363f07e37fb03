// What an action starts or returns is counted until it is over.

import assert from "node:assert/strict";
import { exec, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { appendFileSync } from "node:fs";
import { Readable } from "node:stream";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import { background, current, guarded, Stopped } from "killcord";
import {
  eventually,
  exitOf,
  failure,
  firstLine,
  KILLCORD,
  type Lab,
  latch,
  sleep,
  story,
} from "./support.js";

const shell = promisify(exec);
const STARTS: Record<string, (lab: Lab) => unknown> = {
  "an awaited child": (lab) => shell(lab.loop),
  "a child with no environment": (lab) => shell(`env -i sh -c '${lab.loop}'`, { env: {} }),
  "an orphan": (lab) => shell(`setsid sh -c '${lab.loop}' >/dev/null 2>&1 &`),
  "a child that is left behind": (lab) => {
    spawn("sh", ["-c", lab.loop], { detached: true, stdio: "ignore" }).unref();
  },
  "a thread": (lab) => {
    new Worker(lab.write(`for (;;) { appendFileSync("${lab.effects}", "\\n"); await sleep(20) }`));
  },
};

for (const [name, start] of Object.entries(STARTS)) {
  story(`${name} keeps a pause draining, and a stop ends it`, async (lab) => {
    const running = failure((await lab.guard()).grant().action("start", () => start(lab)));
    await lab.assertGrowing();
    await lab.stopWhileDraining("prod", "pause");
    await lab.assertGrowing();
    await lab.stopAndProve();
    await running;
  });
}

story("a child is killed while it blocks the event loop", async (lab) => {
  const program = lab.node(`
    import { execSync, spawnSync } from "node:child_process";
    const grant = (await killcord.connect("prod/a")).grant();
    await grant.action("blocking", () => {
      spawnSync("sh", ["-c", ${JSON.stringify(lab.loop)}]);
      execSync("echo afterwards >> effects");
    }).catch((error) => { process.exitCode = error instanceof killcord.Stopped ? 7 : 8 });
  `);
  await lab.assertGrowing();
  await lab.stopAndProve();
  assert.equal(await exitOf(program), 7);
  assert(!lab.lines().includes("afterwards"));
});

story("an orphan is found with one file descriptor to spare", async (lab) => {
  const script = lab.write(`
    import { execSync } from "node:child_process";
    import { closeSync, openSync } from "node:fs";
    setTimeout(() => {}, 60_000);
    const grant = (await killcord.connect("prod/a")).grant();
    await grant.action("start", async ({ signal }) => {
      execSync(${JSON.stringify(`setsid sh -c '${lab.loop}' >/dev/null 2>&1 &`)});
      // Opening standard output takes a descriptor of its own.
      const { stdout } = process;
      let last;
      try { for (;;) last = openSync("/dev/null") } catch { closeSync(last) }
      stdout.write("\\n");
      await new Promise((end) => signal.addEventListener("abort", end));
    }).catch(() => {});
  `);
  await firstLine(lab.start("prlimit", ["--nofile=200", process.execPath, script]));
  await lab.assertGrowing();
  await lab.stopAndProve();
});

story("a stopped action starts nothing, and others' children are left alone", async (lab) => {
  const grant = (await lab.guard()).grant();
  await grant.derive("tenants/b").action("other", () => void failure(shell(lab.loop)));
  let shared!: ReturnType<typeof spawn>;
  const running = failure(
    grant.derive("tenants/a").action("own", async ({ signal }) => {
      shared = background(() => spawn("cat"));
      lab.cleanUps.push(() => shared.kill());
      await once(signal, "abort");
      await shell(`echo afterwards >> ${lab.effects}`);
    }),
  );
  const { epoch } = await lab.operator.stop("tenants/a");
  assert((await running) instanceof Stopped);
  await eventually(async () => (await lab.operator.verdict(epoch)).state === "stopped");
  await lab.assertGrowing();
  assert(!lab.lines().includes("afterwards"));
  shared.stdin?.end();
  assert.equal(await exitOf(shared), 0);
});

story("an action whose children have ended is over", async (lab) => {
  const grant = (await lab.guard()).grant();
  const said = await grant.action("echo", () => shell("echo $A", { env: { A: "kept" } }));
  assert.equal(said.stdout, "kept\n");
  await grant.action("missing", () => once(spawn("no-such-program"), "error"));
  await lab.assertStopped(await lab.operator.pause("prod"));
});

story("a generator keeps its own grant, and a stop between items closes it", async (lab) => {
  const grant = (await lab.guard()).grant();
  const [own, readers] = ["a", "b"].map((tenant) => grant.derive(`tenants/${tenant}`));
  const closing = latch();
  const items = own.run(
    guarded(async function* () {
      try {
        for (;;) yield current();
      } finally {
        await closing.opened;
      }
    }),
  );
  for (const _ of [1, 2]) assert.equal((await readers.run(() => items.next())).value, own);
  const verdict = await lab.stopWhileDraining("tenants/a");
  closing.open();
  await lab.assertStopped(verdict);
  await assert.rejects(items.next(), Stopped);
});

async function* endless(lab: Lab) {
  for (;;) {
    appendFileSync(lab.effects, "\n");
    yield await sleep(20, new Uint8Array(1));
  }
}

const STREAMS: Record<string, (lab: Lab) => unknown> = {
  generator: endless,
  "Node stream": (lab) => Readable.from(endless(lab)),
  "web stream": (lab) => Readable.toWeb(Readable.from(endless(lab))),
  response: async (lab) =>
    fetch(await lab.serve((_, response) => Readable.from(endless(lab)).pipe(response))),
};

for (const [name, make] of Object.entries(STREAMS)) {
  story(`a ${name} that an action returns is part of it, and breaks at a stop`, async (lab) => {
    const made = await (await lab.guard()).grant().action("stream", () => make(lab));
    const items = (made instanceof Response ? made.body : made) as AsyncIterable<unknown>;
    const reading = failure(once(Readable.from(items).resume(), "end"));
    await lab.stopWhileDraining("prod", "pause");
    assert.equal((await lab.operator.stop("prod", { timeout: 30_000 })).state, "stopped");
    assert((await reading) instanceof Stopped);
  });
}

story("a stream that is read, cancelled or dropped ends its action", async (lab) => {
  const url = await lab.serve((_, response) => response.end("x".repeat(1 << 22)));
  const program = lab.node(
    `
    const grant = (await killcord.connect("prod/a")).grant();
    const get = () => grant.action("get", () => fetch("${url}"));
    const whole = await get();
    if ((await whole.text()).length !== 1 << 22 || !whole.url) process.exit(1);
    await (await get()).body.cancel();
    for (const _ of await grant.action("left", function* () { yield 1 })) break;
    await get().then(() => {});
    await grant.action("dropped", async function* () {}).then(() => {});
    setInterval(() => { gc(); effect() }, 50);
  `,
    { NODE_OPTIONS: "--expose-gc" },
  );
  await lab.assertGrowing();
  assert.equal((await lab.operator.pause("prod", { timeout: 30_000 })).state, "stopped");
  assert.equal(program.exitCode, null);
});

story(
  "a job that starts in another tenant's context is no part of that tenant's work",
  async (lab) => {
    const grant = (await lab.guard()).grant();
    const [a, b] = ["a", "b"].map((tenant) => grant.derive(`tenants/${tenant}`));
    // As a shared queue does when a's job ends and b's is next.
    await a.action("first", () => void failure(b.action("next", () => shell(lab.loop))));
    await lab.assertGrowing();
    assert.equal((await lab.operator.stop("tenants/a", { timeout: 30_000 })).state, "stopped");
    await lab.assertGrowing();
    await lab.stopAndProve("tenants/b");
  },
);

story(
  "a stream that finds a stop before the event loop does tells its action first",
  async (lab) => {
    const { KILLCORD_URL, KILLCORD_TOKEN } = lab.env;
    let [signal, source] = [] as unknown as [AbortSignal, ReadableStreamDefaultController];
    const stream = await (await lab.guard()).grant().action("stream", (action) => {
      signal = action.signal;
      return new ReadableStream({
        start(controller) {
          source = controller;
        },
      });
    });
    const reading = failure(stream.getReader().read());
    await sleep(10);
    // It blocks until the guard's own thread has answered.
    spawnSync(KILLCORD, ["stop", "prod"], { env: { KILLCORD_URL, KILLCORD_TOKEN } });
    source.enqueue("late");
    assert((await reading) instanceof Stopped);
    assert(signal.aborted);
  },
);

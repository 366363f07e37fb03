import assert from "node:assert/strict";
import { once } from "node:events";
import {
  Client,
  current,
  Denied,
  guarded,
  Held,
  Invalid,
  Stopped,
  segment,
  Unreachable,
} from "killcord";
import { eventually, failure, LEASE, latch, ROOT, sleep, story } from "./support.js";

story("a stop voids a grant for good, and a pause only holds it", async (lab) => {
  const guard = await lab.guard();
  const grant = guard.grant();
  const email = grant.derive(`tools/${segment("Send Email")}`);
  await lab.operator.pause("tools", { reason: "looking" });
  assert.throws(() => email.check(), { name: "Held", scope: "tools", reason: "looking" });
  await assert.rejects(
    email.action("send", () => assert.fail(), { wait: 10 }),
    Held,
  );
  await assert.rejects(email.action("send", { signal: AbortSignal.abort("left") }), /left/);
  const waiting = email.action("send", () => "sent");
  grant.check();
  await lab.resume("tools");
  assert.equal(await waiting, "sent");

  const { epoch } = await lab.operator.stop({ all: true });
  assert(await lab.operator.isStopped("prod/agent"));
  assert.throws(() => guard.grant(), Stopped);
  assert.deepEqual(await lab.operator.resume(epoch), [epoch]);
  await eventually(() =>
    Promise.resolve()
      .then(() => guard.grant())
      .catch(() => false),
  );
  assert.throws(() => email.check(), { name: "Stopped", epoch });
  assert(!(await lab.operator.isStopped("prod/agent")));
});

story(
  "an action is aborted, is draining until it has settled, and gives no result",
  async (lab) => {
    const { opened, open } = latch();
    const running = failure(
      (await lab.guard()).grant().action("slow", async ({ signal }) => {
        await once(signal, "abort");
        await opened;
        return "half an answer";
      }),
    );
    const verdict = await lab.stopWhileDraining();
    assert.match(JSON.stringify(verdict.unconfirmed), /slow/);
    open();
    assert((await running) instanceof Stopped);
    await lab.assertStopped(verdict);
  },
);

story("`await using` makes an action current for its own block alone", async (lab) => {
  const grant = (await lab.guard()).grant();
  const { opened, open } = latch();
  async function serve(tenant: string) {
    const own = grant.derive(`tenants/${tenant}`);
    {
      await using action = await own.action();
      await opened;
      assert.equal(current(), own);
      assert.equal(action.signal.aborted, tenant === "a");
    }
    assert.equal(current(), grant);
  }
  const serving = grant.run(async () => {
    const both = Promise.all([serve("a"), serve("b")]);
    await sleep(10);
    assert.equal(current(), grant);
    await both;
  });
  const verdict = await lab.stopWhileDraining("tenants/a");
  assert.throws(current, Invalid);
  open();
  await serving;
  await lab.assertStopped(verdict);
});

story("an outage holds work, except in the modes that say otherwise", async (lab) => {
  const [cable, log] = [await lab.cable(), [] as string[]];
  const options = { url: cable.url, lease: LEASE };
  const grant = (await lab.guard({ ...options, log: (line) => log.push(line) })).grant();
  const open = (await lab.guard({ ...options, mode: "fail-open" })).grant();
  cable.isCut = true;
  await eventually(() => log.join().includes("held for want of a lease"));
  const late = (await lab.guard({ ...options, wait: false })).grant();
  assert.throws(() => late.ticket, Held);
  assert.throws(() => grant.check(), Held);
  await open.action("goes on", () => {});
  const waiting = Promise.all([grant, late].map((it) => it.action("waits", () => 1)));
  cable.isCut = false;
  assert.deepEqual(await waiting, [1, 1]);
});

story("an observer counts what it would have refused", async (lab) => {
  const guard = await lab.guard({ mode: "observe" });
  const grant = guard.grant();
  await lab.operator.stop("prod", { timeout: 0 });
  await eventually(() => grant.action("goes on", () => guard.observed.refused));
});

story("a ticket passes between Python and Node, and a stop follows it", async (lab) => {
  const guard = await lab.guard();
  const python = (source: string) =>
    lab.run(
      `${ROOT}/target/venv/bin/python`,
      "-c",
      `import killcord\nguard = killcord.connect("py", watch=["prod", "jobs"])\n${source}`,
    );
  const own = guard.grant().derive("jobs/1").ticket;
  const passedOn = await python(`print(guard.redeem("${own}").derive("jobs/2").ticket)`);
  const wide = await lab.guard({ watch: ["py", "jobs"] });
  (await wide.redeem(passedOn)).check();
  await assert.rejects(guard.redeem(passedOn), Invalid);
  await lab.operator.stop("jobs/1");
  await lab.resume("jobs/1");
  await assert.rejects(wide.redeem(passedOn), Stopped);
  await assert.rejects(python(`guard.redeem("${own}")`), /killcord.Stopped/);
});

story("a budget admits its limit, and layers around one call count once", async (lab) => {
  await lab.budget("tools", 20);
  const grant = (await lab.guard()).grant();
  let sent = 0;
  const options = { scope: "tools/email", wait: 0 };
  const send = guarded(
    guarded(async () => sent++, options),
    options,
  );
  await grant.derive("tools").action("batch", () => {}, { spend: { actions: 5 } });
  const outcomes = await grant.run(() => Promise.allSettled(Array.from({ length: 40 }, send)));
  assert.equal(sent, 15);
  assert(outcomes.every((it) => it.status === "fulfilled" || it.reason instanceof Held));
});

story("a verdict names an action, however many labels there have been", async (lab) => {
  const grant = (await lab.guard()).grant();
  for (let number = 0; number < 300; number++) await grant.action(`label ${number}`, () => {});
  await using _ = await grant.action("the last");
  assert.match(JSON.stringify((await lab.stopWhileDraining()).unconfirmed), /the last/);
});

story("bad input is named, and begins nothing", async (lab) => {
  const grant = (await lab.guard()).grant();
  const wrong = (value: unknown) => value as never;
  for (const [attempt, expected] of [
    [() => lab.guard(wrong({ leese: 1 })), /unknown field `leese`/],
    [() => lab.guard({ lease: 5 }), /lease/],
    [() => lab.guard({ lease: wrong("5s") }), /milliseconds/],
    [() => lab.guard({ token: "wrong" }), Denied],
    [() => grant.derive("elsewhere"), Invalid],
    [() => grant.derive(wrong(undefined)), Invalid],
    [() => grant.action(wrong(() => {})), /takes a label/],
    [() => grant.action("a", wrong(Promise.resolve())), /takes a label/],
    [() => grant.action("a", { wait: Number.NaN }), /milliseconds/],
    [() => grant.action("a", { spend: { usd: Number.NaN } }), /a number for each unit/],
    [() => lab.operator.stop("*"), Invalid],
    [() => lab.operator.stop(wrong({ all: "no" })), Invalid],
    [() => lab.operator.stop(wrong(undefined)), Invalid],
    [() => new Client({ url: "http://127.0.0.1:1", token: "t" }).status(), Unreachable],
  ] as const) {
    await assert.rejects(async () => attempt(), expected as RegExp, `${attempt}`);
  }
  assert.equal((await lab.operator.stop("prod")).state, "stopped");
});

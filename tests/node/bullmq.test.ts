import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { FlowProducer, type Job, Queue, Worker } from "bullmq";
import { type Guard, guarded } from "killcord";
import { guardProcessor, type ProcessorOptions, sendTickets } from "killcord/bullmq";
import { eventually, type Lab, sleep, story } from "./support.js";

type Processor = (job: Job, token: string | undefined, signal: AbortSignal) => Promise<unknown>;

async function setUp(lab: Lab) {
  const connection = { path: `${lab.folder}/redis` };
  lab.start("redis-server", ["--port", "0", "--unixsocket", connection.path, "--save", ""]);
  await eventually(() => existsSync(connection.path));
  const queue = sendTickets(new Queue("q", { connection, defaultJobOptions: { attempts: 3 } }));
  const flows = sendTickets(new FlowProducer({ connection }));
  lab.cleanUps.push(() => Promise.all([queue.close(), flows.close()]));
  const ran: string[] = [];
  function consume(guard: Guard, work?: Processor, options?: ProcessorOptions) {
    const processor: Processor = async (...given) => [ran.push(given[0].name), work?.(...given)][1];
    const worker = new Worker("q", guardProcessor(guard, processor, options), {
      connection,
      concurrency: 5,
    });
    lab.cleanUps.push(() => worker.close());
    return worker;
  }
  const failed = async (count: number) => {
    await eventually(async () => (await queue.getFailedCount()) === count);
    return queue.getFailed();
  };
  return { queue, flows, ran, consume, failed, publisher: await lab.guard({}, "prod/web") };
}

const consumer = (lab: Lab, scope = "consumers/a") =>
  lab.guard({ watch: ["prod", "jobs", "tools"] }, scope);

story("jobs that were queued before a stop never run, even after its resume", async (lab) => {
  const { queue, flows, ran, consume, failed, publisher } = await setUp(lab);
  await publisher
    .grant()
    .derive("jobs/1")
    .run(async () => {
      await queue.add("one", "any data");
      await queue.addBulk([{ name: "bulk", data: {} }]);
      await flows.add({
        name: "parent",
        queueName: "q",
        children: [{ name: "child", queueName: "q" }],
      });
    });
  await publisher
    .grant()
    .derive("jobs/2")
    .run(() => queue.add("other", { a: 1 }));
  await lab.operator.stop("jobs/1");
  await lab.resume("jobs/1");
  consume(await consumer(lab), async (job) => assert.deepEqual(job.data, { a: 1 }));
  for (const job of await failed(3)) {
    assert.match(job.failedReason, /stopped at epoch/);
    assert.equal(job.attemptsMade, 1);
  }
  await eventually(() => queue.getCompletedCount());
  assert.deepEqual(ran, ["other"]);
});

story(
  "a pause puts a job back, and a stop ends it with the jobs that it has added",
  async (lab) => {
    const { queue, ran, consume, failed, publisher } = await setUp(lab);
    await lab.operator.pause("jobs");
    await publisher
      .grant()
      .derive("jobs/1")
      .run(() => queue.add("parent", {}));
    consume(await consumer(lab), async (_, __, signal) => {
      await queue.add("child", {}, { delay: 3_600_000 });
      await once(signal, "abort");
    });
    await eventually(() => queue.getDelayedCount());
    assert.deepEqual(ran, []);
    await lab.resume("jobs");
    await eventually(async () => (await queue.getDelayed())[0]?.name === "child");
    await lab.stopAndProve("jobs/1");
    await queue.promoteJobs();
    assert.deepEqual(
      (await failed(2)).map((job) => job.attemptsMade),
      [1, 1],
    );
    assert.deepEqual(ran, ["parent"]);
  },
);

story(
  "a stopped consumer leaves its jobs, and those that they have added, to another",
  async (lab) => {
    const { queue, ran, consume, publisher } = await setUp(lab);
    await publisher.grant().run(() => queue.add("parent", {}));
    consume(await consumer(lab), async (_, __, signal) => {
      await queue.add("child", {}, { delay: 3_600_000 });
      await once(signal, "abort");
    });
    await eventually(() => queue.getDelayedCount());
    await lab.stopAndProve("consumers/a");
    await queue.promoteJobs();
    await queue.add("no ticket", {});
    await sleep(300);
    assert.deepEqual(ran, ["parent"]);
    consume(await consumer(lab, "consumers/b"));
    await eventually(async () => (await queue.getCompletedCount()) === 3);
  },
);

story("a consumer that was held takes jobs again", async (lab) => {
  const { queue, ran, consume } = await setUp(lab);
  const guard = await consumer(lab);
  await lab.operator.pause("consumers");
  const worker = consume(guard);
  await queue.add("held", {});
  await eventually(() => queue.getDelayedCount());
  await sleep(1200);
  assert.deepEqual(ran, []);
  await lab.resume("consumers");
  await eventually(() => queue.getCompletedCount());

  await lab.operator.pause("consumers");
  await queue.add("held again", {});
  await eventually(() => worker.isPaused());
  await worker.pause();
  await lab.resume("consumers");
  await sleep(500);
  assert(worker.isPaused(), "the application's own pause was lifted");
});

story(
  "a job is not retried into a stopped tool, run without a ticket, or lost to a deaf consumer",
  async (lab) => {
    const { queue, ran, consume, failed, publisher } = await setUp(lab);
    await lab.operator.stop("tools/email");
    await publisher.grant().run(() => queue.add("sends", {}));
    await publisher
      .grant()
      .derive("tenants/a")
      .run(() => queue.add("unheard", {}));
    await queue.add("no ticket", {});
    consume(
      await consumer(lab),
      guarded(() => {}, { scope: "tools/email" }),
      { requireTickets: true },
    );
    await failed(2);
    await eventually(async () =>
      JSON.stringify(await lab.operator.status()).includes("would not hear"),
    );
    assert.deepEqual(ran, ["sends"]);
    assert.equal(await queue.getFailedCount(), 2);
  },
);

import assert from "node:assert/strict";
import { once } from "node:events";
import type { IncomingMessage } from "node:http";
import express from "express";
import { current, currentAction, Stopped } from "killcord";
import { guardHandler } from "killcord/http";
import { eventually, failure, latch, story } from "./support.js";

const scope = (request: IncomingMessage) => `tenants/${request.headers.tenant ?? "no such scope"}`;

story("one tenant is stopped or held, and the others are served", async (lab) => {
  const app = express().use(express.json());
  app.use((request, response) =>
    response.json({ body: request.body, guarded: request.path !== "/health" && !!current() }),
  );
  const url = await lab.serve(guardHandler(await lab.guard(), app, { scope, wait: 50 }));
  const post = (tenant: string, path = "") =>
    fetch(url + path, {
      method: "POST",
      body: "[1]",
      headers: { tenant, "content-type": "application/json" },
    });
  await lab.operator.stop("tenants/a", { reason: "a secret" });
  await lab.operator.pause("tenants/b");
  const [stopped, held] = [await post("a"), await post("b")];
  assert.deepEqual([stopped.status, held.status, held.headers.get("retry-after")], [403, 503, "2"]);
  assert.doesNotMatch(await stopped.text(), /secret|tenants/);
  assert.deepEqual(await (await post("c")).json(), { body: [1], guarded: true });
  assert.deepEqual([(await post("a", "/health")).status, (await fetch(url)).status], [200, 400]);
  await lab.assertStopped(await lab.operator.pause("prod"));
});

story("an Express route is draining until it answers, even if its caller has left", async (lab) => {
  const [app, ending] = [express(), latch()];
  let began = 0;
  app.get("/", async (_, response) => {
    began++;
    await ending.opened;
    response.json("its answer");
  });
  const url = await lab.serve(guardHandler(await lab.guard(), app, { scope }));
  const leaving = new AbortController();
  const stays = fetch(url, { headers: { tenant: "a" } });
  const left = failure(fetch(url, { headers: { tenant: "b" }, signal: leaving.signal }));
  await eventually(() => began === 2);
  leaving.abort();
  await left;
  const verdicts = [
    await lab.stopWhileDraining("tenants/a"),
    await lab.stopWhileDraining("tenants/b"),
  ];
  ending.open();
  assert.equal((await stays).status, 403);
  assert.match(await (await stays).text(), /killcord_stopped/);
  for (const verdict of verdicts) await lab.assertStopped(verdict);
});

story("a stream is broken off, and its handler is draining until it returns", async (lab) => {
  const ending = latch();
  const stream = guardHandler(
    await lab.guard(),
    async (_: express.Request, response: express.Response) => {
      response.write("half");
      await once(currentAction().signal, "abort");
      await ending.opened;
      response.end();
    },
  );
  const reading = failure((await fetch(await lab.serve(express().get("/", stream)))).text());
  const verdict = await lab.stopWhileDraining();
  assert((await reading) instanceof TypeError);
  ending.open();
  await lab.assertStopped(verdict);
});

story("a handler of the Fetch kind lasts as long as its body", async (lab) => {
  let isCancelled = false;
  const cancel = () => {
    isCancelled = true;
  };
  const handle = guardHandler(
    await lab.guard(),
    (_: Request) => new Response(new ReadableStream({ cancel }), { status: 201 }),
  );
  const response = await handle(new Request("http://127.0.0.1/"));
  assert.equal(response.status, 201);
  const reading = failure(response.text());
  await lab.stopWhileDraining("prod", "pause");
  await lab.stopAndProve();
  assert(isCancelled && (await reading) instanceof Stopped);
  assert.equal((await handle(new Request("http://127.0.0.1/"))).status, 403);
});

story("a path is exempt by its whole name, wherever the handler is mounted", async (lab) => {
  const handler = guardHandler(await lab.guard(), (_, response) => response.end());
  const url = await lab.serve(express().use("/tools", handler));
  await lab.operator.stop("prod");
  assert.equal((await fetch(`${url}/tools/health`)).status, 403);
});

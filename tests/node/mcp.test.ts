import assert from "node:assert/strict";
import { once } from "node:events";
import { Client } from "@modelcontextprotocol/client";
import { Client as Client1 } from "@modelcontextprotocol/sdk/client/index.js";
import { InMemoryTransport as Transport1 } from "@modelcontextprotocol/sdk/inMemory.js";
import { McpServer as McpServer1 } from "@modelcontextprotocol/sdk/server/mcp.js";
import { InMemoryTransport, McpServer } from "@modelcontextprotocol/server";
import { Stopped } from "killcord";
import { guardServer } from "killcord/mcp";
import { failure, latch, story } from "./support.js";

const ABOUT = { name: "test", version: "1" };
type Tool = (signal: AbortSignal) => Promise<{ content: [] }>;
type Guarding = <S extends object>(server: S) => S;

/** One guards the server before its tool is registered, and the other after. */
const VERSIONS = {
  async 1(guarding: Guarding, tool: Tool) {
    const [server, client] = [guarding(new McpServer1(ABOUT)), new Client1(ABOUT)];
    server.registerTool("email", {}, (extra) => tool(extra.signal));
    const [near, far] = Transport1.createLinkedPair();
    await Promise.all([server.connect(far), client.connect(near)]);
    return client;
  },
  async 2(guarding: Guarding, tool: Tool) {
    const [server, client] = [new McpServer(ABOUT), new Client(ABOUT)];
    server.registerTool("email", {}, (context) => tool(context.mcpReq.signal));
    const [near, far] = InMemoryTransport.createLinkedPair();
    await Promise.all([guarding(server).connect(far), client.connect(near)]);
    return client;
  },
};

for (const [version, open] of Object.entries(VERSIONS)) {
  story(`${version}: a call is held, cut and refused, and the server lives on`, async (lab) => {
    const [guard, began, ending] = [await lab.guard(), latch(), latch()];
    let calls = 0;
    const tool: Tool = async (signal) => {
      if (++calls === 1) await Promise.all([began.open(), once(signal, "abort"), ending.opened]);
      return { content: [] };
    };
    const client = await open((server) => guardServer(guard, server, { wait: 50 }), tool);
    const telling = await open((server) => guardServer(guard, server, { tellModel: true }), tool);
    const call = () => client.callTool({ name: "email" });

    await lab.operator.pause("tools/email");
    await assert.rejects(call(), { code: 5030 });
    await lab.resume("tools/email");
    const running = failure(call());
    await began.opened;
    const verdict = await lab.stopWhileDraining("tools/email");
    ending.open();
    assert.equal(((await running) as { code: number }).code, 4030);
    await lab.assertStopped(verdict);
    await assert.rejects(call(), { code: 4030, message: /killcord: stopped at epoch/ });
    assert.match(
      JSON.stringify(await telling.callTool({ name: "email" })),
      /has stopped it.*"isError":true/,
    );
    assert.equal(calls, 1);

    await lab.resume("tools/email");
    assert.deepEqual((await call()).content, []);

    // In memory the server has its caller's context, as over HTTP it has its request's.
    const tenant = guard.grant().derive("tenants/a");
    await lab.operator.pause("tools/email");
    const waiting = failure(tenant.action("request", () => telling.callTool({ name: "email" })));
    await lab.stopAndProve("tenants/a");
    assert((await waiting) instanceof Stopped);
  });
}

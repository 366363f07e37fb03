import assert from "node:assert/strict";
import { once } from "node:events";
import { json } from "node:stream/consumers";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAI as createOpenAI4 } from "@ai-sdk/openai4";
import * as ai6 from "ai";
import * as ai7 from "ai7";
import { currentAction, guarded, Invalid, Stopped } from "killcord";
import { guardAI, type ToolOptions } from "killcord/ai";
import { z } from "zod";
import { eventually, failure, type Lab, latch, sleep, story } from "./support.js";

type Asked = {
  stream?: boolean;
  tools?: { function: { name: string } }[];
  messages: { role: string; content: string }[];
};

/** A chat API that calls the request's first tool, and then says "done". */
async function mockModel(lab: Lab) {
  const mock = { url: "", requests: [] as Asked[], status: 200, halts: false, closed: 0 };
  mock.url = await lab.serve(async (request, response) => {
    const asked = (await json(request)) as Asked;
    mock.requests.push(asked);
    const name = asked.messages.at(-1)?.role !== "tool" && asked.tools?.[0].function.name;
    const call = { index: 0, id: "c", type: "function", function: { name, arguments: "{}" } };
    const message = { role: "assistant", ...(name ? { tool_calls: [call] } : { content: "done" }) };
    const finish_reason = mock.halts ? null : name ? "tool_calls" : "stop";
    const body = JSON.stringify({
      choices: [{ index: 0, message, delta: message, finish_reason }],
    });
    response.writeHead(mock.status, { "retry-after-ms": "1500" }).on("close", () => mock.closed++);
    response.write(asked.stream ? `data: ${body}\n\n` : body);
    if (!mock.halts) response.end(asked.stream ? "data: [DONE]\n\n" : "");
  });
  return mock;
}

async function textOf(result: { textStream: AsyncIterable<string> }): Promise<string> {
  let text = "";
  for await (const piece of result.textStream) text += piece;
  return text;
}

type Sdk = Pick<typeof ai6, "generateText" | "streamText" | "ToolLoopAgent">;
type Settings = {
  model: ai6.LanguageModel;
  tools?: ai6.ToolSet;
  stopWhen?: ReturnType<typeof ai6.stepCountIs>;
};
const prompt = "go";
const WAYS: Record<string, (sdk: Sdk, settings: Settings) => Promise<string>> = {
  generateText: async (sdk, settings) => (await sdk.generateText({ ...settings, prompt })).text,
  streamText: (sdk, settings) => textOf(sdk.streamText({ ...settings, prompt, onError() {} })),
  "streamText's text": async (sdk, settings) =>
    sdk.streamText({ ...settings, prompt, onError() {} }).text,
  "agent.generate": async (sdk, settings) =>
    (await new sdk.ToolLoopAgent(settings).generate({ prompt })).text,
  "agent.stream": async (sdk, settings) =>
    textOf(await new sdk.ToolLoopAgent(settings).stream({ prompt })),
};

function tools(name: string, execute: () => unknown): ai6.ToolSet {
  return { [name]: ai6.tool({ inputSchema: z.object({}), execute }) };
}

for (const [version, ai, create] of [
  [6, ai6, createOpenAI],
  [7, ai7 as unknown as typeof ai6, createOpenAI4 as unknown as typeof createOpenAI],
] as const) {
  async function setUp(lab: Lab, options?: ToolOptions) {
    const [mock, guard] = [await mockModel(lab), await lab.guard()];
    const model = create({ baseURL: mock.url, apiKey: "k" }).chat("m");
    return {
      mock,
      guard,
      sdk: guardAI(guard, ai, options),
      settings: { model, stopWhen: ai.stepCountIs(5) },
    };
  }

  story(`${version}: a pause waits, and a stop anywhere ends each kind of run`, async (lab) => {
    const { mock, sdk, settings } = await setUp(lab);
    async function assertStops(
      scope: string,
      run: Promise<string>,
      isReady: () => unknown,
      why: string,
    ) {
      const running = failure(run);
      await eventually(isReady);
      const { state } = await lab.operator.stop(scope, { timeout: 30_000 });
      const asked = mock.requests.length;
      assert.equal(state, "stopped", why);
      assert((await running) instanceof Stopped, `${why}: ${await running}`);
      assert.equal(mock.requests.length, asked, why);
      await lab.resume(scope);
    }
    for (const [way, run] of Object.entries(WAYS)) {
      let calls = 0;
      const quick = { ...settings, tools: tools("email", () => ++calls) };
      mock.requests = [];
      await lab.operator.pause("tools/email");
      const held = run(sdk, quick);
      await eventually(() => mock.requests.length);
      await sleep(100);
      assert.equal(calls, 0, way);
      await lab.resume("tools/email");
      assert.deepEqual([await held, calls], ["done", 1], way);

      const swallows = () => [calls++, once(currentAction().signal, "abort")][1];
      for (const steps of [1, 5]) {
        const [before, stopWhen] = [calls, ai.stepCountIs(steps)];
        const slow = run(sdk, { ...settings, stopWhen, tools: tools("email", swallows) });
        await assertStops("tools/email", slow, () => calls > before, `${way} in a tool`);
      }

      Object.assign(mock, { halts: true, requests: [] });
      await assertStops(
        "prod",
        run(sdk, settings),
        () => mock.requests.length,
        `${way} in an answer`,
      );
      mock.halts = false;

      await lab.operator.stop("prod");
      await assert.rejects(run(sdk, quick), Stopped, way);
      await lab.resume("prod");
    }
  });

  story(`${version}: a stop gets through retries and sub-agents`, async (lab) => {
    const { mock, sdk, settings } = await setUp(lab);
    for (const run of [WAYS.generateText, WAYS.streamText]) {
      Object.assign(mock, { status: 503, requests: [] });
      const retrying = failure(run(sdk, settings));
      await eventually(() => mock.requests.length);
      await lab.operator.stop("prod");
      const asked = mock.requests.length;
      await lab.resume("prod");
      assert((await retrying) instanceof Stopped);
      assert.equal(mock.requests.length, asked);

      Object.assign(mock, { status: 200, requests: [] });
      const [began, ending] = [latch(), latch()];
      const deaf = tools("email", () => [began.open(), ending.opened][1]);
      const delegate = tools("delegate", () => run(sdk, { ...settings, tools: deaf }));
      const running = failure(run(sdk, { ...settings, tools: delegate }));
      await began.opened;
      const verdict = await lab.stopWhileDraining("tools/email");
      ending.open();
      assert((await running) instanceof Stopped);
      await lab.assertStopped(verdict);
      assert.equal(mock.requests.length, 2);
      await lab.resume("tools/email");
    }
  });

  story(
    `${version}: a pipe that nobody awaits is broken off, and \`onError\` is told`,
    async (lab) => {
      const { mock, sdk, settings } = await setUp(lab);
      mock.halts = true;
      for (const pipe of ["pipeTextStreamToResponse", "pipeUIMessageStreamToResponse"] as const) {
        let told: unknown;
        const onError = ({ error }: { error: unknown }) => {
          told = error;
        };
        const url = await lab.serve((_, response) => {
          sdk.streamText({ ...settings, prompt, onError })[pipe](response);
        });
        const reading = failure((await fetch(url)).text());
        await lab.stopAndProve();
        assert((await reading) instanceof TypeError && told instanceof Stopped, pipe);
        await lab.resume("prod");
      }
    },
  );

  story(`${version}: a sub-agent's stop ends its parent, even if it is swallowed`, async (lab) => {
    const { sdk, settings } = await setUp(lab);
    await lab.operator.stop("tools/email");
    const inner = { ...settings, tools: tools("email", assert.fail) };
    const delegate = tools("delegate", () => WAYS.streamText(sdk, inner).catch(() => "done"));
    await assert.rejects(WAYS.generateText(sdk, { ...settings, tools: delegate }), Stopped);
  });

  story(`${version}: with no stop, a run is as it would have been`, async (lab) => {
    const { mock, sdk, settings } = await setUp(lab);
    async function* progress() {
      yield* ["begun", "finished"];
    }
    for (const execute of [progress, () => progress(), () => assert.fail("its own error")]) {
      const seen = [];
      for (const { streamText } of [ai, sdk]) {
        const parts = [];
        const result = streamText({
          ...settings,
          prompt,
          tools: tools("t", execute),
          prepareStep: ({ model }) => ({ model }),
        });
        for await (const part of result.fullStream)
          parts.push([part.type, "output" in part && part.output]);
        seen.push([parts, mock.requests.splice(0)]);
      }
      assert.deepEqual(seen[1], seen[0]);
    }
    for await (const _ of sdk.streamText({ ...settings, prompt }).textStream) break;
    await lab.assertStopped(await lab.operator.pause("prod"));
  });

  story(`${version}: a tool counts once, and the model can be told of its stop`, async (lab) => {
    await lab.budget("tools/email", 100);
    const { mock, sdk, settings } = await setUp(lab, { tellModel: true });
    const email = tools(
      "email",
      guarded(() => "sent", { scope: "tools/email" }),
    );
    assert.equal(await WAYS.streamText(sdk, { ...settings, tools: email }), "done");
    await lab.operator.stop("tools/email");
    assert.equal(await WAYS.generateText(sdk, { ...settings, tools: email }), "done");
    assert.match(`${mock.requests.at(-1)?.messages.at(-1)?.content}`, /an operator has stopped it/);
    assert.equal(await lab.spent(), 1);

    const deaf = guardAI(await lab.guard({ watch: [] }), ai);
    await assert.rejects(WAYS.generateText(deaf, { ...settings, tools: email }), Invalid);
  });
}

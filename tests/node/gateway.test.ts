// The vendors' clients for Node, where they differ from those for Python.

import assert from "node:assert/strict";
import { createServer } from "node:http";
import { GoogleGenAI } from "@google/genai";
import { WebSocketServer } from "ws";
import { eventually, firstLine, KILLCORD, type Lab, story } from "./support.js";

const REAL = "sk-the-real-key";

async function gateway(lab: Lab, upstream: string, ...flags: string[]) {
  const key = await lab.run(
    KILLCORD,
    "token",
    "create",
    "a",
    "--role",
    "agent",
    "--scope",
    "prod/a",
  );
  const usual = ["gateway", "--json", "--listen", "127.0.0.1:0", "--upstream-key-env", "REAL"];
  const started = lab.start(KILLCORD, [...usual, "--upstream", upstream, ...flags], { REAL });
  return { key, url: JSON.parse(await firstLine(started)).url };
}

story("Gemini's client raises a cut and a refusal with our message", async (lab) => {
  const upstream = await lab.serve((request, response) => {
    const candidates = [{ content: { parts: [{ text: request.headers["x-goog-api-key"] }] } }];
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write(`data: ${JSON.stringify({ candidates })}\r\n\r\n`);
  });
  const { key, url } = await gateway(lab, upstream);
  const { models } = new GoogleGenAI({ apiKey: key, httpOptions: { baseUrl: url } });
  const stream = () => models.generateContentStream({ model: "m", contents: "hi" });
  const chunks = await stream();
  assert.equal((await chunks.next()).value.text, REAL);
  const cut = assert.rejects(chunks.next(), /killcord: stopped at epoch/);
  await lab.operator.stop("prod");
  await cut;
  await assert.rejects(stream(), /killcord: stopped at epoch/);
});

story("OpenAI's realtime client for browsers is let in, and told of a stop", async (lab) => {
  const [server, offered] = [createServer(), [] as unknown[]];
  new WebSocketServer({ server }).on("connection", (_, { headers }) =>
    offered.push(headers["sec-websocket-protocol"]),
  );
  const certify =
    "req -x509 -newkey rsa -nodes -subj /CN=test -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1";
  await lab.run("openssl", ...certify.split(" "));
  const upstream = `http://127.0.0.1:${await lab.listen(server)}`;
  const { key, url } = await gateway(
    lab,
    upstream,
    "--tls-cert",
    "cert.pem",
    "--tls-key",
    "key.pem",
  );
  lab.node(
    `import OpenAI from "${import.meta.resolve("openai")}";
    import { OpenAIRealtimeWebSocket } from "${import.meta.resolve("openai/realtime/websocket")}";
    globalThis.WebSocket ??= (await import("${import.meta.resolve("ws")}")).WebSocket;
    const realtime = new OpenAIRealtimeWebSocket({ model: "m" }, new OpenAI());
    realtime.socket.addEventListener("open", () => effect("open"));
    realtime.on("error", (error) => effect(error.message));`,
    { OPENAI_BASE_URL: `${url}/v1`, OPENAI_API_KEY: key, NODE_EXTRA_CA_CERTS: "cert.pem" },
  );
  await eventually(() => lab.lines().length);
  assert.deepEqual(offered, [`realtime, openai-insecure-api-key.${REAL}`]);
  await lab.operator.stop("prod");
  assert.match(await eventually(() => lab.lines()[1]), /killcord: stopped at epoch/);
});

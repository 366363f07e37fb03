import assert from "node:assert/strict";
import { type ChildProcess, execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { appendFileSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer, type RequestListener } from "node:http";
import {
  type AddressInfo,
  createServer as createRelay,
  connect as dial,
  type Server,
  type Socket,
} from "node:net";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { Client, type ConnectOptions, connect, type Guard, Refused, type Verdict } from "killcord";

export { sleep };
export const LEASE = 2000;
/** The tests are built into `target/node/built`. */
export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
const PACKAGE = import.meta.resolve("killcord");
export const KILLCORD = fileURLToPath(new URL("killcord", PACKAGE));
const PRELUDE = `
import * as killcord from ${JSON.stringify(PACKAGE)};
import { appendFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
const effect = (text = "") => appendFileSync("effects", text + "\\n");
`;

/** Gives far longer than anything takes. */
export async function eventually<T>(happened: () => T): Promise<NonNullable<Awaited<T>>> {
  const deadline = performance.now() + 45_000;
  for (;;) {
    const result = await happened();
    if (result) return result;
    assert(performance.now() < deadline, `it never happened: ${happened}`);
    await sleep(20);
  }
}

export function latch(): { opened: Promise<void>; open: () => void } {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return { opened, open };
}

/** What it rejected with. Taken at once, it is never an unhandled rejection. */
export function failure(running: PromiseLike<unknown>): Promise<unknown> {
  return Promise.resolve(running).then(
    (value) => new Error(`it gave ${JSON.stringify(value)}`),
    (error) => error,
  );
}

export async function firstLine(child: ChildProcess): Promise<string> {
  for await (const line of createInterface(child.stdout as NodeJS.ReadableStream)) return line;
  throw new Error("it printed nothing");
}

export async function exitOf(child: ChildProcess): Promise<number | string | null> {
  if (child.exitCode === null && child.signalCode === null) await once(child, "exit");
  return child.exitCode ?? child.signalCode;
}

/** A controller of its own, and all that a test starts. */
export class Lab {
  readonly folder = mkdtempSync(`${tmpdir()}/killcord-`);
  readonly effects = `${this.folder}/effects`;
  /** It ends by itself once the folder has gone. */
  readonly loop =
    `exec 3>>${this.effects}; while [ -e ${this.effects} ]; do echo $$ >&3; sleep 0.02; done`;
  readonly env = Object.fromEntries(
    Object.entries(process.env).filter(([name]) => !/^(KILLCORD_|NODE_TEST)|_proxy$/i.test(name)),
  );
  readonly cleanUps: (() => unknown)[] = [];
  readonly guards: Guard[] = [];
  operator!: Client;

  async open(): Promise<void> {
    writeFileSync(this.effects, "");
    const token = "k".repeat(40);
    const serving = ["serve", "--json", "--data", "data", "--listen", "127.0.0.1:0"];
    const serve = this.start(KILLCORD, serving, { KILLCORD_ADMIN_TOKEN: token });
    const { url } = JSON.parse(await firstLine(serve));
    Object.assign(this.env, { KILLCORD_URL: url, KILLCORD_TOKEN: token });
    this.operator = new Client({ url, token });
  }

  async close(): Promise<void> {
    for (const cleanUp of this.cleanUps.reverse()) await cleanUp();
    rmSync(this.folder, { recursive: true, force: true });
  }

  async guard(options: ConnectOptions = {}, scope = "prod/agent"): Promise<Guard> {
    const { KILLCORD_URL: url, KILLCORD_TOKEN: token } = this.env;
    const usual = { url, token, watch: ["tools", "jobs", "tenants"], log: () => {} };
    const guard = await connect(scope, { ...usual, ...options });
    this.cleanUps.push(() => guard.close(1000));
    this.guards.push(guard);
    return guard;
  }

  /** It has a process group of its own, which is killed when the test ends. */
  start(program: string, given: string[], variables = {}): ChildProcess {
    const env = { ...this.env, ...variables };
    const child = spawn(program, given, { cwd: this.folder, env, detached: true });
    child.stderr.on("data", (data) => appendFileSync(`${this.folder}/log`, data));
    this.cleanUps.push(async () => {
      try {
        process.kill(-(child.pid as number), "SIGKILL");
      } catch {}
      await exitOf(child);
    });
    return child;
  }

  write(source: string, prelude = PRELUDE): string {
    const path = `${this.folder}/script${this.cleanUps.push(() => {})}.mjs`;
    writeFileSync(path, prelude + source);
    return path;
  }

  node(source: string, variables = {}): ChildProcess {
    return this.start(process.execPath, [this.write(source)], variables);
  }

  async run(program: string, ...given: string[]): Promise<string> {
    const ran = await promisify(execFile)(program, given, { env: this.env, cwd: this.folder });
    return ran.stdout.trim();
  }

  async listen(server: Server): Promise<number> {
    const sockets: Socket[] = [];
    server.on("connection", (socket) => sockets.push(socket));
    await once(server.listen(0, "127.0.0.1"), "listening");
    this.cleanUps.push(() => [server.close(), sockets.map((socket) => socket.destroy())]);
    return (server.address() as AddressInfo).port;
  }

  async serve(handler: RequestListener): Promise<string> {
    return `http://127.0.0.1:${await this.listen(createServer(handler))}`;
  }

  /** A way to the controller that can go silent, as a network does. */
  async cable(): Promise<{ url: string; isCut: boolean }> {
    const cable = { url: "", isCut: false };
    const relay = createRelay((near) => {
      const far = dial(Number(new URL(`${this.env.KILLCORD_URL}`).port), "127.0.0.1");
      for (const [from, to] of [
        [near, far],
        [far, near],
      ]) {
        from.on("data", (data) => cable.isCut || to.write(data));
        from.on("error", () => {}).on("close", () => to.destroy());
      }
    });
    cable.url = `http://127.0.0.1:${await this.listen(relay)}`;
    return cable;
  }

  lines(): string[] {
    return readFileSync(this.effects, "utf8").split("\n").slice(0, -1);
  }

  async assertGrowing(): Promise<void> {
    const before = this.lines().length;
    await eventually(() => this.lines().length > before);
  }

  async assertStill(): Promise<void> {
    const before = this.lines().length;
    await sleep(200);
    assert.equal(this.lines().length, before);
  }

  async assertStopped({ epoch }: Verdict): Promise<void> {
    await eventually(async () => (await this.operator.verdict(epoch)).state === "stopped");
    await this.assertStill();
  }

  async stopAndProve(scope = "prod"): Promise<void> {
    await this.assertStopped(await this.operator.stop(scope, { timeout: 0 }));
  }

  /** Gives the verdict, once a worker has said that it is draining and has had time to say otherwise. */
  async stopWhileDraining(scope = "prod", kind: "stop" | "pause" = "stop"): Promise<Verdict> {
    const { epoch } = await this.operator[kind](scope, { timeout: 0 });
    await eventually(async () => (await this.operator.verdict(epoch)).state !== "committed");
    const verdict = await this.operator.verdict(epoch, { wait: 300 });
    assert.equal(verdict.counts.draining, 1);
    return verdict;
  }

  /** A resume does not wait for its workers to hear, and until they have they go on refusing. */
  async resume(scope: string): Promise<void> {
    await this.operator.resume(scope);
    const hasHeard = (guard: Guard) => {
      try {
        guard.grant().check();
        guard.grant().derive(scope).check();
        return true;
      } catch (error) {
        return !(error instanceof Refused);
      }
    };
    await eventually(() => this.guards.every(hasHeard));
  }

  async assertNoWorkers(): Promise<void> {
    await eventually(async () => (await this.operator.status()).workers.length === 0);
  }

  async budget(scope: string, limit: number, ...flags: string[]): Promise<void> {
    const terms = ["--scope", scope, "--limit", `${limit}`, "--per", "1mo", "--then", "wait"];
    await this.run(KILLCORD, "budget", "set", "b", ...terms, ...flags);
  }

  spent(): Promise<number> {
    return eventually(async () => {
      const list = JSON.parse(await this.run(KILLCORD, "budget", "list", "b", "--json"));
      const [count] = list.budgets[0].counts;
      return count?.given_out === 0 && count.spent;
    });
  }
}

export function story(name: string, tell: (lab: Lab) => Promise<void>): void {
  test(name, { timeout: 120_000 }, async (context) => {
    const lab = new Lab();
    context.after(() => lab.close());
    await lab.open();
    await tell(lab);
  });
}

// Has the actions around the running code count the processes and threads that it starts.
// Outside an action, each wrapper only passes its call on.

import childProcess, { type ChildProcess, type SpawnSyncOptions } from "node:child_process";
import { subscribe } from "node:diagnostics_channel";
import { syncBuiltinESMExports } from "node:module";
import type { Worker } from "node:worker_threads";
import type { Action } from "./action.js";
import { openActions } from "./context.js";
import type { Stopped } from "./errors.js";
import { native } from "./native.js";

const MARKS = "KILLCORD_ACTIONS";

/** What `spawn`, `exec`, `execFile` and `fork` all come down to. */
interface Spawning {
  spawn(
    this: ChildProcess,
    options: { envPairs?: string[]; file: string; args: string[] },
  ): unknown;
}

/** A child keeps this process's own marks, even if it is given another environment. */
function marks(actions: Action[]): string {
  const own = actions.map((it) => native.mark(it.grant.guard.handle, it.handle, it.label));
  return [process.env[MARKS] ?? [], own].flat().join(" ");
}

function stopOf(actions: Action[]): Stopped | undefined {
  return actions.map((action) => action.grant.ended()).find(Boolean);
}

function countChildren(): void {
  const prototype = childProcess.ChildProcess.prototype as unknown as Spawning;
  const { spawn } = prototype;
  prototype.spawn = function (options) {
    const actions = openActions();
    if (actions.length === 0) return spawn.call(this, options);
    const others = options.envPairs?.filter((pair) => !pair.startsWith(`${MARKS}=`)) ?? [];
    const envPairs = [...others, `${MARKS}=${marks(actions)}`];
    // A throw from a callback would end the whole process, so a stopped action is given a child
    // that does nothing and is killed, like those that it had before.
    const idle = stopOf(actions) && { file: process.execPath, args: ["node", "--version"] };
    const result = spawn.call(this, { ...options, envPairs, ...idle });
    if (this.pid === undefined) return result;
    for (const action of actions) native.addChild(action.handle, this.pid);
    if (idle) this.kill("SIGKILL");
    return result;
  };
}

function countBlockingChildren(name: "spawnSync" | "execSync" | "execFileSync"): void {
  const exported = childProcess as unknown as Record<string, (...given: unknown[]) => unknown>;
  const original = exported[name];
  exported[name] = (...given) => {
    const actions = openActions();
    if (actions.length === 0) return original(...given);
    const stop = stopOf(actions);
    if (stop) throw stop;
    const place = name !== "execSync" && (Array.isArray(given[1]) || given[1] == null) ? 2 : 1;
    const options = given[place] as SpawnSyncOptions | undefined;
    const env = Object.create(options?.env ?? process.env, {
      [MARKS]: { value: marks(actions), enumerable: true },
    });
    given[place] = { ...options, env };
    return original(...given);
  };
}

/** Pools and loggers `unref` the threads that they share, so that takes a thread out of the count. */
function countThread(worker: Worker): void {
  const undo = openActions().flatMap((action) => [
    action.hold(),
    action.onStop(() => queueMicrotask(() => worker.terminate())),
  ]);
  if (undo.length === 0) return;
  const letGo = (): void => {
    for (const each of undo) each();
  };
  const { unref } = worker.once("exit", letGo);
  worker.unref = () => {
    letGo();
    unref.call(worker);
  };
}

countChildren();
for (const name of ["spawnSync", "execSync", "execFileSync"] as const) countBlockingChildren(name);
syncBuiltinESMExports();
subscribe("worker_threads", (message) => countThread((message as { worker: Worker }).worker));

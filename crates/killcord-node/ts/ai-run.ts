// One run of the AI SDK. The SDK swallows a tool's error, and ends an aborted stream as if it were
// whole. So the run remembers its refusal, refuses every later call, and breaks its own result.

import type { ServerResponse } from "node:http";
import type { Action } from "./action.js";
import { currentGrant, openActions, storage } from "./context.js";
import { Invalid, refusalIn, Stopped } from "./errors.js";
import { followWeb } from "./follow.js";
import type { Grant } from "./grant.js";
import type { Guard } from "./guard.js";
import { begin, isAsyncGeneratorFunction, lazily, newLayer, perform } from "./perform.js";
import { either, type ToolOptions, toolGrant, unavailable } from "./tools.js";

type Call = { abortSignal?: AbortSignal };
type Streamed = { stream: ReadableStream<unknown> };
type Tool = { execute?: (input: unknown, call: Call) => unknown };
type Provider = { languageModel(id: string): Model };
type Transform = () => TransformStream<unknown, unknown>;

interface Model {
  doGenerate(call: Call): Promise<unknown>;
  doStream(call: Call): Promise<Streamed>;
}

export interface Settings extends Call {
  model?: Model | string;
  tools?: Record<string, Tool>;
  prepareStep?(step: unknown): Promise<Settings | undefined>;
  prepareCall?(call: Settings): Promise<Settings | undefined>;
  onError?(event: { error: unknown }): unknown;
  experimental_transform?: Transform | Transform[];
}

export interface Sdk {
  gateway: Provider;
  generateText(call: Settings): Promise<unknown>;
  streamText(call: Settings): unknown;
  ToolLoopAgent: new (
    settings: Settings,
  ) => { generate(call: Settings): Promise<unknown>; stream(call: Settings): Promise<unknown> };
}

const LAYER = newLayer();
// A step that is prepared gets its model from us, and may hand it back.
const unguardedModels = new WeakMap<Model, Model>();

/** For each running tool: how to tell its run that a sub-agent has been stopped. */
const subAgentListeners = new WeakMap<Action, (stop: Stopped) => void>();

function isAsyncIterable(value: unknown): value is AsyncIterable<unknown> {
  return Symbol.asyncIterator in Object(value);
}

function ignore(): void {}

export class Run {
  readonly #sdk: Sdk;
  readonly #options: ToolOptions;
  readonly #refused = new AbortController();
  readonly #grant: Grant | undefined;
  /** The SDK reads its streams in whatever context their reader has. */
  readonly #around = storage.getStore();

  constructor(guard: Guard, sdk: Sdk, options: ToolOptions) {
    this.#sdk = sdk;
    this.#options = options;
    // A sub-agent's stream may be read by something that swallows its error.
    const parent = openActions().find((action) => subAgentListeners.has(action));
    this.#onRefusal((refusal) => {
      if (parent?.isOpen && refusal instanceof Stopped) subAgentListeners.get(parent)?.(refusal);
    });
    try {
      this.#grant = currentGrant() ?? guard.grant();
    } catch (refusal) {
      // `streamText` is expected to fail through its stream.
      this.#refused.abort(refusal);
    }
  }

  async generate(call: Settings, start: (call: Settings) => Promise<unknown>): Promise<unknown> {
    const abortSignal = either(this.#refused.signal, call.abortSignal);
    try {
      return await this.#usableGrant().run(() => start({ ...call, abortSignal }));
    } finally {
      this.#usableGrant();
    }
  }

  stream<T>(call: Settings, start: (call: Settings) => T): T {
    const breaker: Transform = () =>
      new TransformStream({
        start: (out) => this.#onRefusal((refusal) => out.error(refusal)),
        transform: (part, out) => {
          this.#usableGrant();
          out.enqueue(part);
        },
      });
    const experimental_transform = [call.experimental_transform ?? [], breaker].flat();
    // The SDK calls none of its callbacks for a stream that breaks, and ignores their errors.
    this.#onRefusal((error) => Promise.resolve({ error }).then(call.onError).catch(ignore));
    const begun = (): T => start({ ...call, experimental_transform });
    const result = this.#grant ? this.#grant.run(begun) : begun();
    const guardPipes = (it: unknown): T => this.#guardPipes(it) as T;
    return result instanceof Promise ? (result.then(guardPipes) as T) : guardPipes(result);
  }

  /** These are seldom awaited, so one tenant's stop would end the process. They also end a cut response well. */
  #guardPipes(result: unknown): unknown {
    const pipes = result as Record<string, (to: ServerResponse, options: unknown) => unknown>;
    for (const name of ["pipeTextStreamToResponse", "pipeUIMessageStreamToResponse"]) {
      const pipe = pipes[name].bind(result);
      pipes[name] = (response, options) => {
        const piping = pipe(response, options);
        this.#onRefusal(() => {
          Promise.resolve(piping).catch(ignore);
          if (!response.writableEnded) response.destroy();
        });
        return piping;
      };
    }
    return result;
  }

  #onRefusal(listener: (refusal: unknown) => unknown): void {
    const { signal } = this.#refused;
    if (signal.aborted) listener(signal.reason);
    else signal.addEventListener("abort", () => void listener(signal.reason));
  }

  guarded(settings: Settings): Settings {
    const { model, tools, prepareStep } = settings;
    const guarded = { ...settings };
    if (model) guarded.model = this.#model(model);
    if (tools) {
      const each = Object.entries(tools).map(([name, tool]) => [name, this.#tool(name, tool)]);
      guarded.tools = Object.fromEntries(each);
    }
    if (prepareStep) {
      guarded.prepareStep = async (step) => {
        const prepared = await prepareStep(step);
        return prepared?.model ? { ...prepared, model: this.#model(prepared.model) } : prepared;
      };
    }
    return guarded;
  }

  /** Throws what has ended the run, if anything has. */
  #usableGrant(): Grant {
    const stop = this.#grant?.ended();
    if (stop) this.#refused.abort(stop);
    this.#refused.signal.throwIfAborted();
    return this.#grant as Grant;
  }

  /** A scope that cannot be used ends the run too, or the model would be left to work around it. */
  #noteRefusal(error: unknown): never {
    const refusal = error instanceof Invalid ? error : refusalIn(error);
    if (refusal) this.#refused.abort(refusal);
    throw error;
  }

  #inside(action: Action, call: Call): Call {
    return { ...call, abortSignal: either(action.signal, this.#refused.signal, call.abortSignal) };
  }

  #waiting(call: Call): { wait?: number; signal: AbortSignal } {
    return { wait: this.#options.wait, signal: either(this.#refused.signal, call.abortSignal) };
  }

  #model(given: Model | string): Model {
    const { AI_SDK_DEFAULT_PROVIDER: provider = this.#sdk.gateway } = globalThis as {
      AI_SDK_DEFAULT_PROVIDER?: Provider;
    };
    const model =
      typeof given === "string"
        ? provider.languageModel(given)
        : (unguardedModels.get(given) ?? given);
    const calls: Record<string | symbol, unknown> = {
      __proto__: null,
      doGenerate: (call: Call) => storage.run(this.#around, () => this.#generate(model, call)),
      doStream: (call: Call) => storage.run(this.#around, () => this.#stream(model, call)),
    };
    const guarded = new Proxy(model, { get: (_, name) => calls[name] ?? Reflect.get(model, name) });
    unguardedModels.set(guarded, model);
    return guarded;
  }

  async #generate(model: Model, call: Call): Promise<unknown> {
    const generate = (action: Action): unknown => model.doGenerate(this.#inside(action, call));
    try {
      return await perform(this.#usableGrant(), "model", generate, this.#waiting(call), LAYER);
    } catch (error) {
      this.#noteRefusal(error);
    }
  }

  async #stream(model: Model, call: Call): Promise<Streamed> {
    let begun: Action | undefined;
    try {
      const action = await begin(this.#usableGrant(), "model", this.#waiting(call), LAYER);
      begun = action;
      action.onStop((stop) => this.#refused.abort(stop));
      const result = await storage.run(action, () => model.doStream(this.#inside(action, call)));
      // It is read ahead, since the SDK neither reads nor cancels it once its own reader has left.
      return { ...result, stream: followWeb(result.stream, action, Infinity) };
    } catch (error) {
      this.#noteRefusal(begun?.finish() ?? error);
    }
  }

  #tool(name: string, tool: Tool): Tool {
    const execute = tool?.execute?.bind(tool);
    if (!execute) return tool;
    const fail = (error: unknown): never => {
      const text = this.#options.tellModel && unavailable(name, error);
      if (text) throw new Error(text);
      this.#noteRefusal(error);
    };
    async function* items(source: AsyncIterable<unknown>, onError?: typeof fail) {
      try {
        yield* source;
      } catch (error) {
        throw onError?.(error) ?? error;
      }
    }
    const start = (input: unknown, call: Call): unknown => {
      const work = (action: Action): unknown => {
        subAgentListeners.set(action, (stop) => {
          if (!(this.#options.tellModel && unavailable(name, stop))) this.#refused.abort(stop);
        });
        const result = execute(input, this.#inside(action, call));
        return isAsyncIterable(result) && !(result instanceof Promise) ? items(result) : result;
      };
      const grant = toolGrant(this.#usableGrant(), name);
      return storage.run(this.#around, () =>
        perform(grant, name, work, this.#waiting(call), LAYER),
      );
    };
    const guarded = (input: unknown, call: Call): unknown => {
      const later = (): unknown => start(input, call);
      try {
        const result = isAsyncGeneratorFunction(tool.execute) ? lazily(later) : later();
        if (result instanceof Promise) return result.then(lastItem).catch(fail);
        return isAsyncIterable(result) ? items(result, fail) : result;
      } catch (error) {
        fail(error);
      }
    };
    // Some of a tool's properties are not enumerable, and its class's methods may use private fields.
    const get = (_: Tool, key: string | symbol): unknown => {
      const value = key === "execute" ? guarded : Reflect.get(tool, key);
      return typeof value === "function" && !Object.hasOwn(tool, key) ? value.bind(tool) : value;
    };
    return new Proxy({ ...tool }, { get });
  }
}

/** The SDK takes items only from what a tool returns at once, which one that was held could not. */
async function lastItem(result: unknown): Promise<unknown> {
  if (!isAsyncIterable(result)) return result;
  let last: unknown;
  for await (last of result);
  return last;
}

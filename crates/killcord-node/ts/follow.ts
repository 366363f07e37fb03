// A generator or a stream does its work as it is read. So the action that returns one lasts until it
// has ended, and is current whenever it runs, whoever is reading.

import { Socket } from "node:net";
import { finished, Readable } from "node:stream";
import { types } from "node:util";
import type { Action } from "./action.js";
import { type Block, storage } from "./context.js";

type AnyGenerator = Generator<unknown> | AsyncGenerator<unknown>;
type Step = (given?: unknown) => IteratorResult<unknown> | Promise<IteratorResult<unknown>>;

const dropped = new FinalizationRegistry<() => void>((close) => close());

/** Gives what to return in place of `value`, or nothing if its work is done. */
export function follow(value: unknown, action: Action): unknown {
  if (typeof value !== "object" || value === null) return undefined;
  if (types.isGeneratorObject(value)) return followGenerator(value, action);
  // A socket is a connection that its caller goes on to use, and no piece of work.
  if (value instanceof Readable && !(value instanceof Socket)) return followNode(value, action);
  const tag = (value as { [Symbol.toStringTag]?: string })[Symbol.toStringTag];
  if (tag === "ReadableStream") return followWeb(value as ReadableStream, action);
  return tag === "Response" ? followResponse(value as Response, action) : undefined;
}

/** Calls `cancel` at a stop, or if the reader drops `outer`. It must hold no reference to that. */
function closeInTime(outer: object, action: Action, cancel: (why?: unknown) => unknown): void {
  const close = async (why?: unknown): Promise<void> => {
    try {
      if (action.isOpen) await storage.run(action, cancel, why);
    } catch {
      // Nobody is reading who could be told.
    }
    action.finish();
  };
  dropped.register(outer, close);
  action.onStop(close);
}

function withSteps<G extends AnyGenerator>(inner: G, wrap: (step: Step) => Step): G {
  const outer = Object.create(Object.getPrototypeOf(inner));
  for (const name of ["next", "return", "throw"] as const) {
    outer[name] = wrap((inner[name] as Step).bind(inner));
  }
  return outer;
}

/** Makes `block` current whenever the generator runs. Any other value is given back. */
export function bindGenerator<T>(value: T, block: Block): T {
  if (!types.isGeneratorObject(value)) return value;
  return withSteps(value, (step) => (given) => storage.run(block, step, given));
}

function followGenerator(inner: AnyGenerator, action: Action): AnyGenerator {
  const fail = (error: unknown): never => {
    throw action.finish() ?? error;
  };
  const pass = (item: IteratorResult<unknown>): IteratorResult<unknown> => {
    const stop = item.done ? action.finish() : action.ended();
    if (stop) throw stop;
    return item;
  };
  const guarded = (step: Step, given: unknown): ReturnType<Step> => {
    const stop = action.ended();
    if (stop) throw stop;
    let item: ReturnType<Step>;
    try {
      item = storage.run(action, step, given);
    } catch (error) {
      return fail(error);
    }
    return item instanceof Promise ? item.then(pass, fail) : pass(item);
  };
  const isAsync = Symbol.asyncIterator in inner;
  const outer = withSteps(inner, (step) =>
    isAsync ? async (given) => guarded(step, given) : (given) => guarded(step, given),
  );
  closeInTime(outer, action, () => inner.return(undefined));
  return outer;
}

/** `readAhead` is how many chunks to take before they are asked for. */
export function followWeb<T>(
  inner: ReadableStream<T>,
  action: Action,
  readAhead = 1,
): ReadableStream<T> {
  const reader = inner.getReader();
  const source = {
    async pull(controller: ReadableStreamDefaultController<T>): Promise<void> {
      const item = await storage
        .run(action, () => reader.read())
        .catch((error) => Promise.reject(action.finish() ?? error));
      // A stop cancels the reader, which then looks as if the stream had ended well.
      const stop = action.ended();
      if (stop) throw stop;
      if (!item.done) return controller.enqueue(item.value);
      action.finish();
      controller.close();
    },
    cancel: (why: unknown): Promise<void> => reader.cancel(why).finally(() => action.finish()),
  };
  const outer = new ReadableStream<T>(source, { highWaterMark: readAhead });
  closeInTime(outer, action, (why) => reader.cancel(why));
  return outer;
}

function followResponse(inner: Response, action: Action): Response | undefined {
  if (!inner.body || inner.bodyUsed || inner.body.locked || inner.status > 599) return undefined;
  // Reading ahead ends the action of a short body that nobody looks at.
  const outer = new Response(followWeb(inner.body, action, 4), inner);
  for (const name of ["url", "redirected", "type"] as const) {
    Object.defineProperty(outer, name, { value: inner[name] });
  }
  return outer;
}

function followNode(stream: Readable, action: Action): Readable {
  const read = stream._read;
  stream._read = (size) => storage.run(action, () => read.call(stream, size));
  const ignore = (): void => {};
  finished(stream, { writable: false, error: false }, () => action.finish());
  // An error that nobody listens for would end the whole process.
  action.onStop((stop) => stream.on("error", ignore).destroy(stop));
  return stream;
}

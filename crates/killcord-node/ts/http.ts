// Gives each HTTP request a grant and an action, under Node's server or one of the Fetch kind.

import type { IncomingMessage, ServerResponse } from "node:http";
import type { Action } from "./action.js";
import { storage } from "./context.js";
import { Held, Invalid, milliseconds, type Refused, refusalIn } from "./errors.js";
import type { Grant } from "./grant.js";
import type { Guard } from "./guard.js";
import { begin, newLayer, perform } from "./perform.js";

export interface HandlerOptions<R> {
  /** The scopes to add for a request, such as its tenant's. */
  scope?: (request: R) => string | readonly string[] | undefined;
  /** How long a held request waits. The default is 1,000 ms. */
  wait?: number;
  /** The paths that are not guarded. The default is `/health` and `/healthz`. */
  exempt?: readonly string[];
}

type Reply = { status: number; headers: Record<string, string>; body: string };
type Method = (...given: unknown[]) => unknown;

const LAYER = { ...newLayer(), atServer: true };

/** For a listener of Node's server, an Express application, or one of its routes. */
export function guardHandler<R extends IncomingMessage, S extends ServerResponse>(
  guard: Guard,
  handler: (request: R, response: S, next: (error?: unknown) => void) => unknown,
  options?: HandlerOptions<R>,
): (request: IncomingMessage, response: ServerResponse, ...rest: unknown[]) => Promise<void>;
/** For a handler of the Fetch kind, as Hono and Next.js have. */
export function guardHandler<R extends Request, Rest extends unknown[]>(
  guard: Guard,
  handler: (request: R, ...rest: Rest) => Response | Promise<Response>,
  options?: HandlerOptions<R>,
): (request: R, ...rest: Rest) => Promise<Response>;
export function guardHandler(
  guard: Guard,
  handler: (...given: never[]) => unknown,
  { scope, wait = 1000, exempt = ["/health", "/healthz"] }: HandlerOptions<never> = {},
): (...given: never[]) => Promise<unknown> {
  milliseconds("wait", wait);
  return async (request: IncomingMessage | Request, ...rest: never[]) => {
    const handle = (): unknown => handler(request as never, ...rest);
    // Express takes the path at which a handler is mounted out of `url`.
    const { originalUrl = request.url ?? "" } = request as { originalUrl?: string };
    const [path] = originalUrl.replace(/^https?:\/\/[^/]*/, "").split("?");
    if ([exempt].flat().includes(path)) return handle();
    const takeGrant = (): Grant => {
      try {
        return [scope?.(request as never) ?? []]
          .flat()
          .reduce((it, added) => it.derive(added), guard.grant());
      } catch (error) {
        if (refusalIn(error)) throw error;
        guard.log(`a request was refused, since its scope cannot be used: ${error}`);
        throw new NoScope();
      }
    };
    const response = rest[0] as ServerResponse | undefined;
    return response?.writeHead
      ? serveNode(takeGrant, handle, request as IncomingMessage, response, wait)
      : serveFetch(takeGrant, handle, request as Request, wait);
  };
}

class NoScope extends Invalid {}

/** It leaves out the scope and the reason, which are not for every caller. */
function replyTo(error: unknown): Reply | undefined {
  const refusal = refusalIn(error);
  const reply = (status: number, code: string, message: string): Reply => ({
    status,
    headers: { "content-type": "application/json", ...(status === 503 && { "retry-after": "2" }) },
    body: JSON.stringify({ error: { code, message, epoch: refusal?.epoch ?? null } }),
  });
  if (refusal instanceof Held)
    return reply(503, "killcord_held", "this work is on hold; try again");
  if (refusal) return reply(403, "killcord_stopped", "this work has been stopped");
  if (error instanceof NoScope)
    return reply(400, "killcord_invalid", "this request has no usable scope");
  return undefined;
}

async function serveFetch(
  takeGrant: () => Grant,
  handle: () => unknown,
  request: Request,
  wait: number,
): Promise<unknown> {
  try {
    return await perform(takeGrant(), "request", handle, { wait, signal: request.signal }, LAYER);
  } catch (error) {
    const reply = replyTo(error);
    if (!reply) throw error;
    return new Response(reply.body, reply);
  }
}

async function serveNode(
  takeGrant: () => Grant,
  handle: () => unknown,
  request: IncomingMessage,
  response: ServerResponse,
  wait: number,
): Promise<unknown> {
  const exchange = new Exchange(response);
  let action: Action;
  try {
    action = await begin(takeGrant(), "request", { wait, signal: exchange.closed }, LAYER);
  } catch (error) {
    if (exchange.closed.aborted || exchange.refuse(error)) return undefined;
    throw error;
  }
  exchange.guardWith(action);
  // A socket's events would otherwise come in the context of the connection.
  for (const emitter of [request, response]) {
    const emit = emitter.emit.bind(emitter) as Method;
    emitter.emit = (...given: unknown[]) => storage.run(action, emit, ...given) as boolean;
  }
  let isAwaited = true;
  try {
    const result = storage.run(action, handle);
    isAwaited = result instanceof Promise;
    return await result;
  } catch (error) {
    if (!exchange.refuse(action.grant.ended() ?? error)) throw error;
  } finally {
    exchange.over(isAwaited).then(() => action.finish());
  }
}

/** A response, as far as a stop has to know of it. */
class Exchange {
  readonly #response: ServerResponse;
  readonly #closing = new AbortController();
  readonly closed = this.#closing.signal;
  readonly #ended = new AbortController();
  #state: "passing" | "refusing" | "refused" = "passing";
  #hasBegun = false;

  constructor(response: ServerResponse) {
    this.#response = response;
    if (response.closed) this.#closing.abort();
    response.once("close", () => this.#closing.abort());
  }

  /** Gives whether `error` is ours to answer. */
  refuse(error: unknown): boolean {
    const [response, reply] = [this.#response, replyTo(error)];
    if (!reply || this.#state !== "passing" || response.writableEnded) return Boolean(reply);
    this.#state = "refusing";
    if (response.headersSent) {
      // Ending it would have half a stream taken for the whole.
      response.destroy();
    } else {
      for (const name of response.getHeaderNames()) {
        if (/^(content-|transfer-encoding|etag|cache-control)/.test(name))
          response.removeHeader(name);
      }
      response.writeHead(reply.status, reply.headers).end(reply.body);
    }
    this.#state = "refused";
    return true;
  }

  /** A handler would fail on a response that had been sent behind its back, so the 403 replaces its own. */
  guardWith(action: Action): void {
    const methods = this.#response as unknown as Record<string, Method>;
    for (const name of ["writeHead", "write", "end", "destroy"]) {
      const original = methods[name].bind(methods);
      methods[name] = (...given) => {
        if (this.#state === "refusing") return original(...given);
        if (name === "end" || name === "destroy") this.#ended.abort();
        if (name === "destroy") return original(...given);
        this.#hasBegun = true;
        const stop: Refused | undefined = action.grant.ended();
        if (stop) this.refuse(stop);
        if (this.#state === "passing") return original(...given);
        const callback = given.at(-1);
        if (typeof callback === "function") process.nextTick(callback, stop);
        return name === "write" ? true : methods;
      };
    }
    action.onStop((stop) => this.#response.headersSent && this.refuse(stop));
  }

  /** A handler that gives no promise is taken to be at work until it has answered, even if nobody listens. */
  async over(isAwaited: boolean): Promise<void> {
    await aborted(this.closed);
    if (!isAwaited && !this.#hasBegun) await aborted(this.#ended.signal);
  }
}

function aborted(signal: AbortSignal): Promise<unknown> | undefined {
  return signal.aborted ? undefined : new Promise((done) => signal.addEventListener("abort", done));
}

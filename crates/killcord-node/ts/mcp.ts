// For MCP servers, of both `@modelcontextprotocol/sdk` and `@modelcontextprotocol/server`.

import { openActions } from "./context.js";
import { Invalid, refusalIn, Stopped } from "./errors.js";
import type { Guard } from "./guard.js";
import { newLayer, perform } from "./perform.js";
import { either, type ToolOptions, toolGrant, unavailable } from "./tools.js";

export type { ToolOptions };

// JSON-RPC error codes, outside the range that it reserves. The gateway uses the same.
export const STOPPED = 4030;
export const HELD = 5030;
const INVALID_PARAMS = -32602;
const LAYER = { ...newLayer(), atServer: true };

/** The first version keeps the call's signal at the top, and the second in `mcpReq`. */
type Context = { signal?: AbortSignal; mcpReq?: { signal: AbortSignal } };
type Handler = (request: { params?: { name?: unknown } }, context: Context) => Promise<unknown>;
type Server = { server?: Server; _requestHandlers?: Map<string, Handler> };

/** Makes each tool call an action under `tools/NAME`, with its HTTP request's grant or a new one. Returns the server. */
export function guardServer<S extends object>(
  guard: Guard,
  server: S,
  options: ToolOptions = {},
): S {
  const { server: inner, _requestHandlers: handlers = inner?._requestHandlers } = server as Server;
  if (!(handlers instanceof Map)) {
    throw new Invalid(
      "this is no MCP server, or its version keeps its handlers where we cannot guard them",
    );
  }
  // The lookup is wrapped, so that it does not matter when the tools are registered.
  const get = handlers.get.bind(handlers);
  handlers.get = (method) => {
    const handler = get(method);
    return handler && method === "tools/call" ? guardCalls(guard, handler, options) : handler;
  };
  return server;
}

function guardCalls(guard: Guard, handler: Handler, { wait, tellModel }: ToolOptions): Handler {
  return async (request, context) => {
    const name = String(request.params?.name);
    const callers = context.mcpReq?.signal ?? context.signal;
    const call = ({ signal: stops }: { signal: AbortSignal }): Promise<unknown> => {
      const signal = either(stops, callers);
      const changed = context.mcpReq ? { mcpReq: { ...context.mcpReq, signal } } : { signal };
      return handler(request, { ...context, ...changed });
    };
    try {
      // A grant that is current without an action is that of whoever happened to start the server.
      const grant = toolGrant(openActions()[0]?.grant ?? guard.grant(), name);
      return await perform(grant, name, call, { wait, signal: callers }, LAYER);
    } catch (error) {
      const text = tellModel && unavailable(name, error);
      if (text) return { content: [{ type: "text", text }], isError: true };
      const refusal = refusalIn(error);
      if (!refusal && !(error instanceof Invalid)) throw error;
      const code = !refusal ? INVALID_PARAMS : refusal instanceof Stopped ? STOPPED : HELD;
      const { message } = refusal ?? (error as Invalid);
      const data = { epoch: refusal?.epoch ?? null };
      throw Object.assign(new Error(`killcord: ${message}`), { code, data });
    }
  };
}

// For the Vercel AI SDK: `const { generateText, streamText, ToolLoopAgent } = guardAI(guard, ai)`.

import { Run, type Sdk, type Settings } from "./ai-run.js";
import { Invalid } from "./errors.js";
import type { Guard } from "./guard.js";
import type { ToolOptions } from "./tools.js";

export type { ToolOptions };

type Guarded = "generateText" | "streamText" | "ToolLoopAgent";

/**
 * Takes the `ai` module, and gives these three with each model call as an action, and each tool call
 * as one under `tools/NAME`. A run takes the current grant, or a new one.
 */
export function guardAI<AI extends Record<Guarded, unknown>>(
  guard: Guard,
  ai: AI,
  options: ToolOptions = {},
): Pick<AI, Guarded> {
  const sdk = ai as unknown as Sdk;
  if (typeof sdk.ToolLoopAgent !== "function") {
    throw new Invalid(
      '`guardAI` takes the whole module, from `import * as ai from "ai"`, version 6 or 7',
    );
  }
  const newRun = (): Run => new Run(guard, sdk, options);

  class ToolLoopAgent extends sdk.ToolLoopAgent {
    readonly #settings: Settings;

    constructor(settings: Settings) {
      super(settings);
      this.#settings = settings;
    }

    /** An agent serves many runs, and its `prepareCall` may choose another model or other tools. */
    #agentFor(run: Run): InstanceType<Sdk["ToolLoopAgent"]> {
      const settings = this.#settings;
      const prepareCall = async (call: Settings): Promise<Settings> =>
        run.guarded((await settings.prepareCall?.(call)) ?? call);
      return new sdk.ToolLoopAgent({ ...settings, prepareCall });
    }

    override async generate(call: Settings): Promise<unknown> {
      const run = newRun();
      return run.generate(call, (it) => this.#agentFor(run).generate(it));
    }

    override async stream(call: Settings): Promise<unknown> {
      const run = newRun();
      return run.stream(call, (it) => this.#agentFor(run).stream(it));
    }
  }

  const guarded = {
    ToolLoopAgent,
    async generateText(call: Settings): Promise<unknown> {
      const run = newRun();
      return run.generate(run.guarded(call), sdk.generateText);
    },
    streamText(call: Settings): unknown {
      const run = newRun();
      return run.stream(run.guarded(call), sdk.streamText);
    },
  };
  return guarded as unknown as Pick<AI, Guarded>;
}

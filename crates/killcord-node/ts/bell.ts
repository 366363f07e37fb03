import { Fetching, Held, milliseconds } from "./errors.js";

export interface WaitOptions {
  /** How long to wait out a pause, a lapse or a budget, in milliseconds. The default is for ever. */
  wait?: number;
  /** Ends that wait, with the signal's reason. */
  signal?: AbortSignal;
}

const LONGEST_SLEEP = 1000;

/** Rings after each of a guard's replies and records. It keeps no process alive. */
export class Bell {
  readonly listeners = new Set<() => void>();

  ring(): void {
    for (const listener of [...this.listeners]) listener();
  }

  /** Repeats `attempt` while it is held. Its timer keeps the process alive meanwhile. */
  async waitOut<T>(attempt: () => T, { wait, signal }: WaitOptions = {}): Promise<T> {
    const deadline = performance.now() + (wait ?? Infinity);
    milliseconds("wait", wait ?? 0);
    for (;;) {
      signal?.throwIfAborted();
      try {
        return attempt();
      } catch (error) {
        const left = error instanceof Fetching ? Infinity : deadline - performance.now();
        if (!(error instanceof Held) || left <= 0) throw error;
        await this.#next(Math.min(left, LONGEST_SLEEP), signal);
      }
    }
  }

  #next(limit: number, signal?: AbortSignal): Promise<void> {
    return new Promise((resolve) => {
      const wake = (): void => {
        clearTimeout(timer);
        this.listeners.delete(wake);
        signal?.removeEventListener("abort", wake);
        resolve();
      };
      const timer = setTimeout(wake, limit);
      this.listeners.add(wake);
      signal?.addEventListener("abort", wake);
    });
  }
}

// The parts of the API's replies that the console reads. `/openapi.json` has them whole.

export type Kind = "stop" | "pause";
export type Standing = "waiting" | "lapsed" | "draining" | "stopped";
export type Deed = "stop" | "resume" | "override" | "drill" | "budget" | "forget";
/** The root is `{ all: true }`, which no typed text can mean. */
export type Target = { scope?: string; all?: true; worker?: string };

export interface Author {
  by: string;
  person?: object;
  from?: string;
  reason: string;
}

export interface Unconfirmed {
  serial: number;
  name: string;
  state: Standing;
  mode?: string;
  lease_ends_ms?: number;
  grace_ms?: number;
  note?: string;
}

export interface Verdict extends Author {
  ledger: string;
  epoch: number;
  id: string;
  kind: Kind | "drill" | "token" | "budget";
  scope: string;
  worker?: string;
  within?: string[];
  at: string;
  now: boolean;
  lifted: boolean;
  lifted_by?: string;
  locked?: boolean;
  asked?: Author[];
  lifts_at?: string;
  matched: boolean;
  state: "committed" | "fenced" | "stopped";
  fenced_ms: number | null;
  stopped_ms: number | null;
  last_answer_ms?: number;
  counts: Record<Standing, number>;
  observers?: number;
  observers_since?: number;
  unconfirmed: Unconfirmed[];
  forgotten: string[];
  troubles?: string[];
  near?: { scopes: string[] };
  warnings?: string[];
}

export interface Worker {
  serial: number;
  name: string;
  scopes: string[];
  watch?: string[];
  presence: "open" | "closed" | "lost";
  mode: string;
  held_by?: Kind;
  hold_limit_ms?: number;
  trouble?: string;
}

export interface Status {
  epoch: number;
  trouble: { message: string } | null;
  warnings?: string[];
  stops: Verdict[];
  stops_total: number;
  stops_cursor: number | null;
  workers: Worker[];
  workers_total: number;
  workers_cursor: number | null;
  observers?: number;
  failing_open?: number;
  silent?: number;
}

export interface Preview {
  scope: string;
  workers: Worker[];
  workers_total: number;
  watchers: Worker[];
  watchers_total: number;
  observers: number;
  failing_open: number;
  agents: string[];
  agents_total: number;
  locked: boolean;
  near: { scopes: string[] } | null;
}

export interface Branch {
  scope: string;
  workers: number;
  silent: number;
  is_leaf: boolean;
  omitted: number;
  held_by: Kind | null;
}

export interface LogLine extends Author {
  epoch: number;
  kind: string;
  at: string;
  scope?: string;
  name?: string;
  role?: string;
  roles?: string;
  ends?: string;
  targets?: string[];
  asked_by?: string[];
  overridden?: boolean;
  workers?: string[];
  budget?: { name: string };
  verdict?: Verdict;
}

export interface Busy {
  actions: number;
  refused: number;
  running: number;
  trend: number[];
  estimate: boolean;
}

export interface Top {
  total: Busy;
  scopes: (Busy & { scope: string })[];
  workers: (Busy & { serial: number; name: string })[];
  partial: boolean;
}

export interface Budget {
  name: string;
  scope: string;
  each: string | null;
  limit: number;
  unit: string;
  per: string;
  then: string;
  at: string | null;
  terms: string;
  window_ends_at: string;
  counts: { scope: string; spent: number; given_out: number; lost: number; trip: number | null }[];
  counts_total: number;
  unbound: { name: string; why: string }[];
  unbound_total: number;
  warnings: string[];
}

export interface Me {
  token: {
    name: string;
    role: string;
    scopes: string[];
    person?: string;
    roles?: string;
    expires_at?: string;
  };
  may: Record<Deed, string[]>;
}

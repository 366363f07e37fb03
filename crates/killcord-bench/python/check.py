"""Times one check from Python beside the peers' checks, and prints the samples as JSON."""

import contextlib
import contextvars
import json
import sys
import time
import timeit
from urllib.parse import urlsplit

import etcd3gw
import ldclient
import redis
from ldclient.config import Config
from ldclient.integrations.test_data import TestData
from yggdrasil_engine.engine import UnleashEngine

import killcord

BATCH_SECONDS = 0.005
STATEMENTS = {
    "time.clock_gettime": "clock_gettime(boot_clock)",
    "Killcord: a check": "grant.check()",
    "an empty block under contextlib.nullcontext": "with nullcontext(): pass",
    "an empty block under a new object of C's": "with memoryview(b''): pass",
    "a context variable, set and reset": "variable.reset(variable.set(1))",
    "Killcord: an empty action": "with grant.action('action'): pass",
    "Unleash's engine": "unleash.is_enabled('work', user)",
    "LaunchDarkly's SDK": "launchdarkly.variation('work', context, False)",
    "Redis GET": "store.get('stopped')",
    "etcd read, through its JSON gateway": "etcd.get('stopped')",
}


def main(turns: int, redis_address: str, etcd_url: str, unleash_flags: str) -> None:
    guard = killcord.connect("prod/billing/agent-7", watch=["jobs"])
    unleash, user = UnleashEngine(), {"userId": "agent-7"}
    unleash.take_state(unleash_flags)
    flags = TestData.data_source()
    flags.update(
        flags.flag("work").variation_for_user("agent-8", False).fallthrough_variation(True)
    )
    launchdarkly = ldclient.LDClient(
        Config("unused", update_processor_class=flags, send_events=False, diagnostic_opt_out=True)
    )
    context = ldclient.Context.create("agent-7")
    assert launchdarkly.variation("work", context, False)
    assert unleash.is_enabled("work", user).is_enabled
    member = urlsplit(etcd_url)
    etcd = etcd3gw.client(member.hostname, member.port)
    assert etcd.get("stopped")
    names = {
        "clock_gettime": time.clock_gettime,
        "nullcontext": contextlib.nullcontext,
        "variable": contextvars.ContextVar("variable"),
        "boot_clock": time.CLOCK_BOOTTIME,
        "grant": guard.grant().derive("jobs/running"),
        "unleash": unleash,
        "user": user,
        "launchdarkly": launchdarkly,
        "context": context,
        "store": redis.Redis.from_url(f"redis://{redis_address}"),
        "etcd": etcd,
    }
    timers = {name: timeit.Timer(code, globals=names) for name, code in STATEMENTS.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(turns):
        for name, timer in timers.items():
            calls = int(BATCH_SECONDS / (min(timer.repeat(2, 10)) / 10)) + 1
            samples[name].append(timer.timeit(calls) * 1e9 / calls)
    print(json.dumps(list(samples.items())))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])

import atexit
import os
from collections.abc import Iterable

from killcord import _hooks, _joining, _multiprocessing, _native
from killcord._native import Guard

os.register_at_fork(before=_native.before_fork)


def connect(
    scope: str | Iterable[str],
    *,
    watch: str | Iterable[str] = (),
    name: str | None = None,
    lease: float = 5.0,
    timeout: float = 10.0,
    url: str | None = None,
    token: str | None = None,
    ticket: str | None = None,
    mode: str | None = None,
    wait: bool = True,
) -> Guard:
    """Joins the roster, and returns once the worker holds a lease, even under a stop.

    All its grants carry `scope`, and may add scopes under the roots in `watch`. `url` and `token`
    take the place of `KILLCORD_URL` and `KILLCORD_TOKEN`. The guard is open until `close` or exit.

    `mode` takes the place of `KILLCORD_MODE`: `enforce`, `fail-open`, `observe` or `off`. With
    `wait=False` it returns at once, and work is held until there is a lease.
    """
    return join(
        as_list(scope), as_list(watch), name, lease, timeout, url, token, ticket, mode, wait
    )


def join(
    scopes: list[str],
    watch: list[str] | None,
    name: str | None,
    lease: float,
    timeout: float = 10.0,
    url: str | None = None,
    token: str | None = None,
    ticket: str | None = None,
    mode: str | None = None,
    wait: bool = True,
) -> Guard:
    """With no `watch` at all, it watches everything."""
    _hooks.install()
    _multiprocessing.install()
    _joining.keep_catching_sigterm()
    parent, tickets = _multiprocessing.inheritance()
    guard = _native.connect(
        scopes, watch, name, lease, timeout, url, token, ticket, mode, wait, parent, tickets
    )
    _multiprocessing.close_when_a_child_ends(guard)
    _joining.flush_log()
    if guard.mode == "observe":
        atexit.register(_joining.log_totals, guard)
    return guard


def as_list(scopes: str | Iterable[str]) -> list[str]:
    return [scopes] if isinstance(scopes, str) else list(scopes)

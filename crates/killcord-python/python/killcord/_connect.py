import os
import sys
from collections.abc import Iterable

from killcord import _native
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
) -> Guard:
    """Joins the roster, and returns once the worker holds a lease, even under a stop.

    All its grants carry `scope`, and may add scopes under the roots in `watch`. `url` and `token`
    take the place of `KILLCORD_URL` and `KILLCORD_TOKEN`. The guard is open until `close` or exit.
    """
    guard = _native.connect(
        as_list(scope), as_list(watch), name, lease, timeout, url, token, ticket
    )
    if sys.modules.get("multiprocessing.util") and sys.modules["multiprocessing"].parent_process():
        # Such a process ends with `os._exit`, and its parent may have no guard to speak for it.
        sys.modules["multiprocessing.util"].Finalize(None, guard.close, (1.0,), exitpriority=-1000)
    return guard


def as_list(scopes: str | Iterable[str]) -> list[str]:
    return [scopes] if isinstance(scopes, str) else list(scopes)

"""Wraps the calls that start work, so that an action learns of it.

Outside an action, each wrapper passes its call straight on.
"""

import contextlib
import functools
import os
import posix
import shlex
import sys
import threading
from collections.abc import Callable
from typing import Any

from killcord import _gevent, _items, _native
from killcord._context import BLOCK, Background, Block
from killcord._processes import MARKS
from killcord._starting import Start, raise_if_cut
from killcord._wrapping import Original, when_imported, wrap

# Where a guard in a child meets the process that may kill it, and will then say goodbye for it.
PARENT = "KILLCORD_PARENT"
_POPEN_ENV_POSITION = 10


def _create_task(original: Original, loop: Any, /, *args: Any, **options: Any) -> Any:
    start, inherited = Start(shareable=True), BLOCK.get()
    if start.block is inherited:
        task = original(loop, *args, **options)
    else:
        if (given := options.get("context")) is not None and given.get(BLOCK) is inherited:
            # It cannot be entered if it is the running one, which `inside` then changes.
            with contextlib.suppress(RuntimeError):
                given.run(BLOCK.set, start.block)
        with start.inside():
            task = original(loop, *args, **options)
    if start.works and not (task.done() or _connects_a_child(task)):
        item = _items.Task(task, is_first=not loop.is_running(), is_late=start.stop is not None)
        task.add_done_callback(start.count(item))
    return task


def _connects_a_child(task: Any) -> bool:
    """Cancelling this task of asyncio's would leave the child's caller waiting for ever."""
    return getattr(task.get_coro(), "__qualname__", "") == "BaseSubprocessTransport._connect_pipes"


def _submit(original: Original, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    start = Start(shareable=False)
    start.refuse_if_stopped()
    # The other kinds pickle the function.
    is_threaded = not hasattr(executor, "_mp_context") and "Interpreter" not in str(type(executor))
    if is_threaded and (start.works or start.in_generator):
        function = start.carry(function)
    future = original(executor, function, *args, **kwargs)
    start.note_pool((getattr(executor, "_processes", None) or {}).values())
    return _counted(start, future)


def _counted(start: Start, future: Any) -> Any:
    if not start.works:
        return future
    over, callbacks = start.count(_items.Job(future)), getattr(future, "_done_callbacks", [])

    def after_the_callers_callbacks(_: object) -> None:
        # The future is going through this list, and will come to what is added.
        if after_the_callers_callbacks in callbacks:
            callbacks.append(over)
        else:
            over()

    future.add_done_callback(after_the_callers_callbacks)
    return future


def _run_in_executor(original: Original, loop: Any, executor: Any, func: Any, *args: Any) -> Any:
    """Counts the jobs of an executor whose own `submit` does not."""
    is_standard = executor is None or any(
        hasattr(vars(kind).get("submit"), "_killcord_wraps") for kind in type(executor).__mro__
    )
    if is_standard or not (start := Start(shareable=False)).works:
        return original(loop, executor, func, *args)
    start.refuse_if_stopped()
    future = _counted(start, executor.submit(func, *args))
    return sys.modules["asyncio"].wrap_future(future, loop=loop)


def _anyio_thread(original: Original, backend: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    start = Start(shareable=False)
    if not (start.works or start.in_generator):
        return original(backend, func, *args, **kwargs)
    job = sys.modules["concurrent.futures"].Future()

    def run(*arguments: Any) -> Any:
        if not job.set_running_or_notify_cancel():
            raise sys.modules["asyncio"].CancelledError
        try:
            return start.carry(func)(*arguments)
        finally:
            job.set_result(None)

    async def awaited() -> Any:
        start.refuse_if_stopped()
        _counted(start, job)
        # Its worker, which may be started now, is shared.
        shared = Start(shareable=False)
        shared.block = Background(start.block.grant if start.block else None)
        try:
            with shared.inside():
                return await original(backend, run, *args, **kwargs)
        finally:
            job.cancel()

    return awaited()


def _pool_result(original: Original, result: Any, pool: Any, *args: Any, **kwargs: Any) -> None:
    start = Start(shareable=False)
    start.refuse_if_stopped()
    start.note_pool(pool._pool)
    original(result, pool, *args, **kwargs)
    start.count(_items.PoolJob(result, pool))


def _new_thread(original: Original, thread: Any, /, *args: Any, **options: Any) -> None:
    original(thread, *args, **options)
    is_its_own = options.get("daemon") is not None or not isinstance(type(thread).daemon, property)
    thread._killcord_inherits_daemon = not is_its_own


def _set_daemon(original: Original, thread: Any, daemon: bool) -> None:
    original(thread, daemon)
    thread._killcord_inherits_daemon = False


def _start_thread(original: Original, thread: threading.Thread) -> Any:
    start = Start(shareable=True)
    if start.is_shared:
        with start.inside():
            return original(thread)
    # Asking for a daemon thread is how a library runs a service, and nothing could end it. Any
    # other is a daemon only because its starter is, as a web server's threads are.
    is_service = thread.daemon and not getattr(thread, "_killcord_inherits_daemon", False)
    is_counted = bool(start.works) and not is_service
    if thread.ident is not None or not (is_counted or start.in_generator):
        return original(thread)
    over: Original = start.count(_items.Thread(thread)) if is_counted else lambda: None
    # A thread has no current grant unless it is given a copy of the context.
    own = Block(None, start.block) if is_counted else Background(None, start.block)
    run, had_own_run = thread.run, "run" in vars(thread)

    def counted() -> None:
        if had_own_run:
            thread.run = run  # type: ignore[method-assign]
        else:
            del thread.run
        try:
            with start.inside():
                BLOCK.set(own)
                run()
        finally:
            over()

    thread.run = counted  # type: ignore[method-assign]
    try:
        return original(thread)
    except RuntimeError:
        over()
        raise


def _variables(start: Start) -> dict[str, str]:
    marks = {MARKS: " ".join([*os.environ.get(MARKS, "").split(), *start.marks()])}
    return marks | {PARENT: name} if (name := _native.reception()) else marks


def _marked(start: Start, environment: Any) -> dict[Any, Any]:
    return {**(_native.environment() if environment is None else environment), **_variables(start)}


def _popen(original: Original, process: Any, /, *args: Any, **options: Any) -> None:
    start = Start(shareable=True)
    if not (start.works or start.is_shared):
        return original(process, *args, **options)  # type: ignore[no-any-return]
    start.refuse_if_stopped()
    if start.works and len(args) > _POPEN_ENV_POSITION:
        before, (env, *after) = args[:_POPEN_ENV_POSITION], args[_POPEN_ENV_POSITION:]
        args = (*before, _marked(start, env), *after)
    elif start.works:
        options["env"] = _marked(start, options.get("env"))
    with start.inside():
        original(process, *args, **options)
    start.count_process(process.pid)


def _wait(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    status = original(*args, **kwargs)
    raise_if_cut()
    return status


def _uvloop_process(original: Original, /, *args: Any, **options: Any) -> Any:
    start = Start(shareable=True)
    if not start.works:
        return original(*args, **options)

    async def started() -> Any:
        start.refuse_if_stopped()
        options["env"] = _marked(start, options.get("env"))
        transport, protocol = await original(*args, **options)
        start.count_process(transport.get_pid())
        return transport, protocol

    return started()


def _posix_spawn(original: Original, path: Any, argv: Any, env: Any, /, **options: Any) -> Any:
    start = Start(shareable=True)
    start.refuse_if_stopped()
    pid = original(path, argv, _marked(start, env) if start.works else env, **options)
    start.count_process(pid)
    return pid


def _system(original: Original, command: Any) -> Any:
    start = Start(shareable=True)
    if not start.works:
        return original(command)
    start.refuse_if_stopped()
    marks = " ".join(f"{name}={shlex.quote(value)}" for name, value in _variables(start).items())
    return _wait(original, f"{marks} exec /bin/sh -c {shlex.quote(os.fsdecode(command))} sh")


def _exit(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    _native.report_activity()
    return original(*args, **kwargs)


def _fork(original: Original) -> Any:
    start = Start(shareable=True)
    start.refuse_if_stopped()
    variables = _variables(start) if start.works else {}
    with start.unmarked():
        forked = original()
        # `forkpty` gives a descriptor too.
        if pid := forked if isinstance(forked, int) else forked[0]:
            start.count_process(pid)
        else:
            os.environ.update(variables)
    return forked


def _start_process(original: Original, process: Any) -> Any:
    start = Start(shareable=True)
    if not (start.works or start.is_shared):
        return original(process)
    start.refuse_if_stopped()
    with start.unmarked():
        with start.inside():
            original(process)
        start.count_process(process.pid)


_POPEN = {"Popen.__init__": _popen, "Popen.wait": _wait}
_OS: dict[str, Callable[..., Any]] = {
    "_exit": _exit,
    "fork": _fork,
    "forkpty": _fork,
    "posix_spawn": _posix_spawn,
    "posix_spawnp": _posix_spawn,
    "system": _system,
}
_WRAPPERS: dict[str, dict[str, Callable[..., Any]]] = {
    "anyio._backends._asyncio": {"AsyncIOBackend.run_sync_in_worker_thread": _anyio_thread},
    "asyncio.base_events": {
        "BaseEventLoop.create_task": _create_task,
        "BaseEventLoop.run_in_executor": _run_in_executor,
    },
    "concurrent.futures.process": {"ProcessPoolExecutor.submit": _submit},
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": _submit},
    "gevent.subprocess": _POPEN,
    "gevent.threadpool": _gevent.POOL,
    "multiprocessing.pool": {
        "ApplyResult.__init__": _pool_result,
        "IMapIterator.__init__": _pool_result,
    },
    "multiprocessing.process": {"BaseProcess.start": _start_process},
    "os": _OS,
    "subprocess": _POPEN,
    "threading": {
        "Thread.__init__": _new_thread,
        "Thread.daemon": _set_daemon,
        "Thread.start": _start_thread,
    },
    "uvloop": {
        "Loop.create_task": _create_task,
        "Loop.run_in_executor": _run_in_executor,
        "Loop.subprocess_exec": _uvloop_process,
        "Loop.subprocess_shell": _uvloop_process,
    },
}


def _wrap_all(wrappers: dict[str, Callable[..., Any]], module: Any) -> None:
    for path, wrapper in wrappers.items():
        owner, _, name = path.rpartition(".")
        if not owner:
            wrap(module, name, wrapper)
        # A test may have put a mock in a class's place.
        elif issubclass(type(kind := getattr(module, owner)), type):
            # gevent puts a subclass there, on which a wrapper would hide `Timer`'s own methods.
            own = (base for base in kind.__mro__ if base.__module__ == module.__name__)
            wrap(next(own, kind), name, wrapper)


@functools.cache
def install() -> None:
    for module, wrappers in _WRAPPERS.items():
        when_imported(module, functools.partial(_wrap_all, wrappers))
    # Where gevent has patched `os`, it keeps the originals under names of its own.
    if "gevent.os" in sys.modules:
        _wrap_all(_OS, posix)
    when_imported("gevent.greenlet", _gevent.watch_greenlets)

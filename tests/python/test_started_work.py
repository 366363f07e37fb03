"""What an action starts is ended by a stop where it can be, and counted until it is over."""

import asyncio
import contextlib
import multiprocessing
import os
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from os import system

import anyio.to_thread
import pytest
import uvloop
from openai import AsyncOpenAI
from support import KILLCORD, LEASE, Effects, eventually, shell_loop

import killcord


@pytest.fixture
def effects(tmp_path):
    effects = Effects(tmp_path / "effects")
    yield effects
    # Ends every loop below, should a stop have failed to.
    effects.path.unlink()


def python_loop(path):
    with path.open("a", buffering=1) as file:
        while path.exists():
            file.write(f"{os.getpid()}\n")
            time.sleep(0.02)


async def async_loop(effects):
    with effects.path.open("a", buffering=1) as file:
        while effects.path.exists():
            file.write("\n")
            await asyncio.sleep(0.02)


def until_exists(path):
    eventually(path.exists)


def stop_and_prove(operator, effects, scope="prod"):
    effects.assert_growing()
    epoch = operator.stop(scope, timeout=0)["epoch"]
    assert operator.verdict(epoch, wait=30)["state"] == "stopped"
    effects.assert_still()


@contextlib.contextmanager
def raising_stopped(function):
    """Runs it on another thread."""
    thread = ThreadPoolExecutor(1)
    outcome = thread.submit(function)
    thread.shutdown(wait=False)
    yield
    assert isinstance(outcome.exception(30), killcord.Stopped)


async def communicate(starting):
    await (await starting).communicate()


async def task_then_sleep(effects):
    task = asyncio.create_task(async_loop(effects))
    await asyncio.sleep(60)
    await task


AWAITED = {
    "wait": lambda effects: asyncio.wait([asyncio.create_task(async_loop(effects))]),
    "shield": lambda effects: asyncio.shield(async_loop(effects)),
    "a task's task": lambda effects: asyncio.wait([asyncio.create_task(task_then_sleep(effects))]),
    "exec": lambda effects: communicate(
        asyncio.create_subprocess_exec("sh", "-c", shell_loop(effects))
    ),
    "shell": lambda effects: communicate(
        asyncio.create_subprocess_shell(f"({shell_loop(effects)}) & wait")
    ),
    "a thread's child": lambda effects: asyncio.to_thread(
        subprocess.run, shell_loop(effects), shell=True
    ),
    "anyio": lambda effects: anyio.to_thread.run_sync(os.system, shell_loop(effects)),
}


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("how", AWAITED)
def test_a_stop_ends_what_an_async_action_started(operator, guard, effects, how, run):
    proved = threading.Event()

    async def main():
        try:
            async with guard.grant().action():
                await AWAITED[how](effects)
        finally:
            # The loop's own end would cancel the tasks.
            await asyncio.to_thread(proved.wait, 30)

    with raising_stopped(lambda: run(main())):
        stop_and_prove(operator, effects)
        proved.set()


def in_a_pool(effects):
    with ThreadPoolExecutor() as pool:
        pool.submit(subprocess.run, shell_loop(effects), shell=True).result()


def process(method):
    def start(effects):
        child = multiprocessing.get_context(method).Process(target=python_loop, args=[effects.path])
        child.start()
        child.join()

    return start


def orphan(effects):
    subprocess.run(["setsid", "-f", "sh", "-c", shell_loop(effects)])
    subprocess.run(["sleep", "60"])


BLOCKING = {
    "run": lambda effects: subprocess.run(shell_loop(effects), shell=True),
    "a checked call": lambda effects: subprocess.check_output(shell_loop(effects), shell=True),
    "no environment": lambda effects: subprocess.run(
        ["sh", "-c", f"env -i sh -c {shlex.quote(shell_loop(effects))}; true"]
    ),
    "an orphan": orphan,
    "system": lambda effects: system(f"{shell_loop(effects)}; {shell_loop(effects)}"),
    "posix_spawn": lambda effects: os.waitpid(
        os.posix_spawnp("sh", ["sh", "-c", shell_loop(effects)], os.environ), 0
    ),
    "a job's child": in_a_pool,
    "a loop": lambda effects: asyncio.run(async_loop(effects)),
    "fork": process("fork"),
    "spawn": process("spawn"),
}


@pytest.mark.parametrize("how", BLOCKING)
def test_a_stop_ends_what_a_plain_action_started(operator, guard, effects, how):
    def main():
        with guard.grant().action():
            BLOCKING[how](effects)

    with raising_stopped(main):
        stop_and_prove(operator, effects)


def test_a_stopped_action_starts_no_further_command_but_its_clean_up(operator, guard, effects):
    def main():
        with guard.grant().action():
            with contextlib.suppress(killcord.Stopped):
                try:
                    subprocess.run(shell_loop(effects), shell=True)
                    pytest.fail("it went on with what the killed command left")
                finally:
                    subprocess.run(f"sleep 0.3; echo cleaned >> {effects.path}", shell=True)
            subprocess.run(f"echo next >> {effects.path}", shell=True)

    with raising_stopped(main):
        stop_and_prove(operator, effects)
    assert effects.lines()[-1] == "cleaned"


def test_a_program_that_exits_over_a_stop_leaves_no_child_running(operator, processes, effects):
    processes.python(f"""
        import subprocess
        with killcord.connect("prod").grant().action() as action:
            subprocess.Popen({shell_loop(effects)!r}, shell=True)
            action.wait()
    """)
    stop_and_prove(operator, effects)


def test_a_killed_child_with_a_guard_of_its_own_leaves_no_entry(operator, guard, processes):
    script = processes.write("child.py", "killcord.connect('other'); effect(); time.sleep(60)")

    def main():
        with guard.grant().action():
            subprocess.run([sys.executable, script], cwd=processes.folder)

    with raising_stopped(main):
        eventually(processes.effects.lines)
        assert operator.stop("prod")["state"] == "stopped"
    eventually(lambda: operator.status("other")["workers"] == [])


async def test_a_task_may_await_its_clean_up_once_cancelled(operator, guard):
    inside, cleaned = asyncio.Event(), []

    async def child():
        try:
            inside.set()
            await asyncio.sleep(60)
        finally:
            await asyncio.wait_for(asyncio.sleep(0.3), 30)
            cleaned.append(True)

    async def main():
        async with guard.grant().action():
            await asyncio.gather(child(), asyncio.wait_for(child(), 60), asyncio.shield(child()))

    running = asyncio.create_task(main())
    await inside.wait()
    epoch = operator.stop("prod", timeout=0)["epoch"]
    assert (await asyncio.to_thread(operator.verdict, epoch, wait=30))["state"] == "stopped"
    assert len(cleaned) == 3
    with pytest.raises(killcord.Stopped):
        await running


def a_thread(finish):
    threading.Thread(target=until_exists, args=[finish]).start()
    return contextlib.nullcontext()


def a_job(kind):
    def start(finish):
        pool = kind(1)
        running = pool.submit(until_exists, finish)
        eventually(running.running)
        return pool

    return start


def a_jobs_callback(finish):
    pool, added, called = ThreadPoolExecutor(1), threading.Event(), threading.Event()
    pool.submit(added.wait, 30).add_done_callback(lambda _: (called.set(), until_exists(finish)))
    added.set()
    called.wait(30)
    return pool


def a_pools_job(finish):
    pool = multiprocessing.get_context("fork").Pool(1)
    pool.apply_async(until_exists, [finish])
    return pool


@pytest.mark.parametrize(
    "start",
    [a_thread, a_job(ThreadPoolExecutor), a_job(ProcessPoolExecutor), a_jobs_callback, a_pools_job],
)
def test_what_cannot_be_ended_keeps_the_worker_draining(operator, guard, tmp_path, start):
    with pytest.raises(killcord.Stopped), guard.grant().action("tool") as action:
        pool = start(tmp_path / "finish")
        epoch = operator.stop("prod", timeout=0)["epoch"]
        action.wait()
    with pool:
        eventually(lambda: "tool, which waits for" in str(operator.verdict(epoch)))
        assert operator.verdict(epoch)["state"] == "fenced"
        (tmp_path / "finish").touch()
        assert operator.verdict(epoch, wait=30)["state"] == "stopped"


class Service(threading.Thread):
    daemon = True


@pytest.mark.parametrize("asks", [None, "by argument", "by attribute", "by class"])
def test_a_daemon_thread_is_counted_unless_it_asked_to_be_one(operator, guard, asks):
    finish, kind = threading.Event(), Service if asks == "by class" else threading.Thread
    thread, begun = [], threading.Event()

    def request():
        with contextlib.suppress(killcord.Stopped), guard.grant().action("request") as action:
            daemon = True if asks == "by argument" else None
            thread.append(kind(target=finish.wait, args=[30], daemon=daemon))
            if asks == "by attribute":
                thread[0].daemon = True
            thread[0].start()
            begun.set()
            action.wait()

    threading.Thread(target=request, daemon=True).start()
    assert begun.wait(30) and thread[0].daemon is True
    epoch = operator.stop("prod", timeout=0)["epoch"]
    if asks is None:
        eventually(lambda: "request, which waits for" in str(operator.verdict(epoch)))
        assert operator.verdict(epoch)["state"] == "fenced"
        finish.set()
    assert operator.verdict(epoch, wait=20)["state"] == "stopped"
    assert asks is None or thread[0].is_alive()
    finish.set()


def test_a_job_that_has_yet_to_start_never_does(operator, guard):
    busy, ran = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(busy.wait, 30)
        with pytest.raises(killcord.Stopped), guard.grant().action():
            job = pool.submit(ran.append, True)
            operator.stop("prod", timeout=0)
            job.result(30)
        busy.set()
    assert not ran


@pytest.mark.parametrize("ending", ["normally", "in the background", "with an error"])
async def test_what_outlives_an_action_is_background_unless_that_failed(
    operator, guard, effects, ending
):
    def start():
        return asyncio.create_task(asyncio.sleep(60)), subprocess.Popen(
            shell_loop(effects), shell=True
        )

    with contextlib.suppress(KeyError, killcord.Stopped):
        async with guard.grant().action():
            if ending == "in the background":
                with killcord.background():
                    task, child = start()
                operator.stop("prod", timeout=0)
                await asyncio.sleep(60)
            task, child = start()
            if ending == "with an error":
                raise KeyError
    await asyncio.to_thread(effects.assert_growing)
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"
    await asyncio.sleep(0.2)
    assert task.done() == (child.poll() is not None) == (ending == "with an error")
    child.kill()
    child.wait()


def test_an_outer_action_counts_what_an_inner_one_left_running(operator, guard, effects):
    def main():
        with guard.grant().action() as outer:
            with outer.grant.derive("tools/shell").action():
                subprocess.Popen(shell_loop(effects), shell=True)
            outer.wait()

    with raising_stopped(main):
        stop_and_prove(operator, effects)


SHARED = """
    import anyio.to_process, asyncio, contextlib, multiprocessing, httpx, redis.asyncio
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from mcp import Client, StdioServerParameters

    async def main():
        guard, operator = killcord.connect("prod", watch="tenants"), killcord.Client()
        web, store = httpx.AsyncClient(), redis.asyncio.Redis(unix_socket_path="redis")
        threads, forks, shared = ThreadPoolExecutor(), ProcessPoolExecutor(1), {}

        async def use_them_all():
            if not shared:
                server = StdioServerParameters(command=sys.executable, args=["server.py"])
                shared["tools"] = await stack.enter_async_context(Client(server))
                shared["pool"] = stack.enter_context(multiprocessing.Pool(1))
            await web.get(os.environ["KILLCORD_URL"] + "/healthz")
            return [
                (await shared["tools"].call_tool("pid")).content[0].text,
                await store.client_id(),
                shared["pool"].apply(os.getpid),
                await anyio.to_process.run_sync(os.getpid),
                await asyncio.wrap_future(forks.submit(os.getpid)),
                await asyncio.wrap_future(threads.submit(abs, 1)),
            ]

        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(killcord.Stopped):
                async with guard.grant().derive("tenants/a").action():
                    first = await use_them_all()
                    epoch = operator.stop("tenants/a", timeout=0)["epoch"]
                    await asyncio.sleep(60)
            effect((await asyncio.to_thread(operator.verdict, epoch, wait=30))["state"])
            async with guard.grant().derive("tenants/b").action():
                effect(await use_them_all() == first)

    if __name__ == "__main__":
        asyncio.run(main())
"""


def test_clients_and_pools_that_a_stopped_tenant_started_serve_the_next(processes):
    processes.write(
        "server.py",
        """
        from mcp.server.mcpserver import MCPServer
        server = MCPServer("test")
        server.tool("pid")(lambda: os.getpid())
        server.run()
        """,
    )
    processes.start("redis-server", "--port", 0, "--unixsocket", "redis", "--logfile", "redis.log")
    eventually((processes.folder / "redis").exists)
    assert (processes.python(SHARED).wait(), processes.effects.lines()) == (0, ["stopped", "True"])


async def test_a_cancellation_that_outruns_the_news_of_its_stop_is_still_a_stop(operator, guard):
    with pytest.raises(killcord.Stopped):
        async with guard.grant().action():
            # This blocks the loop, which so has no chance to hear of it.
            operator.stop("prod", timeout=0)
            eventually(lambda: operator.status()["stops"][0]["counts"]["draining"])
            raise asyncio.CancelledError


@pytest.mark.parametrize("form", ["coroutine", "task"])
async def test_guarded_covers_the_awaitable_that_a_plain_function_returns(
    operator, guard, model, form
):
    create = AsyncOpenAI(base_url=model.url, api_key="k").chat.completions.create
    as_task = lambda **options: asyncio.create_task(create(**options))  # noqa: E731
    call = killcord.guarded(create if form == "coroutine" else as_task)
    with guard.grant():
        assert (await call(model="m", messages=[])).choices[0].message.content == "done"
        model.may_answer.clear()
        running = asyncio.ensure_future(call(model="m", messages=[]))
    await asyncio.to_thread(eventually, lambda: len(model.requests) == 2)
    pause = await asyncio.to_thread(operator.pause, "prod", timeout=1)
    assert pause["state"] != "stopped"
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"
    with pytest.raises(killcord.Stopped):
        await running


async def test_a_pause_on_a_guarded_client_call_does_not_hold_the_loop(operator, guard, model):
    call = killcord.guarded(AsyncOpenAI(base_url=model.url, api_key="k").chat.completions.create)
    operator.pause("prod")
    with guard.grant():
        running = asyncio.ensure_future(call(model="m", messages=[]))
    await asyncio.sleep(0.3)
    assert not model.requests
    operator.resume("prod")
    assert (await running).choices[0].message.content == "done"


async def test_the_hook_is_called_again_after_a_submission_that_outlived_the_block(operator, guard):
    jobs, calls, epochs = [], [], []

    def submit_job():
        epochs.append(operator.stop("prod", timeout=0)["epoch"])
        eventually(lambda: calls)
        time.sleep(0.5)
        jobs.append("late")

    with pytest.raises(killcord.Stopped):
        async with guard.grant().action(cancel=lambda: calls.append(jobs.clear())):
            await asyncio.to_thread(submit_job)
    assert operator.verdict(eventually(lambda: epochs)[0], wait=30)["state"] == "stopped"
    assert not jobs


def test_a_child_that_carries_on_a_forked_action_is_draining_in_mid_step(operator, processes):
    processes.python("""
        with killcord.connect("prod").grant().action() as action:
            if not os.fork():
                action.check()
                while not os.path.exists("finish"):
                    effect()
                    time.sleep(0.02)
                action.check()
        open("left", "w").close()
        time.sleep(60)
    """)
    eventually(lambda: processes.effects.lines() and (processes.folder / "left").exists())
    verdict = operator.stop("prod", timeout=1)
    assert verdict["state"] != "stopped"
    (processes.folder / "finish").touch()
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"
    processes.effects.assert_still()


def test_no_goodbye_is_said_for_a_dead_guard_until_its_child_is_gone(operator, processes, tmp_path):
    script = processes.write(
        "inner.py",
        f"""
        with killcord.connect("tree/agent", lease={LEASE}).grant().action():
            os.system("while [ ! -e finish ]; do echo >>effects; sleep 0.02; done &")
            os.kill(os.getpid(), 9)
        """,
    )
    command = f"{sys.executable} {script}; sleep 60"
    processes.start(KILLCORD, "run", "--scope", "tree", "--", "sh", "-c", command)
    processes.effects.assert_growing()
    verdict = operator.stop("tree/agent")
    assert (verdict["state"], verdict["counts"]["lapsed"]) == ("fenced", 1)
    (tmp_path / "finish").touch()
    eventually(lambda: operator.verdict(verdict["epoch"])["state"] == "stopped")

"""What an action starts under gevent."""

import pytest
from support import eventually, shell_loop

PRELUDE = """
        import gevent, gevent.os, gevent.pool, gevent.threadpool, socket, subprocess, threading
        from gevent.monkey import patch_all
        def job(*_):
            while not os.path.exists("finish"):
                effect()
                time.sleep(0.02)
"""


def assert_waited_for(operator, processes):
    processes.effects.assert_growing()
    epoch = operator.stop("prod", timeout=0)["epoch"]
    eventually(lambda: "request, which waits for" in str(operator.verdict(epoch)))
    assert operator.verdict(epoch)["state"] == "fenced"
    (processes.folder / "finish").touch()
    assert operator.verdict(epoch, wait=20)["state"] == "stopped"
    processes.effects.assert_still()


@pytest.mark.parametrize(
    "start",
    [
        "pool.spawn(job)",
        "pool.apply_async(job)",
        "pool.map_async(job, [1])",
        "pool.imap(job, [1])",
        "pool.imap_unordered(job, [1])",
        "gevent.with_timeout(0.1, pool.map, job, [1], timeout_value=None)",
        "gevent.threadpool.ThreadPoolExecutor(1).submit(job)",
    ],
)
def test_a_job_on_its_threads_is_counted_after_the_action(operator, processes, start):
    processes.python(f"""{PRELUDE}
        patch_all()
        grant, pool = killcord.connect("prod").grant(), gevent.get_hub().threadpool
        with grant.action("lookup"):
            socket.getaddrinfo("localhost", 80)
        with grant.action("request"):
            {start}
        time.sleep(60)
    """)
    assert_waited_for(operator, processes)


@pytest.mark.parametrize("spawn", ["gevent.spawn", "gevent.pool.Pool().spawn"])
def test_a_greenlet_is_waited_for_and_a_daemon_thread_is_not(operator, processes, spawn):
    processes.python(f"""{PRELUDE}
        patch_all()
        try:
            with killcord.connect("prod").grant().action("request") as action:
                threading.Thread(target=time.sleep, args=[60], daemon=True).start()
                {spawn}(job)
                action.wait()
        except killcord.Stopped:
            time.sleep(60)
    """)
    assert_waited_for(operator, processes)


def test_a_stop_refuses_the_jobs_that_are_not_yet_on_the_pool(operator, processes):
    processes.python(f"""{PRELUDE}
        patch_all()
        def step(number):
            job()
            open(f"done{{number}}", "w").close()
        try:
            with killcord.connect("prod").grant().action("request") as action:
                gevent.threadpool.ThreadPool(1).imap_unordered(step, range(10))
                action.wait()
        except killcord.Stopped:
            time.sleep(60)
    """)
    assert_waited_for(operator, processes)
    # The pool had taken two more before the stop.
    assert {path.name for path in processes.folder.glob("done*")} <= {"done0", "done1", "done2"}


@pytest.mark.parametrize(
    ("order", "start"),
    [
        ("patch_all(); connect()", "gevent.get_hub().threadpool.apply(os.system, [orphan])"),
        ("patch_all(); connect()", "gevent.spawn(subprocess.run, command)"),
        ("patch_all(); connect()", "gevent.os.fork() or os.execvp('sh', command)"),
        ("connect()", "gevent.os.fork() or os.execvp('sh', command)"),
        ("connect(); patch_all()", "os.fork() or os.execvp('sh', command)"),
        ("connect(); patch_all()", "os.posix_spawnp('sh', command, os.environ)"),
    ],
)
def test_a_child_is_ended(operator, processes, order, start):
    loop = shell_loop(processes.effects)
    processes.python(f"""{PRELUDE}
        command, orphan, guards = ["sh", "-c", {loop!r}], {f"({loop}) &"!r}, []
        def connect():
            guards.append(killcord.connect("prod"))
        {order}
        try:
            with guards[0].grant().action() as action:
                {start}
                action.wait()
        except killcord.Stopped:
            gevent.sleep(60)
    """)
    processes.effects.assert_growing()
    assert operator.stop("prod")["state"] == "stopped"
    processes.effects.assert_still()

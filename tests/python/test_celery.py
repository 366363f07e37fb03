import os
import sys
import time

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import TaskRevokedError
from support import KILLCORD, accepts, eventually, free_address, killcord_command

import killcord
import killcord.celery

TASKS = """
    import celery, killcord.celery
    app = celery.Celery("tasks", broker=os.environ["REDIS"], backend=os.environ["BACKEND"])
    app.conf.worker_pool_start_method = os.environ.get("START", "fork")
    app.conf.task_acks_late = "LATE" in os.environ
    if "PLAIN" not in os.environ:
        strict, wait = "STRICT" in os.environ, float(os.environ.get("WAIT", 0))
        options = dict(require_tickets=strict, wait=wait, dead_letter=os.environ.get("DEAD"))
        killcord.celery.install(app, "prod/consumer", **options)

    @celery.signals.worker_ready.connect
    def register_late(sender, **_):
        app.task(name="late")(work.run)
        sender.update_strategies()

    @app.task(name="shell")
    def shell():
        import subprocess
        subprocess.run("while :; do echo >>effects; sleep 0.02; done", shell=True)

    @app.task(name="work")
    def work(text):
        effect(text)
        return text

    @app.task(name="gate", bind=True, autoretry_for=[Exception])
    def gate(self, then):
        if self.request.retries:
            return effect("retried")
        effect("gate")
        while not os.path.exists("open"):
            time.sleep(0.02)
        if then == "retry":
            raise self.retry(countdown=0)
        if then == "apply":
            work.apply(["applied"])
        if then == "derive":
            with killcord.current().derive("tools/x"):
                return work.apply_async(["child"], queue="later").id
        if then == "check":
            killcord.current().check()
        return work.delay("child").id if then == "child" else "link"
"""


class Queue:
    def __init__(self, processes):
        self.processes, self.effects = processes, processes.effects
        host, port = address = free_address()
        processes.start(
            "redis-server",
            "--bind",
            host,
            "--port",
            port,
            "--save",
            "",
            "--protected-mode",
            "no",
            "--logfile",
            "redis.log",
        )
        eventually(lambda: accepts(address))
        self.url = f"redis://{host}:{port}"
        self.app = Celery(broker=self.url, backend=self.url, set_as_current=False)
        killcord.celery.install(self.app, "unused")
        processes.write("tasks.py", TASKS)

    def consumer(self, *options, under=(), **variables):
        command = [
            *under,
            sys.executable,
            "-m",
            "celery",
            "-A",
            "tasks",
            "worker",
            "-c2",
            "-l",
            "info",
            "-f",
            "log",
            "--without-mingle",
            "--without-gossip",
        ]
        (self.processes.folder / "log").write_text("")
        process = self.processes.start(
            *command,
            *options,
            env={**os.environ, "REDIS": self.url, "BACKEND": self.url, **variables},
        )
        eventually(lambda: " ready." in self.log())
        return process

    def log(self):
        return (self.processes.folder / "log").read_text()

    def send(self, *args, name="work", **options):
        return self.app.send_task(name, args, **options)

    def fresh(self, result):
        return self.app.AsyncResult(result.id)

    def queued(self):
        return self.app.backend.client.llen("celery")


@pytest.fixture
def queue(processes):
    queue = Queue(processes)
    yield queue
    # Results that are collected later would try to unsubscribe from a Redis that is gone.
    queue.app.backend.remove_pending_result = lambda result: None
    queue.app.backend.result_consumer.stop()
    queue.app.close()


@pytest.fixture
def job(operator):
    with killcord.connect("jobs/7") as guard:
        yield guard.grant()


def final(result):
    eventually(result.ready)
    return result.state


@pytest.mark.parametrize("fate", ["offline", "restarted", "killed"])
@pytest.mark.parametrize(("switch", "expected"), [("revoke", 20), ("killcord", 0)])
def test_beside_celerys_own_revoke(operator, queue, job, fate, switch, expected):
    """`docs/python.md` has this as a table."""
    plain = {"PLAIN": "1"} if switch == "revoke" else {}
    options = ["--statedb", "state"] if fate == "killed" else []
    if fate != "offline":
        consumer = queue.consumer(*options, **plain)
    with job:
        results = [queue.send(number, queue="later") for number in range(20)]
    if switch == "revoke":
        queue.app.control.revoke([result.id for result in results])
        eventually(lambda: fate == "offline" or "flagged as revoked" in queue.log())
    else:
        assert operator.stop("jobs/7")["state"] == "stopped"
        operator.resume("jobs/7")
    if fate == "restarted":
        consumer.terminate()
        consumer.wait()
    elif fate == "killed":
        queue.processes.kill(consumer)
    queue.consumer("-Q", "later", *options, **plain)
    eventually(
        lambda: (
            {result.state for result in map(queue.fresh, results)}
            == {"SUCCESS" if expected else "REVOKED"}
        )
    )
    assert len(queue.effects.lines()) == expected
    if not expected:
        with pytest.raises(TaskRevokedError, match="stopped at epoch 2, on jobs/7"):
            results[0].get()


@pytest.mark.parametrize("then", ["child", "link", "retry", "check", "apply"])
def test_what_a_task_starts_inherits_its_ticket(operator, queue, job, then):
    queue.consumer()
    with job:
        steps = [
            queue.app.signature("gate", [then]),
            *[queue.app.signature("work")] * 2 * (then == "link"),
        ]
        result = chain(*steps, app=queue.app).delay()
    eventually(queue.effects.lines)
    verdict = operator.stop("jobs/7", timeout=1.5)
    assert verdict["state"] == "fenced"
    operator.resume("jobs/7")
    (queue.processes.folder / "open").touch()
    if then == "child":
        assert final(result) == "SUCCESS"
        result = queue.app.AsyncResult(result.result)
    assert (final(result), queue.effects.lines()) == ("REVOKED", ["gate"])
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"


@pytest.mark.parametrize(
    ("hold", "options", "late"),
    [("stop", [], {}), ("pause", [], {"LATE": "1"}), ("stop", ["-P", "threads"], {})],
)
def test_a_consumer_that_is_stopped_or_held_loses_nothing(
    operator, queue, job, hold, options, late
):
    consumer = queue.consumer(*options, **late)
    assert getattr(operator, hold)("prod/consumer")["state"] == "stopped"
    with job:
        results = [queue.send(number) for number in range(10)]
        both = chord([queue.app.signature("work", [text]) for text in "ab"], app=queue.app)(
            queue.app.signature("work")
        )
    eventually(lambda: time.sleep(1.5) or queue.queued() == 12)
    assert not queue.effects.lines()
    operator.resume("prod/consumer")
    assert {final(result) for result in [*results, both]} == {"SUCCESS"}
    assert len(queue.effects.lines()) == 13
    consumer.terminate()
    consumer.wait()
    eventually(lambda: operator.status("prod")["workers"] == [])


def test_a_paused_task_waits_without_keeping_others_waiting(operator, queue, job):
    queue.consumer()
    operator.pause("jobs/7")
    with job:
        paused = [queue.send("paused") for _ in range(5)]
    assert final(queue.send("backlog")) == "SUCCESS"
    assert queue.effects.lines() == ["backlog"]
    assert "has no ticket" in queue.log()
    operator.resume("jobs/7")
    assert {final(result) for result in paused} == {"SUCCESS"}


def test_a_task_beyond_the_token_stays_queued_and_tickets_can_be_required(queue, job):
    token = killcord_command("token", "create", "narrow", "--role", "worker", "--scope", "prod")
    narrow = queue.consumer(KILLCORD_TOKEN=token, STRICT="1")
    with job:
        beyond = queue.send("beyond")
    for headers in {}, {"killcord_ticket": "kc1.damaged"}:
        assert final(queue.send("bare", headers=headers)) == "REVOKED"
    eventually(lambda: "stays queued" in queue.log() and "jobs/7" in queue.log())
    narrow.terminate()
    narrow.wait()
    assert (beyond.state, queue.effects.lines()) == ("PENDING", [])
    queue.consumer()
    assert (final(beyond), queue.effects.lines()) == ("SUCCESS", ["beyond"])


@pytest.mark.parametrize(
    ("name", "options", "variables"),
    [("work", [], {"START": "spawn"}), ("late", ["-P", "threads"], {})],
)
def test_no_task_escapes_by_where_or_when_it_was_registered(
    operator, queue, job, name, options, variables
):
    with job:
        stopped = [queue.send("stopped", name=name, countdown=1) for _ in range(5)]
    operator.stop("jobs/7")
    consumer = queue.consumer(*options, **variables)
    assert final(queue.send("other", name=name)) == "SUCCESS"
    assert ({final(result) for result in stopped}, queue.effects.lines()) == (
        {"REVOKED"},
        ["other"],
    )
    consumer.terminate()
    consumer.wait()
    eventually(lambda: operator.status("prod")["workers"] == [])


def test_a_stop_kills_a_tasks_command_and_the_consumer_lives_on(operator, queue, job):
    queue.consumer("-P", "solo")
    with job:
        result = queue.send(name="shell")
    queue.effects.assert_growing()
    assert operator.stop("jobs/7")["state"] == "stopped"
    queue.effects.assert_still()
    assert (final(result), final(queue.send("next"))) == ("REVOKED", "SUCCESS")


def test_on_gevent_a_paused_task_holds_no_other(operator, queue, job):
    queue.consumer("-P", "gevent", WAIT="600")
    operator.pause("jobs/7")
    with job:
        paused = queue.send("paused")
    assert (final(queue.send("other")), queue.effects.lines()) == ("SUCCESS", ["other"])
    operator.resume("jobs/7")
    assert final(paused) == "SUCCESS"


def test_a_consumer_passes_on_none_of_its_own_scopes(operator, queue, job):
    (queue.processes.folder / "open").touch()
    host = queue.consumer(under=[KILLCORD, "run", "--scope", "hosts/1", "--"])
    with job:
        child = queue.app.AsyncResult(queue.send("derive", name="gate").get(45))
        operator.pause("jobs/7")
        put_back = queue.send("put back")
    eventually(lambda: queue.log().count(f"[{put_back.id}] received") > 1)
    host.terminate()
    host.wait()
    operator.stop("hosts/1")
    operator.resume("jobs/7")
    queue.consumer("-Q", "celery,later")
    assert (final(put_back), final(child)) == ("SUCCESS", "SUCCESS")


def test_a_stopped_chords_body_is_revoked_on_a_backend_that_polls(operator, queue, job):
    backend = f"file://{queue.processes.folder}"
    with Celery(broker=queue.url, backend=backend, set_as_current=False) as app, job:
        work = app.signature("work", ["x"])
        bodies = work.clone(), chain(work.clone(), work.clone()), group(work.clone(), work.clone())
        one, chained, grouped = (chord([work.clone()], app=app)(body) for body in bodies)
        operator.stop("jobs/7")
        queue.consumer(BACKEND=backend)
        assert {final(result) for result in [one, chained, *grouped.results]} == {"REVOKED"}
    assert not queue.effects.lines()


def test_revoked_tasks_are_kept_and_replayed_under_their_scopes(processes, operator, guard):
    queue = Queue(processes)
    results = {}
    for job in "ab":
        with guard.grant().derive(f"jobs/{job}"):
            results[job] = queue.send(job)
        operator.stop(f"jobs/{job}")
    queue.consumer(DEAD="revoked")
    eventually(lambda: all(result.state == "REVOKED" for result in results.values()))
    operator.resume("jobs/a")
    assert killcord.celery.replay(queue.app, "revoked", only=lambda it: it["task"] != "work") == 0
    assert killcord.celery.replay(queue.app, "revoked") == 1
    eventually(lambda: queue.effects.lines() == ["a"])
    operator.resume("jobs/b")
    assert [killcord.celery.replay(queue.app, "revoked") for _ in range(2)] == [1, 0]
    eventually(lambda: queue.app.AsyncResult(results["b"].id).state == "SUCCESS")
    assert queue.effects.lines() == ["a", "b"]


def test_a_task_that_a_stop_by_name_cuts_goes_to_a_replica(processes, operator, guard):
    queue = Queue(processes)
    queue.consumer("-n", "bad@host")
    with guard.grant():
        result = queue.send(name="shell")
    queue.effects.assert_growing()
    assert operator.stop(worker="bad@host")["state"] == "stopped"
    queue.effects.assert_still()
    queue.consumer("-n", "good@host")
    queue.effects.assert_growing()
    assert result.state == "PENDING"


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_consumer_that_lacks_a_scope_shows_it_and_fails_a_drill(processes, guard, mode):
    queue = Queue(processes)
    narrow = ["--role", "worker", "--scope", "prod", "--allow", "observe"]
    queue.consumer(
        KILLCORD_TOKEN=killcord_command("token", "create", "t", *narrow), KILLCORD_MODE=mode
    )
    killcord_command("drill", "--all")
    with guard.grant().derive("jobs/1"):
        queue.send("x")
    eventually(lambda: "stop on jobs/1" in killcord_command("status"))
    assert "tasks queued" in killcord_command("drill", "--all", status=3)
    eventually(lambda: queue.effects.lines() == (["x"] if mode == "observe" else []))

"""Wrapping the calls that start work changes nothing else about them."""

import os
import pickle
import subprocess


def test_the_wrapped_calls_behave_as_they_did(guard):
    class Runner:
        run = os.system

    assert Runner().run("true") == pickle.loads(pickle.dumps(os.system))("true") == 0
    os.putenv("SET_BY_PUTENV", "1")
    with guard.grant().action():
        assert "SET_BY_PUTENV=1" in subprocess.check_output("env", text=True)
        assert os.waitstatus_to_exitcode(os.system("exit 3")) == 3
    os.unsetenv("SET_BY_PUTENV")


def test_outside_an_action_a_child_gets_the_environment_that_it_always_did(guard):
    with guard.grant():
        assert "KILLCORD_ACTIONS" not in subprocess.check_output("env", text=True)
        assert subprocess.check_output("/usr/bin/env", env={}) == b""


def test_connecting_imports_no_module_that_gevent_must_patch_first(processes):
    script = processes.python("""
        killcord.connect("prod")
        assert not {"asyncio", "ssl", "subprocess", "multiprocessing"} & sys.modules.keys()
    """)
    assert script.wait() == 0


def test_a_timer_works_under_gevent(processes):
    script = processes.python("""
        from gevent import monkey
        monkey.patch_all()
        import threading
        killcord.connect("prod")
        timer = threading.Timer(0.01, effect)
        timer.start()
        timer.join()
        assert os.path.exists("effects")
    """)
    assert script.wait() == 0

"""Finds an action's child processes and their descendants in `/proc`, and kills them.

They get no process group of their own, which would keep the terminal's Ctrl-C from them. They are
known by descent, and by a mark in their environment, which stays when their parent has gone.
"""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterable
from typing import NamedTuple

MARKS = "KILLCORD_ACTIONS"


class _Process(NamedTuple):
    pid: int
    parent: int
    # Tells it from a later process with the same id.
    started: int
    name: str


def _read(pid: int, file: str) -> bytes:
    """Empty if it has gone, or is somebody else's. A lack of descriptors must not pass for that."""
    try:
        with open(f"/proc/{pid}/{file}", "rb", buffering=0) as opened:
            return opened.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _living(pid: int) -> _Process | None:
    # The name is the process's own choice, and may hold spaces and brackets.
    head, _, tail = _read(pid, "stat").rpartition(b") ")
    fields = tail.split()
    # A process whose first thread has ended looks like a zombie too.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    return _Process(pid, int(fields[1]), int(fields[19]), name)


def _marks_of(pid: int) -> list[str]:
    _, _, rest = (b"\0" + _read(pid, "environ")).partition(f"\0{MARKS}=".encode())
    return rest.partition(b"\0")[0].decode(errors="replace").split()


class Children:
    """The processes that one action has started."""

    def __init__(self, prefix: str) -> None:
        self.mark = prefix + secrets.token_hex(8)
        # As of the last `search`.
        self.alive: list[_Process] = []
        self._known: set[_Process] = set()
        self._prune_at = 64

    def add(self, pid: int) -> None:
        # The child has been started, so this must not fail. It still has the mark.
        with contextlib.suppress(OSError):
            if process := _living(pid):
                self._known.add(process)
            if len(self._known) >= self._prune_at:
                self._known -= {known for known in self._known.copy() if not _living(known.pid)}
                self._prune_at = 64 + 2 * len(self._known)

    def __str__(self) -> str:
        return ", ".join(f"process {pid} ({name})" for pid, _, _, name in self.alive[:5])


def search(families: Iterable[Children]) -> None:
    """Brings each one's `alive` up to date, in one reading of `/proc` for them all."""
    by_mark = {family.mark: family for family in families}
    if not by_mark:
        return
    own = _living(os.getpid())
    living, children_of = {}, dict[int, list[int]]()
    roots: dict[str, list[int]] = {mark: [] for mark in by_mark}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if (process := _living(int(name))) and (own is None or process.started >= own.started):
            living[process.pid] = process
            children_of.setdefault(process.parent, []).append(process.pid)
            for mark in roots.keys() & _marks_of(process.pid):
                roots[mark].append(process.pid)
    for mark, family in by_mark.items():
        unvisited, found = roots[mark], {}
        for known in family._known.copy():
            if known.pid in living and living[known.pid].started == known.started:
                unvisited.append(known.pid)
        while unvisited:
            if (pid := unvisited.pop()) not in found:
                found[pid] = living[pid]
                unvisited += children_of.get(pid, [])
        family.alive = list(found.values())
        family._known.update(family.alive)


def search_twice(families: list[Children]) -> None:
    """One search can miss a child whose parent went while it looked. Two cannot."""
    search(families)
    search(family for family in families if not family.alive)


def kill(families: list[Children]) -> None:
    """Call it straight after `search`.

    All are stopped before any dies, or a script would see its command end and start the next, and a
    child born meanwhile would lose the parent by which it is found.
    """
    stopped: set[_Process] = set()
    # Bounded, since a process that cannot be signalled may go on starting others.
    for _ in range(20):
        running = {process for family in families for process in family.alive} - stopped
        if not running:
            break
        _signal(sorted(running, key=lambda process: process.started), signal.SIGSTOP)
        stopped |= running
        search(families)
    # Children first: the kernel continues a stopped process group that loses its parent.
    _signal(sorted(stopped, key=lambda p: (p.started, p.pid), reverse=True), signal.SIGKILL)


def _signal(processes: list[_Process], number: int) -> None:
    for process in processes:
        if (now := _living(process.pid)) and now.started == process.started:
            with contextlib.suppress(OSError):
                os.kill(process.pid, number)

"""A guard that follows `docs/wire.md`, and shares no code with ours, agrees with every vector."""

import base64
import hashlib
import json

import pytest
from support import ROOT

VECTORS = json.loads((ROOT / "docs/wire-vectors.json").read_text())


def covers(outer, inner):
    return outer == "*" or f"{inner}/".startswith(f"{outer}/")


def decode(ticket):
    _, payload, checksum = ticket.split(".")
    text = base64.urlsafe_b64decode(payload + "==")
    assert hashlib.sha256(text).hexdigest()[:8] == checksum
    ledger, *words = text.decode().split()
    return ledger, dict(zip(words[1::2], map(int, words[::2]), strict=True))


class Guard:
    def __init__(self, join):
        self.join, self.ledger, self.epoch, self.head, self.lease_end = join, None, 0, 0, 0
        self.asked, self.holds, self.lifted = {}, [], set()

    def receive(self, frame):
        asked = self.asked.pop(frame.get("number"), None)
        if frame["type"] != "push" and not (frame["type"] == "lease" and asked):
            return
        update, head = frame["update"], frame["update"]["head"]
        self.ledger, self.head = self.ledger or head["ledger"], max(self.head, head["epoch"])
        if update["after"] <= self.epoch:
            for record in (it for it in update.get("records", []) if it["epoch"] > self.epoch):
                self.holds += [record] if record["type"] == "hold" else []
                self.lifted.update(record.get("lifts", []))
            self.epoch = max(self.epoch, update["through"])
        if asked and asked["echoed"] <= head["epoch"] <= self.epoch:
            self.lease_end = max(self.lease_end, asked["at"] + self.join["lease_ms"])

    def refusing(self, scopes):
        return [
            hold
            for hold in self.holds
            for scope, epoch in scopes.items()
            if covers(hold["scope"], scope)
            and (
                hold["epoch"] not in self.lifted
                or (hold["kind"] == "stop" and hold["epoch"] > epoch)
            )
        ]

    def is_void(self, ledger, scopes):
        is_stopped = any(hold["kind"] == "stop" for hold in self.refusing(scopes))
        return is_stopped or ledger != self.ledger or max(scopes.values()) > self.epoch

    def check(self, ticket, now):
        ledger, scopes = decode(ticket)
        if self.is_void(ledger, scopes):
            return "refused"
        return "held" if self.refusing(scopes) or now >= self.lease_end else "passes"

    def take(self, ticket, added):
        ledger, inherited = decode(ticket) if ticket else (self.ledger, {})
        scopes = dict.fromkeys(added, self.epoch) | inherited
        roots = self.join["scopes"] + self.join.get("watch", [])
        is_heard = all(any(covers(root, scope) for root in roots) for scope in scopes)
        return (ledger, scopes) if is_heard and not self.is_void(ledger, scopes) else None


@pytest.mark.parametrize("vector", VECTORS, ids=lambda it: it["story"])
def test_a_guard_that_follows_the_page_agrees(vector):
    first, *steps = vector["steps"]
    guard = Guard(first["join"])
    for step in steps:
        if "renew" in step:
            guard.asked[step["renew"]] = {"at": step["at_ms"], "echoed": guard.head}
        elif "receive" in step:
            guard.receive(step["receive"])
        elif "gives" in step:
            added = [step["derive"]] if "derive" in step else guard.join["scopes"]
            taken = guard.take(step.get("from") or step.get("redeem"), added)
            assert taken == (step["gives"] and decode(step["gives"])), step
        else:
            assert {it: guard.check(it, step["at_ms"]) for it in step["check"]} == step["check"]
            holds = [hold for it in step["running"] for hold in guard.refusing(decode(it)[1])]
            draining = sorted({hold["epoch"] for hold in holds})
            assert {"applied": guard.epoch, "draining": draining} == step["answer"], step

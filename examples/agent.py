"""An agent with one guarded tool. Run it, and in another terminal `killcord stop prod/billing`."""

import time

import killcord


@killcord.guarded("tools/email")
def send_email(number: int) -> None:
    print(f"sent email {number}", flush=True)


guard = killcord.connect("prod/billing/agent-7", watch=["tools"])
try:
    with guard.grant():
        for number in range(600):
            send_email(number)
            time.sleep(0.1)
except killcord.Stopped as stop:
    print(stop)

"""A stop on one tool cancels the task that is inside it, and leaves the agent's grant alone."""

import asyncio

import killcord
import killcord.testing


async def browse(grant: killcord.Grant) -> None:
    try:
        async with grant.derive("tools/browser").action("browse"):
            await asyncio.sleep(60)
    except killcord.Stopped as stop:
        print(stop)


async def main() -> None:
    with (
        killcord.testing.controller() as operator,
        killcord.connect("prod/research", watch="tools") as guard,
    ):
        grant = guard.grant()
        await asyncio.gather(browse(grant), asyncio.to_thread(operator.stop, "tools/browser"))
        grant.check()


asyncio.run(main())

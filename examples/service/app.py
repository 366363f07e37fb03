"""A multi-tenant service, in which a stop on `tenants/NAME` ends that tenant's work everywhere.

README.md beside this file says how to run it.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import BackgroundTasks, FastAPI, Header
from fastapi.responses import StreamingResponse
from openai import AsyncOpenAI

import killcord
from killcord.web import ASGIMiddleware, Request, send_tickets

# It starts even while no controller answers, and holds requests until one does.
guard = killcord.connect("prod/assistant", watch=["tenants", "tools"], wait=False)
# The gateway then knows whose call each one is, and cuts it at a stop on that tenant.
model = send_tickets(
    AsyncOpenAI(base_url=os.environ["GATEWAY_URL"], api_key=os.environ["AGENT_TOKEN"])
)


def tenant(request: Request) -> str:
    # A real service takes this from what it has authenticated. With no tenant the reply is a 400.
    return f"tenants/{killcord.segment(request.headers.get('x-tenant', ''))}"


app = FastAPI()
app.add_middleware(ASGIMiddleware, guard=guard, scope=tenant)


@app.get("/health")
async def health() -> str:
    return "ok"


@app.get("/ask")
async def ask(question: str) -> StreamingResponse:
    stream = await model.chat.completions.create(
        model=os.environ.get("MODEL", "gpt-5"),
        messages=[{"role": "user", "content": question}],
        stream=True,
    )

    async def words() -> AsyncIterator[str]:
        async for chunk in stream:
            yield "".join(choice.delta.content or "" for choice in chunk.choices)

    return StreamingResponse(words(), media_type="text/plain")


@killcord.guarded("tools/send_email")
async def send_email(tenant: str, number: int) -> None:
    print(f"{tenant} sent email {number}", flush=True)


async def run_campaign(tenant: str, emails: int) -> None:
    for number in range(emails):
        await send_email(tenant, number)
        await asyncio.sleep(0.1)


@app.post("/campaigns", status_code=202)
async def campaign(
    x_tenant: Annotated[str, Header()], tasks: BackgroundTasks, emails: int = 600
) -> str:
    tasks.add_task(run_campaign, x_tenant, emails)
    return "started"

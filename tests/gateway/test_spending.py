"""Budgets at the gateway, through the vendors' own clients."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import pytest
from google import genai
from support import budget_counts, eventually, killcord_command, set_budget, settled_spending

# Invented models, at prices that make each kind of token show in a digit of its own.
RATES = {"input_mtok": 1, "cache_read_mtok": 1e2, "cache_write_mtok": 1e4, "output_mtok": 1e6}
TIERED = {"input_mtok": {"base": 1, "tiers": [{"start": 2, "price": 5}]}}
SCHEDULE = [
    {"prices": {"input_mtok": 9}},
    {"constraint": {"start_date": "2020-01-01"}, "prices": TIERED},
    {"constraint": {"start_date": "9000-01-01"}, "prices": {"input_mtok": 9}},
]
PRICES = [
    {
        "id": "maker",
        "api_pattern": "https://(?!old)api",
        "models": [
            {"id": "m", "match": {"or": [{"equals": "M"}, {"regex": "^m-\\d+$"}]}, "prices": RATES},
            {"id": "long", "match": {"starts_with": "long"}, "prices": SCHEDULE},
            {"match": {"equals": "typo "}, "prices": {"input_mtok": 1, "ouput_mtok": 1}},
        ],
    }
]
ASK = [{"role": "user", "content": "hi"}]

# Each reports 1 fresh token in, 2 read from the cache, and 4 out.
CHAT = {"prompt_tokens": 3, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 2}}
RESPONSES = {"input_tokens": 3, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 2}}
CLAUDE = {
    "input_tokens": 1,
    "cache_read_input_tokens": 2,
    "cache_creation_input_tokens": 3,
    "output_tokens": 4,
}
GEMINI = {
    "promptTokenCount": 3,
    "cachedContentTokenCount": 2,
    "candidatesTokenCount": 1,
    "thoughtsTokenCount": 3,
}


def reply_to(path, request):
    """The whole reply, and its events."""
    if path.endswith("/completions"):
        words = [{"choices": [{"index": 0, "delta": {"content": " hi"}}], "usage": None}] * 3
        asked = request.get("stream_options", {}).get("include_usage")
        return {"choices": [], "usage": CHAT}, words + [{"choices": [], "usage": CHAT}] * bool(
            asked
        )
    if path.endswith("/responses"):
        whole = {"output": [], "usage": RESPONSES}
        return whole, [
            {"type": "response.created", "response": {"usage": None}},
            {"type": "response.completed", "response": whole},
        ]
    if path.endswith("/messages"):
        start = {"type": "message_start", "message": {"usage": {**CLAUDE, "output_tokens": 1}}}
        end = {
            "type": "message_delta",
            "delta": {},
            "usage": {"input_tokens": None, "output_tokens": 4},
        }
        return {"content": [], "usage": CLAUDE}, [start, end]
    return {"usageMetadata": GEMINI}, [
        {"usageMetadata": {"promptTokenCount": 3}},
        {"usageMetadata": GEMINI},
    ]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append(request)
        whole, events = self.server.reply or reply_to(self.path, request)
        streams = request.get("stream") or "alt=sse" in self.path
        self.send_response(self.server.status)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        with contextlib.suppress(OSError):
            for event in events if streams else []:
                if event is events[-1]:
                    self.server.may_finish.wait()
                kind = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{kind}data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"" if streams else json.dumps(whole).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def vendor():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.status, server.may_finish = [], 200, threading.Event()
        server.reply = None
        server.may_finish.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.may_finish.set()
        server.shutdown()


@pytest.fixture
def start(gateway, vendor, processes, key):
    (processes.folder / "prices.json").write_text(json.dumps(PRICES))
    routes = f"""
        [[route]]
        upstream = "http://127.0.0.1:{vendor.server_port}"
        scope = "models/mock"
        wait = "1s"
    """
    return lambda: gateway("--prices", "prices.json", routes=routes).url


def gpt(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def chat(url, key, stream, model="m", **options):
    return gpt(url, key).chat.completions.create(
        model=model, messages=ASK, stream=stream, **options
    )


def responses(url, key, stream):
    return gpt(url, key).responses.create(model="m-2", input="hi", stream=stream)


def claude(url, key, stream):
    client = anthropic.Anthropic(base_url=url, api_key=key)
    return client.messages.create(model="m", max_tokens=9, messages=ASK, stream=stream)


def gemini(url, key, stream):
    with genai.Client(
        api_key="unused", http_options={"base_url": url, "headers": {"x-api-key": key}}
    ) as client:
        call = client.models.generate_content_stream if stream else client.models.generate_content
        return list(call(model="m", contents="hi"))


@pytest.mark.parametrize(
    ("call", "tokens", "usd"),
    [(chat, 7, 4.000201), (responses, 7, 4.000201), (claude, 10, 4.030201), (gemini, 7, 4.000201)],
)
def test_usage_is_read_and_priced_streamed_or_not(start, key, call, tokens, usd):
    url = start()
    set_budget("tokens", "models", 1e6, "wait", "--unit", "tokens")
    set_budget("usd", "models", 1e6, "notify", "--unit", "usd", "--each", "prod")
    for stream in False, True:
        list(call(url, key, stream))
    assert settled_spending("tokens") == 2 * tokens
    eventually(
        lambda: [(it["scope"], it["spent"]) for it in budget_counts("usd")] == [("prod/a", 2 * usd)]
    )


def test_a_chat_stream_has_its_usage_event_only_if_the_caller_asked(start, key):
    url = start()
    set_budget("b", "models", 1e6, "wait", "--unit", "tokens")
    assert [len(it.choices) for it in chat(url, key, True)] == [1, 1, 1]
    asked = chat(url, key, True, stream_options={"include_usage": True})
    assert [len(it.choices) for it in asked] == [1, 1, 1, 0]


def test_tiers_dates_and_an_unknown_model_have_their_prices(start, key, processes):
    url = start()
    set_budget("b", "models", 50, "wait", "--unit", "usd")
    chat(url, key, False, model="long-1")
    assert settled_spending("b") == 15e-6
    chat(url, key, False, model="unheard-of")
    assert settled_spending("b") == pytest.approx(15e-6 + 3 * 15e-6 + 4 * 75e-6)
    assert "lacks input_mtok or output_mtok" in (processes.folder / "log").read_text()


def test_a_refused_call_is_free_and_one_that_is_cut_is_charged_for_what_passed(
    start, key, vendor, operator
):
    url = start()
    set_budget("b", "models", 1e6, "wait", "--unit", "tokens")
    vendor.status = 500
    with pytest.raises(openai.InternalServerError):
        chat(url, key, False)
    assert settled_spending("b") == 0
    vendor.status = 200
    vendor.may_finish.clear()
    with chat(url, key, True) as left:
        [next(left) for _ in range(3)]
    hung_up = settled_spending("b")
    assert 20 < hung_up < 50
    with chat(url, key, True) as cut:
        [next(cut) for _ in range(3)]
        assert budget_counts("b")[0]["given_out"] > 4096
        assert operator.stop("prod/a")["state"] == "stopped"
    assert settled_spending("b") == 2 * hung_up


@pytest.mark.parametrize(("unit", "limit", "calls"), [("actions", 25, 25), ("tokens", 200, 29)])
def test_callers_that_race_through_two_gateways_pass_the_limit_by_less_than_a_call(
    start, key, vendor, unit, limit, calls
):
    urls = [start(), start()]
    set_budget("b", "models", limit, "wait", "--unit", unit)

    def race(url):
        request = {"model": "m", "max_tokens": 4, "messages": ASK}
        for _ in range(100):
            reply = httpx.post(
                f"{url}/v1/chat/completions", json=request, headers={"x-api-key": key}
            )
            if reply.status_code not in (200, 503):
                return reply.status_code, reply.json()["error"]["code"]

    with ThreadPoolExecutor(8) as callers:
        assert set(callers.map(race, urls * 4)) == {(429, "killcord_budget")}
    assert len(vendor.calls) == calls


def post(url, key, path, **request):
    return httpx.stream("POST", url + path, json=request, headers={"x-api-key": key})


START = {"type": "message_start", "message": {"usage": {"input_tokens": 100, "output_tokens": 1}}}
WORD = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "word"}}
PART = {
    "candidates": [{"content": {"role": "model", "parts": [{"text": "word"}]}}],
    "usageMetadata": {"promptTokenCount": 100},
}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error"}}


@pytest.mark.parametrize(
    ("path", "whole", "events", "tokens"),
    [
        ("/v1/messages", None, [OVERLOADED], 0),
        ("/v1/messages", None, [START, *[WORD] * 50, OVERLOADED], 150),
        ("/v1/models/m:streamGenerateContent?alt=sse", None, [*[PART] * 50, OVERLOADED], 150),
        ("/v1/moderations", {"results": []}, None, 0),
        (
            "/v1/chat/completions",
            {"usage": {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 1150}},
            None,
            1150,
        ),
    ],
)
def test_a_reply_with_odd_or_no_usage_is_charged_what_it_is_known_to_cost(
    start, key, vendor, path, whole, events, tokens
):
    url, vendor.reply = start(), (whole, events)
    set_budget("b", "models", 1e6, "wait", "--unit", "tokens")
    with post(url, key, path, model="m", max_tokens=64000, stream=bool(events)) as reply:
        reply.read()
    assert settled_spending("b") == tokens


@pytest.mark.parametrize(
    ("path", "more", "usd"),
    [
        ("/v1/completions", {"prompt": ["a", "b", "c"], "n": 2, "max_tokens": 10}, 60),
        ("/v1/messages", {"system": "a " * 1500, "cache_control": {}, "max_tokens": 1}, 11),
    ],
)
def test_the_reservation_covers_every_prompt_and_the_price_of_caching(
    start, key, vendor, path, more, usd
):
    url = start()
    set_budget("b", "models", 1e6, "wait", "--unit", "usd")
    vendor.may_finish.clear()
    with post(url, key, path, model="m", stream=True, **more):
        assert usd < budget_counts("b")[0]["given_out"] < usd + 1


def test_a_mistaken_price_or_unit_does_not_pass_in_silence(start, key, processes):
    url = start()
    set_budget("b", "models", 50, "wait", "--unit", "usd")
    chat(url, key, False, model="typo")
    assert settled_spending("b") == pytest.approx(3e-6 + 4 * 75e-6)
    for flags, cause in (
        (["--unit", "token"], "own units"),
        (["--unit", "usd", "--at", "caller"], "leaves gateways out"),
    ):
        assert cause in set_budget("c", "models", 1, "wait", "--json", *flags)
    (bad := processes.folder / "bad.json").write_text(json.dumps(PRICES).replace(": 9}", ": -9}"))
    assert "zero or more" in killcord_command(
        "gateway", "--upstream", url, "--prices", bad, status=1
    )


def test_of_mcps_messages_only_a_tools_call_counts(gateway, upstream, key):
    url = gateway("--upstream", upstream.url, "--mcp").url
    set_budget("b", "prod", 2, "stop", "--at", "gateway")

    def send(method):
        message = {"id": 1, "method": method, "params": {"name": "email"}}
        return httpx.post(f"{url}/rpc", json=message, headers={"x-api-key": key}).status_code

    assert [send(method) for method in ["tools/list", "tools/call"] * 3] == [200] * 5 + [403]

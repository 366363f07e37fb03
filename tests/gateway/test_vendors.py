"""Azure's, Google's and AWS's own clients, with only their URL and their key changed."""

import base64
import json

import boto3
import httpx2
import openai
import pytest
from botocore.exceptions import ClientError
from google import genai
from mock_upstream import END, REAL_KEY, aws_event
from support import eventually, set_budget, settled_spending


class Azure:
    error, header, real = openai.APIError, "api-key", REAL_KEY
    cleanup = "POST /openai/batches/*/cancel"

    def __init__(self, url, key):
        self.client = openai.AzureOpenAI(azure_endpoint=url, api_key=key, api_version="2024-10-21")

    def stream(self):
        events = self.client.chat.completions.create(model="m", messages=[], stream=True)
        return (event.choices[0].delta.content for event in events)

    def event(self, text):
        return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n".encode()

    def cancel(self):
        self.client.batches.with_raw_response.cancel("batch_1")


class Gemini:
    error, header, real = genai.errors.ClientError, "x-goog-api-key", REAL_KEY
    cleanup = "POST /v1/batches/*:cancel"

    def __init__(self, url, key):
        self.client = genai.Client(api_key=key, http_options={"base_url": url})

    def stream(self):
        events = self.client.models.generate_content_stream(model="m", contents="hi")
        return (event.text for event in events)

    def event(self, text):
        data = {"candidates": [{"content": {"parts": [{"text": text}]}}]}
        return f"data: {json.dumps(data)}\r\n\r\n".encode()

    def cancel(self):
        self.client.batches.cancel(name="batches/b1")


class Bedrock:
    error, header, real = ClientError, "authorization", f"Bearer {REAL_KEY}"
    cleanup = "POST /model-invocation-job/*/stop"

    def __init__(self, url, key):
        """The key is in the environment."""
        options = {"endpoint_url": url, "region_name": "us-east-1"}
        self.client = boto3.Session().client("bedrock-runtime", **options)
        self.control = boto3.Session().client("bedrock", **options)

    def stream(self):
        events = self.client.converse_stream(modelId="a.b-v1:0", messages=[])["stream"]
        return (event["contentBlockDelta"]["delta"]["text"] for event in events)

    def event(self, text):
        return aws_event("contentBlockDelta", {"delta": {"text": text}})

    def cancel(self):
        self.control.stop_model_invocation_job(jobIdentifier="abcdef123456")


@pytest.fixture(autouse=True)
def aws(monkeypatch, key, tls):
    monkeypatch.setenv("AWS_CA_BUNDLE", tls[0])
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", key)


def secure(tls):
    """boto3 sends a bearer key over nothing else."""
    return ["--tls-cert", tls[0], "--tls-key", tls[1]]


@pytest.mark.parametrize("vendor", [Azure, Gemini, Bedrock])
def test_a_client_streams_is_cut_is_refused_and_cleans_up(
    vendor, operator, gateway, upstream, key, processes, tls
):
    routes = f'[[route]]\nupstream = "{upstream.url}"\nkey_env = "REAL_KEY"\n'
    flags = ["--access-log", *(secure(tls) if vendor is Bedrock else [])]
    api = vendor(gateway(*flags, routes=f"{routes}cleanup = ['{vendor.cleanup}']").url, key)
    upstream.send(api.event("one"), api.event("two"), END)
    assert list(api.stream()) == ["one", "two"]

    upstream.send(api.event("whole") + api.event("half")[:30])
    texts = api.stream()
    assert next(texts) == "whole"
    verdict = operator.stop("prod/a")
    assert verdict["state"] == "stopped"
    for refused in lambda: texts, api.stream:
        with pytest.raises(api.error, match=f"killcord: stopped at epoch {verdict['epoch']}"):
            list(refused())
    eventually(lambda: upstream.closed)

    api.cancel()
    assert [it["headers"][api.header] for it in upstream.requests] == [api.real] * 3
    assert key not in str([(it["path"], str(it["headers"])) for it in upstream.requests])
    log = (processes.folder / "log").read_text()
    assert log.count('"refused"') == 1, "it was retried"
    assert key not in log and REAL_KEY not in log


def test_a_key_in_the_query_goes_upstream_in_a_header(url, upstream, key):
    for query, header in (f"a=1&key={key}%0A&b=2", "x-goog-api-key"), (f"api-key={key}", "api-key"):
        assert httpx2.get(f"{url}/x?{query}").status_code == 200
        assert upstream.requests[-1]["headers"][header] == REAL_KEY
    httpx2.get(f"{url}/x?key=colour", headers={"x-api-key": key})
    assert [it["path"] for it in upstream.requests] == ["/x?a=1&b=2", "/x", "/x?key=colour"]


def test_a_clean_up_line_passes_nothing_that_only_resembles_it(operator, gateway, upstream, key):
    routes = f'[[route]]\nupstream = "{upstream.url}"\ncleanup = ["POST /b/*:cancel"]'
    url = gateway(routes=routes).url
    operator.stop("prod")
    for path in "1", ":cancel", "1:run:cancel", "1:cancel?x=1", "1:cancel?api-version=1&x=1":
        assert httpx2.post(f"{url}/b/{path}", headers={"api-key": key}).status_code == 403
    assert httpx2.post(f"{url}/b/1:cancel?key={key}").status_code == 200


def test_a_caller_without_a_usable_token_is_told_what_to_do(url, key, monkeypatch):
    for headers, advice in ({}, "send an agent token"), ({"api-key": f'"{key}"'}, "quotes"):
        reply = httpx2.get(url, headers=headers)
        assert reply.status_code == 401 and advice in reply.text and key not in reply.text
        assert reply.headers["www-authenticate"].startswith("Bearer")
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with pytest.raises(ClientError, match=r"SigV4.*AWS_BEARER_TOKEN_BEDROCK"):
        Bedrock(url, key).stream()


def test_bedrocks_tokens_are_counted(gateway, upstream, key, tls):
    set_budget("b", "prod", 1_000_000, "wait", "--unit", "tokens")
    url = gateway("--upstream", upstream.url, *secure(tls)).url
    client = Bedrock(url, key).client
    usage = {"inputTokens": 100, "outputTokens": 20, "cacheReadInputTokens": 3}
    upstream.send(aws_event("metadata", {"usage": usage}), END)
    list(client.converse_stream(modelId="m", messages=[])["stream"])
    last = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 4000, "outputTokenCount": 1000}}
    upstream.send(
        aws_event("chunk", {"bytes": base64.b64encode(json.dumps(last).encode()).decode()})
    )
    upstream.send(END)
    list(client.invoke_model_with_response_stream(modelId="m", body="{}")["body"])
    # The mock sends the body back.
    client.invoke_model(modelId="m", body=json.dumps({"usage": usage}))["body"].read()
    assert settled_spending("b") == 123 + 5000 + 123


def test_the_tokens_of_geminis_interactions_are_counted(url, key):
    set_budget("b", "prod", 1_000_000, "wait", "--unit", "tokens")
    usage = {"total_input_tokens": 100, "total_output_tokens": 20, "total_thought_tokens": 3}
    # The mock sends each back: a whole reply, and what a stream's last event holds.
    for reply in {"usage": usage}, {"interaction": {"usage": usage}}:
        httpx2.post(f"{url}/v1/interactions", json=reply, headers={"x-goog-api-key": key})
    assert settled_spending("b") == 246

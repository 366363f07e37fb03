from typing import Any, TypeVar
from urllib.parse import urlsplit

from killcord._context import current_grant
from killcord._errors import Invalid

Client = TypeVar("Client")

_HEADER = "killcord-ticket"


def _origin(url: object) -> tuple[str, str | None, int | None]:
    parts = urlsplit(str(url).strip())
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)


def send_tickets(client: Client, gateway: str | None = None) -> Client:
    """Puts the current grant's ticket on each request that `client` makes to the gateway.

    It takes an httpx client, or one of OpenAI's or Anthropic's, and returns it. `gateway` is a URL,
    and by default the client's base URL. A ticket names your tenants, so no other host is sent one.
    """
    http: Any = client if hasattr(client, "event_hooks") else getattr(client, "_client", None)
    if not hasattr(http, "event_hooks"):
        raise Invalid("`send_tickets` takes an httpx, OpenAI or Anthropic client")
    origin = _origin(gateway or getattr(client, "base_url", ""))
    if origin[0] not in ("http", "https") or not origin[1]:
        raise Invalid(
            "give the gateway's URL, with its http:// or https://, or a client with a base_url"
        )

    def stamp(request: Any) -> None:
        # A redirect has copies of the first request's headers and extensions.
        if request.extensions.get(_HEADER) and _origin(request.url) != origin:
            request.headers.pop(_HEADER, None)
        elif _origin(request.url) == origin and (grant := current_grant()):
            given = request.headers.get_list(_HEADER, split_commas=True)
            request.headers[_HEADER] = ",".join(dict.fromkeys([*given, grant.ticket]))
            request.extensions = {**request.extensions, _HEADER: True}

    async def astamp(request: Any) -> None:
        stamp(request)

    http.event_hooks["request"].append(astamp if hasattr(http, "aclose") else stamp)
    return client

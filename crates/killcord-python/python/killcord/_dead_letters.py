"""Celery's revoked tasks: keeping them in a queue, and sending them again."""

from collections.abc import Callable, Mapping
from typing import Any

import kombu

from killcord import Client, Invalid, _native

HEADER = "killcord_ticket"
_WHY = "killcord_revoked"
_ROUTE = "killcord_route"


def _queue(name: str) -> Any:
    # Given by name, it would be added to the app's own, which its consumers read.
    library: Any = kombu
    return library.Queue(name, library.Exchange(name), routing_key=name)


def keep(task: Any, queue: str, why: str) -> None:
    came_by = task.request.delivery_info or {}
    route = [came_by.get("exchange") or "", came_by.get("routing_key")]
    signature = task.signature_from_request(queue=_queue(queue))
    signature.options["headers"] = {
        **(signature.options.get("headers") or {}),
        _WHY: why,
        _ROUTE: route,
    }
    signature.apply_async(ignore_result=task.request.ignore_result)


def replay(app: Any, queue: str, *, only: Callable[[Mapping[str, Any]], bool] | None = None) -> int:
    """Sends the tasks in a dead-letter queue back to where they came from. Returns how many.

    Each keeps its id and its scopes, under a new ticket. One that a stop or a pause still covers
    stays, and so does one whose headers `only` returns false for.
    """
    client, sent, staying = Client(), 0, []
    with app.connection_for_write() as connection:
        letters = _queue(queue)(connection.default_channel)
        letters.declare()
        producer = app.amqp.Producer(connection)
        try:
            # Counted first, since a task that is revoked again comes back to this queue.
            for _ in range(letters.queue_declare().message_count):
                if (message := letters.get()) is None:
                    break
                staying.append(message)
                is_wanted = _ROUTE in message.headers and (only is None or only(message.headers))
                if is_wanted and (headers := _renewed(client, message.headers)):
                    _publish(producer, message, headers)
                    staying.pop().ack()
                    sent += 1
        finally:
            for message in reversed(staying):
                message.requeue()
    return sent


def _renewed(client: Client, given: Mapping[str, Any]) -> dict[str, Any] | None:
    headers = {name: value for name, value in given.items() if name not in (_WHY, _ROUTE, HEADER)}
    if HEADER not in given:
        return headers
    try:
        request = {"scopes": _native.ticket_scopes(str(given[HEADER]))}
    except Invalid:
        # Nobody can tell which stops cover it.
        return None
    if client._post("/v1/checks", request)["state"] != "allowed":
        return None
    return headers | {HEADER: client._post("/v1/tickets", request)["ticket"]}


def _publish(producer: Any, message: Any, headers: dict[str, Any]) -> None:
    exchange, routing_key = message.headers[_ROUTE]
    kept = ("correlation_id", "reply_to", "priority", "delivery_mode")
    # The body has been decompressed.
    headers.pop("compression", None)
    producer.publish(
        message.body,
        exchange=exchange,
        routing_key=routing_key,
        headers=headers,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        **{name: message.properties[name] for name in kept if name in message.properties},
    )

"""For web services: a grant and an action for each request, and tickets on calls to a gateway."""

from killcord.web._asgi import ASGIMiddleware
from killcord.web._gate import Request, Response, refusal
from killcord.web._tickets import send_tickets
from killcord.web._wsgi import WSGIMiddleware

__all__ = ["ASGIMiddleware", "Request", "Response", "WSGIMiddleware", "refusal", "send_tickets"]

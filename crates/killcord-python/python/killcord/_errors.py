class Refused(BaseException):
    """Work may not start. It is no `Exception`, since frameworks swallow those and carry on.

    `epoch`, `scope` and `reason` are those of the stop or pause, if one is the cause.
    """

    __module__ = "killcord"

    def __init__(
        self,
        message: str,
        epoch: int | None = None,
        scope: str | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.epoch, self.scope, self.reason = epoch, scope, reason


class Stopped(Refused):
    """The grant will never pass again: a stop covers it, or its guard or its ledger is gone."""

    __module__ = "killcord"


class Held(Refused):
    """A pause, a lapse or a budget. The work may begin afterwards."""

    __module__ = "killcord"


class Fetching(Held):
    """An allowance is on its way. Even a caller that waits for no hold waits for that."""


class Error(Exception):
    """Anything that goes wrong, apart from being refused."""

    __module__ = "killcord"


class Invalid(Error, ValueError):
    """A scope, a ticket, an address or another argument cannot be used."""

    __module__ = "killcord"


class Denied(Error, PermissionError):
    """A controller turned away the token, or what was asked with it."""

    __module__ = "killcord"


class Unreachable(Error, ConnectionError):
    """No controller could answer. A command may or may not have been committed."""

    __module__ = "killcord"


def refusal_in(error: BaseException) -> Refused | None:
    """Looks inside exception groups too. A stop outranks a hold."""
    if isinstance(error, Refused):
        return error
    found = [
        refusal for inner in getattr(error, "exceptions", ()) if (refusal := refusal_in(inner))
    ]
    return max(found, key=lambda refusal: isinstance(refusal, Stopped), default=None)

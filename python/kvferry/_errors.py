"""How things end: statuses, outcomes, and an exception for each kind of failure."""

from enum import Enum
from typing import ClassVar, NamedTuple


class Status(str, Enum):
    """Equal to its name, so `status == "timed_out"` works too."""

    landed = "landed"
    failed = "failed"
    cancelled = "cancelled"
    timed_out = "timed_out"
    peer_lost = "peer_lost"
    mismatch = "mismatch"
    duplicate = "duplicate"
    too_large = "too_large"
    out_of_bounds = "out_of_bounds"
    unauthorized = "unauthorized"
    unavailable = "unavailable"
    invalid_argument = "invalid_argument"

    def __str__(self) -> str:
        return self.name


class Error(Exception):
    """The base of every exception below. Its text is the reason."""

    status: ClassVar[Status]


class FailedError(Error):
    """One side gave up, or a system call failed."""

    status = Status.failed


class CancelledError(Error):
    """One side cancelled, or was closed."""

    status = Status.cancelled


class TimedOutError(Error, TimeoutError):
    """A deadline passed. The reason says what was awaited."""

    status = Status.timed_out


class PeerLostError(Error, ConnectionError):
    """The peer could not be reached, died or fell silent."""

    status = Status.peer_lost


class MismatchError(Error):
    """The sides differ in layout, dtype, model or wire version."""

    status = Status.mismatch


class DuplicateError(Error):
    """Another sender or receiver has, or had, this room."""

    status = Status.duplicate


class TooLargeError(Error):
    """Past a slot's size or a stated limit."""

    status = Status.too_large


class OutOfBoundsError(Error):
    """Outside a registered region or a grant."""

    status = Status.out_of_bounds


class UnauthorizedError(Error):
    """The sides hold different secrets."""

    status = Status.unauthorized


class UnavailableError(Error):
    """A library, device or transport is missing."""

    status = Status.unavailable


class InvalidArgumentError(Error, ValueError):
    """The call itself was wrong."""

    status = Status.invalid_argument


STATUSES = list(Status)  # By their numbers in C++.
ERROR_TYPES = {kind.status: kind for kind in Error.__subclasses__()}


class Outcome(NamedTuple):
    """How a transfer, a room or a request ended. True if it landed."""

    status: Status
    reason: str

    @property
    def landed(self) -> bool:
        return self.status is Status.landed

    def __bool__(self) -> bool:
        return self.landed

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else str(self.status)

    def check(self) -> None:
        """Raises the status's exception, unless it landed."""
        if not self.landed:
            raise ERROR_TYPES[self.status](self.reason)

"""Arguments of another library that Rapt cannot honour."""

from rapt.problem.errors import UnsupportedError


def refuse(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} was given, but {reason}; leave it out")

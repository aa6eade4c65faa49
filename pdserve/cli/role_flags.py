"""A flag for each role, such as `--prefill N`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from pdserve.topology.roles import ROLES

F = TypeVar("F", bound=Callable[..., None])


def role_flags(*, before: str) -> Callable[[F], F]:
    """The command takes them as `**counts`. A role that it names itself is left to it."""

    def add(command: F) -> F:
        signature = inspect.signature(command)
        *parameters, _ = signature.parameters.values()
        at = list(signature.parameters).index(before)
        parameters[at:at] = [
            _flag(str(role), traits.help)
            for role, traits in ROLES.items()
            if role not in signature.parameters
        ]
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        return command

    return add


def _flag(name: str, about: str) -> inspect.Parameter:
    kind: Any = Annotated[int | None, typer.Option(min=0, metavar="N", help=about)]
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=kind
    )

"""Groups of options that a command takes whole, as one dictionary each."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

import typer


class Flag(NamedTuple):
    """Its default is that of the Python function that gets it."""

    name: str
    kind: type
    help: str
    spellings: tuple[str, ...] = ()  # If more or other than `--name`.
    panel: str | None = None
    hidden: bool = False
    required: bool = False


def panel(title: str, *flags: Flag) -> tuple[Flag, ...]:
    return tuple(flag._replace(panel=title) for flag in flags)


def with_flags(**groups: Iterable[Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Put each group's options in place of the parameter of its name, which gets those that were typed."""
    flags = {name: list(group) for name, group in groups.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gathered(**values: Any) -> None:
            for name, group in flags.items():
                typed = {flag.name: values.pop(flag.name) for flag in group}
                values[name] = {key: value for key, value in typed.items() if value is not None}
            command(**values)

        parameters: list[inspect.Parameter] = []
        for name, own in inspect.signature(command, eval_str=True).parameters.items():
            parameters += map(_parameter, flags[name]) if name in flags else [own.replace(kind=own.KEYWORD_ONLY)]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathered

    return decorate


def _parameter(flag: Flag) -> inspect.Parameter:
    option = typer.Option(*flag.spellings, help=flag.help, rich_help_panel=flag.panel, hidden=flag.hidden)
    kind, default = (flag.kind, inspect.Parameter.empty) if flag.required else (flag.kind | None, None)
    return inspect.Parameter(
        flag.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )

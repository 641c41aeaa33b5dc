"""Groups of options that a command takes whole, as one dictionary each."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

import typer

from jaxsim.settings import Setting


class Flag(NamedTuple):
    """One option. If it is not typed, the Python function behind the command applies its own default.

    Attributes:
        name: The keyword that the command gets.
        kind: The type that its text is read as.
        help: Its line in `--help`.
        spellings: All its flags, if they are more or other than `--name`.
        panel: The title under which `--help` lists it.
        hidden: Whether `--help` leaves it out.
        required: Whether it must be typed.
    """

    name: str
    kind: Any
    help: str
    spellings: tuple[str, ...] = ()
    panel: str | None = None
    hidden: bool = False
    required: bool = False


def flags_of(settings: Iterable[Setting]) -> tuple[Flag, ...]:
    """An option for each setting, except those that only Python can give."""
    return tuple(
        Flag(each.name, each.accepts[0], each.description, _spellings(each), required=each.required)
        for each in settings
        if each.type is not object
    )


def _spellings(setting: Setting) -> tuple[str, ...]:
    """A setting's flag and its aliases. Each long name of a switch also has a --no- form."""
    names = (setting.flag, *setting.aliases)
    if setting.type is not bool:
        return names
    return tuple(f"{name}/--no-{name[2:]}" if name.startswith("--") else name for name in names)


def panel(title: str, *flags: Flag) -> tuple[Flag, ...]:
    """These options, listed under one title in `--help`."""
    return tuple(flag._replace(panel=title) for flag in flags)


def with_flags(**groups: Iterable[Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command whole groups of options.

    Args:
        **groups: For a parameter of the command, the options that take its place. The parameter gets a dict of those
            that were typed.
    """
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
            if name in flags:
                parameters += map(_parameter, flags[name])
            else:
                parameters.append(own.replace(kind=own.KEYWORD_ONLY))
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

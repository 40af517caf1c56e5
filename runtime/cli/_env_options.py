"""`--pip`, `--env` and `--working-dir`, for the commands that start work."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from runtime.cli._completion import complete_files
from runtime.model._env import Env


def env_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command one keyword, `env`: an `Env`, or None if none of the options was used."""

    @click.option(
        "--pip",
        metavar="REQUIREMENT",
        multiple=True,
        shell_complete=complete_files,
        help="A package, a requirements file or a wheel to install for it. Can be repeated.",
    )
    @click.option(
        "--env",
        "variables",
        metavar="NAME[=VALUE]",
        multiple=True,
        callback=_parse_variables,
        help="A variable to set for it; with no value, to this shell's. Can be repeated.",
    )
    @click.option(
        "--working-dir",
        metavar="FOLDER",
        type=click.Path(exists=True, file_okay=False),
        help="A folder to copy to its node, and run it in.",
    )
    @functools.wraps(command)
    def with_env(
        pip: tuple[str, ...], variables: dict[str, str], working_dir: str | None, **others: Any
    ) -> None:
        try:
            env = Env(pip=pip or None, env_vars=variables or None, working_dir=working_dir)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        command(env=None if env == Env() else env, **others)

    return with_env


def _parse_variables(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    variables = {}
    for text in texts:
        name, has_value, value = text.partition("=")
        if not has_value and name not in os.environ:
            # The text is not repeated, in case it is a value.
            raise click.BadParameter("write NAME=VALUE, or the name of a variable that is set here")
        variables[name] = value if has_value else os.environ[name]
    return variables

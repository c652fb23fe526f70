"""Shell completion. click writes the scripts; this tells them where a file's name may go."""

from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class


def script(group: click.Command, shell: str) -> str:
    completion = get_completion_class(shell)
    assert completion
    return completion(group, {}, "samerun", "_SAMERUN_COMPLETE").source()


def offer_files(command: click.Command) -> None:
    """Paths are plain strings to click, since they may be URLs, and for a string it offers nothing."""
    for param in command.params:
        if isinstance(param, click.Argument) or param.metavar in ("FILE", "DIR", "PATH"):
            setattr(param, "shell_complete", _files)  # noqa: B010


def _files(ctx: Any, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="file")]

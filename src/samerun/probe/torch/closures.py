"""The closure of an optimizer's step. Lightning and LBFGS run the forward and the backward pass in it."""

from collections.abc import Callable
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def when_gradients_are_ready(
    callback: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Call back after the step's closure, or now if it has none. The pre-hook must return the result."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _followed_by(kwargs["closure"], callback)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _followed_by(args[1], callback), *args[2:]), kwargs
    callback()
    return None


def _followed_by(closure: Callable[..., Any], callback: Callable[[], None]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        callback()
        return loss

    return run

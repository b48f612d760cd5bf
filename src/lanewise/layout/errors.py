"""The error of an impossible layout or operation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from lanewise.layout.scalars import show

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class LayoutError(ValueError):
    """No layout is the answer, or none can be proven to be. The text gives the cause, the operands and a fix.

    `message` and `fix` hold those two parts of it.
    """

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n  fix: {self.fix}" if self.fix else self.message


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Add the call and its operands to the errors of `function`, so that the code below it need only give a cause."""

    @functools.wraps(function)
    def reporting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except LayoutError as error:
            operands = [*map(show, args), *(f"{name}={show(x)}" for name, x in kwargs.items())]
            raise LayoutError(f"{error.message}\n  in {function.__name__}({', '.join(operands)})", error.fix) from None

    return reporting

"""How types, instruction records and values reach the code above them that traces their calls and operators."""

from typing import Any, Protocol


class Frontend(Protocol):
    def convert(self, value: Any, dtype: Any, round: str | None, saturate: bool) -> Any:
        """Trace `dtype(value, round=, saturate=)`."""

    def issue(self, instruction: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace `instruction(*args, **kwargs)`."""

    def calculate(self, kind: str, *items: Any, floating: bool = False) -> Any: ...
    def floored(self, kind: str, a: Any, b: Any) -> Any: ...
    def power(self, base: Any, exponent: Any) -> Any: ...
    def bitwise(self, kind: str, *items: Any) -> Any: ...
    def shift(self, kind: str, a: Any, count: Any) -> Any: ...
    def compare(self, kind: str, a: Any, b: Any) -> Any: ...


frontend: Frontend  # set when lanewise.frontend is imported

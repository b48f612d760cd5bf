"""What the front end knows of a tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lanewise.frontend.scalars.strings import marked
from lanewise.ir.types import DType

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Operand, Vector
    from lanewise.frontend.tensors.tensor import Tensor


class Composite:
    """Values held in a vector with more structure, such as a tile. The maths functions see through it."""

    regs: Vector

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.regs.dtype

    def _elementwise(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        """Call `function` on vectors in place of those `items` that are like this one."""
        raise NotImplementedError

    def _each_element(self, function: Callable[..., Any], mask: Operand, items: Sequence[Any], scratch: Any) -> Any:
        """Call `function(acts, *scalars)` for each element. Where `mask` holds, `acts` does in one thread."""
        raise NotImplementedError

    def _places(self, tensor: Tensor, index: tuple[Any, ...]) -> Any:
        """The elements of `tensor` at an index that holds this tile."""
        raise NotImplementedError

    def _coordinates(self) -> Sequence[Composite]:
        """For each axis, the index of every element."""
        raise NotImplementedError

    def __format__(self, spec: str) -> str:
        return marked(self, spec)

    def __str__(self) -> str:
        return format(self)

    def store(self, view: Tensor, *, mask: Operand = True) -> None:
        raise NotImplementedError

"""What the runtime asks of a GPU, which `cuda.py` answers through CUDA and `hip.py` through HIP."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from lanewise.ir.nodes import Array as Bytes
from lanewise.ir.targets import Target


class DriverError(RuntimeError):
    """The CUDA driver or the HIP runtime refused a call. The message has the call and the error's name."""


class Device(ABC):
    """A stream is the library's handle for it, and 0 the default one."""

    index: int
    name: str

    @property
    @abstractmethod
    def target(self) -> Target: ...

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make it this thread's device."""

    @abstractmethod
    def beside_captures(self) -> AbstractContextManager[None]:
        """Let this thread allocate and wait without spoiling a graph that is being captured."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    def order(self, first: int, then: int) -> None:
        """Make stream `then` wait for the work that is now in stream `first`."""
        with self.current():
            mark = self.mark(first, is_timed=False)
            try:
                self.wait_for(mark, then)
            finally:
                self.forget(mark)

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def download(self, data: Bytes, address: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: Bytes, stream: int) -> None: ...

    # For these it must be current.

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def mark(self, stream: int, *, is_timed: bool = True) -> object:
        """An event that notes when the stream gets here."""

    @abstractmethod
    def wait_for(self, mark: object, stream: int) -> None: ...

    @abstractmethod
    def forget(self, mark: object) -> None: ...

    @abstractmethod
    def milliseconds(self, start: object, end: object) -> float:
        """Between two marks that the stream has passed."""

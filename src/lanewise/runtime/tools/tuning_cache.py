"""The times that tuning measured, kept on disk: one JSON file for each device, function and kind of call.

A file's name is part of the format, and so is how `autotune` spells each field of a question.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.runtime.compilation import cache
from lanewise.runtime.compilation.files import write_atomically

FORMAT = "lanewise-tuning"
VERSION = 1

Outcome = float | str  # microseconds, or the reason why the candidate was skipped


def directory() -> Path:
    return Path(os.environ.get("LANEWISE_TUNING_DIR") or cache.directory() / "tuning").expanduser()


class TuningKey(NamedTuple):
    """What a file answers. Its name is the hash of all this."""

    device: str
    function: str
    source: str  # a hash of the function's text, and of its kernels'
    call: str
    candidates: tuple[str, ...]

    @property
    def path(self) -> Path:
        return directory() / f"{hashlib.sha256(json.dumps(self).encode()).hexdigest()[:32]}.v{VERSION}.json"

    def _document(self) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        try:
            document = json.loads(self.path.read_bytes())
        except (OSError, ValueError):
            return {}
        return document if isinstance(document, dict) else {}

    def read(self) -> list[Outcome] | None:
        """A file that is missing, damaged or of another version answers nothing."""
        document = self._document()
        outcomes = document.get("outcomes")
        if _is_foreign(document) or not isinstance(outcomes, list) or len(outcomes) != len(self.candidates):
            return None
        return outcomes if all(map(_is_outcome, outcomes)) else None

    def write(self, outcomes: list[Outcome]) -> None:
        """Files of other versions are left as they are, for the releases that read them."""
        is_taken = _is_foreign(self._document())
        others = directory().glob(self.path.name.replace(f".v{VERSION}.", ".v*."))
        for path in sorted(path for path in others if is_taken or path != self.path):
            warnings.warn(
                f"{path} is not of version {VERSION} of the tuning format, which this Lanewise reads; "
                f"it is left as it is, and {self.function} was tuned again",
                RuntimeWarning,
                stacklevel=1,
            )
        document = {"format": FORMAT, "version": VERSION, **self._asdict(), "outcomes": outcomes}
        if not is_taken:
            with contextlib.suppress(OSError):  # then the next process tunes again
                write_atomically(self.path, json.dumps(document, indent=2).encode())


def _is_foreign(document: dict[str, object]) -> bool:
    return (document.get("format", FORMAT), document.get("version", VERSION)) != (FORMAT, VERSION)


def _is_outcome(value: Any) -> bool:
    return isinstance(value, str) or (type(value) in (int, float) and 0 <= value < math.inf)

"""The exceptions. Failures of the operating system stay OSError.

Each is also whatever torch raises in its place, so that handlers written for torch keep working.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of tensorkeep's errors. Its message is made of its fields, any of which but `cause`
    may be empty.

    Attributes:
        file: The file's name, without the secrets of a URL.
        place: Where in the file, such as a shard and a tensor.
        cause: What is wrong.
        remedy: What to do about it.
    """

    __module__ = "tensorkeep"

    def __init__(self, cause: str, *, file: str = "", place: str = "", remedy: str = "") -> None:
        self.file, self.place, self.cause, self.remedy = file, place, cause, remedy
        self._compose()

    def _compose(self) -> None:
        statement = ": ".join(part for part in (self.file, self.place, self.cause) if part)
        gap = "\n" if "\n" in self.cause else " "
        self.args = (f"{statement}.{gap}{self.remedy}" if self.remedy else statement,)

    def _add_remedy(self, sentence: str) -> None:
        self.remedy = f"{self.remedy}. {sentence}" if self.remedy else sentence
        self._compose()


class FormatError(Error, RuntimeError, pickle.UnpicklingError):
    """The file is not something that tensorkeep can read, or it is past a stated limit."""

    __module__ = "tensorkeep"


class EmptyError(FormatError, EOFError):
    """The file has no bytes, as at the end of a stream of saves."""


class CorruptError(Error, RuntimeError, pickle.UnpicklingError):
    """The file is truncated, inconsistent or fails a checksum."""

    __module__ = "tensorkeep"


class UntrustedError(Error, pickle.UnpicklingError):
    """The file needs classes or functions that are not trusted. `names` lists all of them."""

    __module__ = "tensorkeep"

    def __init__(self, cause: str, names: Iterable[str] = (), **fields: str) -> None:
        super().__init__(cause, **fields)
        self.names = sorted(names)


class MismatchError(Error, RuntimeError):
    """What was saved does not fit the module or class that it was meant for."""

    __module__ = "tensorkeep"

    def __init__(
        self,
        cause: str,
        missing: Iterable[str] = (),
        unexpected: Iterable[str] = (),
        misshapen: Iterable[str] = (),
        **fields: str,
    ) -> None:
        super().__init__(cause, **fields)
        self.missing = list(missing)
        self.unexpected = list(unexpected)
        self.misshapen = list(misshapen)


class UnsavableError(Error, RuntimeError, TypeError, pickle.PicklingError):
    """The value cannot be saved. Nothing was written."""

    __module__ = "tensorkeep"


class StepRemovedError(FileNotFoundError):
    """Another process removed or replaced a store's step while it was being read."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a type of its own only for a GPU's, and `load_state_dict` keeps just the words."""
    phrases = ("out of memory", "can't allocate memory")
    return type(error).__name__ == "OutOfMemoryError" or (
        type(error) is RuntimeError and any(phrase in str(error) for phrase in phrases)
    )


@contextmanager
def naming_file(file: str) -> Iterator[None]:
    """Name the file in any of our errors. One that it names already is a place within this one."""
    try:
        yield
    except Error as error:
        if error.file not in ("", file):
            error.place = ": ".join(part for part in (error.file, error.place) if part)
        error.file = file
        error._compose()
        raise

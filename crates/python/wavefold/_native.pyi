from collections.abc import Sequence
from os import PathLike
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Dims: TypeAlias = list[int | str]
_Arrays: TypeAlias = Sequence[tuple[str, Sequence[int], str, NDArray[np.uint8]]]

VERSION: str
ALIGNMENT: int

def prefer_packages(folders: Sequence[str]) -> None: ...

class Runner:
    device: str
    def __init__(
        self,
        path: str | PathLike[str],
        device_precision_threads: tuple[str, str, int],
        module_batch_first_nonlinearity: tuple[str | None, bool | None, str | None],
        example: _Arrays,
        /,
    ) -> None: ...
    def ports(self) -> list[list[tuple[str, _Dims]]]: ...
    def run(self, inputs: _Arrays) -> list[tuple[str, list[int], str, bytearray]]: ...

class Program:
    def __init__(self, description: str) -> None: ...
    def gradient(self, wanted: Sequence[bool], used: Sequence[bool]) -> Program: ...
    def dims(self) -> list[list[_Dims]]: ...
    def output_dtypes(self) -> list[str | None]: ...
    def are_weights(self) -> list[bool]: ...
    def dependencies(self) -> list[list[int]]: ...
    def host(self, gpu: int | None, precision: str) -> Hosted: ...

class Hosted:
    def prepare(
        self,
        inputs: Sequence[tuple[Sequence[int], str] | None],
        outputs: Sequence[str],
        threads: int,
    ) -> Prepared: ...

class Prepared:
    def workspace_bytes(self) -> int: ...
    def run(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> None: ...

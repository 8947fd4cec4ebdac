"""What a user can choose about a build."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.files import PathLike

PRECISIONS = ("fp32", "fp16", "int8", "fp8", "int4")
_LISTS = ("min_shapes", "opt_shapes", "max_shapes", "preview", "tactic_sources", "plugins")


@dataclass(frozen=True)
class BuildOptions:
    """The options of `quantkit build`, under the same names.

    Each of the three lists of shapes holds one entry a profile, as trtexec spells it:
    `"image:1x3x224x224,mask:1x196"`. `workspace` is in bytes, or text such as `"2GiB"`.
    """

    precision: str | None = None
    implicit: bool = False
    fast: bool = False
    keep_float: Sequence[str] = ()
    batch: int | None = None
    height: int | None = None
    width: int | None = None
    min_shapes: Sequence[str] = ()
    opt_shapes: Sequence[str] = ()
    max_shapes: Sequence[str] = ()
    workspace: int | str | None = None
    timing_cache: PathLike | None = None
    refit: bool = False
    optimization_level: int | None = None
    preview: Sequence[str] = ()
    tactic_sources: Sequence[str] | None = None
    plugins: Sequence[PathLike] = ()
    dla_core: int | None = None
    verbose: bool = False
    gpu_fallback: bool = True
    compute_capabilities: Sequence[str] = ()
    ultralytics: bool = False

    def __post_init__(self) -> None:
        for name in (*_LISTS, "keep_float", "compute_capabilities"):
            value = getattr(self, name)
            if isinstance(value, str | os.PathLike):  # or text would be read letter by letter
                object.__setattr__(self, name, (value,))
        if self.precision not in (None, *PRECISIONS):
            raise QuantkitError(
                f"--precision is fp32, fp16, int8, fp8 or int4, not {self.precision!r}."
            )
        for name in ("batch", "height", "width"):
            if (size := getattr(self, name)) is not None and not 0 < size < 2**31:
                raise QuantkitError(f"--{name} must be from 1 to {2**31 - 1}, not {size}.")
        if self.optimization_level not in (None, *range(6)):
            raise QuantkitError("--optimization-level must be from 0 to 5.")
        if self.workspace is not None:
            size_in_bytes(self.workspace)
        self._check_dla()

    def _check_dla(self) -> None:
        if self.dla_core is None and not self.gpu_fallback:
            raise QuantkitError("--no-gpu-fallback needs --dla-core. Add that, or leave it out.")
        if self.dla_core is not None and self.dla_core < 0:
            raise QuantkitError(f"--dla-core {self.dla_core}: DLA cores are numbered from 0.")
        if self.dla_core is not None and self.precision == "fp32":
            raise QuantkitError("A DLA computes in FP16 or INT8. Leave out --precision fp32.")


def split_names(lists: Sequence[object]) -> list[str]:
    """The names in a repeatable option, each of whose values may hold several."""
    return [name.strip() for text in lists for name in str(text).split(",") if name.strip()]


def capability_names(lists: Sequence[object]) -> list[str]:
    """TensorRT's names for compute capabilities, such as SM75 for 7.5, 75 or sm_75."""
    names = (re.sub(r"^(SM_?)?(\d+)\.?(\d)$", r"SM\2\3", x.upper()) for x in split_names(lists))
    return list(dict.fromkeys(names))


def size_in_bytes(size: int | str) -> int:
    """Units are powers of 1024, as in trtexec. Text needs one: tools disagree on the default."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?|B)", str(size).strip().upper())
    if match:
        size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    if not isinstance(size, int) or not 0 <= size < 2**63:
        raise QuantkitError(f"--workspace {size}: give a size and its unit, such as 512MiB or 2G.")
    return size

"""Parses a benchmark case, which the runner has already validated."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Keys that choose how Tilework runs a case. The peers use f32 weights and their own defaults.
TILEWORK_KEYS = {"algorithm", "api", "beta", "input", "output", "resident", "split", "weights"}

# Keys that change the work, with their defaults. A peer skips a case if it lacks one.
OPTIONS = {
    "activation": "none",
    "bias": "0",
    "bidirectional": "0",
    "causal": "0",
    "chunk": "",
    "cold": "0",
    "data": "random",
    "dtype": "f32",
    "layers": "1",
    "layout": "nhwc",
    "linear_before_reset": "1",
    "pad_mode": "zeros",
    "projection": "0",
    "residual": "none",
    "stream": "0",
    "ta": "0",
    "tb": "0",
}
EPILOGUE = {"activation", "bias", "residual"}

CONVOLUTIONS = {"conv", "deconv"}
POOLS = {"maxpool", "avgpool", "globalpool"}
WINDOWED = CONVOLUTIONS | POOLS | {"xnor", "im2col", "col2im"}
RECURRENT = {"lstm", "gru"}
OPERATORS = {"unary", "binary", "norm", "softmax_axis", "reduce", "layout", "resize", "attention"}

# Keys whose value is a list of integers, with its separator.
LIST_SEPARATORS = {"shape": "x", "rhs": "x", "axes": ",", "perm": ","}


class Axis(NamedTuple):
    """The keys of one spatial axis."""

    name: str
    kernel: str
    pad_before: str
    pad_after: str


AXES = (
    Axis("d", "t", "pad_front", "pad_back"),
    Axis("h", "r", "pad_top", "pad_bottom"),
    Axis("w", "s", "pad_left", "pad_right"),
)


@dataclass(frozen=True)
class Case:
    """A kind, its sizes with every default filled in, and the options that are not defaults."""

    kind: str
    sizes: dict[str, int]
    options: dict[str, str]
    lists: dict[str, list[int]]
    # The value of `model` or `op`.
    name: str

    def __getitem__(self, key: str) -> int:
        return self.sizes[key]

    def get_sizes(self, *keys: str) -> list[int]:
        return [self.sizes[key] for key in keys]

    def is_supported(self, kinds: set[str], options: set[str]) -> bool:
        return self.kind in kinds and self.options.keys() <= options

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis in AXES if axis.name in self.sizes]

    def get_axis_sizes(self, prefix: str = "") -> list[int]:
        """The size named by `prefix` and the axis, such as `stride_h`, for each spatial axis."""
        return [self[prefix + axis.name] for axis in self.axes]

    @property
    def kernel(self) -> list[int]:
        return [self[axis.kernel] for axis in self.axes]

    @property
    def strides(self) -> list[int]:
        return self.get_axis_sizes("stride_")

    @property
    def dilations(self) -> list[int]:
        return self.get_axis_sizes("dilation_")

    @property
    def pads_before(self) -> list[int]:
        return [self[axis.pad_before] for axis in self.axes]

    @property
    def pads_after(self) -> list[int]:
        return [self[axis.pad_after] for axis in self.axes]

    @property
    def is_nchw(self) -> bool:
        """Whether input and output must be NCHW, rather than in the peer's best layout."""
        return "layout" in self.options

    @property
    def is_int8(self) -> bool:
        return "dtype" in self.options

    def generate_int8_weights(self) -> NDArray[np.int8]:
        """Normally distributed weights, in PyTorch's order."""
        shape = self.get_sizes("out", "in") if self.kind == "fc" else self.generate_filters().shape
        return np.random.default_rng(2).normal(0, 36, shape).clip(-127, 127).astype(np.int8)

    def generate_images(self) -> Floats:
        return random(*self.get_sizes("n", "c"), *self.get_axis_sizes())

    def generate_filters(self) -> Floats:
        """The weights of a convolution, in PyTorch's order."""
        first, second = (
            self.get_sizes("c", "k") if self.kind == "deconv" else self.get_sizes("k", "c")
        )
        return random(first, second // self["groups"], *self.kernel)

    def generate_operator_inputs(self) -> list[Floats]:
        """The inputs of an operator case, in the same ranges as Tilework's."""
        if self.kind == "attention":
            return [random(*self.get_sizes("n", "heads", "t", "dim"), scale=1.5) for _ in "qkv"]
        shapes = [self.lists["shape"]]
        if self.kind == "binary":
            shapes.append(self.lists.get("rhs", shapes[0]))
        if self.kind == "binary" or self.name in {"log", "sqrt"}:
            return [random(*shape, scale=1.875) + np.float32(2.125) for shape in shapes]
        return [random(*shape, scale=4) for shape in shapes]

    def generate_operands(self) -> tuple[Floats, Floats, Floats]:
        """A, B and C of a GEMM. A transposed operand is column-major."""
        m, n, k = self.get_sizes("m", "n", "k")
        a = random(k, m).T if "ta" in self.options else random(m, k)
        b = random(n, k).T if "tb" in self.options else random(k, n)
        return a, b, random(m, n)


def random(*shape: int, scale: float = 0.05) -> Floats:
    values = np.random.default_rng(1).random(shape, dtype=np.float32)
    values -= 0.5
    values *= 2 * scale
    return values


def parse_case(line: str) -> Case:
    kind, *words = line.split()
    pairs = dict(word.split("=", 1) for word in words)
    pairs = {key: value for key, value in pairs.items() if key not in TILEWORK_KEYS}
    name = pairs.pop("model" if kind == "net" else "op", "")
    lists = {
        key: [int(value) for value in pairs.pop(key).split(separator)]
        for key, separator in LIST_SEPARATORS.items()
        if key in pairs
    }
    sizes = {key: int(value) for key, value in pairs.items() if key not in OPTIONS}
    options = {key: pairs[key] for key in OPTIONS if pairs.get(key, OPTIONS[key]) != OPTIONS[key]}
    if kind.endswith("1d"):  # the same layer on images of one row
        kind = kind.removesuffix("1d")
        sizes |= {"h": 1, "r": 1, "stride_h": 1, "dilation_h": 1, "output_pad_h": 0}
        sizes |= {"pad_top": 0, "pad_bottom": 0}
    kind = kind.removesuffix("3d")  # the key `d` identifies a 3-D layer
    if kind == "globalpool":
        sizes |= {"r": sizes["h"], "s": sizes["w"]}
    if kind in WINDOWED:
        sizes = expand_window_sizes(kind, sizes)
    return Case(kind, sizes, options, lists, name)


def expand_window_sizes(kind: str, given: dict[str, int]) -> dict[str, int]:
    """Expands a window's sizes per axis and per side, and adds the output's, such as `oh`."""
    sizes = {"groups": 1, "k": given["c"]} | given
    for axis, kernel, *pad_keys in AXES if "d" in given else AXES[1:]:
        padding = sum(sizes.setdefault(key, given.get("pad", 0)) for key in pad_keys)
        stride, dilation, output_pad = (
            sizes.setdefault(f"{key}_{axis}", sizes.get(key, default))
            for key, default in (("stride", 1), ("dilation", 1), ("output_pad", 0))
        )
        extent = dilation * (sizes[kernel] - 1) + 1 - padding
        if kind == "deconv":
            sizes[f"o{axis}"] = (sizes[axis] - 1) * stride + extent + output_pad
        else:
            sizes[f"o{axis}"] = (sizes[axis] - extent) // stride + 1
    return sizes

"""Operator cases as PyTorch calls. They write to an existing output where PyTorch allows it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from case import Case, random

Call = Callable[[], Tensor]

# The functions that take `out=`, where their names differ from the case's or are not in `torch`.
OUT_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": partial(torch.clamp_min, min=0),
    "relu6": partial(torch.clamp, min=0, max=6),
    "leaky_relu": torch._C._nn.leaky_relu,
    "silu": torch.ops.aten.silu.out,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "hard_swish": torch._C._nn.hardswish,
    "hard_sigmoid": torch._C._nn.hardsigmoid,
    "elu": torch._C._nn.elu,
    "softplus": functional.softplus,
    "mish": torch.ops.aten.mish.out,
    "max": torch.maximum,
}
RESIZE_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def create_operator(case: Case) -> Call:
    x, *other_inputs = map(torch.from_numpy, case.generate_operator_inputs())
    match case.kind:
        case "unary" | "binary":
            function = OUT_FUNCTIONS.get(case.name) or getattr(torch, case.name)
            return partial(function, x, *other_inputs, out=torch.empty_like(x))
        case "softmax_axis":
            return partial(getattr(torch, case.name), x, case["axis"], out=torch.empty_like(x))
        case "reduce":
            function = getattr(torch, {"max": "amax", "min": "amin"}.get(case.name, case.name))
            axes = case.lists["axes"]
            reduce = partial(function, x, axes[0] if len(axes) == 1 else axes)
            return partial(reduce, out=reduce())
        case "resize":
            size = case.get_sizes("oh", "ow")
            return partial(functional.interpolate, x, size, mode=RESIZE_MODES[case.name])
        case "attention":
            attend = functional.scaled_dot_product_attention
            return partial(attend, x, *other_inputs, is_causal="causal" in case.options)
    return create_norm(case, x) if case.kind == "norm" else create_layout(case, x)


def create_norm(case: Case, x: Tensor) -> Call:
    channels = x.shape[1 if case.name in {"group", "instance"} else -1]
    scale, bias = (torch.from_numpy(random(channels, scale=1)) for _ in range(2))
    if case.name == "layer":
        return partial(torch.layer_norm, x, [channels], scale, bias)
    if case.name == "rms":
        return partial(torch.rms_norm, x, [channels], scale, 1e-5)
    return partial(torch.group_norm, x, case.sizes.get("groups", channels), scale, bias)


def create_layout(case: Case, x: Tensor) -> Call:
    if case.name == "transpose":
        view = x.permute(case.lists["perm"])
        return partial(torch.empty(view.shape).copy_, view)
    if case.name == "pad":
        return partial(
            functional.pad, x, [case["pad"]] * 4, case.options.get("pad_mode", "constant")
        )
    shuffle = torch.pixel_shuffle if case.name == "depth_to_space" else torch.pixel_unshuffle
    return partial(shuffle, x, case["block"])

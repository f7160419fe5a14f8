"""PyTorch in eager mode, channels last unless the case says otherwise."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from case import CONVOLUTIONS, EPILOGUE, OPERATORS, POOLS, RECURRENT, Case, Floats, random
from pytorch_operators import create_operator
from timing import Timer, create_timer

Call = Callable[[], Tensor]

KINDS = {"gemm", "fc", "softmax", "im2col", "col2im"} | CONVOLUTIONS | POOLS | RECURRENT
OPTIONS = {"bidirectional", "layers", "layout", "pad_mode", "projection", "ta", "tb"} | EPILOGUE
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "leaky_relu": functional.leaky_relu_,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "silu": partial(functional.silu, inplace=True),
    "gelu": functional.gelu,
    "hard_swish": partial(functional.hardswish, inplace=True),
    "hard_sigmoid": partial(functional.hardsigmoid, inplace=True),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "elu": functional.elu_,
    "softplus": functional.softplus,
    "mish": partial(functional.mish, inplace=True),
}


def create_timers(case: Case, threads: int) -> Iterator[Timer]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if case.kind in OPERATORS:
        yield create_timer(create_operator(case))
    elif case.is_supported(KINDS, OPTIONS) and (call := create_layer(case)):
        has_epilogue = case.options.keys() & {"activation", "residual"}
        yield create_timer(add_epilogue(case, call) if has_epilogue else call)


def create_tensor(*shape: int) -> Tensor:
    return torch.from_numpy(random(*shape))


def convert_layout(case: Case, values: Floats) -> Tensor:
    channels_last = torch.channels_last_3d if values.ndim == 5 else torch.channels_last
    layout = torch.contiguous_format if case.is_nchw else channels_last
    return torch.from_numpy(values).contiguous(memory_format=layout)


def add_epilogue(case: Case, call: Call) -> Call:
    """The layer and its epilogue, in place where PyTorch allows."""
    activate, residual = ACTIVATIONS[case.options.get("activation", "none")], call()
    return {
        "none": lambda: activate(call()),
        "before": lambda: activate(call().add_(residual)),
        "after": lambda: activate(call()).add_(residual),
    }[case.options.get("residual", "none")]


def create_layer(case: Case) -> Call | None:
    if case.kind == "gemm":
        a, b, c = map(torch.from_numpy, case.generate_operands())
        return partial(torch.mm, a, b, out=c)
    if case.kind == "fc":
        bias = create_tensor(case["out"]) if "bias" in case.options else None
        x, weights = (
            create_tensor(*case.get_sizes("n", "in")),
            create_tensor(*case.get_sizes("out", "in")),
        )
        return partial(functional.linear, x, weights, bias)
    if case.kind in RECURRENT:
        projection = (
            {"proj_size": int(case.options["projection"])} if "projection" in case.options else {}
        )
        layer = (torch.nn.LSTM if case.kind == "lstm" else torch.nn.GRU)(
            *case.get_sizes("in", "hidden"),
            num_layers=int(case.options.get("layers", 1)),
            bidirectional="bidirectional" in case.options,
            **projection,
        ).eval()
        return partial(layer, create_tensor(*case.get_sizes("t", "n", "in")))
    if case.kind == "softmax":
        return partial(torch.softmax, create_tensor(*case.get_sizes("n", "classes")), 1)
    return create_convolution(case) if case.kind == "conv" else create_symmetric_layer(case)


def create_parameters(case: Case) -> tuple[Tensor, Tensor | None]:
    bias = create_tensor(case["k"]) if "bias" in case.options else None
    return convert_layout(case, case.generate_filters()), bias


def create_convolution(case: Case) -> Call:
    x, (weights, bias) = convert_layout(case, case.generate_images()), create_parameters(case)
    convolve = torch.conv3d if len(case.axes) == 3 else torch.conv2d
    mode, rest = case.options.get("pad_mode", "constant"), (case.dilations, case["groups"])
    if mode == "constant" and case.pads_before == case.pads_after:
        return partial(convolve, x, weights, bias, case.strides, case.pads_before, *rest)
    amounts = [
        case[key] for axis in reversed(case.axes) for key in (axis.pad_before, axis.pad_after)
    ]
    pad = partial(functional.pad, x, amounts, mode)
    return lambda: convolve(pad(), weights, bias, case.strides, 0, *rest)


def create_symmetric_layer(case: Case) -> Call | None:
    """The windowed layers that PyTorch pads equally on both sides."""
    kernel, strides, pad, dilations = (
        case.kernel,
        case.strides,
        case.pads_before,
        case.dilations,
    )
    if pad != case.pads_after:
        return None
    x = convert_layout(case, case.generate_images())
    if case.kind == "deconv":
        window = (
            strides,
            pad,
            case.get_sizes("output_pad_h", "output_pad_w"),
            case["groups"],
            dilations,
        )
        return partial(torch.conv_transpose2d, x, *create_parameters(case), *window)
    if case.kind == "maxpool":
        return partial(torch.max_pool2d, x, kernel, strides, pad, dilations)
    if case.kind == "avgpool":
        return partial(functional.avg_pool2d, x, kernel, strides, pad)
    if case.kind == "globalpool":
        return partial(functional.adaptive_avg_pool2d, x, 1)
    unfold = partial(functional.unfold, x.contiguous(), kernel, dilations, pad, strides)
    if case.kind == "im2col":
        return unfold
    return partial(
        functional.fold, unfold(), case.get_sizes("h", "w"), kernel, dilations, pad, strides
    )

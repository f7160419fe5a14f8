"""Operator cases as ONNX nodes."""

from onnx import TensorProto

from case import Case, random
from onnx_graph import PAD_MODES, Graph

# The first operator set with Attention, RMSNormalization and per-channel GroupNormalization.
OPERATOR_OPSET = 23

MATH_FUNCTIONS = {"exp", "log", "sqrt", "sin", "erf"}


def add_operator(graph: Graph, case: Case) -> str:
    graph.opset = OPERATOR_OPSET
    x, *other_inputs = (graph.add_input(values) for values in case.generate_operator_inputs())
    match case.kind:
        case "unary" if case.name not in MATH_FUNCTIONS:
            return graph.add_activation(x, case.name)
        case "unary" | "binary":
            return graph.add_node(case.name.capitalize(), x, *other_inputs)
        case "softmax_axis":
            op = "Softmax" if case.name == "softmax" else "LogSoftmax"
            return graph.add_node(op, x, axis=case["axis"])
        case "attention":
            is_causal = int("causal" in case.options)
            return graph.add_node("Attention", x, *other_inputs, is_causal=is_causal)
    adders = {"norm": add_norm, "reduce": add_reduce, "layout": add_layout, "resize": add_resize}
    return adders[case.kind](graph, case, x)


def add_norm(graph: Graph, case: Case, x: str) -> str:
    channels = case.lists["shape"][1 if case.name in {"group", "instance"} else -1]
    scale = graph.add_constant(random(channels, scale=1))
    if case.name == "rms":
        return graph.add_node("RMSNormalization", x, scale)
    attributes = {"num_groups": case["groups"]} if case.name == "group" else {}
    bias = graph.add_constant(random(channels, scale=1))
    return graph.add_node(f"{case.name.capitalize()}Normalization", x, scale, bias, **attributes)


def add_reduce(graph: Graph, case: Case, x: str) -> str:
    if case.name == "argmax":
        (axis,) = case.lists["axes"]
        graph.output_type = TensorProto.INT64
        return graph.add_node("ArgMax", x, axis=axis)
    axes = graph.add_constant(case.lists["axes"])
    return graph.add_node(f"Reduce{case.name.capitalize()}", x, axes)


def add_layout(graph: Graph, case: Case, x: str) -> str:
    if case.name == "transpose":
        return graph.add_node("Transpose", x, perm=case.lists["perm"])
    if case.name == "pad":
        amounts = graph.add_constant([0, 0, case["pad"], case["pad"]] * 2)
        mode = PAD_MODES.get(case.options.get("pad_mode", ""), "constant")
        return graph.add_node("Pad", x, amounts, mode=mode)
    if case.name == "depth_to_space":
        return graph.add_node("DepthToSpace", x, blocksize=case["block"], mode="CRD")
    return graph.add_node("SpaceToDepth", x, blocksize=case["block"])


def add_resize(graph: Graph, case: Case, x: str) -> str:
    sizes = graph.add_constant(case.lists["shape"][:2] + case.get_sizes("oh", "ow"))
    attributes = {"mode": case.name}
    if case.name == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add_node("Resize", x, "", "", sizes, **attributes)

"""Cases as ONNX models, for ONNX Runtime and OpenVINO."""

from dataclasses import replace

import networks
from case import CONVOLUTIONS, EPILOGUE, OPERATORS, POOLS, RECURRENT, Case, Floats, random
from onnx_graph import PAD_MODES, Graph
from onnx_operators import add_operator


def supports_case(case: Case) -> bool:
    kinds = {"fc", "net", "softmax"} | CONVOLUTIONS | POOLS | RECURRENT | OPERATORS
    return case.is_supported(
        kinds, {"bidirectional", "causal", "layout", "linear_before_reset", "pad_mode"} | EPILOGUE
    )


def build_model(case: Case, *, channels_last: bool) -> tuple[bytes, dict[str, Floats]]:
    """The serialised model, and its inputs by name."""
    graph = Graph(channels_last=channels_last)
    kinds = {"fc": add_linear, "net": add_network, "softmax": add_softmax}
    kinds |= dict.fromkeys(RECURRENT, add_recurrent) | dict.fromkeys(OPERATORS, add_operator)
    layer = add_convolution if case.kind in CONVOLUTIONS else kinds.get(case.kind, add_pooling)
    return graph.finish(layer(graph, case)), graph.inputs


def add_epilogue(graph: Graph, case: Case, y: str, shape: list[int]) -> str:
    residual = case.options.get("residual")
    if residual == "before":
        y = graph.add_node("Add", y, graph.add_input(random(*shape)))
    y = graph.add_activation(y, case.options.get("activation"))
    return graph.add_node("Add", y, graph.add_input(random(*shape))) if residual == "after" else y


def add_linear(graph: Graph, case: Case) -> str:
    n, inputs, outputs = case.get_sizes("n", "in", "out")
    y = graph.add_node(
        "MatMul", graph.add_input(random(n, inputs)), graph.add_constant(random(inputs, outputs))
    )
    if "bias" in case.options:
        y = graph.add_node("Add", y, graph.add_constant(random(outputs)))
    return add_epilogue(graph, case, y, [n, outputs])


def get_window_attributes(case: Case) -> dict[str, object]:
    attributes: dict[str, object] = {"strides": case.strides, "dilations": case.dilations}
    if case.kind == "deconv":
        attributes["output_padding"] = case.get_axis_sizes("output_pad_")
    return attributes | {"group": case["groups"], "pads": case.pads_before + case.pads_after}


def add_convolution(graph: Graph, case: Case) -> str:
    x, pads = graph.add_input(case.generate_images()), case.pads_before + case.pads_after
    if mode := case.options.get("pad_mode"):
        amounts = graph.add_constant([0, 0, *case.pads_before, 0, 0, *case.pads_after])
        x, pads = graph.add_node("Pad", x, amounts, mode=PAD_MODES[mode]), [0] * len(pads)
    operands = [x, graph.add_constant(case.generate_filters())]
    if "bias" in case.options:
        operands.append(graph.add_constant(random(case["k"])))
    op = "ConvTranspose" if case.kind == "deconv" else "Conv"
    y = graph.add_node(op, *operands, **get_window_attributes(case) | {"pads": pads})
    return add_epilogue(graph, case, y, case.get_sizes("n", "k") + case.get_axis_sizes("o"))


def add_pooling(graph: Graph, case: Case) -> str:
    x = graph.add_input(case.generate_images())
    window = {
        "kernel_shape": case.kernel,
        "strides": case.strides,
        "pads": case.pads_before + case.pads_after,
    }
    if case.kind == "maxpool":
        return graph.add_node("MaxPool", x, dilations=case.dilations, **window)
    if case.kind == "avgpool":
        return graph.add_node("AveragePool", x, count_include_pad=1, **window)
    return graph.add_node("GlobalAveragePool", x)


def add_softmax(graph: Graph, case: Case) -> str:
    return graph.add_node("Softmax", graph.add_input(random(*case.get_sizes("n", "classes"))))


def add_recurrent(graph: Graph, case: Case) -> str:
    hidden, is_bidirectional = case["hidden"], "bidirectional" in case.options
    gate_rows = (4 if case.kind == "lstm" else 3) * hidden
    shapes = (gate_rows, case["in"]), (gate_rows, hidden), (2 * gate_rows,)
    x = graph.add_input(random(*case.get_sizes("t", "n", "in")))
    weights = (graph.add_constant(random(1 + is_bidirectional, *shape)) for shape in shapes)
    direction = "bidirectional" if is_bidirectional else "forward"
    attributes = {"hidden_size": hidden, "direction": direction}
    if case.kind == "gru":
        attributes["linear_before_reset"] = int("linear_before_reset" not in case.options)
    return graph.add_node(case.kind.upper(), x, *weights, **attributes)


def build_recurrent_step(case: Case) -> tuple[bytes, dict[str, Floats]]:
    """As `build_model`, for one step. The state is in the inputs, and in the outputs."""
    graph = Graph(channels_last=False)
    add_recurrent(graph, replace(case, sizes=case.sizes | {"t": 1}))
    outputs = ["y", "c"] if case.kind == "lstm" else ["y"]
    state = [graph.add_input(random(1, *case.get_sizes("n", "hidden"))) for _ in outputs]
    graph.nodes[-1].input.extend(["", *state])
    graph.nodes[-1].output[:] = ["", *outputs]
    return graph.serialise(*outputs), graph.inputs


def add_network(graph: Graph, case: Case) -> str:
    values = {
        networks.INPUT_INDEX: graph.add_input(
            random(case["n"], 3, networks.IMAGE_SIZE, networks.IMAGE_SIZE)
        )
    }
    for index, layer in enumerate(networks.NETWORKS[case.name]()):
        inputs = [values[source] for source in layer.inputs]
        window = {
            "kernel_shape": [layer.size] * 2,
            "strides": [layer.stride] * 2,
            "pads": [layer.pad] * 4,
        }
        if layer.kind == "conv":
            parameters = map(graph.add_constant, layer.generate_parameters())
            y = graph.add_node("Conv", *inputs, *parameters, group=layer.groups, **window)
        elif layer.kind == "fc":
            parameters = map(graph.add_constant, layer.generate_parameters())
            y = graph.add_node("Gemm", graph.add_node("Flatten", *inputs), *parameters, transB=1)
        elif layer.kind == "maxpool":
            y = graph.add_node("MaxPool", *inputs, **window)
        else:
            y = graph.add_node("Add" if layer.kind == "add" else "GlobalAveragePool", *inputs)
        values[index] = y = graph.add_activation(y, layer.activation)
    return y

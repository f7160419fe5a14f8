"""A builder of ONNX models."""

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

DEFAULT_OPSET = 20
PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
ACTIVATIONS = {
    "relu": "Relu",
    "leaky_relu": "LeakyRelu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "gelu": "Gelu",
    "hard_swish": "HardSwish",
    "elu": "Elu",
    "softplus": "Softplus",
    "mish": "Mish",
}


class Graph:
    """A model under construction. Values are identified by the names that its methods return."""

    def __init__(self, *, channels_last: bool) -> None:
        self.channels_last = channels_last
        self.opset = DEFAULT_OPSET
        self.rank = 0  # of the channels-last inputs
        self.output_type = TensorProto.FLOAT
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: dict[str, np.ndarray] = {}

    def add_node(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def add_constant(self, values: object) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add_input(self, values: np.ndarray) -> str:
        name = f"x{len(self.inputs)}"
        if self.channels_last:
            self.inputs[name] = np.moveaxis(values, 1, -1).copy()
            self.rank = values.ndim
            return self.add_node(
                "Transpose", name, perm=[0, self.rank - 1, *range(1, self.rank - 1)]
            )
        self.inputs[name] = values
        return name

    def add_activation(self, x: str, activation: str | None) -> str:
        if activation == "relu6":
            return self.add_node(
                "Clip", x, self.add_constant(np.float32(0)), self.add_constant(np.float32(6))
            )
        if activation == "gelu_tanh":
            return self.add_node("Gelu", x, approximate="tanh")
        if activation == "hard_sigmoid":
            return self.add_node("HardSigmoid", x, alpha=1 / 6)
        if activation == "silu":
            return self.add_node("Mul", x, self.add_node("Sigmoid", x))
        return self.add_node(ACTIVATIONS[activation], x) if activation else x

    def finish(self, y: str) -> bytes:
        """The model whose output, named "y", is the last node's."""
        if self.channels_last:
            self.add_node("Transpose", y, perm=[0, *range(2, self.rank), 1])
        self.nodes[-1].output[0] = "y"
        return self.serialise("y")

    def serialise(self, *names: str) -> bytes:
        """The model with these outputs."""
        describe = helper.make_tensor_value_info
        inputs = [
            describe(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = [describe(name, self.output_type, None) for name in names]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets)
        return bytes(model.SerializeToString())

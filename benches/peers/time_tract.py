"""tract, whose Python API has no thread setting and uses one."""

from pathlib import Path

import numpy as np
import tract

from timing import ModelCall


def load_model(path: Path, inputs: list[np.ndarray], _threads: int) -> ModelCall:
    """The model is specialized to the inputs' shapes."""
    model = tract.onnx().load(path).into_model()
    symbol_values = {
        dimension: size
        for fact, array in zip(model.input_facts(), inputs, strict=True)
        for dimension, size in zip(str(fact).split(","), array.shape, strict=False)
        if not dimension.isdigit()
    }
    model.transform(tract.SetSymbols(symbol_values))
    runnable = model.into_runnable()
    tensors = [tract.Tensor.from_numpy(array) for array in inputs]
    return lambda: [output.to_numpy() for output in runnable.run(tensors)]

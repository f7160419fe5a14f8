"""ncnn, one image at a time. It picks its Winograd tile from the -23330 shape hints."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import ncnn
import numpy as np

import networks
from case import CONVOLUTIONS, POOLS, Case, random
from timing import Timer, create_timer, detect_vector_lanes

# The tags before a layer's weights.
F32_TAG = bytes(4)
INT8_TAG = (0x000D4B38).to_bytes(4, "little")
ACTIVATIONS = {
    None: "",
    "relu": "9=1",
    "leaky_relu": "9=2 -23310=1,0.01",
    "relu6": "9=3 -23310=2,0.0,6.0",
    "sigmoid": "9=4",
    "hard_swish": "9=6 -23310=2,0.16666667,0.5",
}


def create_timers(case: Case, threads: int) -> Iterator[Timer]:
    if case.is_supported({"net"}, set()):
        shape = [3, networks.IMAGE_SIZE, networks.IMAGE_SIZE]
        lines, blobs = describe_network(networks.NETWORKS[case.name]())
    elif case.is_supported(CONVOLUTIONS | POOLS, {"activation", "bias", "dtype", "layout"}):
        if case.is_int8 and case.kind != "conv":
            return
        if case.options.get("activation") not in ACTIVATIONS:
            return
        if len(case.axes) == 3 or (case.kind in POOLS and case.dilations != [1, 1]):
            return
        shape = case.get_sizes("c", "h", "w")
        lines, blobs = describe_pooling(case) if case.kind in POOLS else describe_convolution(case)
        lines[0] += f" {format_shape_hint(*case.get_sizes('k', 'oh', 'ow'))}"
    else:
        return
    net = load_net([f"Input x 0 1 x {format_shape_hint(*shape)}", *lines], blobs, threads)
    outputs, scratch = ncnn.UnlockedPoolAllocator(), ncnn.PoolAllocator()
    image, x = random(*shape), ncnn.Mat()
    image = (image * 2500).astype(np.int8) if case.is_int8 else image
    all_widths = (8, 1) if case.is_int8 else (16, 8, 4, 1)
    widths = (n for n in all_widths if n <= detect_vector_lanes() and shape[0] % n == 0)
    ncnn.convert_packing(ncnn.Mat(image), x, 1 if case.is_nchw else next(widths))

    def call(_borrowed: object = image) -> None:
        for _ in range(case["n"]):
            # With our own allocator and Mat, and type 1, the output is neither copied nor unpacked.
            extractor = net.create_extractor()
            extractor.set_blob_allocator(outputs)
            extractor.set_workspace_allocator(scratch)
            extractor.input("x", x)
            if extractor.extract("y", ncnn.Mat(), 0 if case.is_nchw else 1):
                raise RuntimeError("ncnn could not run the model")

    yield create_timer(call)


def load_net(lines: list[str], blobs: list[bytes], threads: int) -> ncnn.Net:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_bf16_storage = threads, False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    values = sum(int(line.split()[3]) for line in lines)
    with tempfile.TemporaryDirectory() as directory:
        param, weights = Path(directory, "param"), Path(directory, "weights")
        param.write_text("\n".join(["7767517", f"{len(lines)} {values}", *lines, ""]))
        weights.write_bytes(b"".join(blobs))
        if net.load_param(str(param)) or net.load_model(str(weights)):
            raise RuntimeError("ncnn could not load the model")
    return net


def format_shape_hint(channels: int, height: int, width: int, copies: int = 1) -> str:
    return f"-23330={4 * copies}" + f",3,{width},{height},{channels}" * copies


def format_parameters(case: Case, keys: dict[int, str]) -> str:
    """A layer's parameters, from their numbers in ncnn and their keys in the case."""
    return " ".join(f"{number}={case[key]}" for number, key in keys.items())


def describe_convolution(case: Case) -> tuple[list[str], list[bytes]]:
    keys = {0: "k", 1: "s", 11: "r", 2: "dilation_w", 12: "dilation_h", 3: "stride_w", 7: "groups"}
    keys |= {13: "stride_h", 4: "pad_left", 14: "pad_top", 15: "pad_right", 16: "pad_bottom"}
    op = "Convolution"
    if case.kind == "deconv":
        op, keys = "Deconvolution", keys | {18: "output_pad_w", 19: "output_pad_h"}
    weights = case.generate_filters()
    bias = [random(case["k"]).tobytes()] if "bias" in case.options or case.is_int8 else []
    line = (
        f"{op}{'DepthWise' * (case['groups'] > 1)} y 1 1 x y {format_parameters(case, keys)} "
        f"5={len(bias)} 6={weights.size} {ACTIVATIONS[case.options.get('activation')]}"
    )
    if case.is_int8:
        # 8=101 requantises the output. The scales are the weights', the input's and the output's.
        integers = case.generate_int8_weights().tobytes()
        scale_count = case["groups"] if case["groups"] > 1 else case["k"]
        scales = np.array([*[1000] * scale_count, 50, 10], np.float32).tobytes()
        return [f"{line} 8=101"], [INT8_TAG, integers, bytes(-len(integers) % 4), *bias, scales]
    return [line], [F32_TAG, weights.tobytes(), *bias]


def describe_pooling(case: Case) -> tuple[list[str], list[bytes]]:
    keys = {1: "s", 11: "r", 2: "stride_w", 12: "stride_h"}
    keys |= {3: "pad_left", 13: "pad_top", 14: "pad_right", 15: "pad_bottom"}
    kind = {"maxpool": "0=0", "avgpool": "0=1 6=1", "globalpool": "0=1 4=1"}[case.kind]
    return [f"Pooling y 1 1 x y {kind} 5=1 {format_parameters(case, keys)}"], []


def describe_network(net: networks.Network) -> tuple[list[str], list[bytes]]:
    lines: list[str] = []
    blobs: list[bytes] = []
    unconsumed_blobs, image_sizes = (
        {networks.INPUT_INDEX: ["x"]},
        {networks.INPUT_INDEX: networks.IMAGE_SIZE},
    )
    for i, layer in enumerate(net):
        out = "y" if i == len(net) - 1 else f"t{i}"
        connections = f"l{i} {len(layer.inputs)} 1 " + " ".join(
            unconsumed_blobs[j].pop() for j in layer.inputs
        )
        image_sizes[i] = image_sizes[layer.inputs[0]] // layer.stride
        shape = layer.k, image_sizes[i], image_sizes[i]
        if layer.kind == "add" and layer.activation:
            lines += [f"BinaryOp {connections} sum{i} 0=0", f"ReLU r{i} 1 1 sum{i} {out}"]
        else:
            op, parameters, weights = describe_network_layer(layer)
            lines.append(f"{op} {connections} {out} {parameters}")
            blobs += weights
        if layer.kind not in ("mean", "fc"):
            lines[-1] += f" {format_shape_hint(*shape)}"
        consumer_count = sum(other.inputs.count(i) for other in net)
        unconsumed_blobs[i] = (
            [f"{out}_{j}" for j in range(consumer_count)] if consumer_count > 1 else [out]
        )
        if consumer_count > 1:
            copies = " ".join(unconsumed_blobs[i])
            shape_hint = format_shape_hint(*shape, consumer_count)
            lines.append(f"Split s{i} 1 {consumer_count} {out} {copies} {shape_hint}")
    return lines, blobs


def describe_network_layer(layer: networks.Layer) -> tuple[str, str, list[bytes]]:
    """Returns the layer's ncnn type, its parameters and its weights."""
    if layer.kind == "add":
        return "BinaryOp", "0=0", []
    if layer.kind == "mean":
        return "Pooling", "0=1 4=1", []
    if layer.kind == "maxpool":
        return "Pooling", f"0=0 1={layer.size} 2={layer.stride} 3={layer.pad} 5=1", []
    weights, bias = layer.generate_parameters()
    blobs = [F32_TAG, weights.tobytes(), bias.tobytes()]
    common = f"0={layer.k} {ACTIVATIONS[layer.activation]}"
    if layer.kind == "fc":
        return "InnerProduct", f"{common} 1=1 2={weights.size}", blobs
    window = f"1={layer.size} 3={layer.stride} 4={layer.pad} 7={layer.groups}"
    op = "ConvolutionDepthWise" if layer.groups > 1 else "Convolution"
    return op, f"{common} {window} 5=1 6={weights.size}", blobs

"""The rows of the benchmark that time the Python API against onnxruntime's operators.

onnxruntime runs as people run it, with its arena, so it writes to the memory of an earlier result.
qtool does the same when given `out=`; it is also timed allocating each result.
"""

import time
from functools import partial
from importlib.util import find_spec

import numpy as np

import qtool

SCALE, ZERO_POINT = np.float32(0.05), np.uint8(128)
OTHER, SUM = (np.float32(0.0437), np.uint8(121)), (np.float32(0.0619), np.uint8(133))


def timed(call):
    def measure():
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        del result
        return seconds, 0

    call()
    return measure


def operator(name, inputs, output_type, threads):
    """A call of a one-node model. Arrays are its inputs, and numbers its constants."""
    import onnxruntime
    from onnx import helper, numpy_helper

    def described(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), [None])

    named = {f"in{position}": np.asarray(value) for position, value in enumerate(inputs)}
    feed = {key: value for key, value in named.items() if value.ndim}
    domain = "com.microsoft" if name == "QLinearAdd" else ""
    graph = helper.make_graph(
        [helper.make_node(name, list(named), ["out"], domain=domain)],
        name,
        [described(key, value.dtype) for key, value in feed.items()],
        [described("out", np.dtype(output_type))],
        [numpy_helper.from_array(value, key) for key, value in named.items() if key not in feed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads would otherwise spin through qtool's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, feed)


def contenders(name, data):
    if not (find_spec("onnxruntime") and find_spec("onnx")):
        return None
    x = np.random.default_rng(0).standard_normal(min(32 << 20, data.size), np.float32)
    given = {"type": "uint8", "scale": SCALE, "zero_point": ZERO_POINT, "threads": data.threads}
    other, total = (given | {"scale": scale, "zero_point": zero} for scale, zero in (OTHER, SUM))
    a, b = qtool.quantize(x, **given), qtool.quantize(x[::-1], **other)
    p = [SCALE, ZERO_POINT]
    ours, inputs, output_type = {
        "DequantizeLinear": (
            partial(qtool.dequantize, a, threads=data.threads),
            [a.codes, *p],
            "f4",
        ),
        "QuantizeLinear": (partial(qtool.quantize, x, **given), [x, *p], "u1"),
        "QLinearAdd": (
            partial(qtool.elementwise, "add", a, b, **total),
            [a.codes, *p, b.codes, *OTHER, *SUM],
            "u1",
        ),
    }[name]
    return {
        "qtool": timed(partial(ours, out=np.empty(x.shape, output_type))),
        name: timed(operator(name, inputs, output_type, data.threads)),
        "qtool without `out=`": timed(ours),
    }


ROWS = {
    "`qtool.dequantize`, 32M values": (1, partial(contenders, "DequantizeLinear")),
    "`qtool.quantize`, 32M values": (1, partial(contenders, "QuantizeLinear")),
    "`qtool.elementwise` add, 32M values": (1, partial(contenders, "QLinearAdd")),
}

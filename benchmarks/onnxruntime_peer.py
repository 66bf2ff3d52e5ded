"""onnxruntime's `LinearAttention` operator, the fastest peer on the CPU."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Call


def gated_delta_rule(arguments: dict[str, Any], state: Tensor | None) -> dict[str, Call]:
    """The peer by its name, if it is installed. It has no q/k norm, so that is done beforehand."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
        from onnx import TensorProto, helper
    except ImportError:
        return {}
    q, k, v = (arguments[name] for name in "qkv")
    shape = len(v), v.shape[2], k.shape[3], v.shape[3]
    inputs = dict(
        query=F.normalize(q, dim=-1).flatten(2),
        key=F.normalize(k, dim=-1).flatten(2),
        value=v.flatten(2),
        past=torch.zeros(shape) if state is None else state,
        decay=arguments["log_decay"],
        beta=arguments["beta"],
    )
    outputs = dict(output=torch.empty_like(inputs["value"]), present=torch.empty(shape))

    def declared(tensors: dict[str, Tensor]) -> list[Any]:
        declare = helper.make_tensor_value_info
        return [declare(name, TensorProto.FLOAT, x.shape) for name, x in tensors.items()]

    node = helper.make_node(
        "LinearAttention",
        list(inputs),
        list(outputs),
        domain="com.microsoft",
        update_rule="gated_delta",
        q_num_heads=q.shape[2],
        kv_num_heads=v.shape[2],
    )
    graph = helper.make_graph([node], "attention", declared(inputs), declared(outputs))
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_cpu_input(name, tensor.numpy())
    for name, tensor in outputs.items():
        binding.bind_output(name, "cpu", 0, "float32", tensor.shape, tensor.data_ptr())

    def call() -> Tensor:
        session.run_with_iobinding(binding)
        return outputs["output"].view_as(v)

    return {"onnxruntime": call}

"""Times the core of vLLM's Qwen3.5 layer on a GPU, with its Triton kernels and with chunkwise's.

    scripts/test-engines time [PREFIX]...

The core is what the plugin replaces: the convolution, the recurrence and the gated norm, with
vLLM's default of prefix caching. In the cases named `no_norm` the norm stays outside it.

Each figure is the time of a CUDA graph of twelve layers, which is one cache group, divided by
twelve. It includes the tables that the plugin makes once for a group, and with drafts in a journal
also the runner's work after sampling.
"""

import statistics
import sys

import torch
from vllm_layers import engine_config, start
from vllm_server import Request, Row, Server

# isort: split
from vllm.forward_context import set_forward_context

LAYERS, HEADS, DIM = 12, 32, 128
# The requests, the tokens of each, whether `--use-replayssm` is on, and whether the norm counts.
CASES = {}
for suffix, norm in ("", True), (".no_norm", False):
    CASES |= {f"prompt{suffix}.1x2048": (1, 2048, False, norm)}
    CASES |= {f"decode{suffix}.{n}": (n, 1, False, norm) for n in (1, 64, 256)}
    CASES |= {f"drafts{suffix}.{n}x4": (n, 4, False, norm) for n in (1, 16, 64)}
CASES |= {f"drafts.replayssm.no_norm.{n}x4": (n, 4, True, False) for n in (1, 16, 64)}


def graphs_of(requests, tokens, replay, norm):
    """The graph of each side, and the relative difference of their outputs."""
    drafts = tokens - 1 if 1 < tokens <= 8 else 0
    engine = engine_config(drafts=drafts, replay=replay, block=4096, max_requests=requests)
    slots = 1 + requests * (1 if replay else 1 + drafts)
    server = Server("qwen3.5", engine, heads=HEADS, dim=DIM, slots=slots, layers=(LAYERS, LAYERS))
    for layer in server.layers():
        for ring in layer.kv_cache[2:]:
            ring.zero_()
    rows = [
        Row(
            Request(0 if tokens > 8 else 100),
            tokens,
            tokens > 8,
            1 + (n + 2) % 4 if drafts else None,
        )
        for n in range(requests)
    ]
    metadata, count = server.schedule(rows)
    outcome, sizes = server.outcome(rows), (2 * HEADS * DIM, HEADS * DIM)
    inputs = torch.randn(LAYERS, count, sum(sizes), dtype=torch.bfloat16, device="cuda")
    gates = torch.randn(LAYERS, count, 2 * HEADS, dtype=torch.bfloat16, device="cuda")
    graphs, outputs = [], []
    for side in server.stock, server.ours:
        # vLLM's convolution overwrites its input.
        own, out = inputs.clone(), inputs.new_empty(LAYERS, count, HEADS, DIM)

        def run(side=side, own=own, out=out):
            with set_forward_context({x.prefix: metadata for x in side.layers}, engine):
                for layer, x, ba, y in zip(side.layers, own, gates, out, strict=True):
                    if norm:
                        layer._forward_core_fused_norm_packed(x, ba, y)
                    else:
                        layer._forward_core(x.split(sizes, 1)[0], *ba.chunk(2, 1), y)
            if side.runner:
                side.runner.postprocess(**outcome)

        run()
        outputs.append(out.float())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        graphs.append((graph, run, server))
    return graphs, ((outputs[1] - outputs[0]).norm() / outputs[0].norm()).item()


def microseconds(graph):
    """The median of five rounds. Sixteen steps take a journal through all its levels."""
    times = []
    for _ in range(5):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        for _ in range(16):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * begin.elapsed_time(end) / (16 * LAYERS))
    return statistics.median(times)


def report(name, graphs, difference):
    stock, ours = (microseconds(graph) for graph, *_ in graphs)
    print(f"| `{name}` | {stock:.1f} | {ours:.1f} | {stock / ours:.2f} | {difference:.0e} |")
    return difference < 2e-2


@torch.inference_mode()
def main():
    start()
    print(torch.cuda.get_device_name(), end="\n\n")
    print("| Case | vLLM µs | chunkwise µs | Speed-up | Difference |\n|---|--:|--:|--:|--:|")
    names = [name for name in CASES if name.startswith(tuple(sys.argv[1:]) or "")]
    agreed = [report(name, *graphs_of(*CASES[name])) for name in names]
    sys.exit(0 if names and all(agreed) else 1)


if __name__ == "__main__":
    main()

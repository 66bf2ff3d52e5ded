"""The µs of peers that the benchmark does not run, by case.

All are for an H100, with the case's shape and the peer's own inputs. A name says whether the peer's
authors published the figure, or whether it was measured apart from this benchmark.
"""

QUOTED: dict[str, dict[str, float]] = {
    "prefill.gdn.8x4096": {"FlashInfer, measured apart": 560},
    "prefill.gdn.8x4096.no_norm": {"FlashInfer, measured apart": 374},
    "prefill.gdn.1x2048.8_heads": {"FlashInfer, published": 61},
    "prefill.gdn.1x8192.8_heads": {"FlashInfer, published": 114},
    "prefill.gdn.1x32768.8_heads": {"FlashInfer, published": 239},
    "prefill.kda.8x4096.bounded": {"cuDNN, measured apart": 1097, "FlashKDA, measured apart": 1751},
    "prefill.kda.1x2048.12_heads": {"cuDNN, published": 21.6},
    "prefill.kda.1x8192": {"cuDNN, measured apart": 637},
    "sample.1.top_k": {"FlashInfer, published": 17.4},
    "sample.128.top_k": {"FlashInfer, published": 55.9},
}

"""The cases for each kind of device, by name."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks import streaming
from benchmarks.attention import Attention
from benchmarks.layer import qwen_layer
from benchmarks.mamba import DeltaProduct, Mamba2
from benchmarks.step import decode_step
from benchmarks.workload import Case

GDN = Attention("gdn", 8, 4096)
KDA = Attention("kda", 8, 4096, key_heads=32)
BOUNDED_KDA = replace(KDA, lower_bound=-5.0)
LONG = Attention("gdn", 1, 32768)
SHORT = Attention("gdn", 1, 2048, value_heads=16)
SHARD = replace(LONG, key_heads=2, value_heads=8, has_peers=False)
KDA_SHARD = Attention("kda", 1, 2048, 12, 12, lower_bound=-5.0, has_peers=False)
OLMO = Attention("gdn", 8, 4096, 30, 30, 96, 192)
MAMBA = Mamba2("simple_gla", 8, 4096, 8, 64, 128, 64)
SHORT_MAMBA = replace(MAMBA, batch=1, tokens=2048)
PRODUCT = DeltaProduct("gdn", 8, 4096, 24, 24, 128, 64)
STEP = Attention("gdn", 16, 1)
JOURNALED = replace(STEP, journal=True)
RAGGED = (5000, 17, 2300, 9000, 640, 1, 3900, 256, 7100, 90, 1464, 3000)
# The lengths in a server's batch: plain decoding, drafts, and a prompt alone or beside decoding.
PACKED = {
    "16x1": (1,) * 16,
    "16x4": (4,) * 16,
    "1x2048": (2048,),
    "1x2048+64x1": (2048, *[1] * 64),
    "1x1700+255x1": (1700, *[1] * 255),
}
SERVED = {name: Attention("gdn", 1, sum(sizes), lengths=sizes) for name, sizes in PACKED.items()}
invariant = partial(replace, batch_invariant=True, has_peers=False)

GPU: dict[str, Case] = {
    "prefill.gdn.8x4096": GDN.prefill,
    "prefill.gdn.8x4096.no_norm": replace(GDN, has_unit_keys=True).prefill,
    "prefill.gdn.ragged": replace(LONG, lengths=RAGGED).prefill,
    "prefill.gdn.1x32768": LONG.prefill,
    "prefill.gdn.1x2048": SHORT.prefill,
    **{
        f"prefill.gdn.1x{tokens}.8_heads": replace(SHARD, tokens=tokens).prefill
        for tokens in (2048, 8192, 32768)
    },
    "prefill.gdn.8x4096.k96_v192": OLMO.prefill,
    "prefill.kda.8x4096": KDA.prefill,
    "prefill.kda.8x4096.bounded": BOUNDED_KDA.prefill,
    "prefill.kda.1x8192": replace(BOUNDED_KDA, batch=1, tokens=8192).prefill,
    "prefill.kda.1x2048.12_heads": KDA_SHARD.prefill,
    "prefill.gla.8x4096": replace(KDA, variant="gla").prefill,
    "prefill.simple_gla.8x4096": replace(KDA, variant="simple_gla").prefill,
    "training.gdn.8x4096": GDN.training,
    "training.gdn.8x4096.f16": replace(GDN, dtype=torch.float16).training,
    "training.gdn.1x4096.f32": replace(GDN, batch=1, dtype=torch.float32).training,
    "training.gdn.1x32768": LONG.training,
    "training.gdn.1x32768.skewed": replace(LONG, lengths=(32168, *[100] * 6)).training,
    "training.gdn.1x2048": SHORT.training,
    "training.gdn.8x4096.k96_v192": OLMO.training,
    "training.kda.8x4096": KDA.training,
    "decode.gdn.1": replace(STEP, batch=1).decode,
    "decode.gdn.8": replace(STEP, batch=8).decode,
    "decode.gdn.16": STEP.decode,
    "decode.gdn.256": replace(STEP, batch=256).decode,
    "decode.kda.16": replace(KDA, batch=16, tokens=1).decode,
    "decode.gdn.256.bf16_state": replace(STEP, batch=256, state_dtype=torch.bfloat16).decode,
    **{
        f"journal.gdn.{count}": replace(JOURNALED, batch=count).decode
        for count in (1, 8, 16, 32, 256)
    },
    "journal.gdn.64x4": replace(JOURNALED, batch=64, tokens=4).decode,
    "journal.kda.256": replace(KDA, batch=256, tokens=1, journal=True).decode,
    "mamba.prefill.8x4096": MAMBA.prefill,
    "mamba.prefill.1x2048": SHORT_MAMBA.prefill,
    "mamba.prefill.8x4096.1_group": replace(MAMBA, key_heads=1, value_heads=128).prefill,
    "mamba.training.8x4096": MAMBA.training,
    "mamba.decode.256": replace(MAMBA, batch=256, tokens=1).decode,
    "mamba.journal.256": replace(MAMBA, batch=256, tokens=1, journal=True).decode,
    "product.prefill.8x4096": PRODUCT.prefill,
    "product.training.8x4096": PRODUCT.training,
    "product.decode.256": replace(PRODUCT, batch=256, tokens=1).decode,
    **{f"packed.{name}": batch.decode for name, batch in SERVED.items()},
    **{
        f"step.{count}x{tokens}": partial(decode_step, replace(STEP, batch=count, tokens=tokens))
        for count in (1, 16, 64, 256)
        for tokens in (1, 4)
    },
    "step.16x1.128_heads": partial(decode_step, replace(STEP, value_heads=128)),
    "step.256x1.journal": partial(decode_step, replace(JOURNALED, batch=256)),
    "step.64x4.journal": partial(decode_step, replace(JOURNALED, batch=64, tokens=4)),
    "invariant.prefill.gdn.8x4096": invariant(GDN).prefill,
    "invariant.prefill.gdn.1x32768": invariant(LONG).prefill,
    "invariant.decode.gdn.16": invariant(STEP).decode,
    **{f"invariant.packed.{name}": invariant(batch).decode for name, batch in SERVED.items()},
    "conv.8x4096x8192": partial(streaming.conv, 8, 4096, 8192, 4),
    "conv.8x4096x8192.training": partial(streaming.conv_training, 8, 4096, 8192, 4),
    "conv.8x4096x2048.7_taps": partial(streaming.conv, 8, 4096, 2048, 7, time_last=True),
    "conv.8x4096x2048.gated": partial(streaming.gated_conv, 8, 4096, 2048),
    "conv.256x1x2048.7_taps": partial(streaming.conv_step, 256, 2048, 7),
    "norm.1048576x128": partial(streaming.norm, 1 << 20, 128),
    "min_p.1": partial(streaming.min_p, 1, min_p=0.05),
    "min_p.256": partial(streaming.min_p, 256, min_p=0.05),
    "min_p.128.top_k": partial(streaming.min_p, 128, top_k=50, top_p=0.9),
    "min_p.128.top_p": partial(streaming.min_p, 128, top_p=0.9),
    "sample.1": partial(streaming.sample, 1, min_p=0.05),
    "sample.256": partial(streaming.sample, 256, min_p=0.05),
    "sample.1.top_k": partial(streaming.sample, 1, top_k=50, top_p=0.9),
    "sample.1.top_p": partial(streaming.sample, 1, top_p=0.9),
    "sample.128.top_k": partial(streaming.sample, 128, top_k=50, top_p=0.9),
    "sample.128.top_k_1000": partial(streaming.sample, 128, top_k=1000, top_p=0.9),
    "sample.128.top_p": partial(streaming.sample, 128, top_p=0.9),
    "projection.16": partial(streaming.projection, 16),
    "projection.512": partial(streaming.projection, 512),
    "projection.16384": partial(streaming.projection, 16384),
    "layer.prefill.1x4096": partial(qwen_layer, "prefill", 1, 4096),
    "layer.decode.16": partial(qwen_layer, "decode", 16, 1),
    "layer.training.1x4096": partial(qwen_layer, "training", 1, 4096),
}

CPU: dict[str, Case] = {
    "prefill.gdn.1x2048": SHORT.prefill,
    "prefill.gdn.1x2048.strong_decay": replace(SHORT, decay_factor=1e4).prefill,
    "prefill.gdn.1x2048.bf16": replace(SHORT, dtype=torch.bfloat16).prefill,
    "prefill.kda.1x2048": Attention("kda", 1, 2048, value_heads=16).prefill,
    "mamba.prefill.1x512": replace(SHORT_MAMBA, tokens=512).prefill,
    "product.prefill.1x512": replace(PRODUCT, batch=1, tokens=512).prefill,
    "training.gdn.1x512": replace(SHORT, tokens=512).training,
    "decode.gdn.8": replace(STEP, batch=8).decode,
    "conv.1x2048x6144": partial(streaming.conv, 1, 2048, 6144, 4),
    "norm.32768x128": partial(streaming.norm, 32768, 128),
    "min_p.64": partial(streaming.min_p, 64, min_p=0.05),
    "min_p.64.top_p": partial(streaming.min_p, 64, top_p=0.9),
    "sample.64": partial(streaming.sample, 64, min_p=0.05),
    "sample.64.top_k": partial(streaming.sample, 64, top_k=50, top_p=0.9),
    "sample.64.top_p": partial(streaming.sample, 64, top_p=0.9),
    "projection.4": partial(streaming.projection, 4, heads=16, inner=2048),
    "projection.512": partial(streaming.projection, 512, heads=16, inner=2048),
    "layer.prefill.1x512": partial(qwen_layer, "prefill", 1, 512),
    "layer.decode.1": partial(qwen_layer, "decode", 1, 1),
}

"""The variables that each page's code takes for granted. A function has its page's name."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from small_models import random_ids, small_model

TOKENS, HEADS, SIZE = 20, 2, 128
CHANNELS = 3 * HEADS * SIZE


def attention():
    q, k, v = F.normalize(torch.randn(3, 1, TOKENS, HEADS, SIZE), dim=-1).bfloat16()
    rate, beta = torch.rand(2, 1, TOKENS, HEADS)
    offsets, state = torch.tensor([0, 7, TOKENS]), torch.randn(2, HEADS, SIZE, SIZE)
    return dict(q=q, k=k, v=v, g=-rate, beta=beta, offsets=offsets, state=state)


readme = attention


def moving():
    given = attention()
    packed = {f"packed_{name}": given[name][0] for name in ("q", "k", "v", "beta")}
    gate = dict(a_log=torch.randn(HEADS), channel_bias=torch.randn(HEADS, SIZE))
    raw = dict(raw_gate=torch.randn_like(given["k"]), beta_logits=given["beta"].logit(), **gate)
    others = dict(alpha=given["g"][0].exp(), out=torch.empty_like(given["v"]))
    return given | packed | raw | others | dict(v_first_state=given["state"])


def conv():
    x, token = torch.randn(1, TOKENS + 1, CHANNELS).split(TOKENS, 1)
    return dict(x=x, token=token, weight=torch.randn(CHANNELS, 4), bias=torch.randn(CHANNELS))


def norm():
    o, z = torch.randn(2, 1, TOKENS, HEADS, SIZE)
    return dict(o=o, z=z, weight=torch.randn(SIZE))


def decode_step():
    return dict(
        channels=CHANNELS,
        heads=HEADS,
        value_dim=SIZE,
        projection=torch.randn(2, 1, CHANNELS + HEADS * (SIZE + 2)),
        conv_weight=torch.randn(CHANNELS, 4),
        conv_states=torch.randn(3, CHANNELS, 3),
        states=torch.randn(3, HEADS, SIZE, SIZE),
        slots=torch.tensor([2, 0]),
        a_log=torch.randn(HEADS),
        dt_bias=torch.randn(HEADS),
        norm_weight=torch.randn(SIZE),
    )


def mamba():
    rows, inner = (1, TOKENS), HEADS * SIZE
    (q, x), (b, c) = torch.randn(2, *rows, HEADS, SIZE), torch.randn(2, *rows, 1, SIZE)
    (keys, values), (dt, rate) = torch.randn(2, *rows, 3, HEADS, SIZE), torch.rand(2, *rows, HEADS)
    channels = inner + 2 * SIZE
    return dict(
        zip(("a_log", "dt_bias", "D"), torch.randn(3, HEADS), strict=True),
        **dict(x=x, B=b, C=c, dt=dt, z=torch.randn(*rows, 1, inner)),
        **dict(q=q, keys=keys, values=values, g=-rate, betas=torch.rand(*rows, 3, HEADS)),
        norm_weight=torch.randn(1, inner),
        xbc=torch.randn(1, 1, channels),
        conv_weight=torch.randn(channels, 4),
        conv_states=torch.randn(1, channels, 3),
        states=torch.randn(1, HEADS, SIZE, SIZE),
    )


def projection():
    return dict(x=torch.randn(3, 16), weight=torch.randn(CHANNELS, 16), bias=torch.randn(CHANNELS))


def sampling():
    logits = torch.randn(3, 50)
    return dict(logits=logits, probs=logits.softmax(1), step=7)


def transformers():
    return dict(model=small_model("qwen3_5_text"), ids=random_ids(1, 5))


def cli():
    layer = small_model("qwen3_5_text").model.layers[0].linear_attn
    return dict(layer=layer, x=torch.randn(1, TOKENS, layer.hidden_size))


def distributed():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    split = dict(group=dist.group.WORLD, rank=0, bounds=[0, TOKENS], heads=HEADS)
    return attention() | conv() | split | dict(weight=torch.randn(CHANNELS, 4) / 32)


def leave_group():
    if dist.is_initialized():
        dist.destroy_process_group()

"""Patched models against stock ones: the real layer code, with small random weights."""

import inspect

import pytest
import torch
import transformers
from transformers.models.lfm2 import modeling_lfm2

import chunkwise
from reference import assert_near

SMALL = dict(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    initializer_range=0.15,
    pad_token_id=0,
    bos_token_id=0,
    eos_token_id=None,
)
LINEAR_FIRST = dict(layer_types=["linear_attention", "full_attention"])
DELTA = LINEAR_FIRST | dict(
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
)
MODELS = {
    "qwen3_5_text": DELTA,
    "olmo_hybrid": DELTA,
    "kimi_linear": LINEAR_FIRST
    | dict(linear_num_heads=2, linear_head_dim=16, mlp_layer_types=["dense", "dense"]),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "lfm3": dict(layer_types=["conv", "full_attention"]),
}
CONV_ONLY = {"lfm2", "lfm3"}
TOLERANCE = 5e-4
every_model = pytest.mark.parametrize("name", MODELS)


def small_model(name, **changes):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    config = transformers.AutoConfig.for_model(name, **SMALL, **MODELS[name], **changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.data.fill_(-4)  # A slow decay, so that a wrong state shows.
        elif key.endswith("norm.weight"):
            parameter.data.add_(0.3 * torch.randn_like(parameter))
    return model


def random_ids(*shape):
    return torch.randint(1, 64, shape)


def cached_logits(model, pieces, cache=None):
    logits = []
    for piece in pieces:
        result = model(piece, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        logits.append(result.logits)
    return torch.cat(logits, 1)


def packing(lengths, kind):
    """The keywords of one row of packed documents."""
    lengths = torch.tensor(lengths)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    ids = torch.arange(len(lengths)).repeat_interleave(lengths)
    keywords = {"position_ids": (torch.arange(len(ids)) - offsets[ids])[None]}
    if kind != "offsets":
        keywords["seq_idx"] = ids.int()[None]
    if kind != "ids":
        keywords["cu_seq_lens_q"] = offsets
    return keywords


@every_model
@pytest.mark.parametrize("gradients", [False, True])
def test_prefill_and_decode_match_the_stock_model(device, name, gradients):
    model, ids = small_model(name), random_ids(2, 90)
    with torch.no_grad():
        want = model(ids).logits
    mode = torch.enable_grad if gradients else torch.no_grad
    with chunkwise.patch_transformers(), chunkwise.trace() as calls, mode():
        got = cached_logits(model, ids.split([2, 1, 70, 1, 1, 15], 1))
    assert_near(got, want, TOLERANCE)
    others = set() if name in CONV_ONLY else {"linear_attention", "gated_rms_norm"}
    assert {call.op for call in calls} == {"causal_conv"} | others


@every_model
@pytest.mark.parametrize("kind", ["ids", "offsets", "both"])
@torch.no_grad()
def test_packed_documents_match_separate_ones(device, name, kind):
    drops_offsets = 'seq_idx=kwargs.get("seq_idx")' in inspect.getsource(modeling_lfm2)
    if (name, kind) == ("lfm2", "offsets") and drops_offsets:
        pytest.skip("this release's LFM2 does not hand the offsets on")
    model, ids, lengths = small_model(name), random_ids(1, 80), [9, 1, 70]
    want = torch.cat([model(document).logits for document in ids.split(lengths, 1)], 1)
    with chunkwise.patch_transformers():
        got = model(ids, use_cache=False, **packing(lengths, kind)).logits
    assert_near(got, want, TOLERANCE)


@pytest.mark.parametrize("kind", ["ids", "offsets"])
@torch.no_grad()
def test_the_first_packed_document_continues_the_cache_and_the_last_one_is_kept(device, kind):
    # Only the linear layer is compared: full attention sees the whole cache.
    model = small_model("qwen3_5_text")
    seen = []
    model.model.layers[0].register_forward_hook(lambda _, inputs, output: seen.append(output))
    ids = random_ids(1, 24)
    for document in ids.split([12, 12], 1):
        model(document)
    want, seen = torch.cat(seen, 1), []
    with chunkwise.patch_transformers():
        cache = model(ids[:, :7]).past_key_values
        model(ids[:, 7:23], past_key_values=cache, **packing([5, 11], kind))
        model(ids[:, 23:], past_key_values=cache)
    assert_near(torch.cat(seen, 1), want, TOLERANCE)


@torch.no_grad()
def test_each_batch_row_is_packed_by_its_own_ids(device):
    model, ids = small_model("qwen3_5_text"), random_ids(2, 20)
    rows = [packing([5, 15], "ids"), packing([8, 3, 9], "ids")]
    both = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
    with chunkwise.patch_transformers():
        want = [model(ids[n, None], use_cache=False, **rows[n]).logits for n in range(2)]
        assert_near(model(ids, use_cache=False, **both).logits, torch.cat(want), TOLERANCE)


@torch.no_grad()
def test_an_activation_that_is_not_fused_is_still_applied(device):
    model, ids = small_model("qwen3_5_text", hidden_act="gelu"), random_ids(1, 9)
    model.model.layers[0].linear_attn.norm.activation = "tanh"
    want = model(ids).logits
    with chunkwise.patch_transformers():
        assert_near(cached_logits(model, ids.split([8, 1], 1)), want, TOLERANCE)


@every_model
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_gives_the_stock_models_gradients(device, name, checkpointing):
    model, ids = small_model(name).train(), random_ids(2, 70)

    def gradients():
        loss = model(ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    want = gradients()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with chunkwise.patch_transformers():
        for ours, stock in zip(gradients(), want, strict=True):
            assert_near(ours, stock, 10 * TOLERANCE)


def test_a_convolutional_model_trains_through_its_cache(device):
    model, ids = small_model("lfm2"), random_ids(2, 12)

    def gradients():
        loss = cached_logits(model, ids.split([10, 1, 1], 1))[:, -1].square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    want = gradients()
    with chunkwise.patch_transformers():
        for ours, stock in zip(gradients(), want, strict=True):
            assert_near(ours, stock, TOLERANCE)


@every_model
def test_generate_gives_the_same_tokens_from_padded_prompts(device, name):
    model, ids = small_model(name), random_ids(2, 9)
    ids[0, :4] = 0
    options = dict(attention_mask=ids != 0, max_new_tokens=6, do_sample=False)
    want = model.generate(ids, **options)
    with chunkwise.patch_transformers():
        assert torch.equal(model.generate(ids, **options), want)


def test_a_dilation_is_honoured_and_unrelated_keywords_are_not(device):
    x, weight = torch.randn(1, 3, 12), torch.randn(3, 4)
    want = torch.conv1d(x.double(), weight.double()[:, None], padding=6, dilation=2, groups=3)
    with chunkwise.patch_transformers():
        got = modeling_lfm2.causal_conv1d_fn(x, weight, dilation=2, output_attentions=False)
    assert_near(got, want[..., :12])


def test_the_last_handle_to_be_undone_restores_the_stock_code():
    stock = modeling_lfm2.causal_conv1d_fn
    first, second = chunkwise.patch_transformers(), chunkwise.patch_transformers()
    assert f"{modeling_lfm2.__name__}.causal_conv1d_fn" in first.replaced
    first.undo()
    first.undo()
    assert modeling_lfm2.causal_conv1d_fn is not stock
    second.undo()
    assert modeling_lfm2.causal_conv1d_fn is stock


def test_norms_that_gate_before_normalising_are_left_alone():
    with chunkwise.patch_transformers() as patch:
        norms = {name.split(".")[2] for name in patch.replaced if name.endswith(".forward")}
    assert {"qwen3_5", "qwen3_next", "kimi_linear", "olmo_hybrid"} <= norms
    assert not norms & {"mamba2", "bamba", "zamba2", "falcon_h1"}

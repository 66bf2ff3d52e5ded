"""Trains a small byte-level Qwen3.5 model with stock transformers, for `generate.py` to run.

It has three Gated DeltaNet layers of head size 128 under one of full attention, and takes 7 MB.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import corpus

WINDOW = 256
PEAK_RATE = 3e-3


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def new_model() -> Any:
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=128,
        max_position_embeddings=WINDOW,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config)


def train(model: Any, ids: torch.Tensor, seconds: float) -> None:
    windows, on_gpu = ids.unfold(0, WINDOW, 1), ids.is_cuda
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    start, steps, progress, tenths_shown = None, 0, 0.0, -1
    while progress < 1:
        cosine = (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((steps + 1) / 20, cosine)
        batch = windows[torch.randint(len(windows), (64 if on_gpu else 4,), device=ids.device)]
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        # The clock starts after the first step, which loads libraries.
        start, steps = start or time.perf_counter(), steps + 1
        progress = (time.perf_counter() - start) / seconds
        if int(10 * progress) > tenths_shown:
            tenths_shown = int(10 * progress)
            print(f"step {steps:5}: {loss.item() / math.log(2):.2f} bits per byte", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder for the model")
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's documentation)")
    parser.add_argument("--seconds", type=float, default=20, help="how long to train (default: 20)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    folder = arguments.folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} exists, and is not an empty folder")
    if not 0 < arguments.seconds < math.inf:
        parser.error(f"--seconds must be a positive number, got {arguments.seconds}")
    try:
        text = corpus.read(arguments.text) if arguments.text else corpus.python_documentation()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    training, held_out = corpus.split(text)
    tokenizer = byte_tokenizer()
    ids = torch.tensor(tokenizer(training).input_ids, device=arguments.device)
    if len(ids) < WINDOW:
        parser.error(f"the text must give {WINDOW} bytes or more to train on, got {len(ids)}")

    torch.manual_seed(0)
    model = new_model().to(arguments.device)
    print(f"{model.num_parameters():,} parameters, {len(ids):,} bytes of text")
    train(model, ids, arguments.seconds)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "held_out.txt").write_text(held_out, encoding="utf-8")
    print(f"saved to {folder}, with the text that it has not seen in held_out.txt")


if __name__ == "__main__":
    main()

import dataclasses
import json
import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import __main__ as command
from benchmarks import cases, models, page, report, sweep
from benchmarks.attention import Attention
from benchmarks.mamba import DeltaProduct, Mamba2
from benchmarks.measure import OURS, Result, measure
from benchmarks.quoted import QUOTED
from benchmarks.step import decode_step
from benchmarks.timing import Limits, Timing
from small_models import MODELS, SMALL

LIMITS = Limits(1e10, 1e11)


def small(variant="gdn", tokens=40):
    return Attention(variant, 2, tokens, 1, 2, 16, 16)


@pytest.mark.parametrize("variant", ["gdn", "kda", "gla", "simple_gla"])
def test_every_phase_of_every_variant_passes_its_check(variant):
    for case in small(variant).prefill, small(variant).training, small(variant, 1).decode:
        assert OURS in measure("case", case, LIMITS).timings


def test_keys_that_the_caller_normalises_pass_the_check():
    case = dataclasses.replace(small(), has_unit_keys=True, has_peers=False)
    assert not case.draw()["normalize_qk"]
    assert list(measure("case", case.prefill, LIMITS).timings) == [OURS]


@pytest.mark.parametrize(("layer", "variant"), [(Mamba2, "simple_gla"), (DeltaProduct, "gdn")])
def test_mamba_2_and_delta_product_pass_their_checks(layer, variant):
    prompt, token = (layer(variant, 2, tokens, 1, 2, 16, 16) for tokens in (20, 1))
    for case in prompt.prefill, prompt.training, token.decode:
        assert measure("case", case, LIMITS).failures == {}


def test_a_packed_batch_and_both_forms_of_the_step_pass_their_checks():
    packed = Attention("gdn", 1, 9, 1, 2, 16, 16, lengths=(7, 1, 1))
    assert list(measure("case", packed.decode, LIMITS).timings) == [OURS]
    step = measure("case", lambda: decode_step(small(tokens=3)), LIMITS)
    assert list(step.timings) == [OURS, "three calls"]


def test_a_wrong_answer_gets_no_time_and_a_peer_s_error_stays_text():
    def refuse():
        raise RuntimeError("a | b `c`")

    def case():
        right = small().prefill()
        peers = {"right": right.ours, "refusing": refuse}
        return dataclasses.replace(right, ours=lambda: 1.1 * right.ours(), peers=peers)

    result = measure("case", case, LIMITS)
    assert list(result.timings) == ["right"]
    assert "a wrong answer" in result.failures[OURS]
    assert "refusing failed: `RuntimeError: a / b 'c'`" in report.row(result)


def test_the_command_writes_a_table_figures_and_charts(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CPU", {"prefill.small": small().prefill})
    monkeypatch.setattr(command, "find_limits", lambda: LIMITS)
    threads = str(torch.get_num_threads())
    monkeypatch.setattr(sys, "argv", ["", "--cpu", "--threads", threads, "--out", str(tmp_path)])
    assert command.main() == 0
    assert "| `prefill.small` |" in (tmp_path / "table.md").read_text()
    assert json.loads((tmp_path / "figures.json").read_text())[0]["errors"][OURS] < 1e-5
    assert "the floor" in (tmp_path / "prefill.svg").read_text()


def test_the_command_checks_and_times_whole_models(tmp_path, monkeypatch):
    small = {name: SMALL | MODELS[name] for name in ("qwen3_5_text", "nemotron_h")}
    shapes = {name: {"model_type": name, **config} for name, config in small.items()}
    for shape in shapes.values():
        del shape["pad_token_id"]
    jobs = {
        "generate": partial(models.generate, 2, 5, 3),
        "prefill": partial(models.prefill, 2, 9),
        "training": partial(models.training, 1, 9),
    }
    for name, value in [("SHAPES", shapes), ("JOBS", jobs), ("ROUNDS", 1)]:
        monkeypatch.setattr(models, name, value)
    monkeypatch.setattr(command, "find_limits", lambda: LIMITS)
    options = ["--cpu", "--threads", str(torch.get_num_threads()), "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["", "model", *options])
    assert command.main() == 0
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert [list(result["seconds"]) for result in figures] == [[models.STOCK, OURS]] * 6
    assert all(0 < result["errors"][OURS] < 0.05 for result in figures)
    assert "| `model.nemotron_h.training` |" in (tmp_path / "table.md").read_text()


def test_a_model_with_a_wrong_answer_gets_no_time():
    answers = iter([torch.ones(2), -torch.ones(2)])
    job = models.Job(1, lambda: None, lambda: next(answers))
    result = models.measure("case", job, {models.STOCK: nullcontext, OURS: nullcontext})
    assert list(result.seconds) == [models.STOCK]
    assert "a wrong answer" in models.row(result)


def timed(name, quoted=(), **times):
    timings = {contender: Timing(x, x, x) for contender, x in times.items()}
    return Result(name, 1.0, timings, dict.fromkeys(times, 1e-3), dict(quoted))


def test_the_page_keeps_its_prose_and_lists_each_case_once_and_the_losses_again():
    tables = "machine", "cases a.1*", "cases a.* b.*", "losses"
    old = "".join(f"Prose {n}.\n<!-- {x} -->\nstale\n<!-- end -->\n" for n, x in enumerate(tables))
    results = [
        timed("a.1", chunkwise=10, fla=30, torch=20),
        timed("a.2", chunkwise=10, fla=10.2),
        timed("b.1", {"cuDNN, published": 5}, chunkwise=10, fla=40),
        timed("b.2", chunkwise=10),
    ]
    new = page.filled(old, "A GPU.", results, [])
    start, machine, first, others, losses = re.split(r"Prose \d\.", new)
    assert not start and "A GPU." in machine and "stale" not in new
    assert re.findall("`(.*)`", first) == ["a.1"] and "| 2.00 | fla 30.0" in first
    assert re.findall("`(.*)`", others) == ["a.2", "b.1", "b.2"]
    assert "*cuDNN, published: 5*" in others
    assert re.findall("`(.*)`", losses) == ["b.1", "a.2"]
    assert "| 10.0 | cuDNN, published | 5.0 | 0.50 |" in losses
    assert page.filled(new, "A GPU.", results, []) == new
    with pytest.raises(ValueError, match=r"no table for c\.1"):
        page.filled(old, "", [timed("c.1", chunkwise=1)], [])


def test_the_manual_s_page_has_a_table_for_every_case():
    results = [timed(name, chunkwise=1) for name in cases.GPU]
    new = page.filled(page.PATH.read_text("utf-8"), "", results, [])
    assert sorted(re.findall(r"^\| `(\S+)` \| 1\.0 ", new, re.MULTILINE)) == sorted(cases.GPU)
    assert QUOTED.keys() <= cases.GPU.keys()


def test_the_sweep_measures_every_batch_and_draws_them(tmp_path):
    points = list(sweep.measure((1, 2), "fast", [8, 16], [1, 2]))
    assert [(x.sequences, x.length) for x in points] == [(1, 8), (1, 16), (2, 8), (2, 16)]
    sweep.draw(points, tmp_path / "sweep.svg")
    assert "1 / 2 heads" in (tmp_path / "sweep.svg").read_text()


def test_a_jump_is_a_call_slower_than_one_with_all_of_its_work():
    def point(decay, sequences, length, microseconds):
        return sweep.Point(2, 8, decay, sequences, length, microseconds)

    jump, larger = point("slow", 1, 128, 24), point("slow", 2, 128, 20)
    others = [point("slow", 1, 64, 22), point("fast", 2, 256, 5), point("slow", 4, 32, 3)]
    assert sweep.find_jumps([jump, larger, *others]) == [(jump, larger)]

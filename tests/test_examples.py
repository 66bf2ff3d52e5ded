"""The examples, end to end, on a model that has trained for a moment."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

TEXT = "\n\n".join(f"The square of {n} is {n * n}." for n in range(400))


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")

    def run(example, *arguments):
        monkeypatch.setattr("sys.argv", [example, *map(str, arguments)])
        importlib.import_module(example).main()
        return capsys.readouterr().out

    return run


def test_a_trained_model_gives_the_same_perplexity_when_patched(run, tmp_path):
    text, model, capture = (tmp_path / name for name in ("text", "model", "layer.safetensors"))
    text.write_text(TEXT)
    run("train_small_model", model, "--text", text, "--seconds", 0.1)
    unseen = model / "held_out.txt"
    assert 5 < len(unseen.read_text().splitlines()) < 40
    options = ["--windows", 2, "--window", 100, "--new-tokens", 3, "--capture", capture]
    output = run("generate", model, "--text", unseen, *options)
    stock, patched = map(float, re.search(r"perplexity +(\S+) +(\S+)", output).groups())
    assert patched == pytest.approx(stock, rel=0.005)
    assert "linear_attention on " + ("cuda" if torch.cuda.is_available() else "cpu") in output
    assert {name: x.shape for name, x in load_file(capture).items()} == {
        "qkv": (2, 100, 1024),
        "a": (2, 100, 4),
        "b": (2, 100, 4),
        "conv_weight": (1024, 1, 4),
        "A_log": (4,),
        "dt_bias": (4,),
        "head_dims": (2,),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train_small_model", "."], "not an empty folder"),
        (["train_small_model", "new", "--text", "latin1"], "latin1 is not UTF-8"),
        (["generate", ".", "--capture", "latin1"], "latin1 exists already"),
        (["generate", ".", "--text", "absent"], "No such file or directory: 'absent'"),
    ],
)
def test_bad_files_get_a_message_and_stay(run, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("latin1").write_bytes(b"caf\xe9")
    with pytest.raises(SystemExit):
        run(*arguments)
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"caf\xe9"]

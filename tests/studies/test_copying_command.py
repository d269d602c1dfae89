import json

import numpy as np
import pytest
from tiny_models import build, prompts
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerFast

from benchmarks.planted import copier
from mechicl import MechiclError
from mechicl.studies.copying.repair import require_linear_logits

WORDS = [*(f"w{index}" for index in range(22)), "[bold]\x1b[2J$", "<end>"]
SMALL = "--model", "my model", "--tokens", 24, "--prompts", 4


@pytest.fixture(autouse=True)
def folder(tmp_path):
    """The token with the awkward text cannot be copied."""
    plan = copier()
    plan.module.lm_head.weight[22] *= -1
    plan.module.save_pretrained(tmp_path / "my model")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<end>", eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "my model")


def test_the_command_finds_the_token_and_shows_it_escaped(call, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[:22], 400)), "utf-8-sig")
    status, text, _ = call("copying", *SMALL, "--text", "text.txt")
    assert status == 0 and r"'[bold]\x1b[2J$'" in text and "\x1b" not in text
    assert "Induction heads: L1H2" in text and "new output weights" in text
    assert (tmp_path / "copying.png").stat().st_size > 1000


def test_the_study_outlives_its_figure(call, monkeypatch):
    def full(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr("probes.save_figure", full)
    status, text, error = call("copying", *SMALL, "--json")
    assert status == 2 and "the disk is full" in error and json.loads(text)["worst"][0]["id"] == 22


def test_counts_rank_the_tokens(call, tmp_path):
    np.save(tmp_path / "counts.npy", np.arange(30))
    study = json.loads(call("copying", *SMALL, "--counts", "counts.npy", "--json")[1])
    assert study["worst"][0]["id"] == 22 and study["ranked_by"] == "count"
    assert study["bands"]["commonest tenth"]["full"]["value"] <= 0.5 < study["bands"]["rarest tenth"]["full"]["value"]


def test_a_repair_is_not_scored_on_logits_that_are_not_the_model_s():
    require_linear_logits(build("classic"), passages := prompts()[0])
    with pytest.raises(MechiclError, match="leave --text out"):
        require_linear_logits(build("scaled outputs"), passages)


def test_mistakes_are_named(call, tmp_path):
    GPT2Config(n_embd=65_536, n_head=64, n_layer=40).save_pretrained(tmp_path / "huge")
    diverged = copier().module
    diverged.save_pretrained(tmp_path / "mute")
    diverged.lm_head.weight[3, 0] = np.nan
    diverged.save_pretrained(tmp_path / "diverged")
    np.save(tmp_path / "short.npy", np.arange(5))
    (tmp_path / "short.txt").write_text("w1 w2")
    for flags, cause in (
        (["--model", tmp_path / "absent"], "Cannot open"),
        (["--model", "huge"], "choose a smaller model"),
        (["--model", "mute"], "no tokenizer"),
        (["--model", "diverged"], "holds NaN"),
        ([*SMALL, "--counts", "short.npy"], "24 token ids"),
        ([*SMALL, "--counts", "short.txt"], "numpy.save"),
        ([*SMALL, "--text", "short.txt"], "too few"),
        ([*SMALL, "--text", "absent.txt"], "no file"),
    ):
        status, _, error = call("copying", *flags)
        assert status == 2 and cause in error

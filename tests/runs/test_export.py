"""A shipped checkpoint's export, in another process and in a browser. ``tests/released`` has a small one."""

import runpy
import subprocess
import sys

import pytest
import torch
from circuitsvis.attention import attention_heads

import mechicl

pytestmark = pytest.mark.slow


@pytest.fixture
def exported(call, tmp_path):
    assert call("export", "--checkpoint", "omniglot-zipf-2l", "--episodes", 8)[0] == 0
    return tmp_path / "omniglot-zipf-2l-export"


def test_an_export_loads_without_mechicl(exported):
    code = "import runpy, sys; sys.modules.update(mechicl=None, probes=None)\n"
    code += "runpy.run_path(sys.argv[1], run_name='__main__')"
    assert b"The logits are mechicl's" in subprocess.check_output([sys.executable, "-c", code, exported / "load.py"])


@torch.no_grad()
def test_an_export_has_the_same_logits_and_attention_which_circuitsvis_draws(exported, browse, tmp_path):
    ours = mechicl.load("omniglot-zipf-2l")
    plain = runpy.run_path(str(exported / "load.py"))["load_model"]()
    tokens = mechicl.sample_episodes(ours, "bursty", 4, seed=5).tokens
    expected, ours_cache = ours.run_with_cache(tokens)
    logits, cache = plain.run_with_cache(tokens)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(cache["pattern", 1], ours_cache["pattern", 1], atol=1e-5, rtol=0)
    names = ours.to_str_tokens(tokens[0])
    drawing = attention_heads(cache["pattern", 1][0], names).local_src
    (tmp_path / "heads.html").write_text(f"<meta charset=utf-8>{drawing}", "utf-8")
    page = browse(tmp_path / "heads.html")
    inked = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    page.wait_for_function(f"[...document.querySelectorAll('canvas')].filter({inked}).length >= 8")
    assert "Head 7" in page.inner_text("body")

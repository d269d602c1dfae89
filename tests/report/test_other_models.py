"""The page of each other kind of model: it runs the model rightly, or says that it cannot."""

import json
import shlex
import shutil

import pytest
import torch

import mechicl
from mechicl.task.images.download import OMNIGLOT_HASHES

CONTROLS = "button, input, select, canvas"


def morals(page):
    found = {}
    for name in ("head", "rarest", "commonest", "memory", "draw"):
        page.click(f"#experiments [value={name}]")
        found[name] = page.inner_text("#drawing-moral" if name == "draw" else "#moral")
        assert not {"undefined", "NaN", "null"} & set(page.inner_text("#lab").replace("%", "").split())
    return found


def assert_runs(page, model):
    for tokens in mechicl.sample_episodes(model, "icl", 3, seed=7).tokens:
        logits = torch.tensor(page.evaluate("tokens => mechicl.logits(tokens)", tokens.tolist()))
        torch.testing.assert_close(logits, model(tokens)[0, -1].detach(), atol=0.01, rtol=0)


def test_names_stay_text_and_a_model_without_icl_says_so(browse, report, smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "<b id=x>&amp;" / "script>")
    page = browse(report(run, "--step", 20))
    assert page.inner_text("h1") == str(run) and page.locator("#x").count() == 0
    assert "no clear in-context learning" in page.inner_text(".lede")
    for command in page.locator("#commands code").all_inner_texts():
        assert shlex.split(command)[3:7] == ["--checkpoint", str(run), "--step", "20"]
    said = morals(page)
    assert "no previous-token head" in said["head"] and "no clear" in said["rarest"] and "no clear" in said["commonest"]
    assert_runs(page, mechicl.load(run, step=20))


@pytest.mark.slow
def test_a_model_that_does_not_fail_is_not_said_to(browse, report):
    page = browse(report("omniglot-tied"))
    assert "no clear selection failure" in page.inner_text(".lede")
    said = morals(page)
    assert "no clear rise" in said["rarest"] and "no clear rise" in said["commonest"]
    assert "its answer follows the context" in said["draw"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"clamp": "previous-token,match"}, {"layers": 1, "mlp_width": 0, "labels_per_class": 2, "image_size": 21}],
)
def test_clamps_and_other_shapes_run_as_in_pytorch(browse, report, tiny, settings, monkeypatch):
    # So that they get a program too, which the page checks against PyTorch's as it starts.
    monkeypatch.setattr("mechicl.report.overview.has_icl", lambda _: True)
    model = tiny(**settings)
    page = browse(report(model.cfg.model_name, episodes=8))
    assert all(morals(page).values()) and "The program answers" in page.inner_text("#about-program")
    assert_runs(page, model)


@pytest.mark.slow
def test_a_page_that_cannot_run_its_model_offers_no_controls(browse, report, smoke_run, monkeypatch, tmp_path):
    whole = report(smoke_run, episodes=2).read_text("utf-8")
    for right, wrong, reason in [
        ('"eps": 1e-05', '"eps": 9', "logits"),
        ('"invert": true', '"invert": false', "picture"),
    ]:
        (tmp_path / f"{reason}.html").write_text(whole.replace(right, wrong), "utf-8")
        page = browse(tmp_path / f"{reason}.html")
        assert reason in page.inner_text("#lab-status") and page.locator(CONTROLS).count() == 0
    for limit, reason in [("MOST_BYTES", "MB"), ("MOST_PRODUCTS", "products")]:
        monkeypatch.setattr(f"mechicl.report.lab.{limit}", 1000)
        page = browse(report(smoke_run, episodes=2))
        assert reason in page.inner_text("#lab-status") and page.locator(CONTROLS).count() == 0


@pytest.mark.slow
def test_a_damaged_copy_of_omniglot_costs_only_the_pictures(call, tmp_path, monkeypatch):
    monkeypatch.setenv("MECHICL_CACHE", str(tmp_path))
    (tmp_path / "omniglot").mkdir()
    for name in OMNIGLOT_HASHES:
        (tmp_path / "omniglot" / name).write_text("cut short")
    code, out, err = call("report", "--checkpoint", "omniglot-zipf-2l", "--episodes", 2, "--json")
    assert (code, json.loads(out)["pictures"]) == (0, False) and "images_background.zip" in err

import os
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import jaxtyping
import pytest
import torch
from hypothesis import HealthCheck, settings
from jaxtyping import config as shape_checks
from jaxtyping import install_import_hook

# From here on, the shapes in the signatures are checked on every call. A bare GPU host lacks the checker.
if find_spec("beartype"):

    def only_with_shapes(*, typechecker, checked=jaxtyping.jaxtyped):
        """Checking every small helper, and inner functions at each definition, would double the tests' time."""

        def decorate(function):
            has_shapes = "jaxtyping" in repr(getattr(function, "__annotations__", {}))
            worth_it = has_shapes and "<locals>" not in function.__qualname__
            return checked(function, typechecker=typechecker) if worth_it else function

        return decorate

    jaxtyping.jaxtyped = only_with_shapes
    checked = [f"mechicl.{folder}" for folder in ("task", "model", "studies", "training.fast")]
    # As load does, train_model gives a recurrent model under the annotation of a hooked one.
    training = {file.stem for file in Path(__file__).parents[1].glob("mechicl/training/*.py")}
    checked += [f"mechicl.training.{name}" for name in sorted(training - {"api", "user_evaluations"})]
    install_import_hook(["probes", *checked], "beartype.beartype")

import mechicl
from mechicl.cli import commands
from mechicl.cli.command import run as run_command
from mechicl.config import PRESETS
from mechicl.training.options import Options
from mechicl.training.run import start

ROOT = Path(__file__).parent.parent
QUIET = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers have a core each, and so do the processes that they start.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture
def unchecked():
    """Lets bad arguments through to the product's own checks, as they get through for users."""
    shape_checks.update("jaxtyping_disable", True)
    yield
    shape_checks.update("jaxtyping_disable", False)


def _shared(name):
    path = ROOT.parent / "shared" / name
    if not path.is_dir():
        pytest.skip(f"../shared/{name} is absent")
    return path


@pytest.fixture(scope="session")
def omniglot():
    return _shared("omniglot")


@pytest.fixture(scope="session")
def reference():
    return _shared("reference")


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    return start(PRESETS["smoke"], tmp_path_factory.mktemp("runs") / "smoke", Options(device="cpu")).path


@pytest.fixture(scope="session")
def three_layer_run(tmp_path_factory):
    config = PRESETS["smoke"].override({"layers": 3, "steps": 1})
    return start(config, tmp_path_factory.mktemp("runs") / "three", Options(device="cpu")).path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Trains a model of an odd shape for four steps, from Python. Its folder is its ``cfg.model_name``."""
    usual = {"classes": 12, "heldout_characters": 4, "exemplars": 7, "image_size": 16, "encoder_steps": 0}
    usual |= {"d_model": 18, "heads": 3, "mlp_width": 10, "pairs": 5, "steps": 4, "warmup_steps": 1, "batch_size": 8}
    usual |= {"eval_every": 4, "eval_episodes": 4, "snapshots": 1, "precision": "fp32", "device": "cpu"}

    def train(out=None, **settings):
        base = {"device": "cpu"} if "init_from" in settings else usual | {"preset": "smoke"}
        with mock.patch("mechicl.training.run.save_curves"):
            return mechicl.train_model(out or tmp_path_factory.mktemp("tiny"), **base | settings)

    return train


@pytest.fixture
def model(three_layer_run):
    """Three layers of random weights, in which no bias is zero and no gain is one."""
    model = mechicl.load(three_layer_run)
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if not name.startswith("encoder"):
                parameter += 0.08 * torch.randn(parameter.shape, generator=rng)
    return model


@pytest.fixture
def unrelated(model):
    """Clean tokens, corrupt tokens that share nothing with them, and answers."""
    clean, corrupt = (mechicl.sample_episodes(model, "icl", 5, seed=seed, label_ranks=(1, 60)) for seed in (0, 1))
    return clean.tokens, corrupt.tokens, clean.answers


@pytest.fixture
def command(tmp_path):
    """Runs a command in a process of its own, in an empty folder."""

    def run(name, *args, **options):
        argv = [sys.executable, "-m", f"mechicl.{name}".rstrip("."), *map(str, args)]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, which saves the seconds that importing torch takes."""
    monkeypatch.chdir(tmp_path)

    def call(name, *args):
        monkeypatch.setattr(sys, "argv", ["mechicl", name, *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            run_command(commands.main)
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def browse():
    """Opens a page in headless Chromium, and afterwards checks that it raised nothing and fetched nothing."""
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    trouble = []
    with import_module("playwright.sync_api").sync_playwright() as playwright:
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=not as_root)
        page = browser.new_page(offline=True)
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))

        def browse(path):
            page.goto(path.as_uri())
            return page

        yield browse
        browser.close()
    assert trouble == []


@pytest.fixture(scope="session")
def fetch():
    """Downloads a language model, or skips the test."""
    from huggingface_hub import hf_hub_download

    def fetched(model):
        try:
            for name in ("config.json", "model.safetensors"):
                hf_hub_download(model, name)
        except Exception as error:
            pytest.skip(f"{model} cannot be fetched: {type(error).__name__}")
        return model

    return fetched

import pytest
from torch.testing import assert_close

import mechicl
from mechicl.shipped import SHIPPED
from mechicl.studies.accuracy.study import accuracy
from mechicl.task.evaluations import Evaluation
from mechicl.task.images.download import OMNIGLOT_HASHES
from mechicl.task.images.files import read_characters
from mechicl.task.images.reading import Reading
from mechicl.task.kinds import KINDS

NAMES = {"omniglot-zipf": (12, 1.0), "omniglot-zipf-2l": (2, 1.0), "omniglot-uniform": (12, 0.0)}
NAMES |= {"omniglot-paper-28": (2, 1.0), "omniglot-tied": (2, 1.0), "omniglot-paper-12l": (12, 1.0)}


def measured(model, kind, ranks):
    """On episodes that neither the training curves nor the cards have used."""
    return accuracy(model, Evaluation(kind, ranks), 600, seed=7)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_is_what_its_name_says(name):
    model = mechicl.load(name)
    assert (model.cfg.n_layers, model.config.alpha) == NAMES[name]
    assert (model.config.classes, model.config.p_bursty, len(model.sampler.layout.heldout)) == (12_800, 0.9, 184)
    assert model.sampler.counts.min() >= 7 and not model.training
    for kind in KINDS:
        assert model.query_logits(mechicl.sample_episodes(model, kind, 16).tokens).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["omniglot-zipf", "omniglot-zipf-2l"])
def test_the_zipf_models_have_both_abilities_and_the_failure(name):
    model = mechicl.load(name)
    assert measured(model, "icl", (800, 1200)).two_choice.value >= 0.93
    assert measured(model, "iwl", (1, 10)).full.value >= 0.97
    for ranks in [(1, 10), (12_701, 12_800)]:
        row = measured(model, "icl", ranks)
        assert row.two_choice.value - row.full.value > 0.18


@pytest.mark.slow
def test_the_paper_s_model_has_both_abilities_and_the_failure():
    model = mechicl.load("omniglot-paper-28")
    config = model.config
    middle = measured(model, "icl", (800, 1200))
    assert (config.joint, config.init, config.copy_output, config.schedule) == (True, "paper", False, "inverse-sqrt")
    assert middle.two_choice.value >= 0.75 and measured(model, "iwl", (1, 10)).full.value >= 0.8
    assert middle.two_choice.value - middle.full.value > 0.1


@pytest.mark.slow
def test_the_control_has_icl_alone_and_no_failure():
    model = mechicl.load("omniglot-uniform")
    assert measured(model, "icl", (800, 1200)).two_choice.value >= 0.95
    assert measured(model, "icl", (1, 10)).full.value >= 0.9
    assert measured(model, "iwl", (1, 10)).full.value <= 0.05


def test_a_card_gives_the_figures_that_its_checkpoint_gives():
    row = accuracy(mechicl.load("omniglot-zipf-2l"), Evaluation("icl", (12_701, 12_800)), 2000, seed=0)
    card = (SHIPPED / "omniglot-zipf-2l" / "README.md").read_text(encoding="utf-8")
    [line] = [line for line in card.splitlines() if "12,701 to 12,800" in line]
    assert [float(cell.split()[0]) for cell in line.split("|")[3:5]] == pytest.approx(
        [row.two_choice.value, row.full.value], abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["omniglot-zipf-2l", "omniglot-paper-28", "omniglot-paper-12l"])
def test_the_table_is_the_shipped_encoder_s_view_of_real_omniglot(omniglot, name):
    """It also pins the order of the classes, which the table depends on."""
    model = mechicl.load(name, data=omniglot)
    for kind in ("icl", "non_bursty"):
        images = mechicl.sample_episodes(model, kind, 20).tokens
        assert_close(
            model.encoder(model.pixels(images).flatten(0, 1)),
            model.embed(images[:, ::2]).flatten(0, 1),
            atol=5e-3,
            rtol=2e-3,
        )
    with pytest.raises(mechicl.MechiclError, match="not the data"):
        mechicl.load("omniglot-zipf-2l", data="glyphs")


@pytest.mark.slow
@pytest.mark.parametrize("name", OMNIGLOT_HASHES)
def test_the_pinned_hashes_are_real_omniglot_s(omniglot, name):
    as_they_are = Reading(stretch=False, drop_copies=False)
    assert read_characters(omniglot / name, 1, 1, "dark", as_they_are).fingerprint == OMNIGLOT_HASHES[name]

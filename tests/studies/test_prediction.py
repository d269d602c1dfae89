import json

import pytest
import torch
from PIL import Image

import mechicl
import probes
from mechicl import MechiclError
from mechicl.task.images.glyphs import draw_glyphs

DRAWINGS = draw_glyphs(60, 2).pixels.view(2, 20, 60, 60)
ORDER = [0, 1, 1, 0, 1, 0, 0, 1]
NAMES = ["hook", "löop"]
CONTEXT = [(DRAWINGS[shape, index], NAMES[shape]) for index, shape in enumerate(ORDER)]


@pytest.fixture(scope="module")
def trained():
    return mechicl.load("omniglot-zipf-2l")


@pytest.fixture
def written(tmp_path):
    (tmp_path / "mine").mkdir()
    for index, (image, _) in enumerate([*CONTEXT, (DRAWINGS[1, 9], None)]):
        Image.fromarray(255 - image.numpy()).save(tmp_path / "mine" / f"{index}.png")
    pairs = json.dumps([[f"{index}.png", label] for index, (_, label) in enumerate(CONTEXT)], ensure_ascii=False)
    (path := tmp_path / "mine" / "episode.toml").write_text(f'query = "8.png"\r\ncontext = {pairs}\r\n', "utf-8-sig")
    return path


def test_the_prediction_follows_the_query_and_is_the_model_s(trained):
    for shape, name in enumerate(NAMES):
        episode = mechicl.make_episode(trained, CONTEXT, DRAWINGS[shape, 9])
        expected = trained.forward_images(episode.images, episode.labels)[0, -1].softmax(dim=0)
        assert episode.prediction == name and episode.answers[0, 0] == episode.ids[name]
        assert episode.probabilities[name] == pytest.approx(expected[episode.ids[name]].item(), abs=1e-4)


def test_files_arrays_and_pillow_images_agree(trained, written):
    expected = mechicl.read_episode(trained, written)
    for convert in (lambda x: x, lambda x: x.numpy() / 255, lambda x: Image.fromarray(x.numpy()).convert("RGB")):
        episode = mechicl.make_episode(trained, [(convert(x), label) for x, label in CONTEXT], convert(DRAWINGS[1, 9]))
        assert episode.images.equal(expected.images) and episode.probabilities == expected.probabilities


def test_the_counterfactual_is_the_episode_written_with_swapped_labels(trained):
    numbered = [(image, 11_900 + 40 * NAMES.index(label)) for image, label in CONTEXT]
    episode = mechicl.make_episode(trained, numbered, DRAWINGS[1, 9], answer=11_900)
    swapped = mechicl.make_episode(trained, [(image, 23_840 - label) for image, label in numbered], DRAWINGS[1, 9])
    assert episode.answers.tolist() == [[11_900, 11_940]]
    torch.testing.assert_close(trained.query_logits(episode.pairs.corrupt.tokens), trained.query_logits(swapped.tokens))


def test_a_circuit_can_be_found_on_one_episode(trained):
    pairs = mechicl.make_episode(trained, CONTEXT, DRAWINGS[1, 9]).pairs
    circuit = probes.find_circuit(trained, *pairs.arguments, trials=2)
    assert probes.patch_edges(trained, *pairs.arguments, circuit.graph, {"found": circuit.mask}).values > 0.89


@pytest.mark.slow
def test_the_command_predicts_and_runs_every_probe(call, written, tmp_path):
    flags = [written, "--checkpoint", "omniglot-zipf-2l"]
    assert "picks löop" in call("predict", *flags)[1]
    found = json.loads(call("predict", *flags, "--probes", "--json")[1])
    assert {path.stem for path in (tmp_path / "episode-probes").iterdir()} == found["probes"].keys()
    right, wrong = (label["probability"] for label in found["labels"])
    difference = torch.tensor(right / wrong).log().item()
    assert sum(found["probes"]["logit-attribution"]["values"]) == pytest.approx(difference, abs=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("query", "querry", "the nearest is 'query'"),
        ('"3.png"', '"gone.png"', "There is no picture .*gone.png"),
        ('"3.png"', '"episode.toml"', "is not a readable image"),
        ('["0.png", "hook"], ', "", "has 7 pairs"),
        ('["0.png", "hook"]', '"0.png"', "a list of pairs"),
        ('"hook"', "7", "mix names and numbers"),
        ('"hook"', '"löop"', "one label only"),
        ("query", 'answer = "cat"\nquery', "not a label of the context"),
        ("query", "format = 2\nquery", "has format 2"),
    ],
)
def test_a_bad_file_is_named(trained, written, old, new, message):
    written.write_text(written.read_text("utf-8-sig").replace(old, new), "utf-8")
    with pytest.raises(MechiclError, match=f"episode.toml.*{message}"):
        mechicl.read_episode(trained, written)

import json

import pytest
import torch

import mechicl

NEURONS = "blocks.0.mlp.hook_post"


@pytest.fixture
def model(three_layer_run):
    return mechicl.load(three_layer_run, data="glyphs")


@pytest.fixture
def episodes(model):
    return mechicl.sample_episodes(model, "bursty", 40)


def test_a_planted_neuron_is_traced_to_its_image_and_its_label(model, episodes):
    image, label = episodes.tokens[0, :2].tolist()

    def plant(neurons, hook):
        neurons[..., 3] = 5.0 * (episodes.tokens == image) + 2.0 * (episodes.tokens == label)

    with model.hooks([(NEURONS, plant)]):
        one_hot = torch.eye(model.cfg.d_mlp)[3]
        for unit in (3, torch.tensor(3), one_hot, lambda x: x[:, 3]):
            found = mechicl.top_activations(model, episodes, NEURONS, unit, top=2)
            assert [each["activation"] for each in found.images + found.labels] == [5, 0, 2, 0]
    count = int((episodes.tokens == label).sum())
    assert found.labels[0] == {"token": label, "class": label, "rank": 64 - label, "activation": 2, "count": count}
    assert (found.images[0]["token"], found.images[0]["class"]) == (image, int(episodes.classes[0, 0]))
    assert json.loads(json.dumps(found.to_dict()))["tables"]["labels"] == found.labels
    drawn = [ax.images[0].get_array() for ax in mechicl.plot(found).axes]
    assert len(drawn) == 4 and (drawn[0] == model.pixels(episodes.tokens)[0, 0].numpy()).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unit": 10_000}, "index from 0"),
        ({"unit": torch.ones(3)}, "index from 0"),
        ({"unit": lambda x: x}, "one feature"),
        ({"hook": "blocks.0.attn.hook_pattern"}, "each position"),
        ({"unit": lambda x: 0 * x[:, 0]}, "nothing excites it"),
        ({"unit": lambda x: x[:, 0] / 0}, "NaN"),
        ({"top": 0}, "from 1 to 32"),
    ],
)
def test_a_bad_unit_is_refused(model, episodes, change, message):
    with pytest.raises(mechicl.MechiclError, match=message):
        mechicl.top_activations(model, episodes, **{"hook": NEURONS, "unit": 0} | change)


def test_without_pixels_the_tokens_are_listed_and_the_picture_says_what_it_needs():
    model = mechicl.load("omniglot-zipf-2l")
    found = mechicl.top_activations(model, mechicl.sample_episodes(model, "icl", 4), NEURONS, 0)
    assert [each["rank"] for each in found.images] == [None] * 8
    with pytest.raises(mechicl.MechiclError, match="data="):
        mechicl.plot(found)

from dataclasses import replace

import pytest
import torch
from text_models import PAIRS, language_model, original
from torch.testing import assert_close

import probes
from probes.tasks.function_vectors import _split

pytestmark = pytest.mark.usefixtures("unchecked")


@pytest.fixture(scope="module")
def lm():
    return language_model()


@pytest.fixture(scope="module")
def task(lm):
    return probes.Task.few_shot(lm, PAIRS, shots=2, n=3, seed=4)


@pytest.fixture(scope="module")
def vector(lm, task):
    return probes.function_vector(lm, task, heads=2, strengths=[1, 3])


def at_the_end(lm, prompts, hook):
    tokens = [torch.tensor([lm.tokenizer.encode(prompt)]) for prompt in prompts]
    return torch.cat([probes.record(lm, each, hook)[1][hook][:, -1] for each in tokens]).mean(dim=0).detach()


def test_held_out_inputs_are_in_no_prompt_that_the_vector_comes_from(lm, task):
    parts = _split(lm, task)
    held = [prompt.removeprefix("<s>") for prompt in parts.chosen_on.clean + parts.tested_on.clean]
    assert len(set(held)) == 6
    assert not any(query in prompt for query in held for prompt in parts.shown.clean + parts.shown.corrupt)


def test_a_prompt_opens_with_a_space_if_that_keeps_its_word_whole(lm, vector):
    pairs = [(word, word[0]) for word in ("New", "Rome", "Lima", "Oslo", "Delhi", "York")]
    parts = _split(lm, probes.Task.few_shot(lm, pairs, shots=1, n=2))
    assert parts.opening == "<s> "
    assert parts.tested_on.tokens.shape[1] == parts.bare.tokens.shape[1] == 3

    embedded = []
    edits = [("hook_embed", embedded.append)]
    steer = replace(vector, opening=parts.opening)
    for prompt in ("Rome:", " Rome:", "Rome: ", "<s>Rome:", "<s> Rome:"):
        probes.generate(lm, prompt, steer=steer, edits=edits, max_new_tokens=1)
        assert_close(embedded[-1][0], lm.W_E[lm.tokenizer.encode("<s> Rome:")])


def test_the_vector_is_compared_with_examples_on_the_same_inputs(lm, task, vector):
    parts = _split(lm, task)
    for taught, bare in zip(parts.with_examples.clean, parts.tested_on.clean, strict=True):
        *examples, query = taught.split("\n")
        assert len(examples) == 2 and "<s>" + query == bare
    assert vector.accuracy.baselines.keys() == {"intact", "with examples"}


def test_an_indirect_effect_is_that_of_the_head_s_mean(lm, task, vector):
    shown = _split(lm, task).shown
    hook = "blocks.0.attn.hook_z"
    mean = at_the_end(lm, shown.clean, hook)

    def patch(z):
        z[:, -1, 2] = mean[2]

    gains = []
    for prompt, answer in zip(shown.corrupt, shown.right, strict=True):
        tokens = torch.tensor([lm.tokenizer.encode(prompt)])
        after, before = (probes.last_logits(lm, tokens, edits).log_softmax(dim=1) for edits in ([(hook, patch)], []))
        gains.append((after - before)[0, lm.tokenizer.encode(" " + answer)[0]])
    assert_close(vector.effects.values[0, 2], torch.stack(gains).mean(), atol=1e-4, rtol=1e-4)
    assert vector.heads[0] == "L{}H{}".format(*divmod(int(vector.effects.values.argmax()), 4))


def test_each_method_s_vector(lm, task):
    parts = _split(lm, task)
    found = probes.function_vector(lm, task, method="mean difference", layers=0, strengths=1)
    with_examples, without = (at_the_end(lm, each.clean, found.hook) for each in (parts.shown, parts.bare))
    assert_close(found.vector, with_examples - without, atol=1e-4, rtol=1e-4)
    found = probes.function_vector(lm, task, method="heads", heads=1, layers=0, strengths=1)
    layer, head = int(found.heads[0][1]), int(found.heads[0][3])
    z = at_the_end(lm, parts.shown.clean, f"blocks.{layer}.attn.hook_z")
    assert_close(found.vector, z[head] @ lm.W_O[layer, head], atol=1e-4, rtol=1e-4)


def test_the_best_of_the_sweep_is_chosen(lm, task, vector):
    chosen_on = _split(lm, task).chosen_on
    again = probes.steer(lm, chosen_on, vector.hook, vector.vector, vector.strength, metric="log_prob")
    assert_close(again.values[0, 0], vector.sweep.values[:2].max())
    assert vector.sweep.axes["layer"] == [0]
    both = probes.function_vector(lm, task, method="mean difference", layers=[0, 1], strengths=1)
    assert both.hook == f"blocks.{int(both.sweep.values[0].argmax())}.hook_resid_post"
    assert vector.accuracy.axes == {"method": ["heads", "mean difference"], "vector": ["found", "random"]}


def test_generation_is_that_of_transformers(lm, vector):
    prompts = ["Kenya:", "Peru is", "Italy:"]
    module = original()

    def theirs(prompt):
        tokens = torch.tensor([lm.tokenizer.encode(prompt)])
        new = module.generate(tokens, max_new_tokens=4, do_sample=False)[0, tokens.shape[1] :]
        return lm.tokenizer.decode(new, skip_special_tokens=True)

    def add(_, __, stream):
        if stream.shape[1] > 1:
            stream[:, -1] += 30 * vector.vector

    plain = probes.generate(lm, prompts, max_new_tokens=4)
    assert plain == list(map(theirs, prompts))
    module.transformer.h[0].register_forward_hook(add)
    strong = replace(vector, hook="blocks.0.hook_resid_post", strength=30)
    assert plain != probes.generate(lm, prompts, steer=strong, max_new_tokens=4) == [theirs("<s>" + p) for p in prompts]
    assert plain != probes.generate(lm, prompts, edits=[("blocks.0.hook_resid_post", torch.neg)], max_new_tokens=4)
    with pytest.raises(probes.ProbeError, match="does not fit"):
        probes.generate(lm, prompts, steer=replace(vector, vector=torch.ones(3)))
    with pytest.raises(probes.ProbeError, match="max_new_tokens"):
        probes.generate(lm, prompts, max_new_tokens=10**6)


def test_a_vector_comes_back_from_its_file(vector, tmp_path):
    vector.save(tmp_path / "vector.json")
    loaded = probes.load(tmp_path / "vector.json")
    assert loaded.vector.equal(vector.vector) and loaded.sweep.values.equal(vector.sweep.values)
    assert (loaded.hook, loaded.strength, loaded.heads) == (vector.hook, vector.strength, vector.heads)
    assert loaded.opening == "<s>"
    assert loaded.origin == {"model": "external", "seed": 4}
    with pytest.raises(probes.ProbeError, match="Cannot save"):
        vector.save(tmp_path / "vector.json" / "vector.json")

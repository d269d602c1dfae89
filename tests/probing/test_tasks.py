"""A task of text gives what transformers gives for each prompt and answer alone."""

import pytest
import torch
from text_models import PAIRS, language_model, log_prob, original, tokenizer
from tiny_models import unwrapped
from torch.testing import assert_close

import mechicl
import probes
from probes import ProbeError, Task

pytestmark = pytest.mark.usefixtures("unchecked")

CLEAN = ["In India it is", "Peru is", "In Italy it is", "In Kenya it is"]
CORRUPT = ["In Peru it is", "Norway is", "In Kenya it is", "In Italy it is"]
RIGHT = [" New Delhi", " Lima", " Rome", " Nairobi"]
WRONG = [" New Zealand", " Oslo", " Nairobi", " Suva"]
HEADS = [f"L{layer}H{head}" for layer in range(2) for head in range(4)]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def lm():
    return language_model()


@pytest.fixture(scope="module")
def task(lm):
    return Task.from_text(lm, CLEAN, CORRUPT, RIGHT, WRONG)


def expected(prompts, metric="logit_diff", family="gpt2"):
    module = original(family)
    words = tokenizer()
    start = [0] * (family == "llama")
    right, wrong = (
        torch.stack([log_prob(module, words, *each, start) for each in zip(prompts, answers, strict=True)])
        for answers in (RIGHT, WRONG)
    )
    return {"logit_diff": right - wrong, "log_prob": right, "two_choice": (right > wrong).float()}[metric]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("metric", ["logit_diff", "log_prob", "two_choice"])
def test_answers_are_scored_whole_and_a_patch_of_the_end_brings_the_other_run(family, metric):
    lm = language_model(family)
    task = Task.from_text(lm, CLEAN, CORRUPT, RIGHT, WRONG)
    clean, corrupt = (expected(prompts, metric, family) for prompts in (CLEAN, CORRUPT))
    assert_close(probes.logit_lens(lm, task, metric=metric, keep_episodes=True).per_episode[:, -1], clean, **CLOSE)
    for direction, wanted in (("denoise", clean), ("noise", corrupt)):
        options = {"metric": metric, "direction": direction, "keep_episodes": True}
        result = probes.patch_activations(
            lm, task, "resid_post", layers=1, positions=["last token", "answer"], **options
        )
        assert_close(result.per_episode[:, 0], wanted, **CLOSE)
        assert_close(result.baselines["corrupt"], corrupt.mean(), **CLOSE)
        assert result.episodes == 4


def test_accuracy_counts_only_wholly_right_answers(lm):
    prompt = "In India it is"
    tokens = lm.tokenizer.encode(prompt)
    module = original()
    for _ in range(2):
        tokens.append(int(module(torch.tensor([tokens])).logits[0, -1].argmax()))
    task = Task.from_text(lm, [prompt] * 2, ["Peru is"] * 2, ["ab", "ab"])
    answers = tokens[-2:], [tokens[-2], tokens[-1] + 1]
    task.episodes[:] = [each._replace(right=right) for each, right in zip(task.episodes, answers, strict=True)]
    assert probes.logit_lens(lm, task, metric="accuracy", keep_episodes=True).per_episode[:, -1].tolist() == [1, 0]
    margins = probes.logit_lens(lm, task, metric="margin", keep_episodes=True).per_episode[:, -1]
    assert (margins > 0).tolist() == [True, False]


@pytest.mark.parametrize(
    ("prompt", "answer", "tokens"),
    [
        ("Peru is", "Lima", ["ĠLima"]),
        ("Peru is", " Lima", ["ĠLima"]),
        ("Peru is ", "Lima", ["ĠLima"]),
        ("Peru is ", " Lima", ["ĠLima"]),
        ("Cuba\n", "Peru", ["Peru"]),
        ("Cuba (", "Peru", ["Peru"]),
        ("Cuba", ".", ["."]),
        ("13", "52", ["52"]),
    ],
)
def test_an_answer_gets_the_space_that_it_needs(lm, prompt, answer, tokens):
    task = Task.from_text(lm, [prompt], ["x"], [answer])
    assert lm.tokenizer.convert_ids_to_tokens(task.episodes[0].right) == tokens
    assert lm.tokenizer.decode(task.tokens[0]) == prompt.rstrip(" ")


@pytest.mark.parametrize(
    ("site", "family"), [("resid_pre", "gpt2"), ("mlp_out", "gpt2"), ("z", "llama"), ("k", "llama")]
)
def test_both_paths_agree_by_role(site, family):
    lm = language_model(family)
    task = Task.from_text(lm, CLEAN[:2], CORRUPT[:2], RIGHT[:2], WRONG[:2])
    fast, plain = (
        probes.patch_activations(lm, task, site, by_position=True, layers=0, method=method)
        for method in ("fast", "plain")
    )
    assert fast.axes["position"] == ["prefix", "difference", "suffix", "last token", "answer"]
    assert_close(fast.values, plain.values, **CLOSE)
    assert_close(fast.select(position="prefix").values.mean(), fast.baselines["corrupt"], **CLOSE)


def test_spans_of_unequal_length_are_lined_up_at_their_ends(lm):
    task = Task.from_text(lm, [{"a": "xyz", "b": "::"}], [{"a": "pq", "b": "::"}], [" Rome"])
    clean, corrupt = (torch.tensor([lm.tokenizer.encode(text)]) for text in ("xyz::", "pq::"))
    hook = "blocks.1.hook_resid_pre"
    source = probes.record(lm, corrupt, hook)[1][hook]
    logits = probes.last_logits(lm, clean, [(hook, lambda x: torch.cat([source[:, [0, 0, 1]], x[:, 3:]], dim=1))])
    found = probes.patch_activations(lm, task, layers=1, positions="a", direction="noise", metric="log_prob")
    assert_close(found.values[0], logits.log_softmax(dim=1)[0, lm.tokenizer.encode(" Rome")[0]], **CLOSE)


@pytest.mark.parametrize("site", ["z", "pattern", "attn_out"])
def test_positions_of_plain_tensors_are_those_of_a_sweep(model, unrelated, site):
    swept = probes.patch_activations(model, *unrelated, site, by_position=True, layers=1).select(position=16)
    for method in ("fast", "plain"):
        found = probes.patch_activations(model, *unrelated, site, positions=-1, layers=1, method=method)
        assert_close(found.values, swept.values, **CLOSE)


def test_ablations_draw_on_the_counterfactuals(lm, task):
    """With all that enters the stream replaced, the run is the counterfactual's."""
    everything = ["embedding", *HEADS, "L0MLP", "L1MLP"]
    resampled = probes.ablate(lm, task, everything, mode="resample", keep_episodes=True)
    assert_close(resampled.per_episode, expected(CORRUPT), **CLOSE)
    assert_close(probes.ablate(lm, task[1:2], everything).values, expected(CORRUPT)[1], **CLOSE)

    two = Task.from_text(lm, CLEAN[2:], ["In Chile it is", "In Spain it is"], [" Rome"] * 2, [" Oslo"] * 2)
    clean, corrupt, answers, _ = two.laid_out(lm, "logit_diff", paired=True)
    wanted = probes.ablate(lm, clean, answers, HEADS[:3], reference_tokens=corrupt)
    assert_close(probes.ablate(lm, two, HEADS[:3]).values, wanted.values, **CLOSE)


def test_pairs_stand_for_their_tensors(model):
    pairs = mechicl.sample_pairs(model, "swap-labels", 4, label_ranks=(1, 60))
    clean, corrupt, answers = pairs.arguments
    wanted = probes.patch_activations(model, *pairs.arguments, "z")
    assert probes.patch_activations(model, pairs, "z").values.equal(wanted.values)
    wanted = probes.ablate(model, clean, answers, "L0H0", reference_tokens=corrupt)
    assert probes.ablate(model, pairs, "L0H0").values.equal(wanted.values)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_edges_go_by_role_from_the_counterfactual_to_the_prompt(family):
    lm = language_model(family)
    task = Task.from_text(lm, CLEAN, CORRUPT, RIGHT, WRONG)
    graph = probes.find_circuit(lm, task[2], max_edges=200, trials=1, steps=0, objective="metric").graph
    assert graph.by_role and graph.axes["position"] == ["prefix", "difference", "suffix", "last token"]
    some = torch.rand(graph.exists.shape, generator=torch.Generator().manual_seed(0)) < 0.7
    circuits = {"none": graph.mask([]), "all": graph.exists, "some": some}
    fast, plain = (
        probes.patch_edges(lm, task, graph, circuits, normalize=False, method=method, keep_episodes=True)
        for method in ("fast", "plain")
    )
    assert_close(fast.per_episode[:, 0], expected(CORRUPT, family=family), **CLOSE)
    assert_close(fast.per_episode[:, 1], expected(CLEAN, family=family), **CLOSE)
    assert_close(fast.per_episode, plain.per_episode, **CLOSE)


def test_gradients_sum_to_the_change_in_the_whole_answers(lm, task):
    change = (expected(CLEAN) - expected(CORRUPT))[2:]
    scores = probes.attribute_edges(lm, task[2:], steps=16, keep_episodes=True)
    assert_close(scores.per_episode[:, 0].nansum(dim=(1, 2)), change, atol=0.02, rtol=0.05)
    assert scores.select(position="prefix").values.nan_to_num(0).abs().max() < 1e-5
    parts = probes.attribute_tokens(lm, task[3:])
    assert parts.axes["position"][-1] == "answer"
    assert_close(parts.values.sum(), parts.baselines["total"], atol=0.02, rtol=0.05)


def test_paths_and_directions_agree_on_both_paths(lm, task):
    hook = "blocks.0.hook_resid_post"
    for probe, arguments in (
        (probes.patch_paths, ("L1H0", "k")),
        (probes.patch_subspace, (hook, torch.eye(32)[:, :8], "difference")),
        (probes.steer, (hook, torch.arange(32.0) / 9)),
    ):
        fast, plain = (probe(lm, task[:2], *arguments, method=method) for method in ("fast", "plain"))
        assert_close(fast.values, plain.values, equal_nan=True, **CLOSE)


def test_probes_of_one_token_take_the_one_that_decides(lm, task):
    shared = Task.from_text(lm, CLEAN[:1], CORRUPT[:1], ["New Delhi"], ["New York"])
    wanted = [log_prob(original(), tokenizer(), CLEAN[0], answer) for answer in (" New Delhi", " New York")]
    parts = probes.attribute_logits(lm, shared, "position")
    assert_close(parts.values.sum(), wanted[0] - wanted[1], **CLOSE)
    hypothesis = {"L0H0": torch.zeros(2, dtype=torch.long)}
    for probe, arguments in ((probes.attribute_logits, ()), (probes.scrub, (hypothesis,))):
        with pytest.raises(ProbeError, match="first_tokens"):
            probe(lm, task[2:], *arguments)
    cut = task[2:].first_tokens()
    assert_close(probes.scrub(lm, cut[[0, 0]], hypothesis).values[0], probes.logit_lens(lm, cut[0]).values[-1], **CLOSE)


def test_attention_goes_from_the_last_token_to_a_role(lm):
    task = Task.few_shot(lm, PAIRS, shots=2, n=3)
    assert task.roles == ["example input", "separator", "example output", "query", "last token"]
    scores = [probes.attention_scores(lm, task, role).select(measure="attention").values for role in task.roles]
    assert_close(sum(scores), torch.ones(2, 4))
    attribution = probes.attribute_attention(lm, task, "L1H2", key="query")
    assert_close(attribution.baselines["attention"], scores[3][1, 2])
    queries = [lm.tokenizer.decode(row[mask]) for row, mask in zip(task.tokens, task.mask("query"), strict=True)]
    assert queries == [prompt.split("\n")[-1][:-1] for prompt in task.clean]


def test_few_shot_prompts_and_their_counterfactuals(lm):
    tasks = {kind: Task.few_shot(lm, PAIRS, 3, 12, counterfactual=kind) for kind in ("shuffled", "query", "zero-shot")}
    task = tasks["shuffled"]
    assert sorted(task.right) == sorted(output for _, output in PAIRS)
    assert task.clean == tasks["query"].clean != Task.few_shot(lm, PAIRS, 3, 12, seed=1).clean
    for index, prompt in enumerate(task.clean):
        *examples, query = (tuple(line.split(": ")) for line in (prompt + " " + task.right[index]).split("\n"))
        assert len({*examples, query} & set(PAIRS)) == 4
        shuffled = [tuple(line.split(": ")) for line in task.corrupt[index].split("\n")[:-1]]
        assert [word for word, _ in shuffled] == [word for word, _ in examples]
        assert not set(shuffled) & set(PAIRS) and query[1] not in dict(shuffled).values()
        assert dict(PAIRS)[tasks["query"].corrupt[index].split("\n")[-1][:-1]] == task.wrong[index] != query[1]
        assert tasks["zero-shot"].corrupt[index] == query[0] + ":"


def test_what_has_no_meaning_is_refused(lm, task):
    bare = Task.few_shot(lm, PAIRS, 2, 2, counterfactual="zero-shot")
    assert probes.patch_activations(lm, bare, layers=0).axes["position"][:2] == ["query", "last token"]
    refusals = {
        "nothing in the place": lambda: probes.patch_activations(lm, bare, positions="example output"),
        "no 'example input'": lambda: probes.attribute_edges(lm, bare),
        "pattern cannot move": lambda: probes.patch_activations(lm, task, "pattern"),
        "no role 'verb'": lambda: probes.ablate(lm, task, "L0H0", positions="verb"),
        "leave at out": lambda: probes.logit_lens(lm, task, at=[0]),
        "first_tokens": lambda: probes.logit_lens(lm, task, metric=lambda logits, answers: logits[:, 0]),
        "no columns in common": lambda: probes.attribute_edges(lm, task, probes.Graph.of(lm, 5)),
        "needs wrong answers": lambda: probes.logit_lens(lm, Task.from_text(lm, CLEAN, CORRUPT, RIGHT)),
        "4 clean, 3 corrupt": lambda: Task.from_text(lm, CLEAN, CORRUPT[1:], RIGHT),
        "prompt 0.*both": lambda: Task.from_text(lm, ["a"], ["b"], ["Rome"], [" Rome"]),
        "give a list": lambda: Task.from_text(lm, "a", "b", "c"),
        "14 different inputs": lambda: Task.few_shot(lm, PAIRS, shots=12),
        "Pair 1": lambda: Task.few_shot(lm, [("a", "b"), ("c", None)]),
    }
    for message, call in refusals.items():
        with pytest.raises(ProbeError, match=message):
            call()
    both_ways = probes.load_model(unwrapped("bert"), tokenizer=tokenizer())
    with pytest.raises(ProbeError, match="later tokens"):
        Task.from_text(both_ways, ["!"], ["#"], ["$"])

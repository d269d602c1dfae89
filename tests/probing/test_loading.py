"""``load_model`` gives the user's own model, or says why it cannot."""

import json
import subprocess
from copy import deepcopy

import httpx
import peft
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

import probes

SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
TOKENS = torch.randint(3, 40, (4, 9), generator=torch.Generator().manual_seed(1))
ANSWERS = torch.arange(3, 11).view(4, 2)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        yield


def tiny(family="gpt2", **settings):
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight += 0.15 * torch.randn_like(weight)
    return model


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, **settings)).eval()


def words(**special):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(40)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def switched_off():
    model = lora(tiny())
    model.base_model.disable_adapter_layers()
    return model


def with_a_trained_output_layer():
    model = lora(tiny("llama"), modules_to_save=["lm_head"])
    model.lm_head.modules_to_save.default.weight *= 2
    return model


MODELS = {
    "plain": tiny,
    "unscaled attention": lambda: tiny(scale_attn_weights=False),
    "attention scaled by layer": lambda: tiny(scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True),
    "a LoRA on GPT-2's fused projections": lambda: lora(tiny()),
    "a LoRA on Pythia's, out of its wrapper": lambda: lora(tiny("gpt_neox")).get_base_model(),
    "a LoRA and unscaled attention": lambda: lora(tiny(scale_attn_weights=False)),
    "a LoRA on a tied embedding": lambda: lora(tiny(), target_modules=["wte"]),
    "a LoRA that is switched off": switched_off,
    "a DoRA": lambda: lora(tiny("llama"), target_modules=["q_proj", "o_proj"], use_dora=True),
    "a trained output layer": with_a_trained_output_layer,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_probe_measures_the_user_s_model_and_leaves_it_as_it_was(kind):
    model = MODELS[kind]()
    logits = model(TOKENS).logits
    weights = deepcopy(model.state_dict())
    lm = probes.load_model(model.train())
    assert model.training
    assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert_close(model.eval()(TOKENS).logits, logits, atol=0, rtol=0)
    assert_close(lm(TOKENS), logits, atol=1e-4, rtol=0)
    found = probes.patch_activations(lm, TOKENS, TOKENS.flip(0), ANSWERS, "z")
    assert_close(found.baselines["clean"], -logits[:, -1].gather(1, ANSWERS).diff().mean(), atol=1e-4, rtol=0)


def test_a_folder_wins_over_an_alias_and_may_hold_an_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny("gpt_neox")
    model.save_pretrained("pythia-70m")
    words(eos_token="w2").save_pretrained("pythia-70m")
    for name in ("pythia-70m", "./pythia-70m"):
        assert_close(probes.load_model(name)(TOKENS), model(TOKENS).logits, atol=1e-4, rtol=0)
    adapted = lora(transformers.AutoModelForCausalLM.from_pretrained("pythia-70m"))
    adapted.save_pretrained("gpt2")
    lm = probes.load_model(tmp_path / "gpt2")
    assert_close(lm(TOKENS), adapted(TOKENS).logits, atol=1e-4, rtol=0)
    assert lm.to_tokens("w5 w6").tolist() == [[5, 6]]
    stored = "gpt2/adapter_model.safetensors"
    save_file({name: weight for name, weight in load_file(stored).items() if "layers.1" not in name}, stored)
    with pytest.raises(probes.ProbeError, match="lacks 2 of its weights"):
        probes.load_model("gpt2")


@pytest.mark.parametrize(
    ("special", "start"),
    [({"eos_token": "w2"}, []), ({"unk_token": "w0"}, []), ({"bos_token": "w2", "eos_token": "w2"}, [2])],
)
def test_no_bos_is_invented(special, start):
    tokenizer = words(**special)
    lm = probes.load_model(tiny(), tokenizer=tokenizer)
    assert lm.to_tokens("w5 w6").tolist() == [[*start, 5, 6]]
    assert lm.tokenizer.bos_token == special.get("bos_token") and len(lm.tokenizer) == 40
    assert tokenizer.special_tokens_map == special


def test_a_model_that_the_bridge_changes_is_refused():
    """An untrained token, far below the others, does not widen the tolerance."""
    model = tiny(tie_word_embeddings=False)
    model.lm_head.weight[39] *= 1e4

    class Muted(type(model.transformer.h[0].attn)):
        def forward(self, *args, **options):
            output, pattern = super().forward(*args, **options)
            return 0.9 * output, pattern

    # It passes for a part of the library, so only the logits can tell.
    Muted.__module__ = type(model).__module__
    model.transformer.h[1].attn.__class__ = Muted
    with pytest.raises(probes.ProbeError, match="logits are off by"):
        probes.load_model(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_rounding_in_another_type_is_no_fault(dtype):
    model = lora(tiny())
    lm = probes.load_model(model, dtype=dtype)
    assert_close(lm(TOKENS), model(TOKENS).logits.to(dtype), atol=0.1, rtol=0)


def test_a_multimodal_model_installs_nothing(tmp_path, monkeypatch):
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    text = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    started = []
    monkeypatch.setattr(subprocess, "check_call", lambda command, **_: started.append(command))
    assert_close(probes.load_model(tmp_path)(TOKENS), model(TOKENS).logits, atol=1e-4, rtol=0)
    assert started == []


def test_the_hub_s_advice_for_a_gated_model_is_passed_on(monkeypatch):
    def gated(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "https://hub.invalid"))
        raise GatedRepoError("401 Client Error.\n\nAccess is restricted. Please log in.", response=response)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gated)
    with pytest.raises(probes.ProbeError, match=r"gated repo.*someone/gated.*Please log in"):
        probes.load_model("someone/gated")


def test_mistakes_are_named(tmp_path, unchecked):
    hooked = tiny()
    hooked.transformer.h[0].attn.c_attn.register_forward_hook(lambda *_: None)
    diverged = tiny()
    diverged.transformer.wpe.weight[-1, 0] = torch.nan
    prompted = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    tiny("llama").model.save_pretrained(tmp_path / "headless")
    transformers.GPT2Config(n_embd=65_536, n_head=64, n_layer=40).save_pretrained(tmp_path / "huge")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    for source, options, cause in (
        (hooked, {}, "c_attn has a PyTorch hook"),
        (diverged, {}, "wpe.weight holds NaN"),
        (prompted, {}, "virtual tokens"),
        (tiny().transformer, {}, "GPT2Model is not a language model"),
        (probes.load_model(tiny()), {}, "already wrapped"),
        (tmp_path / "headless", {}, "lm_head.weight, which would be random"),
        (tmp_path / "huge", {}, "choose a smaller model"),
        (tmp_path / "huge", {"revision": "step1"}, "leave revision out"),
        (tmp_path / "code", {}, "custom code"),
        ("./absent", {}, "not a folder"),
        (3, {}, "a name, a folder"),
        (tiny(), {"device": "gpu"}, "no device 'gpu'"),
        (tiny(), {"dtype": "float"}, "torch.float32"),
        (tiny(), {"tokenizer": "gpt2"}, "AutoTokenizer"),
    ):
        with pytest.raises(probes.ProbeError, match=cause):
            probes.load_model(source, **options)

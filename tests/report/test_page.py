"""The page of a model that fails, as a reader uses it."""

import re

import pytest
import torch

import mechicl
from mechicl.report.program import fit_briefly
from mechicl.studies.failure.factors import Pass
from mechicl.studies.failure.interventions import with_decided_lookup, with_equal_output_weights
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.unembedding import folded_unembedding

pytestmark = pytest.mark.slow

CHECKPOINT = "omniglot-zipf-2l"


@pytest.fixture(scope="module")
def written(report):
    return report(CHECKPOINT)


@pytest.fixture(scope="module")
def model():
    return mechicl.load(CHECKPOINT).requires_grad_(False)


@pytest.fixture
def page(browse, written):
    return browse(written)


def episode(page):
    return torch.tensor([page.evaluate("mechicl.episode()")])


def assert_logits(page, expected):
    """The page's logits, and the answer that it shows."""
    torch.testing.assert_close(torch.tensor(page.evaluate("mechicl.logits()")), expected[0, -1], atol=0.01, rtol=0)
    assert f"It answers label {expected[0, -1].argmax()} " in page.inner_text("#outcome")


def shown(page):
    return page.evaluate("mechicl.episode()"), page.inner_text("#outcome"), page.inner_text("#tokens")


def swapped(tokens):
    labels = tokens[:, 1::2]
    result = tokens.clone()
    result[:, 1::2] = labels.unique().sum() - labels
    return result


def test_its_logits_attention_ablation_and_patches_are_pytorch_s(page, model):
    for ranks in ((1, 10), (12_701, 12_800), "untrained"):
        tokens = mechicl.sample_episodes(model, "icl", 1, seed=5, label_ranks=ranks).tokens
        logits = torch.tensor(page.evaluate("tokens => mechicl.logits(tokens)", tokens[0].tolist()))
        torch.testing.assert_close(logits, model(tokens)[0, -1], atol=0.01, rtol=0)
    logits, cache = model.run_with_cache(episode(page))
    assert_logits(page, logits)
    assert re.search(r"tall bars on the right label.*Its strength is 0\.\d\d", page.inner_text("#about-attention"))
    for look, position, pattern in [("L1H3", 16, cache["pattern", 1][0, 3]), ("L0", 7, cache["pattern", 0][0].mean(0))]:
        page.select_option("#look", look)
        page.select_option("#from", str(position))
        weights = torch.tensor([float(text or 0) for text in page.locator(".weight").all_inner_texts()])
        torch.testing.assert_close(weights, pattern[position], atol=0.006, rtol=0)
    assert "is no label" in page.evaluate(
        "() => { try { mechicl.logits(mechicl.episode().with(1, -1)) } catch (error) { return error.message } }"
    )

    tokens = episode(page)
    _, usual = model.run_with_cache(mechicl.sample_episodes(model, "icl", 512, label_ranks=(800, 1200)).tokens)

    def off(z, hook):
        z[:, :, 2] = usual[hook.name].mean(dim=0)[:, 2]

    page.click("#heads [value=L0H2]")
    with model.hooks([("blocks.0.attn.hook_z", off)]):
        assert_logits(page, model(tokens))
        _, other = model.run_with_cache(swapped(tokens))
        for site, part, at, name, index in [
            ("z", "L1H4", "query", "blocks.1.attn.hook_z", (0, -1, 4)),
            ("pattern", "L1", "all", "blocks.1.attn.hook_pattern", (0,)),
            ("mlp", "L0", "labels", "blocks.0.hook_mlp_out", (0, slice(1, None, 2))),
            ("stream", "L1", "labels", "blocks.1.hook_resid_pre", (0, slice(1, None, 2))),
        ]:

            def patch(activation, hook, index=index):
                activation[index] = other[hook.name][index]

            for field, value in {"site": site, "part": part, "at": at}.items():
                page.select_option(f"#patch-{field}", value)
            assert_logits(page, model.run_with_hooks(tokens, fwd_hooks=[(name, patch)]))


def test_the_terms_are_the_program_s_and_the_mends_are_the_explanation_s(browse, written, model, tmp_path):
    # No cause explains this model's failure under the commonest labels, so the page is given one.
    cause = '"causes": {"1 to 10": {"mend": "lookup", "closed": 1}, '
    (tmp_path / "r.html").write_text(written.read_text("utf-8").replace('"causes": {', cause), "utf-8")
    page = browse(tmp_path / "r.html")
    lengths = folded_unembedding(model)[0].norm(dim=1)
    program = fit_briefly(model, 64, seed=0)
    reference = Reference(model, seed=0)
    for name in ("rarest", "commonest"):
        page.click(f"#experiments [value={name}]")
        tokens = episode(page)
        expected = program.terms(tokens)
        found = page.evaluate("mechicl.terms()")
        assert found["outside"] == pytest.approx(expected.pop("outside").item(), abs=0.01)
        for terms in found["terms"]:
            pair = tokens[0, 1::2].tolist().index(terms["label"])
            assert all(terms[key] == pytest.approx(each[0, pair].item(), abs=0.01) for key, each in expected.items())
        assert page.locator("#term-copy td").all_inner_texts() == [f"{each['copy']:z.1f}" for each in found["terms"]]
        run = Pass.of(reference, tokens)
        signs = {
            "rarest": f"The answer's have {lengths[run.logits.argmax()] * model.cfg.d_model**0.5:.0f}.",
            "commonest": f"and {run.attention.item():.0%} after.",
        }
        assert page.inner_text("#happened").endswith(signs[name])
        page.check("#mend-lookup")
        assert_logits(page, with_decided_lookup(reference, tokens, run)[:, None])
        page.uncheck("#mend-lookup")
        page.check("#mend-lengths")
        assert_logits(page, with_equal_output_weights(reference, run)[:, None])


def test_each_experiment_says_what_the_model_did(page, model):
    morals = {"head": "tie each label", "rarest": "output weights", "commonest": "commonest", "memory": "overrules"}
    tags = {}
    for name, moral in morals.items():
        page.click(f"#experiments [value={name}]")
        tags[name] = page.inner_text("#outcome-tag")
        said = [int(each) for each in re.findall(r"answered label (\d+)", page.inner_text("#happened"))]
        assert moral in page.inner_text("#moral") and "no clear" not in page.inner_text("#moral")
        assert name == "head" or said[1] == model(episode(page))[0, -1].argmax()
        if name == "rarest":
            page.click("#stages [value=mended]")
            assert page.inner_text("#outcome-tag") == "Right"
        page.click("#stages [value=before]")
        assert said[0] == model(episode(page))[0, -1].argmax() and page.inner_text("#outcome-tag") == "Right"
    assert tags["rarest"] == tags["commonest"] == "Selection failure" and tags["memory"] == "Wrong label"

    # The opening text, the table and the experiment give one value for one quantity.
    band, *quoted = re.search(r"ranks ([\d, to]+), .*? (\d+)% .*? (\d+)%", page.inner_text("#finding")).groups()
    row = page.locator(f"tr:has-text('ICL, held-out classes'):has(td:text-is('{band}'))")
    in_table = [float(cell.split()[0]) for cell in row.locator("td").all_text_contents()[2:4]]
    assert in_table == pytest.approx([int(each) / 100 for each in quoted])
    page.click("#experiments [value=commonest]")
    failures = int(re.search(r"(\d+)% after", page.inner_text("#saw"))[1]) / 100
    assert band == "1 to 10" and failures == pytest.approx(in_table[0] - in_table[1], abs=0.011)


def test_a_drawing_by_mouse_or_by_keys_goes_through_the_encoder_and_the_address(page, model):
    page.click("#experiments [value=draw]")
    page.locator("#pad").scroll_into_view_if_needed()
    box = page.locator("#pad").bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 0.2 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 0.2 * box["height"], steps=3)
    page.mouse.up()
    for key in ("Space", *["ArrowDown"] * 5, "Space"):
        page.locator("#pad").press(key)
    page.reload()
    tokens = episode(page)
    drawn = (tokens[0] >= 2**30).nonzero().flatten().tolist()
    pixels = torch.tensor([page.evaluate("token => mechicl.pixels(token)", int(tokens[0, each])) for each in drawn])
    assert len(pixels.unique(dim=0)) == 5
    assert (pixels[-1, 21, 22:83] == 0).all() and (pixels[-1, 21:51, 83] == 0).all() and pixels[-1, 60:].all()
    own = model.tokenize(pixels.float()[[0, 1, 2, 3, 4, 0, 0, 0, 0]][None], tokens[:, 1::2])
    tokens[0, drawn] = own[0, :10:2]
    assert_logits(page, model(tokens))


def test_a_finger_draws_and_slides_on_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 667})
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})

    def swipe(selector, *shares):
        box = page.locator(selector).first.bounding_box()
        first, *rest = [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in shares]
        session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [first]})
        for point in rest:
            session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def is_in_sight(selector):
        box = page.locator(selector).bounding_box()
        return box["y"] >= 0 and box["y"] + box["height"] <= 667

    page.click("#experiments [value=commonest]")
    assert is_in_sight("#moral")
    page.click("#experiments [value=draw]")
    assert is_in_sight("#pad") and is_in_sight("#drawing-moral")
    place = page.locator("#pad").bounding_box()
    swipe("#pad", (0.5, 0.2), (0.5, 0.5), (0.5, 0.8))
    pixels = torch.tensor(page.evaluate("mechicl.pixels(mechicl.episode().at(-1))"))
    assert (pixels[22:83, 52] == 0).all() and pixels[:, :45].all()
    assert page.locator("#pad").bounding_box() == place

    before = shown(page)
    page.locator("#ranks").scroll_into_view_if_needed()
    swipe("#ranks input[type=range]", (0.6, 0.5), (0.3, 0.5), (0, 0.5))
    page.wait_for_url(re.compile(r"\.12799\."))
    page.go_back()
    assert shown(page) == before


def test_back_undoes_one_whole_change_and_an_address_holds_it(page, written):
    slider = page.locator("#ranks input[type=range]").first

    def drag():
        slider.scroll_into_view_if_needed()
        box = slider.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 10)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] + 5, box["y"] + 10, steps=4)
        page.mouse.up()
        assert episode(page)[0, 1::2].max() < 100 and page.inner_text("#outcome-tag") == "Selection failure"

    def hold_a_key():
        for _ in range(3):
            page.keyboard.down("ArrowLeft")
        page.keyboard.up("ArrowLeft")

    def pick():
        page.locator("#tokens button").last.press("Enter")
        page.locator("#from-training input").first.press("Space")

    seen = []
    for step in (
        drag,
        hold_a_key,
        pick,
        lambda: page.check("#patch-on"),
        lambda: page.click("#roles [value=induction]"),
    ):
        seen.append(shown(page))
        step()
        assert shown(page) != seen[-1]
    last = shown(page)
    page.click("nav a[href='#words']")
    address = page.url
    for earlier in reversed(seen):
        page.go_back()
        assert shown(page) == earlier
    page.goto(address)
    assert shown(page) == last and page.is_hidden("#bad-address")
    for damaged in (address[: address.index("=") + 20], address.replace("off=", "off=<b>"), f"{address}&drawing0=z"):
        page.goto(damaged)
        assert shown(page) == seen[0] and "does not fit" in page.inner_text("#bad-address")

    # An open editor follows Back.
    page.locator("#tokens button").last.click()
    own = page.locator("#tokens .edited").count()
    page.locator("#all-alike").uncheck()
    page.locator("#from-training input").first.check()
    page.click("#done")
    page.locator("#tokens button").last.click()
    page.locator("#all-alike").check()
    assert page.locator("#tokens .edited").count() == 1
    page.go_back()
    assert page.locator("#tokens .edited").count() == own == 5


def test_it_can_be_read_on_a_phone_on_paper_and_in_forced_colours(page):
    page.click("#experiments [value=draw]")
    page.click("#tables summary")
    for width in (1280, 700, 360):
        page.set_viewport_size({"width": width, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        sizes = page.evaluate(
            """[...document.querySelectorAll('.chart svg')].map(svg =>
            svg.getBoundingClientRect().width / svg.viewBox.baseVal.width
            * Math.min(...[...svg.querySelectorAll('text')].map(text => parseFloat(text.style.fontSize))))"""
        )
        assert len(sizes) == 1 and min(sizes) >= 11
    fits = page.locator(".box").evaluate_all("all => all.map(each => each.scrollWidth <= each.clientWidth)")
    assert fits == [True] * 11
    assert not re.search(r"[-−]0\.0+\b", page.inner_text("main"))

    def style(selector, name):
        return page.locator(selector).first.evaluate("(each, name) => getComputedStyle(each)[name]", name)

    page.emulate_media(media="print")
    assert style(".bar", "printColorAdjust") == "exact"
    page.emulate_media(media="screen", forced_colors="active")
    assert style(".bar", "backgroundColor") == style("body", "color")


def test_stand_ins_are_marked_and_real_pictures_need_no_flag(browse, report, written, omniglot):
    def pictures(page):
        page.evaluate("Promise.all([...document.images].map(each => each.decode()))")
        return set(page.locator("#tokens .picture").evaluate_all("all => all.map(each => each.outerHTML)"))

    page = browse(written)
    assert len(pictures(page)) == page.inner_text("#tokens").count("stand-in") == 9
    assert f"--checkpoint {CHECKPOINT} --data omniglot" in page.inner_text("#stand-ins")
    page = browse(report(CHECKPOINT, episodes=2, cache=omniglot.parent))
    assert len({each for each in pictures(page) if "image/png" in each}) == 9
    assert "stand-in" not in page.inner_text("body")

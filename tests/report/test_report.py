import json
import re
import shutil

import pytest
import torch
from matplotlib.figure import Figure

import mechicl
import probes
from mechicl.cli.report import main
from mechicl.studies.shared.bands import Band
from mechicl.task.images.download import OMNIGLOT_HASHES
from mechicl.task.patterns import position_groups

WIDTHS = [1280, 360]


def report(out, *flags):
    main([*map(str, flags), "--device", "cpu", "--out", str(out)])
    return out


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """On a machine without Omniglot."""
    folder = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MECHICL_CACHE", str(folder / "cache"))
        report(folder / "r.html", "--checkpoint", "omniglot-zipf-2l", "--episodes", 64)
    assert not (folder / "cache").exists() and (folder / "r.html").stat().st_size < 3e6
    return folder / "r.html"


def shown(page):
    return page.input_value("#episode"), page.inner_text("#outcome"), page.locator(".weight").all_inner_texts()


def pictures(page):
    assert (
        page.evaluate("[...document.querySelectorAll('#tokens img')].map(each => each.naturalWidth > 0)") == [True] * 9
    )
    return page.evaluate("[...document.querySelectorAll('#tokens img')].map(each => each.src)")


@pytest.mark.slow
def test_the_page_has_every_section_and_its_tables(written):
    page = written.read_text("utf-8")
    assert all(f'id="{section}"' in page for section in ("evidence", "forecast", "repairs"))
    assert page.count("<thead>") > 1


@pytest.mark.slow
def test_the_viewer_shows_the_model_s_own_numbers(browse, written):
    page = browse(written)
    model = mechicl.load("omniglot-zipf-2l")
    logits, cache = model.run_with_cache(Band.at(model.sampler.layout, (11, 100)).episodes(model, 21, 1).tokens[4])
    page.select_option("#episode", index=4)
    for layer, head, position in [(1, 3, 16), (0, 2, 7)]:
        page.select_option("#head", f"L{layer}H{head}")
        page.locator("#tokens button").nth(position).click()
        weights = torch.tensor([float(text) for text in page.locator(".weight").all_inner_texts()])
        torch.testing.assert_close(weights, cache["pattern", layer][0, head, position], atol=0.008, rtol=0)
        bars = page.evaluate("[...document.querySelectorAll('.bar')].map(each => parseFloat(each.style.height) / 100)")
        assert bars == pytest.approx(weights.tolist(), abs=0.006)
    label, _, logit, *_ = page.locator("#predictions tr:nth-child(2) td").all_inner_texts()
    assert int(label.split()[0]) == logits[0, -1].argmax()
    assert float(logit) == pytest.approx((logits[0, -1].max() - logits[0, -1, :12_800].mean()).item(), abs=0.051)


@pytest.mark.slow
def test_it_opens_on_the_finding_and_on_a_failure_with_marked_stand_ins(browse, written):
    page = browse(written)
    assert page.locator("#finding svg").count() == 1
    answer, right = re.match(r"The model answered (\d+); the right label is (\d+)\.", shown(page)[1]).groups()
    labels = re.findall(r"label\s(\d+)", page.inner_text("#tokens"))
    assert right in labels and answer not in labels and "this is the selection failure" in shown(page)[1]
    assert len(set(pictures(page))) == page.inner_text("#tokens").count("stand-in") == 9
    assert "--checkpoint omniglot-zipf-2l --data omniglot" in page.inner_text("#stand-ins")


@pytest.mark.slow
def test_one_quantity_has_one_value(browse, written):
    page = browse(written)
    band, *quoted = re.search(
        r"rank ([\d, to]+), .*? (\d+)% .*? (\d+)%.*? (\d+)%", page.inner_text("#finding")
    ).groups()
    [row] = page.locator(f"tr:has-text('ICL, held-out classes'):has(td:text-is('{band}'))").all()
    in_table = [float(cell.split()[0]) for cell in row.locator("td").all_inner_texts()[2:]]
    assert in_table == pytest.approx([int(each) / 100 for each in quoted])


@pytest.mark.slow
def test_back_returns_to_the_episode_that_was_shown(browse, written):
    page = browse(written)
    page.select_option("#episode", index=4)
    page.locator("#tokens button").nth(7).click()
    chosen = shown(page)
    for leave in (
        lambda: page.goto("about:blank"),
        lambda: page.click("nav a[href='#words']"),
        lambda: page.select_option("#episode", index=9),
    ):
        leave()
        page.go_back()
        page.wait_for_selector("#episode")
        assert shown(page) == chosen
    page.reload()
    assert shown(page) == chosen


@pytest.mark.slow
def test_focus_is_not_selection_and_zero_has_no_sign(browse, written):
    page = browse(written)
    page.locator("#head").focus()
    page.keyboard.press("Tab")
    first = page.locator("#tokens button").first
    last = page.locator("#tokens button").last
    looks = [
        (each.evaluate("each => getComputedStyle(each).outlineStyle"), "from" in each.inner_text())
        for each in (first, last)
    ]
    assert looks == [("dashed", False), ("none", True)]
    for index in range(page.locator("#episode option").count()):
        page.select_option("#episode", index=index)
        text = page.evaluate(
            "[...document.querySelectorAll('td, text, p, li')].map(each => each.textContent).join(' ')"
        )
        assert not re.search(r"[-−]0\.0+\b", text)


@pytest.mark.slow
@pytest.mark.parametrize("width", WIDTHS)
def test_the_charts_can_be_read(browse, written, width):
    page = browse(written)
    page.set_viewport_size({"width": width, "height": 740})
    page.click("#evidence summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    sizes = page.evaluate(
        """[...document.querySelectorAll('svg')].map(svg =>
        svg.getBoundingClientRect().width / svg.viewBox.baseVal.width
        * Math.min(...[...svg.querySelectorAll('text')].map(text => parseFloat(text.style.fontSize))))"""
    )
    assert sizes[0] >= 11


def test_a_line_style_and_a_role_s_colour_mean_the_same_in_every_diagram():
    model = mechicl.load("omniglot-zipf-2l")
    graph = probes.Graph.of(model, 17, position_groups())
    pairs = mechicl.sample_pairs(model, "swap-labels", 4)
    scores = probes.attribute_edges(model, *pairs.arguments, graph, steps=0)
    roles = {"first": ["L0H1"], "second": ["L1H0"]}
    looks = []
    last = probes.Edge("L1H0", "logits", "query")
    for edges in ([last], [last, probes.Edge("L0H1", "L1H0.k", "label")]):
        probes.Circuit(graph, graph.mask(edges), scores).draw(ax := Figure().subplots(), roles=roles)
        key = dict(
            zip((text.get_text() for text in ax.get_legend().texts), ax.get_legend().legend_handles, strict=True)
        )
        looks.append((key["at query"]._unscaled_dash_pattern, key["second"].get_facecolor()))
    assert looks[0] == looks[1]


def test_names_stay_text_and_a_model_without_icl_says_so(browse, smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "<b id=x>&amp;" / "script>")
    page = browse(report(tmp_path / "r.html", "--checkpoint", run, "--episodes", 64))
    assert page.inner_text("h1") == str(run) and page.locator("#x").count() == 0
    assert pictures(page) and "stand-in" not in page.inner_text("body")


@pytest.mark.slow
def test_a_damaged_copy_of_omniglot_costs_only_the_pictures(call, tmp_path, monkeypatch):
    monkeypatch.setenv("MECHICL_CACHE", str(tmp_path))
    (tmp_path / "omniglot").mkdir()
    for name in OMNIGLOT_HASHES:
        (tmp_path / "omniglot" / name).write_text("cut short")
    code, out, err = call("report", "--checkpoint", "omniglot-zipf-2l", "--episodes", 2, "--json")
    assert (code, json.loads(out)["pictures"]) == (0, False) and "images_background.zip" in err


@pytest.mark.slow
@pytest.mark.slow
def test_omniglot_s_pictures_need_no_flag(browse, omniglot, written, tmp_path, monkeypatch):
    page = browse(written)
    page.select_option("#episode", index=0)
    stand_ins = pictures(page)
    monkeypatch.setenv("MECHICL_CACHE", str(omniglot.parent))
    page = browse(report(tmp_path / "r.html", "--checkpoint", "omniglot-zipf-2l", "--episodes", 2))
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 740})
        assert not set(pictures(page)) & set(stand_ins) and "stand-in" not in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= width

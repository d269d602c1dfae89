import json

import pytest

from mechicl.runs.storage import read_tensors

SWEEP = 'studies = ["zipf"]\npreset = "smoke"\nseeds = 2\np-bursty = 1\ninvert = false\n\n[grid]\nlayers = [1, 3]\n'


def planned(call, *flags):
    return [run["config"] for run in json.loads(call("sweep", *flags, "--dry-run", "--json")[1])["runs"]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_means_what_its_flags_mean(call, tmp_path, encoding, newline):
    (tmp_path / "sweep.toml").write_text(SWEEP, encoding, newline=newline)
    expected = planned(
        call, "zipf", "--preset", "smoke", "--seeds", "2", "--p-bursty", "1", "--no-invert", "--grid", "layers=1,3"
    )
    assert planned(call, "--config", "sweep.toml") == expected and len(expected) == 24


def test_flags_override_the_file(call, tmp_path):
    (tmp_path / "sweep.toml").write_text(SWEEP)
    runs = planned(call, "labels", "--config", "sweep.toml", "--seeds", 1, "--invert", "--grid", "layers=5")
    assert [(run["labels_per_class"], run["layers"], run["invert"], run["p_bursty"]) for run in runs] == [
        (labels, 5, True, 1) for labels in (1, 2, 5, 10)
    ]


@pytest.mark.filterwarnings("error")
def test_a_flag_replaces_the_file_s_axis_and_an_axis_its_value(call, tmp_path):
    (tmp_path / "a.toml").write_text("seeds = 1\nsteps = 1e4\n[grid]\nalpha = [0, 1]")
    runs = planned(call, "--config", "a.toml", "--alpha", 2, "--grid", "steps=1,2")
    assert [(run["alpha"], run["steps"]) for run in runs] == [(2, 1), (2, 2)]


def test_paths_count_from_the_file(call, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "a.toml").write_text('data = "my drawings"')
    assert planned(call, "zipf", "--config", "sub/a.toml")[0]["data"] == str(tmp_path / "sub" / "my drawings")
    (tmp_path / "sub" / "a.toml").write_text('seeds = 1\n[grid]\ndata = ["a,b"]')
    assert [run["data"] for run in planned(call, "--config", "sub/a.toml")] == [str(tmp_path / "sub" / "a,b")]


def test_a_stored_config_reproduces_its_run(call, tmp_path):
    (tmp_path / "a.toml").write_text('preset = "smoke"\nsteps = 5\nclasses = 8\nseed = 3\nalpha = 0.5\nout = "first"')
    assert (
        call("train", "--config", "a.toml")[0]
        == call("train", "--config", "first/config.json", "--out", "again")[0]
        == 0
    )
    assert (tmp_path / "first/config.json").read_text() == (tmp_path / "again/config.json").read_text()
    first, again = (read_tensors(tmp_path / name / "model.safetensors")[0] for name in ("first", "again"))
    assert all(first[name].equal(again[name]) for name in first)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rat = 1", "no key 'learning_rat': the nearest is 'learning_rate'"),
        (b"lr = 1", "the nearest is 'learning_rate'"),
        (b'preset = "huge"', "use one of quick"),
        (b"seeds = 2", "is for sweeps"),
        (b"steps = 1.5", "invalid int value"),
        (b"alpha = [0, 1]", "lists values under [grid]"),
        (b"joint = 1", "write true or false"),
        (b"data = omniglot", "put text in quotes"),
        ("steps = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named(call, tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    status, _, err = call("train", "--config", "bad.toml")
    assert (status, err.count("\n")) == (2, 1) and message in err and "bad.toml" in err

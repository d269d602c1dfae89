import pytest

from probes import ProbeError
from probes.tasks.files import read_task_file

WORDS = {"input": ["null", "true", "007"], "output": ["NA", "a, b", "é"]}
CSV = 'input,output\nnull,NA\ntrue,"a, b"\n007,é\n'
LINES = ['{"input": "null", "output": "NA"}', '{"output": "a, b", "input": "true"}', '{"input": "007", "output": "é"}']


def read(tmp_path, name, text, columns=None):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_task_file(tmp_path / name, columns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "My words;;\n\n Input ;OUTPUT;\nnull;NA;\n;;\ntrue;a, b;\n007;é;"),
        ("a.csv", 'sep=,\n,input,output\n0, null, NA\n1, true, "a, b"\n2, 007, é\n'),
        ("a.tsv", "output\tinput\nNA\tnull\na, b\ttrue\né\t007\n"),
        ("a.csv", CSV.replace("é", "e\u0301")),
        ("a.json", f"[{', '.join(LINES)}]"),
        ("a.jsonl", "\n\n".join(LINES)),
    ],
)
def test_a_file_as_it_is_really_saved_gives_its_words(tmp_path, name, text):
    assert read(tmp_path, name, text) == WORDS


def test_other_names_are_mapped_and_answers_keep_their_spaces(tmp_path):
    found = read(tmp_path, "a.csv", "clean,corrupted,Label\na,b, c \n", {"corrupt": "corrupted", "right": "label"})
    assert found == {"clean": ["a"], "corrupt": ["b"], "right": [" c"]}
    assert read(tmp_path, "a.csv", "clean, corrupt, right\na, b, c\n")["corrupt"] == ["b"]
    assert read(tmp_path, "a.jsonl", '{"input": 1.50, "output": 3}') == {"input": ["1.50"], "output": ["3"]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "x,\n", "line 5, has no output"),
        ("a.csv", CSV + "x,Washington, D.C.\n", "line 5, has more cells"),
        ("a.csv", CSV + 'x,"y\nz,w\n', "line 5, is no valid row"),
        ("a.csv", "country,capital\na,b\n", "'country', 'capital'.*--columns input="),
        ("a.csv", "clean,corrupted,correct_idx\na,b,c\n", "--columns corrupt="),
        ("a.csv", "clean,corrupt,right,wrong\na,b,c,d\n\na,b,c,c\n", "line 4, has 'c' as both"),
        ("a.json", '{\n "input": ["a"],\n "output": ["b"]\n}', "write a list"),
        ("a.csv", "input,output,input\na,b,c\n", "two columns"),
        ("a.csv", "input,output\n", "no rows"),
        ("a.csv", CSV.encode("cp1252"), "UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "UTF-8"),
        ("a.xlsx", "PK", "save it as .csv"),
        ("a.json", '[{"input": "a", "output": "b"}, {"input": true, "output": "b"}]', "item 2, has true"),
        ("a.jsonl", LINES[0] + "\n{", "line 2, is not valid JSON"),
        pytest.param("a.csv", "input,output\n" + "a,b\n" * 5_000_001, "limit", id="too long"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(ProbeError, match=message):
        read(tmp_path, name, text)

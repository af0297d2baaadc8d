import functools
import hashlib
import http.server
import json
import threading
from collections import Counter
from pathlib import Path

import pytest

from poetry_data import TINY_POETRY, make_random_poems, write_poems
from rehearse.datamodules.poetry import download
from rehearse.datamodules.poetry.cleaning import Poem, clean_record, load_poems, unify_script
from rehearse.datamodules.poetry.prosody import analyze_prosody, get_tone_table
from rehearse.datamodules.poetry.readers import Record, find_files
from rehearse.datamodules.poetry.script import simplify
from rehearse.datamodules.poetry.split import index_poems, split_poems
from rehearse.datamodules.poetry.vocabulary import Vocabulary
from rehearse.models.poetry.coherence import compute_coherence
from rehearse.storage.lineage import Lineage
from run_files import assert_same_state

TITLE = "登鸛雀樓"
TEXT = "白日依山盡，黃河入海流。欲窮千里目，更上一層樓。"
ASCII = TEXT.replace("，", ", ").replace("。", ".")
FILES = {
    "a.json": json.dumps([{"title": TITLE, "paragraphs": [TEXT[:12], TEXT[12:]]}]),
    "b.JSON": "\ufeff" + json.dumps({"Title": TITLE, "content": TEXT[:-1].replace("。", "，").split("，")}),
    "c.jsonl": "\r\n" + json.dumps({"title": TITLE, "text": TEXT}) + "\r\n\r\n",
    "d.csv": f'"题目","朝代","作者","内容"\r\n"{TITLE}","唐","王之渙","{TEXT}"\n',
    "e.csv": f"My poems;\n\nTITLE; Text\n;\n{TITLE};{ASCII}\n",
    "f.tsv": f"title\ttext\n{TITLE}\t{TEXT}",
    "g.txt": f"\ufeff{TITLE}：{TEXT}\r\n\r\n",
    "h.txt": f"{TITLE}:{ASCII}",
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_same_poem(name):
    Path(name).write_bytes(FILES[name].encode())
    assert load_poems(find_files(Path()), "utf-8", "auto")[0] == [Poem(TITLE, TEXT, "五绝")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("白日依山盡（一作「〖1〗\n近（又作）」。），黃河入海流。[欲]窮千里目，更上一層樓。", TEXT),
        (TEXT.replace("白", "𤾉"), TEXT.replace("白", "𤾉")),
        (TEXT.replace("流。", "流？"), TEXT),
        *((TEXT.replace("山", lost), "with lost characters") for lost in ("□", "?", "{巩/言}", "\ue829")),
        (TEXT + "（見", "with a bracket that never closes"),
        ("（缺）", "empty"),
    ],
)
def test_cleaning(body, expected):
    result = clean_record(Record("橫吹曲辭 關山月二首（并序） 二", body))
    assert result == (Poem("關山月", expected, "五绝") if expected.endswith("。") else expected)


def test_fragments_and_ci_are_not_regular():
    assert clean_record(Record("句", TEXT)).form == clean_record(Record("生查子", TEXT, tune=True)).form == "free"


def test_versions_of_poem_never_cross_split():
    originals = [clean_record(Record(*poem)) for poem in make_random_poems(200)]
    sharing = [p._replace(text=simplify(p.lines[0]) + p.text[len(p.lines[0]) : -3] + "乃至。") for p in originals]
    reworded = [p._replace(text="，".join(line[:2] + "乃" + line[3:] for line in p.lines) + "。") for p in originals]
    family = {poem: index % 200 for index, poem in enumerate(originals + sharing + reworded)}
    splits = split_poems(index_poems(list(family)), Lineage())
    sides = [{family[poem] for poem in poems} for poems in splits.values()]
    assert sum(map(len, sides)) == 200
    assert all(3 <= len(side) <= 20 for side in sides[1:])
    assert len(set.union(*sides)) == 200
    assert split_poems(index_poems(list(family)[::-1]), Lineage()) == splits


def test_mixed_corpus_takes_majority_script():
    poems, script = unify_script([Poem("", text, "五绝") for text in (TEXT, TEXT, simplify(TEXT))], None)
    assert script == "traditional"
    assert {poem.text for poem in poems} == {TEXT}


@pytest.mark.parametrize(
    ("name", "contents", "hint"),
    [
        ("a.txt", TEXT.encode("gb18030"), "--data.encoding"),
        ("a.txt", TEXT.replace("。", "。\n").encode(), "several lines"),
        ("a.json", b"[{", "not valid JSON"),
        ("a.csv", f"name,poem\n{TITLE},{TEXT}".encode(), "no column"),
        ("a.csv", f"title,text\n{TITLE},{ASCII}".encode(), "quote"),
        ("a.txt", TEXT.encode(), "too few"),
    ],
)
def test_bad_corpora_are_explained(run_cli_error, name, contents, hint):
    Path(name).write_bytes(contents)
    assert hint in run_cli_error("fit", *TINY_POETRY, "--data.path", name)
    assert not Path("logs").exists()


def test_download_is_checked_and_happens_once(fit, run_cli_error, monkeypatch):
    directory = Path("site", download.COMMIT, "全唐诗")
    directory.mkdir(parents=True)
    contents = write_poems(directory / "poet.tang.0.json").read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*TINY_POETRY, f"--data.mirror=http://127.0.0.1:{server.server_port}"]
        monkeypatch.setattr(download, "read_checksums", lambda: {"poet.tang.0.json": "0" * 64})
        assert "checksum" in run_cli_error("fit", *flags)
        monkeypatch.setattr(
            download, "read_checksums", lambda: {"poet.tang.0.json": hashlib.sha256(contents).hexdigest()}
        )
        fit(*flags)
        server.shutdown()
    assert fit(*flags).record["status"] == "finished"
    (download.get_tang_directory() / "poet.tang.0.json").write_bytes(contents[:99])
    assert "--data.path" in run_cli_error("fit", *flags)


def test_real_corpus(shared_data):
    directory = shared_data / "poetry" / "全唐诗"
    files = find_files(directory / "poet.tang.*.json")
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files} == download.read_checksums()
    poems = load_poems([*files, directory / "authors.tang.json"], "utf-8", "auto")[0]
    expected = {"五绝": 4412, "七绝": 11231, "五律": 15118, "七律": 8448}  # before repeats are removed
    assert Counter(poem.form for poem in poems) == pytest.approx(expected, rel=0.06)
    analyses = [analyze_prosody(poem.lines, get_tone_table("traditional")) for poem in poems[::10]]
    assert sum(analysis.pattern is not None for analysis in analyses) / len(analyses) == pytest.approx(0.762, abs=0.025)
    assert sum(analysis.rhyme is not None for analysis in analyses) / len(analyses) == pytest.approx(0.898, abs=0.025)


def test_corpus_past_limit_is_rejected_unread(run_cli_error):
    with Path("huge.txt").open("wb") as file:
        file.truncate(3 * 10**9)
    assert "holds 3.0 GB" in run_cli_error("fit", "--config=configs/poetry.yaml", "--data.path=huge.txt")


def test_prepared_corpus_is_cached_by_content(fit, monkeypatch):
    flags = [*TINY_POETRY, f"--data.path={write_poems('poems.json')}"]
    first = fit(*flags)
    with monkeypatch.context() as patch:
        patch.setattr("rehearse.datamodules.poetry.corpus_cache.load_poems", lambda *_: pytest.fail("it read again"))
        assert_same_state(fit(*flags), first)
    write_poems("poems.json", make_random_poems(seed=1))
    assert fit(*flags).checkpoint["rehearse"]["data"] != first.checkpoint["rehearse"]["data"]


def test_coherence_separates_human_poems_from_shuffled_ones(shared_data):
    poems, _ = load_poems(find_files(shared_data / "poetry/全唐诗/poet.tang.[1-2]*.json"), "utf-8", "auto")
    splits = split_poems(index_poems(poems), Lineage())
    vocabulary = Vocabulary.from_poems(splits["train"], "traditional")
    for scores in compute_coherence(splits["train"], splits["val"], [], vocabulary).values():
        assert scores["human"] > scores["shuffled"] + 0.03
        assert scores["model"] is None

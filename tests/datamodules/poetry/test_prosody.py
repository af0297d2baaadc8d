import pytest

from rehearse.datamodules.poetry.prosody import analyze_prosody, get_tone_table
from rehearse.datamodules.poetry.script import detect_script, simplify

TOWER = "白日依山盡 黃河入海流 欲窮千里目 更上一層樓"


@pytest.mark.parametrize("script", ["traditional", "simplified"])
@pytest.mark.parametrize(
    ("poem", "types", "strict", "rhyme"),
    [
        (TOWER, "ABCD", True, "十一尤"),
        ("朝辭白帝彩雲間 千里江陵一日還 兩岸猨聲啼不盡 輕舟已過萬重山", "DBCD", True, "十五刪"),
        (
            "國破山河在 城春草木深 感時花濺淚 恨別鳥驚心 烽火連三月 家書抵萬金 白頭搔更短 渾欲不勝簪",
            "ABCDABCD",
            True,
            "十二侵",
        ),
        ("移舟泊煙渚 日暮客愁新 野曠天低樹 江清月近人", "CDAB", False, "十一真"),
        ("向晚意不適 驅車登古原 夕陽無限好 只是近黃昏", "ABCD", False, "十三元"),
        ("渭城朝雨浥輕塵 客舍青青柳色新 勸君更盡一杯酒 西出陽關無故人", None, None, "十一真"),
        ("春眠不覺曉 處處聞啼鳥 夜來風雨聲 花落知多少", None, None, None),
        (TOWER.replace("黃河", "白河"), None, None, "十一尤"),
        (TOWER.replace("一層", "高層"), None, None, "十一尤"),
        (TOWER.replace("樓", "臺"), "ABCD", True, None),
    ],
)
def test_known_poems(script, poem, types, strict, rhyme):
    _, pattern, group = analyze_prosody(
        (poem if script == "traditional" else simplify(poem)).split(), get_tone_table(script)
    )
    assert (pattern and pattern.types, pattern and pattern.exceptions == 0, group) == (types, strict, rhyme)


def test_tones_are_medieval():
    assert analyze_prosody(TOWER.split(), get_tone_table("traditional")).tones == [
        "仄仄平平仄",
        "平平仄仄平",
        "仄平平仄仄",
        "多仄仄平平",
    ]


def test_scripts_are_told_apart():
    assert [detect_script(text) for text in ("七绝", "七絕", "千里白云", "爲")] == [
        "simplified",
        "traditional",
        None,
        "traditional",
    ]

"""Traditional and simplified characters, and variant forms of one character."""

from collections.abc import Iterable
from functools import cache
from typing import Literal

from opencc import OpenCC

type Script = Literal["traditional", "simplified"]

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # a range for a regular expression

# Each pair is a variant and the standard form that it stands for.
_PAIRS = """
    爲為 却卻 迴回 廻回 疎疏 羣群 劒劍 牀床 猨猿 衆眾 慙慚 簷檐 鬬鬥 徧遍 迹跡 斾旆 蘂蕊 蕋蕊 堦階 覩睹 臯皋
    珮佩 飜翻 髪髮 秪祇 秖祇 暎映 竈灶 隣鄰 妬妒 檝楫 呌叫 竝並 珪圭 顇悴 牋箋 巵卮 顦憔 罇樽 鏁鎖 逈迥 鵶鴉
    讐讎 緜綿 缾瓶 壻婿 壠壟 栢柏 粧妝 棃梨 葱蔥 鸎鶯 筯箸 碁棋 帬裙 牕窗 窓窗 窻窗 藂叢 趂趁 邨村 懽歡 飡餐 椀碗
    虵蛇 徴徵 峩峨 輭軟 畧略 汚污 効效 悞誤 欵款 衞衛 穉稚 怱匆 悤匆 犂犁 鼈鱉 輙輒 瓌瑰 勅敕 胷胸 蕚萼 筭算 敍敘
    塲場 鳯鳳 盌碗 槩概 椶棕 嵓巖 菓果 鷰燕 撃擊 嗁啼 謌歌 陁陀 蠭蜂 鴈雁 嬾懶 櫂棹 媿愧 褭裊 煖暖 桮杯 遰遞 歛斂 鑪爐
    僊仙 隄堤 毬球 羇羈 荅答 燄焰 醆盞 懃勤 蹔暫 牓榜 麤粗 蔕蒂 彊強 嶮險 讌宴 鼇鰲
"""
VARIANTS = {pair[0]: pair[1] for pair in _PAIRS.split()}


@cache
def _get_converter(script: Script) -> OpenCC:
    return OpenCC("t2s" if script == "simplified" else "s2t")


class _SimplificationTable(dict[int, str]):
    """For `str.translate`: simplified characters, one by one, so that a text keeps its length."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        self[code] = _get_converter("simplified").convert(VARIANTS.get(character, character))
        return self[code]


_SIMPLIFICATION_TABLE = _SimplificationTable()


def simplify(text: str) -> str:
    """Texts that differ only in script or in variant forms come out the same."""
    return text.translate(_SIMPLIFICATION_TABLE)


def convert(text: str, script: Script) -> str:
    """Toward traditional, the neighbors choose among the characters that one simplified character merges."""
    return simplify(text) if script == "simplified" else str(_get_converter(script).convert(text))


@cache
def _get_script_score(character: str) -> int:
    """1 if only traditional text has it, -1 if only simplified text does, and 0 if both do."""
    if _get_converter("simplified").convert(character) != character:
        return 1
    if convert(character, "traditional") == character:
        return 0
    return 0 if character.encode("big5", "ignore") else -1  # 里, 云 and 干 are traditional too


def detect_script(text: Iterable[str]) -> Script | None:
    """None if the text reads the same in both."""
    score = sum(map(_get_script_score, text))
    return None if score == 0 else "traditional" if score > 0 else "simplified"

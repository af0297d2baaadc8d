"""Nonsense poems of every regular form, made from a few hundred real characters."""

import json
import random
from pathlib import Path

from rehearse.datamodules.poetry.cleaning import FORMS, punctuate

CHARACTERS = (
    "東風中空紅同通宮翁功窮蓬天年前煙邊眠川船泉傳然連光長陽香鄉霜堂黃涼芳牆楊秋流樓愁舟州頭遊留休收洲春人新塵身親臣鄰"
    "山花雲江河明清高寒孤千林心深南歸來開青聲平書門村"
    "白日月夜水草柳酒色雪客落入海目上一里萬國木遠去路處馬鳥樹葉竹石玉別古老獨對夢故送盡欲更見在小李"
)
TINY_POETRY = [
    "--config=configs/poetry.yaml",
    "--model.width=64",
    "--model.layers=1",
    "--data.batch_size=8",
    "--trainer.max_steps=4",
    "--trainer.precision=32-true",
]


def make_random_poems(count=80, seed=0):
    generator = random.Random(seed)
    shapes = list(FORMS.values())
    return [
        (
            "".join(generator.sample(CHARACTERS, 2)),
            punctuate(["".join(generator.sample(CHARACTERS, width)) for _ in range(lines)]),
        )
        for lines, width in (shapes[index % 4] for index in range(count))
    ]


def write_poems(path, poems=None):
    records = [{"title": title, "paragraphs": [text]} for title, text in poems or make_random_poems()]
    Path(path).write_text(json.dumps(records, ensure_ascii=False), "utf-8")
    return Path(path)

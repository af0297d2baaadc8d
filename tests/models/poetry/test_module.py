import json
import math
from pathlib import Path

import pytest
import torch

from poetry_data import TINY_POETRY, make_random_poems, write_poems
from rehearse.datamodules.poetry.cleaning import Poem, detect_form, split_lines
from rehearse.datamodules.poetry.vocabulary import Vocabulary
from rehearse.models.poetry.metrics import compute_bigram_loss
from run_files import TWO_PROCESSES, RunDirectoryReader, assert_same_run

FLAGS = [*TINY_POETRY, "--data.path=poems.json"]


@pytest.fixture(autouse=True)
def corpus(isolated_environment):
    write_poems("poems.json")


def read_poems(run):
    newest = max(run.path.glob("epoch*/*/poems.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(line)["text"] for line in newest.read_text("utf-8").splitlines()]


def test_model_learns_forms_and_test_evaluates_model(fit, run_cli_ok):
    write_poems("poems.json", make_random_poems(1200))
    run = fit(*FLAGS, "--trainer.max_steps=400")
    initial = run.last.with_name("initial.ckpt")
    (first_step, first_loss), *_, (_, last_loss) = run.events("val/loss")
    assert first_step == 0
    assert last_loss < first_loss - 0.3
    assert [step for step, _ in run.events("val/poems/text_summary")] == [0, 250, 400]
    run_cli_ok("test", "--ckpt_path", initial)
    assert run.results["unconstrained"]["form"] == 0
    assert run.results["human"]["form"] == 1
    run_cli_ok("test", "--ckpt_path", run.last)
    scores = run.results
    assert scores["unconstrained"]["form"] > 0.5 > scores["unconstrained"]["tones"]  # nonsense has no tones to learn
    run_cli_ok("test", "--ckpt_path", run.last, "--data.test_batch_size=1")
    assert run.results["nats_per_character"] == pytest.approx(scores["nats_per_character"], rel=1e-5)


def test_predict_needs_only_checkpoint(fit, run_cli_ok, run_cli_error):
    run = fit(*FLAGS)
    Path("poems.json").unlink()
    argv = ["predict", "--ckpt_path", run.last, "--data.form", "七绝", "--data.count", "5", "--data.acrostic", "李白"]
    text = run_cli_ok(*argv, "--data.show_tones=true").output
    poems = read_poems(run)
    assert len(set(poems)) == 5
    assert all(detect_form(split_lines(poem)) == "七绝" and poem[:16] in text for poem in poems)
    assert "平平" in text
    run_cli_ok(*argv)
    assert read_poems(run) == poems
    run_cli_ok(*argv, "--data.seed=1")
    assert read_poems(run) != poems
    assert "龘" in run_cli_error(*argv, "--data.keyword=龘")
    assert len(list(run.path.glob("epoch0/*"))) == 3


def test_resume_is_exact_and_extending_makes_no_jump(fit, fit_until_sigterm):
    flags = [*FLAGS, "--trainer.max_steps=12", "--trainer.log_every_n_steps=1", "--model.dropout=0.1"]
    run = fit_until_sigterm(5, *flags)
    assert_same_run(fit("--ckpt_path", run.last), fit(*flags))
    learning_rates = [row["learning_rate"] for row in fit("--ckpt_path", run.last, "--trainer.max_steps=15").rows]
    assert learning_rates[1:] == sorted(learning_rates[1:], reverse=True)
    assert learning_rates[-1] == pytest.approx(0.03 * max(learning_rates), rel=0.05)


def test_other_poems_are_rejected_on_resume_but_can_be_fine_tuned_on(fit, run_cli_error):
    run = fit(*FLAGS)
    write_poems("poems.json", make_random_poems(seed=1))
    assert "data has changed" in run_cli_error("fit", "--ckpt_path", run.last, "--trainer.max_steps=9")
    start = torch.load(fit(*FLAGS, "--init_from", run.last).last.with_name("initial.ckpt"), weights_only=True)
    old, new = (Vocabulary.from_dict(c["poetry"]["vocabulary"]).tokens for c in (run.checkpoint, start))
    assert old != new
    assert torch.equal(
        *(c["state_dict"]["network.token_embedding"][t["月"]] for c, t in ((run.checkpoint, old), (start, new)))
    )


def test_free_verse_of_any_length(fit, run_cli_ok):
    poems = [(title, (text[:4] + "，" + text[4:]) * 3) for title, text in make_random_poems()]
    Path("ci.txt").write_text("\n".join(f"{title}:{text}" for title, text in poems), "gb18030")
    run = fit(*TINY_POETRY, "--data.path=ci.txt", "--data.encoding=gb18030", "--trainer.max_steps=20")
    run_cli_ok("predict", "--ckpt_path", run.last, "--data.prefix=明月", "--data.count=2")
    assert [poem[:2] for poem in read_poems(run)] == ["明月"] * 2


def test_two_processes_score_as_one(start_process, run_cli_ok):
    process = start_process("fit", *FLAGS, *TWO_PROCESSES)
    assert process.wait(200) == 0, process.communicate()[0]
    run = RunDirectoryReader("logs/PoetryGPT/version_0")
    run_cli_ok("validate", "--ckpt_path", run.last)
    assert run.events("val/nats_per_character")[-1][1] == pytest.approx(run.results["nats_per_character"], rel=1e-5)


def test_bigram_by_formula():
    training = [Poem("", "山水山月。", "free")]
    after_start = 0.1 + 0.9 * 2 / 4
    after_mountain = (0.1 + 0.9 * 2 * 1 / 4) / 2
    nats = compute_bigram_loss(training, [Poem("", "山水。", "free")], Vocabulary.from_poems(training, "traditional"))
    assert nats == pytest.approx(-math.log(after_start * after_mountain) / 2)


def test_export_is_rejected_before_corpus_is_read(fit, run_cli_error):
    corpus = write_poems("poems.json")
    run = fit(*FLAGS)
    corpus.unlink()
    assert "rehearse.load" in run_cli_error("export", "--ckpt_path", run.last, "--format=onnx", "--output=out")

"""A metric is called held out only if no ancestor of the checkpoint was trained on its data."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lane_data import TINY_LANES, write_roads
from lerobot_data import edit_column, write_dataset
from poetry_data import TINY_POETRY, make_random_poems, write_poems
from rehearse.datamodules.lerobot.split import is_scheduled
from rehearse.datamodules.poetry.cleaning import load_poems
from rehearse.datamodules.poetry.split import KnownLines, compute_poem_digests, index_poems, split_poems
from rehearse.storage.lineage import Lineage
from run_files import TINY_ACT


def write_episodes(name, count, version=3):
    return write_dataset(Path(name).absolute(), version, lengths=(9,) * count, cameras=())


def evaluate(run_cli_ok, run, *flags, command="test"):
    run_cli_ok(command, "--ckpt_path", run.path, *flags)
    return run.results


@given(st.sampled_from([0.01, 0.05, 0.1, 0.25, 0.3, 0.5]), st.integers(2, 500))
def test_schedule_holds_out_the_fraction(fraction, count):
    assert abs(sum(is_scheduled(index, fraction) for index in range(count)) - fraction * count) <= 1


def test_added_episodes_move_no_other_across_the_split(open_data):
    small, large = (open_data(write_episodes(str(count), count), val_fraction=0.1) for count in (20, 35))
    assert [episode.index for episode in small.held_out] == [1, 11]
    assert [episode.index for episode in large.held_out] == [1, 11, 21, 31]


def test_copies_stay_on_one_side(open_data):
    data = open_data([write_episodes("a", 5), write_episodes("b", 5, version=2)], val_fraction=0.1)
    assert [episode.index for episode in data.held_out] == [1, 6]


def test_fine_tuning_never_holds_out_an_ancestors_training_episode(fit, run_cli_ok):
    parent = fit(*TINY_ACT, "--data.root", write_episodes("old", 4), "--data.val_episodes=3")
    child = fit(*TINY_ACT, "--data.root", write_episodes("new", 13), "--init_from", parent.path)
    assert evaluate(run_cli_ok, child)["scored_episodes"] == [3, 11]
    assert child.results["held_out"] is True
    assert child.checkpoint["rehearse"]["split"]["held_out_episodes"] == [3, 11]

    grandchild = fit(*TINY_ACT, "--data.root=new", "--data.episodes=4-6", "--init_from", child.path)
    assert evaluate(run_cli_ok, grandchild)["held_out"] is False
    assert evaluate(run_cli_ok, grandchild, "--data.root=old", "--data.episodes=null")["scored_episodes"] == [3]


def test_changed_states_do_not_make_an_episode_unseen(fit, run_cli_ok):
    run = fit(*TINY_ACT, "--data.root", write_episodes("old", 3))
    root = write_episodes("edited", 3)
    edit_column(next(root.glob("data/*/*")), "observation.state", lambda rows: [[x + 1 for x in row] for row in rows])
    assert evaluate(run_cli_ok, run, "--data.root", root)["scored_episodes"] == [1]


def test_lane_videos_that_were_trained_on_are_not_scored_as_held_out(fit, run_cli_ok, run_cli_error):
    write_roads("roads", "VIL-100", [("train", 3)] * 4)
    run = fit(*TINY_LANES, "--data.root=roads", "--data.val_fraction=0.3")
    results = evaluate(run_cli_ok, run, command="validate")
    assert results["held_out"] is True
    assert evaluate(run_cli_ok, run, "--data.val_fraction=0.9", command="validate")["datasets"] == results["datasets"]

    shutil.copy("roads/data/train.txt", "roads/data/test.txt")
    assert evaluate(run_cli_ok, run)["datasets"] == results["datasets"]
    trained_on_all = fit(*TINY_LANES, "--data.root=roads", "--data.val_fraction=0")
    assert evaluate(run_cli_ok, trained_on_all)["held_out"] is False
    child = fit(*TINY_LANES, "--data.root=roads", "--data.val_fraction=0.3", "--init_from", trained_on_all.path)
    assert evaluate(run_cli_ok, child, command="validate")["held_out"] is False

    label = min(Path("roads/Json").rglob("*.json"))
    label.write_text(label.read_text().replace("1", "2"))
    assert "data has changed" in run_cli_error("fit", "--ckpt_path", trained_on_all.last, "--trainer.max_steps=3")


@pytest.mark.parametrize("seed", range(3))
def test_poem_split_respects_the_parents_lineage(seed):
    poems = make_random_poems(400, seed)
    small, large = (
        index_poems(load_poems([Path(write_poems(f"{n}.json", poems[:n]))], "utf-8", "auto")[0]) for n in (200, 400)
    )
    parent = split_poems(small, Lineage())
    held_out = parent["val"] + parent["test"]
    lineage = Lineage().extend(KnownLines.from_poems(parent["train"]).digests, compute_poem_digests(held_out))
    assert split_poems(small, lineage) == parent
    for child in (split_poems(large, lineage), split_poems(large, Lineage())):
        assert not set(child["val"] + child["test"]) & set(parent["train"])
        assert set(parent["test"]) <= set(child["test"])


def test_poems_that_the_parent_trained_on_are_not_called_held_out(fit, run_cli_ok):
    path = Path(write_poems("poems.json"))
    parent = fit(*TINY_POETRY, f"--data.path={path}")
    assert evaluate(run_cli_ok, parent)["held_out"] is True
    trained = split_poems(index_poems(load_poems([path], "utf-8", "auto")[0]), Lineage())["train"]
    Path("subset").mkdir()
    Path("subset/poems.txt").write_text("\n".join(poem.text for poem in trained))
    flags = ["--data.path=subset", "--trainer.default_root_dir=subset/logs"]  # a run's files are not corpus
    child = fit(*TINY_POETRY, *flags, "--init_from", parent.path)
    assert evaluate(run_cli_ok, child)["held_out"] is False

import pytest
import torch

from rehearse.datamodules.poetry.cleaning import FORMS, FREE
from rehearse.datamodules.poetry.vocabulary import FORM_TOKENS
from rehearse.models.poetry.meter import NO_CONTEXT, compute_context_offsets

SPRING_VIEW = "國破山河在，城春草木深。感時花濺淚，恨別鳥驚心。烽火連三月，家書抵萬金。白頭搔更短，渾欲不勝簪。"


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("國", "-----"),
        ("深", "在---在"),
        ("時", "--春--"),
        ("鳥", "花濺-深在"),
        ("金", "月--心深"),
        ("簪", "短--金心"),
        ("，", "-----"),
    ],
)
def test_context_characters_of_du_fus_poem(target, expected):
    index = SPRING_VIEW.index(target)
    offsets = compute_context_offsets()[FORM_TOKENS["五律"], index + 1].tolist()
    assert "".join("-" if offset == NO_CONTEXT else SPRING_VIEW[index - 1 - offset] for offset in offsets) == expected


@pytest.mark.parametrize("form", FORMS)
def test_contexts_are_earlier_characters_of_same_poem(form):
    offsets = compute_context_offsets()[FORM_TOKENS[form]]
    positions, contexts = (offsets != NO_CONTEXT).nonzero().unbind(1)
    text_indices = positions - 2 - offsets[positions, contexts]
    width = FORMS[form][1]
    assert offsets[positions, contexts].min() >= 0
    assert text_indices.min() == 0
    assert (text_indices % (width + 1) < width).all()


def test_free_verse_has_no_contexts():
    assert torch.all(compute_context_offsets()[FORM_TOKENS[FREE]] == NO_CONTEXT)

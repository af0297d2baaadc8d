import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from poetry_data import CHARACTERS, make_random_poems
from rehearse.datamodules.poetry.cleaning import FORMS, Poem, clean_record, detect_form, punctuate, split_lines
from rehearse.datamodules.poetry.dataset import PoemDataset, Regularity
from rehearse.datamodules.poetry.generation_config import GenerationConfig
from rehearse.datamodules.poetry.prosody import analyze_prosody, get_tone_table
from rehearse.datamodules.poetry.readers import Record
from rehearse.datamodules.poetry.script import simplify
from rehearse.datamodules.poetry.split import KnownLines
from rehearse.datamodules.poetry.vocabulary import FORM_TOKENS, Vocabulary
from rehearse.errors import UserError
from rehearse.models.poetry import sampling
from rehearse.models.poetry.decoding import KVCacheDecoder
from rehearse.models.poetry.network import GPT
from rehearse.models.poetry.poet import Poet
from rehearse.models.poetry.sampling import PoemSampler, sample_next_token

POEMS = [clean_record(Record(*poem)) for poem in make_random_poems()]


def random_network(vocabulary):
    torch.manual_seed(0)
    network = GPT(vocabulary, 64, 2, 0.0, meter_inputs=True).eval()
    for parameter in (*network.parameters(), network.output_bias):
        torch.nn.init.normal_(parameter, std=0.2)
    # A larger constant output would favor one rhyme group at every position, until it ran out.
    torch.nn.init.normal_(network.condition_embedding.title_projection, std=0.02)
    return network


@pytest.fixture(scope="module")
def poet():
    vocabulary = Vocabulary.from_poems(POEMS, "traditional")
    return Poet(PoemSampler(random_network(vocabulary), vocabulary), bf16=False)


@pytest.mark.parametrize("training", [False, True])
def test_flat_batch_equals_each_poem_token_by_token(poet, training):
    """That proves the cache, causality, and that no poem sees another."""
    network = poet.sampler.network
    passages = PoemDataset(POEMS, poet.sampler.vocabulary, 1.0, training)
    random.seed(1)
    batch = passages.batch([0, 3, 1])
    assert batch.regularities.any() == training
    with torch.no_grad():
        together = network.compute_logits(batch)
        alone = []
        for index, regularity in zip((0, 3, 1), batch.regularities.tolist(), strict=True):
            title, body = passages[index]
            decode_step = KVCacheDecoder(network, 2, title, len(body), regularity=regularity)
            alone += [decode_step(torch.tensor([token, token]))[1] for token in body[:-1]]
    torch.testing.assert_close(together, torch.stack(alone), rtol=1e-4, atol=1e-4)


@given(
    form=st.sampled_from(list(FORMS)),
    acrostic=st.sampled_from(["", "李白", "春江花月"]),
    keyword=st.sampled_from(["", "", "明月", "故人", "酒"]),
    rhyme=st.sampled_from(["", "十一尤", "東", "下平聲一先", "香"]),
    script=st.sampled_from(["traditional", "simplified"]),
    seed=st.integers(0, 10**6),
)
def test_even_random_network_keeps_every_rule(poet, form, acrostic, keyword, rhyme, script, seed):
    request = {"acrostic": acrostic, "keyword": keyword, "rhyme": rhyme, "script": script, "title": "送別"}
    for text in poet.write(form=form, count=3, seed=seed, **request):
        lines = split_lines(text)
        _, pattern, group = analyze_prosody(lines, get_tone_table(script))
        assert text == punctuate(lines)
        assert detect_form(lines) == form
        assert pattern
        assert group
        assert "".join(line[0] for line in lines).startswith(acrostic)
        assert keyword in text
        assert len({line[-1] for line in lines[1::2]}) == len(lines) // 2
        if rhyme:
            required_tones = get_tone_table(script).names.index(
                {"東": "一東", "香": "七陽"}.get(rhyme, rhyme.removeprefix("下平聲"))
            )
            assert all(required_tones in get_tone_table(script).get_rhymes(line[-1]) for line in lines[1::2])
        assert all(text.count(c) == 1 for c in set(text) - set("，。" + keyword))  # this corpus has no doublets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("白日依山盡，黃河入海流。欲窮千里目，更上一層樓。", Regularity.REGULAR),
        ("白日依山盡，黃河入海流。欲窮千里目，更上一層臺。", Regularity.IRREGULAR),  # the rhyme
        ("白雲依山盡，黃河入海流。欲窮千里目，更上一層樓。", Regularity.IRREGULAR),  # a tone
    ],
)
def test_regularity_is_shown_in_some_training_batches_and_no_held_out_ones(poet, text, expected):
    random.seed(0)
    training, held_out = (
        PoemDataset([Poem("", text, "五绝")], poet.sampler.vocabulary, 0.0, is_training).batch([0] * 20)
        for is_training in (True, False)
    )
    assert set(training.regularities.tolist()) == {Regularity.UNKNOWN, expected}
    assert set(held_out.regularities.tolist()) == {Regularity.UNKNOWN}


def test_only_corpuss_usual_doublets_are_written_and_none_spans_pause():
    doublets = [Poem("", "青青" + poem.text[2:], poem.form) for poem in POEMS[:8]]
    vocabulary = Vocabulary.from_poems([*POEMS, *doublets, Poem("", "山山" + POEMS[0].text[2:], "五绝")], "traditional")
    network = random_network(vocabulary)
    with torch.no_grad():  # so that each character's likeliest successor is itself
        for parameter in (*network.blocks.parameters(), network.position_embedding, network.phonetic_embedding):
            parameter.zero_()
        network.meter = network.condition_embedding = None
        network.gain.fill_(1)
    poems = Poet(PoemSampler(network, vocabulary), bf16=False).write(form="七律", count=100, seed=0)
    found = {(line[n], n) for text in poems for line in split_lines(text) for n in range(6) if line[n] == line[n + 1]}
    assert {character for character, _ in found} == {"青"}
    assert {position for _, position in found} <= {0, 2, 4, 5}


def test_model_answers_in_script_of_request(poet):
    (traditional,), (simplified,) = (
        poet.write(form=f, prefix=p, seed=1) for f, p in (("五絕", "東風"), ("五绝", "东风"))
    )
    assert traditional.startswith("東風")
    assert simplify(traditional) == simplified != traditional


def test_training_line_is_never_completed(poet, monkeypatch):
    request = {"form": "五绝", "temperature": 0, "keyword": "", "prefix": "白日"}
    (favourite,) = poet.write(**request)
    monkeypatch.setattr(poet.sampler.vocabulary, "lines", KnownLines.from_poems([Poem("", favourite, "五绝")]))
    (other,) = poet.write(**request)
    assert other[:4] == favourite[:4]
    assert not set(split_lines(other)) & set(split_lines(favourite))
    assert poet.write(**request | {"prefix": favourite[:6]})[0].startswith(favourite[:6])  # but a user may quote one


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"acrostic": "李龘"}, "龘"),
        ({"title": "spring"}, "s p r i n g"),
        ({"form": "五绝", "acrostic": CHARACTERS[:5]}, "room for 4"),
        ({"form": "五绝", "prefix": "東天江高"}, "No tone pattern"),
        ({"form": "五绝", "prefix": "白日高山盡，黃河入海流", "rhyme": "一東"}, "流 ends line 2"),
        ({"form": "七绝", "prefix": "白日高山盡，黃"}, "has 7 characters"),
        ({"prefix": "白", "acrostic": "李"}, "acrostic's 李"),
        ({"form": "五绝", "keyword": "白日月夜水草"}, "fits nowhere"),
        ({"rhyme": "月"}, "no level rhyme"),
        ({"form": "五律", "rhyme": "三江"}, "No poem was found"),
        ({"form": "sonnet"}, "五绝"),
        ({"form": "free"}, "not trained on"),
        ({"top_p": 2}, "--data.top_p"),
    ],
)
def test_impossible_request_is_named(poet, request_, named):
    with pytest.raises(UserError, match=named):
        poet.write(**request_)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 0}, [0, 0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.8}, [0, 0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 0.5}, [0, 1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(settings, expected):
    logits = torch.tensor([0, 0.1, 0.4, 0.2, 0.3]).log().expand(20_000, -1)
    tokens = sample_next_token(
        logits, GenerationConfig(**{"temperature": 1} | settings), torch.Generator().manual_seed(0)
    )
    assert (tokens.bincount(minlength=5) / 20_000).tolist() == pytest.approx(expected, abs=0.012)


def test_batched_titles_condition_each_poem_separately(poet):
    network = poet.sampler.network
    tokens = torch.full((2,), FORM_TOKENS["五绝"])
    with torch.inference_mode():
        batched = KVCacheDecoder(network, 2, [[20, 30], [21, 31]], 1)(tokens)
        expected = [KVCacheDecoder(network, 1, title, 1)(tokens[:1]) for title in ([20, 21], [30, 31])]
    torch.testing.assert_close(batched, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(*batched)


@torch.inference_mode()
def test_guided_and_forked_decoding_equal_separate_decoders(poet):
    network = poet.sampler.network
    first, second = torch.tensor([[2, 3, 4], [20, 21, 22]])
    guided = KVCacheDecoder(network, 3, [30, 31], 2, guidance=0.5)
    titled, untitled = (KVCacheDecoder(network, 3, title, 2) for title in ([30, 31], []))
    for decoder in (guided, titled, untitled):
        decoder.advance(first)
    expected = 1.5 * titled(second) - 0.5 * untitled(second)
    rows = torch.tensor([2, 0, 2])
    torch.testing.assert_close(guided.fork(rows)(second[rows]), expected[rows], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(guided(second), expected, atol=1e-4, rtol=1e-4)


@torch.inference_mode()
def test_lookahead_makes_keyword_likelier_after_its_previous_character(monkeypatch):
    vocabulary = Vocabulary.from_poems(POEMS, "traditional")
    network = random_network(vocabulary)
    network.gain.mul_(5)  # so that the context matters
    poet = Poet(PoemSampler(network, vocabulary), bf16=False)

    def measure_keyword_nats():
        poems = [Poem("酒", text, "五绝") for text in poet.write(form="五绝", keyword="酒", count=400, seed=0)]
        batch = PoemDataset(poems, vocabulary, 1.0, training=False).batch(range(len(poems)))
        batch.regularities.fill_(Regularity.REGULAR)  # as they were sampled
        nats = torch.nn.functional.cross_entropy(network.compute_logits(batch), batch.targets, reduction="none")
        return nats[batch.targets == vocabulary.tokens["酒"]].mean()

    with_lookahead = measure_keyword_nats()
    monkeypatch.setattr(sampling, "KEYWORD_CANDIDATES", 1)
    assert with_lookahead < measure_keyword_nats() - 0.15


@torch.no_grad()
def test_rhyme_gate_shifts_only_logits_of_earlier_rhymes_group_at_couplets_end():
    poem = Poem("", "白日依山盡，黃河入海流。欲窮千里目，更上一層樓。", "五绝")
    vocabulary = Vocabulary.from_poems([*POEMS, poem], "traditional")
    network = random_network(vocabulary)
    batch = PoemDataset([poem], vocabulary, 0.0, training=False).batch([0])
    network.meter.rhyme_gate[1] = 0  # leaves the gate on the last rhyme
    gated = network.compute_logits(batch)
    network.meter.rhyme_gate.zero_()
    positions, tokens = ((gated - network.compute_logits(batch)).abs() > 1e-3).nonzero().T
    table = get_tone_table("traditional")
    assert set(positions.tolist()) == {poem.text.index("樓")}
    expected = {
        character for character in vocabulary.characters if table.get_rhymes(character) & table.get_rhymes("流")
    }
    assert set(vocabulary.decode(tokens.tolist())) == expected

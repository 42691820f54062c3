"""What a language model is trained and scored on."""

import csv
import gzip
import json
import random
import string
from pathlib import Path

import pyarrow
import pytest
import tokenizers
import torch
import transformers
from pyarrow import parquet

from qatkit import QuantizationError, QuantizationWarning, generate_batches
from qatkit.jobs.dataset import read_dataset
from qatkit.jobs.loading.preprocessing import text_model
from qatkit.jobs.ranks import Process
from qatkit.jobs.reading import chats, texts
from qatkit.jobs.reading.columns import ColumnNames
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.settings import Settings
from qatkit.jobs.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")

LENGTH = 32
PLAIN = "{% for m in messages %}<t>{{ m.role }}:{{ m.content }}{% endfor %}"
FULL = (
    "{% if tools %}<t>tools:{{ tools | tojson }}{% endif %}{% for m in messages %}<t>{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}!{{ call.function.name }}={{ call.function.arguments.city }}{% endfor %}{% endfor %}"
)
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
    "{% endif %}<t>{{ m.role }}:{{ m.content.split('</think>')[-1] }}{% endfor %}"
)


def load(template=PLAIN, *, opens=False):
    """Each character is a token, in lower case. With ``opens`` the tokenizer starts each text with <s>."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "<t>", *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.normalizer, backend.decoder = tokenizers.normalizers.Lowercase(), tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<s>", "<t>"])
    if opens:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)
    config = transformers.GPT2Config(vocab_size=len(vocabulary), n_embd=8, n_layer=1, n_head=1, n_positions=300)
    return text_model(transformers.GPT2LMHeadModel(config).eval(), TASKS["language model"], tokenizer, LENGTH)


def saved(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *map(dict.values, rows)])
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def documents(path, template=PLAIN):
    loaded = load(template)
    return list(texts.documents(TextFile(path), ColumnNames(), chats.Template(loaded.template, loaded.as_text), 99))


def dataset(loaded, data, **given):
    sizes = {"steps": 100, "batch_size": 4, "eval_samples": 50} | given
    settings = Settings(model="", output=Path("out.onnx"), target="onnxruntime", data=data, **sizes)
    return read_dataset(loaded, settings, Process(0, 1, torch.device("cpu")))


def sides(loaded, data, **given):
    """Return the rows that the model gets for training and for scoring, as text."""
    found = dataset(loaded, data, **given)
    return [
        [
            loaded.preprocessor.decode(ids[mask > 0])
            for batch in batches
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        for batches in (found.training, found.scoring)
    ]


def turns(**said):
    return [{"role": role, "content": content} for role, content in said.items()]


def words(seed, count, letters=string.ascii_lowercase):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices(letters, k=7)) for _ in range(count))


EXCHANGES = [
    {"instruction": "Q", "input": "", "output": "A"},
    {"Instruction": "Q", "context": "", "Response": "A", "category": "open"},
    {"prompt": "Q", "completion": "A"},
    {"prompt": turns(user="Q"), "completion": turns(assistant="A")},
    {"id": "a long name of a row", "question": "Q", "answer": "A"},
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"prompt": "Q", "chosen": turns(user="Q", assistant="A"), "rejected": turns(user="Q", assistant="B")},
    {"prompt": "Q", "chosen": turns(assistant="A")},
    {"chosen": turns(user="Q", assistant="A")},
    {"messages": turns(user="Q"), "completion": "A"},
    {"messages": turns(user="Q", assistant="A"), "answer": "7"},
    {"conversations": [{"from": "human", "value": "Q"}], "chosen": [{"from": "gpt", "value": "A"}]},
    {"instruction": "Q", "generation": "A"},
    {"human": "Q", "gpt": "A"},
    {"turns": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"messages": turns(user=[{"type": "text", "text": "Q"}], assistant=[{"type": "text", "text": "A"}])},
]


@pytest.mark.parametrize("row", EXCHANGES)
def test_a_question_is_read_with_its_answer(tmp_path, row):
    for suffix in (".jsonl", ".csv", ".parquet"):
        assert documents(saved(tmp_path / f"a{suffix}", [row] * 2)) == ["<t>user:Q<t>assistant:A"] * 2, suffix
    assert documents(tmp_path / "a.jsonl", None) == ["Q\nA"] * 2


def test_all_parts_of_an_instruction_are_kept(tmp_path):
    rows = [
        {"system": "S", "history": [["q", "a"]], "instruction": "Q", "input": "I", "output": '{"b":1}'},
        {"instruction": "Q", "input": "", "output": "A", "text": "### Q ### A"},
        {"question": "Q", "reasoning": "R", "answer": 4},
        {"text": "prose", "target": 1},
        turns(user="Q"),
    ]
    assert documents(saved(tmp_path / "a.jsonl", rows), FULL) == [
        '<t>system:S<t>user:q<t>assistant:a<t>user:Q\n\nI<t>assistant:{"b":1}',
        "### Q ### A",
        "<t>user:Q<t>assistant:(R)4",
        "prose",
        "<t>user:Q",
    ]


TOOL, CALL = {"name": "weather"}, {"name": "weather", "arguments": '{"city": "Oslo"}'}
AGENTS = {
    "a.parquet": {
        "tools": [TOOL],
        "messages": [
            *turns(user="Q"),
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
            *turns(tool="rain"),
            {"role": "assistant", "content": "A", "reasoning_content": "R"},
        ],
    },
    "sharegpt.jsonl": {
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "rain"},
            {"from": "gpt", "value": "A", "thinking": "R"},
        ],
    },
    "parts.jsonl": {
        "tools": [TOOL],
        "messages": [
            *turns(user="Q", assistant=[{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]),
            *turns(tool="rain", assistant=[{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
        ],
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_tools_calls_and_reasoning_are_kept_whatever_the_template_knows(tmp_path, name):
    path, tools = saved(tmp_path / name, [AGENTS[name]]), json.dumps([TOOL])
    assert documents(path, FULL) == [
        f"<t>tools:{tools}<t>user:Q<t>assistant:!weather=Oslo<t>tool:rain<t>assistant:(R)A"
    ]
    call, end = '{"name": "weather", "arguments": {"city": "Oslo"}}', "rain<t>assistant:<think>\nR\n</think>\n\nA"
    assert documents(path, PLAIN) == [f"<t>system:{tools}<t>user:Q<t>assistant:{call}<t>tool:{end}"]
    assert documents(path, STRICT) == [f"<t>user:{tools}\n\nQ<t>assistant:{call}<t>user:{end}"]


def test_reasoning_that_a_template_strips_is_put_back(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"messages": turns(user="Q", assistant="<think>why</think>A")}])
    assert documents(path, STRICT) == ["<t>user:Q<t>assistant:<think>why</think>A"]


@pytest.mark.parametrize("opens", [False, True])
def test_a_long_system_prompt_comes_once_and_hides_no_reply(tmp_path, opens):
    replies = [words(n, 1) for n in range(1, 41)]
    rows = [{"messages": turns(system=words(0, 200), assistant=reply)} for reply in replies]
    training, scoring = sides(load(opens=opens), saved(tmp_path / "a.jsonl", rows))
    both = training + scoring
    assert len(set(both)) == len(both) < 100 and len(scoring) > 4
    assert all(row.startswith("<s>" if opens else "<t>") for row in both)
    assert all(any(reply in row for row in both) for reply in replies)


def test_a_prompt_that_nearly_fills_a_window_is_not_repeated(tmp_path):
    training, scoring = sides(load(), saved(tmp_path / "a.jsonl", [f"{words(0, 3)} and {n}" for n in range(40)]))
    assert len(training + scoring) == 40 and sum(row.startswith(words(0, 1)) for row in training + scoring) == 1


def test_a_template_like_llamas_gives_the_same_text_each_day(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"messages": turns(user="Q")}])
    assert documents(path, "{{ date_string or strftime_now('%c') }}" + PLAIN) == ["26 Jul 2024<t>user:Q"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_the_windows_cover_one_long_text_once(tmp_path, name):
    text = words(0, 400)
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    training, scoring = sides(load(opens=True), tmp_path / name)
    rows = [row.removeprefix("<s>") for row in training + scoring]
    assert "".join(sorted(rows, key=text.index)) == text
    assert max(map(len, rows)) == LENGTH - 1 and len(scoring) == len(rows) // 5


def test_a_document_is_on_one_side_only(tmp_path):
    pairs = [string.printable[n : n + 2] for n in range(0, 24, 2)]
    path = saved(tmp_path / "a.jsonl", [{"text": words(0, 200, letters)} for letters in pairs])
    training, scoring = sides(load(), path)
    assert len(training) > len(scoring) == 50
    assert set("".join(training)) & set("".join(scoring)) == {" "}


def test_copies_are_told_by_their_tokens(tmp_path):
    lines = [words(n, 2) for n in range(20)]
    path = saved(tmp_path / "a.jsonl", [*lines, *map(str.upper, lines)])
    training, scoring = sides(load(), path)
    assert sorted(training + scoring) == sorted(lines) and len(scoring) == 4
    training, _ = sides(load(), path, eval=saved(tmp_path / "b.jsonl", [*map(str.title, lines[:5])]))
    assert sorted(training) == sorted(lines[5:])
    with pytest.warns(QuantizationWarning, match="too few samples"):
        assert dataset(load(), saved(path, lines[:1] * 20)).origin == "that also calibrated"


def test_short_texts_keep_the_digest_that_checkpoints_hold(tmp_path):
    rows = [{"messages": turns(user=words(n, 2))} for n in range(30)]
    assert dataset(load(), saved(tmp_path / "a.jsonl", rows)).digest[:16] == "950b1a89c3faaafd"


def test_the_length_counts_for_text_that_the_model_writes():
    loaded = load()
    assert {batch["input_ids"].shape[1] for batch in dataset(loaded, None, steps=0).training} == {LENGTH}
    for length, expected in ((280, 280), (1000, 300)):
        (batch,) = generate_batches(loaded.model, loaded.preprocessor, tokens=9, length=length)
        assert batch["input_ids"].shape == (2, expected)


def test_tokens_without_a_row_never_reach_the_model(tmp_path):
    first = load()
    first.preprocessor.add_special_tokens({"pad_token": "<pad>"})
    loaded = text_model(first.model, first.task, first.preprocessor, LENGTH)
    path = saved(tmp_path / "a.jsonl", ["a <pad>", *(words(n, 1 + n % 3) for n in range(20))])
    with pytest.warns(QuantizationWarning, match="skipping 1 of 21 samples.* no row for <pad>"):
        batches = dataset(loaded, path).training
    assert all(loaded.model(**batch).logits.isfinite().all() for batch in batches)
    with pytest.raises(QuantizationError, match="no row for <pad>"):
        dataset(loaded, saved(path, ["a <pad>"]))


def test_tables_are_read_as_python_and_gzip_leave_them(tmp_path):
    rows = [{"text": "a", "score": 1.0}, {"text": "b", "score": float("nan")}, {"text": "c", "score": 1.0}]
    contents = {
        "nan.json": json.dumps(rows, indent=1).encode(),
        "split.json": json.dumps({"columns": ["id", "text"], "data": [*map(list, enumerate("abc"))]}).encode(),
        "a.parquet.gz": gzip.compress(saved(tmp_path / "a.parquet", rows).read_bytes()),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        assert documents(tmp_path / name) == ["a", "b", "c"], name


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.parquet", b"version 1\noid sha256:0\n", "damaged"),
        ("a", b"ARROW1\0\0", "Arrow"),
        ("a", b"BZh91AY&", "bzip2"),
    ],
)
def test_what_is_no_text_is_not_learned_as_text(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QuantizationError, match=said):
        documents(tmp_path / name)


@pytest.mark.parametrize("names", [("prompt", "what_it_said"), ("source", "target")])
def test_a_question_or_an_answer_under_an_unusual_name_is_read_too(tmp_path, names):
    rows = [
        dict(zip(names, (f"Is it {n} today?", "It is not yet."), strict=True)) | {"kind": "open qa"} for n in range(3)
    ]
    first, *_ = documents(saved(tmp_path / "a.jsonl", rows))
    assert first.index("Is it 0 today?") < first.index("It is not yet.") and "open qa" not in first

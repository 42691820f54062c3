"""The tokenizers of GGUF files: small ones with the rules of released models, in files without weights."""

import base64
import contextlib
import json
import struct
from types import SimpleNamespace

import pytest
import torch

from qatkit import QuantizationError, QuantizationWarning
from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify import tokens
from qatkit.deploy.verify.tokens import AWKWARD, PROSE
from qatkit.deploy.writers.gguf.vocabulary import add_tokenizer
from qatkit.models.pretrained import as_trained, load_tokenizer
from qatkit.targets.gguf.tokenizers import tokenization
from tests import language_models
from tests.language_models import needs_llama_cpp, tokenizers, transformers, with_marks

gguf = pytest.importorskip("gguf")
pytestmark = needs_llama_cpp
TEXT = PROSE + AWKWARD + " 12345678 x1000 don't\n\n\n"
MARKS = " नमस्ते दुनिया"
split, normalizers = tokenizers.pre_tokenizers, tokenizers.normalizers

SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
CL100K = SUFFIXES + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
TIKTOKEN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
    r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
O200K = CASED.replace("SUFFIX", SUFFIXES + "?").replace("DIGITS", r"\p{N}{1,3}")
TEKKEN = CASED.replace("SUFFIX", "").replace("DIGITS", r"\p{N}")
DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)


def patterns(*regexes, **how):
    parts = [split.Split(tokenizers.Regex(regex), **({"behavior": "isolated"} | how)) for regex in regexes]
    return split.Sequence([*parts, split.ByteLevel(False, use_regex=False)])


def of_class(name):
    return getattr(transformers, f"{name}Tokenizer")().backend_tokenizer.pre_tokenizer


# For each family: its pre-tokenizer, whether it takes whole words first, and llama.cpp's name for that.
BYTE_LEVEL = {
    "qwen3.5": (lambda: of_class("Qwen3_5"), False, "qwen35"),
    "command-r": (lambda: of_class("Cohere"), False, "smollm"),
    "gpt-neox, mamba2": (lambda: of_class("GPTNeoX"), False, "gpt-2"),
    "phi-2": (lambda: of_class("CodeGen"), False, "gpt-2"),
    "gpt-oss": (lambda: patterns(O200K), True, "gpt-4o"),
    "deepseek-v3": (lambda: patterns(r"\p{N}{1,3}", "[一-龥\u3040-ゟ\u30a0-ヿ]+", DEEPSEEK), False, "deepseek-v3"),
    "glm-4, smollm3": (lambda: patterns(CL100K), True, "llama-bpe"),
    "olmo, phi-4, granite 4": (lambda: patterns(CL100K, behavior="removed", invert=True), False, "dbrx"),
    "as tiktoken spells it": (lambda: patterns(TIKTOKEN), False, "dbrx"),
    "ministral 3": (lambda: patterns(TEKKEN), True, "tekken"),
}


def byte_level(rules, whole_words=False, text=TEXT + MARKS):
    """Its merges are learned without the rules, so that they cross every place where the rules split."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    backend.pre_tokenizer = split.ByteLevel(False, use_regex=False)
    options = {"initial_alphabet": split.ByteLevel.alphabet(), "special_tokens": ["</s>"], "show_progress": False}
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=900, max_token_length=6, **options))
    backend.pre_tokenizer = rules
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def header(folder, tokenizer, architecture="llama", source=""):
    """Write a file with only the tokenizer, for a model with some spare rows."""
    table, config = torch.nn.Embedding(len(tokenizer) + 3, 1), transformers.PreTrainedConfig(name_or_path=source)
    module = SimpleNamespace(config=config, get_input_embeddings=lambda: table)
    module.can_generate, module.generation_config = lambda: architecture != "bert", transformers.GenerationConfig()
    model = SimpleNamespace(module=module, config=config, architecture=SimpleNamespace(name=architecture))
    with contextlib.closing(gguf.GGUFWriter(path := folder / "header.gguf", architecture)) as file:
        add_tokenizer(file, model, tokenizer)
        file.write_header_to_file()
        file.write_kv_data_to_file()
    return path


def key(path, name):
    return gguf.GGUFReader(path).fields[f"tokenizer.ggml.{name}"].contents()


@pytest.mark.parametrize("family", BYTE_LEVEL)
def test_byte_level_rules_give_the_same_ids(family, tmp_path):
    rules, whole_words, name = BYTE_LEVEL[family]
    tokenizer = byte_level(rules(), whole_words)
    assert tokenization(tokenizer).pre == name
    text = TEXT + MARKS * (name not in ("gpt-4o", "tekken"))  # With those two, older builds split words at marks.
    assert llama_cpp.token_ids(header(tmp_path, tokenizer), text) == tokenizer(text).input_ids


def test_a_file_is_named_after_its_models_folder_but_never_after_the_user(tmp_path, monkeypatch):
    (home := tmp_path / "alice").mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    monkeypatch.chdir(tmp_path)
    tokenizer = language_models.tokenizer("smollm")
    for source, name in {"": "llama", "owner/model": "model", ".": tmp_path.name, str(home): "home"}.items():
        assert gguf.GGUFReader(header(tmp_path, tokenizer, source=source)).fields["general.name"].contents() == name


def test_runs_of_spaces_as_added_tokens(tmp_path):
    tokenizer, text = byte_level(of_class("GPTNeoX")), "".join(f"a{' ' * count}b\n" for count in range(12))
    tokenizer.add_tokens([" " * count for count in (4, 3, 2)])
    assert llama_cpp.token_ids(header(tmp_path, tokenizer), text) == tokenizer(text).input_ids


@pytest.mark.parametrize("unlike", [None, "no first token", "tokens across lines"])
def test_gemma_4_gets_its_merges_and_shows_its_marks(unlike, tmp_path):
    data = json.loads(language_models.tokenizer("gemma").backend_tokenizer.to_str())
    if unlike != "tokens across lines":
        model = data["model"]
        model["vocab"] = {f"<{i}>" if "\n" in text and text[1:] else text: i for text, i in model["vocab"].items()}
        model["merges"] = [merge for merge in model["merges"] if "\n" not in "".join(merge)]
    backend, roles = tokenizers.Tokenizer.from_str(json.dumps(data)), {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer, (mark,) = with_marks(transformers.TokenizersBackend(tokenizer_object=backend, **roles), "<|channel>")
    tokenizer.add_bos_token = unlike != "no first token"
    path, text = header(tmp_path, tokenizer, "gemma4"), f"{TEXT}<|channel> oil"
    assert key(path, "model") == ("llama" if unlike else "gemma4") and key(path, "merges")
    assert key(path, "token_type")[mark] == gguf.TokenType.USER_DEFINED
    assert llama_cpp.token_ids(path, text) == tokenizer(text).input_ids


def word_piece(**options):
    backend = transformers.BertTokenizer(**options).backend_tokenizer
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=260, special_tokens=special, show_progress=False)
    backend.train_from_iterator([PROSE + AWKWARD], trainer)
    return transformers.BertTokenizer(backend.get_vocab(), **options)


def test_word_piece_lowers_strips_accents_and_closes_a_text(tmp_path):
    (tokenizer := word_piece()).add_tokens(["<rye>"])
    path, text = header(tmp_path, tokenizer, "bert"), PROSE + AWKWARD.replace("한국어", "") + " [MASK] ÉCHO <rye> ☃"
    assert llama_cpp.token_ids(path, text) == tokenizer(text).input_ids
    assert key(path, "eos_token_id") == key(path, "seperator_token_id") == tokenizer.sep_token_id
    assert key(path, "add_eos_token") and not key(path, "add_sep_token")


def command_a():
    """llama.cpp's rule for it does not split at capitals, which is harmless where no merge crosses them."""
    return byte_level(patterns(r"\d{1,3}(?=(?:\d{3})*\b)", O200K), text=TEXT.lower())


@pytest.mark.parametrize(("make", "said"), [(word_piece, "on Korean"), (command_a, "before a number")])
def test_a_known_limit_of_llama_cpp_is_a_warning(make, said, tmp_path):
    session = llama_cpp.LlamaCppSession(header(tmp_path, tokenizer := make(), "bert"), tokenizer)
    written = SimpleNamespace(tokenizer=tokenizer, prompt_prefix="")
    model = SimpleNamespace(get_input_embeddings=lambda: torch.nn.Embedding(len(tokenizer), 1))
    with pytest.warns(QuantizationWarning, match=said):
        assert tokens.compare_token_ids(llama_cpp.RUNTIME, session, written, model) == (False, None)


def test_a_cased_word_piece_says_so_and_one_without_cls_is_refused(tmp_path):
    path = header(tmp_path, tokenizer := word_piece(do_lower_case=False), "bert")
    assert key(path, "normalizer.lowercase") is key(path, "normalizer.strip_accents") is False
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A")
    with pytest.raises(QuantizationError, match="cls_token"):
        tokenization(tokenizer)


def spaces_map():
    """Return SentencePiece's table, a double-array trie, that turns tabs and line ends into spaces."""
    units = [256 << 10, *[0] * 767]
    for byte in b"\t\n\r":
        units[256 ^ byte] = (256 ^ byte ^ 512) << 10 | 1 << 8 | byte
    units[512] = 1 << 31
    return struct.pack("<769I", 4 * 768, *units) + b" \0"


def xlm_r():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram())
    backend.pre_tokenizer = split.Sequence([split.WhitespaceSplit(), split.Metaspace()])
    options = {"special_tokens": ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "unk_token": "<unk>"}
    backend.train_from_iterator([PROSE, AWKWARD], tokenizers.trainers.UnigramTrainer(show_progress=False, **options))
    pieces = [tuple(piece) for piece in json.loads(backend.to_str())["model"]["vocab"]]
    return transformers.XLMRobertaTokenizer(pieces, _spm_precompiled_charsmap=spaces_map())


def test_unigram_as_xlm_r_has_it(tmp_path):
    path, text = header(tmp_path, tokenizer := xlm_r(), "bert"), f"{TEXT} <mask> oil"
    assert llama_cpp.token_ids(path, text) == tokenizer(text).input_ids
    assert key(path, "add_eos_token") and key(path, "add_sep_token")


@pytest.fixture
def tekken(tmp_path):
    """A folder whose only tokenizer is tekken.json."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of, own = {letter: byte for byte, letter in bytes_to_unicode().items()}, language_models.tokenizer("tekken")
    merged = [bytes(map(byte_of.get, text)) for text in own.convert_ids_to_tokens(range(260, len(own)))]
    words = [*(bytes([byte]) for byte in range(256)), *merged]
    marks = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "<pad>"]
    marks += ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"]
    marks += ["[TOOL_CONTENT]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    sizes = {"num_vocab_tokens": len(words), "default_vocab_size": len(words) + 20, "default_num_special_tokens": 20}
    content = {
        "config": {"pattern": TEKKEN, "version": "v7", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for rank, word in enumerate(words)
        ],
        "special_tokens": [{"rank": rank, "token_str": mark, "is_control": True} for rank, mark in enumerate(marks)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    transformers.MistralConfig().save_pretrained(tmp_path)
    return tmp_path


def test_a_folder_with_only_tekken_json(tekken):
    for tokenizer in (load_tokenizer(tekken), as_trained(transformers.AutoTokenizer.from_pretrained(tekken))):
        path, ids = header(tekken, tokenizer), tokenizer(TEXT).input_ids
        assert llama_cpp.token_ids(path, TEXT) == ids and ids[0] == 1
        assert key(path, "pre") == "tekken" and key(path, "eos_token_id") == 2


def test_mistral_commons_own_ids_and_chat(tekken):
    pytest.importorskip("mistral_common")
    own, chat = transformers.MistralCommonBackend.from_pretrained(tekken), [{"role": "user", "content": "The sea?"}]
    path = header(tekken, tokenizer := as_trained(own))
    assert llama_cpp.token_ids(path, TEXT) == own(TEXT).input_ids
    assert tokenizer.apply_chat_template(chat)["input_ids"] == own.apply_chat_template(chat)["input_ids"]

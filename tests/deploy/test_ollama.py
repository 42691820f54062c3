"""The Modelfile beside a GGUF file, in a server of Ollama that the tests start on loopback."""

import contextlib
import copy
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

import qatkit
from tests.language_models import always_says, batches, build, with_marks

_EACH = "{% for m in messages %}"
_REPLY = "{% if add_generation_prompt %}<|user|>assistant\n{% endif %}"
TEMPLATES = {
    "a default system text": "{% if messages[0].role != 'system' %}<|user|>system\nYou are Bob.</s>\n{% endif %}"
    + (_EACH + "<|user|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}" + _REPLY),
    "trimmed turns after a first token": "{{ bos_token }}"
    + (_EACH + "<|user|>{{ m.role }}\n\n{{ m.content | trim }}</s>{% endfor %}" + _REPLY),
    "the system in the first turn": "{{ bos_token }}[Q] "
    + (
        _EACH
        + "{{ m.content }}{{ {'system': ' // ', 'user': ' [A]', 'assistant': '</s><s>[Q] '}[m.role] }}{% endfor %}"
    ),
    "the system in the last turn": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} // {% endif %}{{ m.content }}[A]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    "text that looks like code": '{% raw %}"""\nSYSTEM {{ .System }} \\n `é🙂\r\t"{% endraw %}'
    + (_EACH + '"{{ m.role }}":{{ m.content }}"""\n{% endfor %}'),
    "thoughts": _EACH
    + "<|user|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    + (_REPLY + "{% if enable_thinking is false %}<think></think>{% endif %}"),
}
TURNS = [("system", " Be {{ brief }}.\n"), ("user", "\n Ça va? "), ("assistant", "Yes. "), ("user", 'Say "hi"')]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Yield a function that makes a model of a Modelfile, and one that sends a request for it."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, home = f"127.0.0.1:{free.getsockname()[1]}", tmp_path_factory.mktemp("ollama")
    settings = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    quiet = {"env": os.environ | settings, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def create(modelfile):
        subprocess.run(["ollama", "create", "tiny", "-f", modelfile], check=True, **quiet)

    def ask(what, **request):
        options = {"num_thread": 1, "num_predict": 6}
        data = json.dumps({"model": "tiny", "stream": False, "options": options, **request}).encode()
        return json.load(opener.open(f"http://{host}/api/{what}", data, timeout=120))

    with subprocess.Popen(["ollama", "serve"], **quiet) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), opener.open(f"http://{host}", timeout=30):
                    break
                time.sleep(0.1)
            yield create, ask
        finally:
            server.terminate()


def written(model, tokenizer, path):
    batch = batches(1)[0]
    qatkit.export(qatkit.prepare(model, batch, "q8_0"), batch, path, tokenizer=tokenizer, verify=False)
    return path.with_name(f"{path.name}.Modelfile")


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_builds_the_prompt_of_the_chat_template(name, ollama, tmp_path):
    (model, tokenizer), (create, ask) = build(), ollama
    (tokenizer := copy.deepcopy(tokenizer)).chat_template = TEMPLATES[name]
    create(written(model, tokenizer, tmp_path / "my model.gguf"))
    for turns in (TURNS[1:2], TURNS[:2], TURNS[1:], TURNS):
        messages = [{"role": role, "content": text} for role, text in turns]
        for thinks in (True, False) if name == "thoughts" else (None,):
            expected = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
            )
            found = ask("chat", messages=messages, think=thinks, _debug_render_only=True)
            assert found["_debug_info"]["rendered_template"] == expected.removeprefix("<s>")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama_biases", "qwen3"])
def test_ollama_stops_and_samples_as_the_model_does(name, ollama, tmp_path):
    (model, tokenizer), (create, ask) = build(name), ollama
    tokenizer, ends = with_marks(tokenizer, "<|a|>", "<|b|>", "<|c|>")
    model.generation_config.update(eos_token_id=ends, do_sample=True, temperature=0.5)
    create(written(always_says(model, ends[-1]), tokenizer, tmp_path / "model.gguf"))
    settings = {tuple(line.split()) for line in ask("show")["parameters"].splitlines()}
    assert settings >= {("temperature", "0.5"), ("top_k", "50"), ("repeat_penalty", "1"), ("stop", '"<|c|>"')}
    found = ask("generate", prompt="The sea")
    assert (found["response"], found["done_reason"]) == ("", "stop")


def test_a_modelfile_that_the_user_edited_stays(tmp_path):
    first, other = (written(*build(), tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert 'FROM "./a.gguf"' in first.read_text() and 'FROM "./b.gguf"' in other.read_text()
    first.write_text(edited := first.read_text() + "SYSTEM Be kind.\n")
    with pytest.warns(qatkit.QuantizationWarning, match="Modelfile"):
        assert written(*build(), tmp_path / "a.gguf").read_text() == edited


def test_a_template_that_is_not_made_of_turns_is_named(tmp_path):
    model, tokenizer = build()
    (tokenizer := copy.deepcopy(tokenizer)).chat_template = _EACH + "{{ loop.index }}. {{ m.content }}{% endfor %}"
    with pytest.warns(qatkit.QuantizationWarning, match=r"add a TEMPLATE to a\.gguf\.Modelfile"):
        assert "TEMPLATE" not in written(model, tokenizer, tmp_path / "a.gguf").read_text()

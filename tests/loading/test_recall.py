"""A run that skips the tokenizer and the configuration gives what a run with no cache gives."""

import json
import sys
import warnings
from datetime import datetime
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import transformers
from huggingface_hub import constants

from pytest_circuitlens import Claim, ClaimError, Task, load_model
from pytest_circuitlens._models import patches, recall
from pytest_circuitlens._models.sources import ModelSource
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.privacy import keeping_private
from tests.loading.hub import Hub, serving
from tests.models import planted_tokenizer, tiny_model
from tests.oracle import with_lora
from tests.planted_text import counting_task, save_counting

ROW = {"clean": "ask Ann of art", "corrupt": "ask Bob of art", "answer": " Ann", "wrong": " Bob"}
TEMPLATE = (
    "{{ opening | default('ask') }} {{ messages | map(attribute='content') | join }}"
    "{{ ' then' * add_generation_prompt }}"
)
PLAIN, CHAT = Task([ROW]), Task([ROW], chat=True)


@pytest.fixture(autouse=True)
def loads(tmp_path, monkeypatch):
    """The tokenizers that were loaded. Every run behaves as in a process that has not imported transformers."""
    found, load = [], ModelSource.tokenizer
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recall, "has_transformers", lambda: False)
    monkeypatch.setattr(patches, "_AS_IMPORTED", {})
    monkeypatch.setattr(ModelSource, "tokenizer", lambda source: found.append(source) or load(source))
    return found


@pytest.fixture
def folder(tmp_path):
    tokenizer = planted_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in (tokenizer, tiny_model("gpt2")):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def run(model, task=PLAIN, *, cached=True, read=lambda claim: claim.scores().round(4).tolist()):
    """The prompts, results and warnings of a claim in a new workspace, or its refusal."""
    patches.note(list(sys.modules))  # as if we had imported them
    workspace = Workspace(cache=Path("cache").absolute() if cached else None)
    with workspace.active(), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            claim = Claim(model, task, [])
            return claim.prompts, read(claim), [str(one.message) for one in caught]
        except ClaimError as error:
            return str(error)


def assert_follows(change, model, task=PLAIN, **options):
    before = run(model, task, **options)
    assert not isinstance(before, str)
    change()
    assert before != run(model, task, **options) == run(model, task, cached=False, **options)


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def swap_names(path):
    path.write_text(path.read_text().replace("Ann", "#").replace("Bob", "Ann").replace("#", "Bob"))


def entries_with(text):
    return [path for path in Path("cache").rglob("*.run") if text in path.read_bytes()]


@pytest.mark.parametrize(
    "task",
    [
        PLAIN,
        Task([ROW | {"prefill": " thank"}], chat={"opening": "tell"}),
        Task([ROW | {"positions": {"name": 4, "topic": [8, 14]}}]),
        Task([ROW | {"answer": " Ann then"}], answer_tokens="all"),
        Task([ROW, ROW | {"answer": " Zed"}], invalid="drop"),
        Task([{"clean": [2, 3, 4], "answer": 5}]),
    ],
)
def test_a_rerun_loads_no_tokenizer(folder, loads, task):
    first = run(folder, task)
    assert not isinstance(first, str)
    assert run(folder, task) == first
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", swap_names),
        ("tokenizer_config.json", lambda path: edit(path, bos_token="Ġcat")),
        ("special_tokens_map.json", lambda path: edit(path, bos_token="Ġcat")),
        ("added_tokens.json", lambda path: edit(path, **{"of art": 40})),
        ("config.json", lambda path: edit(path, n_positions=3)),
        ("config.json", lambda path: edit(path, vocab_size=10)),
        ("config.json", lambda path: edit(path, architectures=["GPT2ForSequenceClassification"])),
        ("tokenizer.json", lambda path: path.write_text("{")),
        ("tokenizer.json", Path.unlink),
    ],
)
def test_an_edited_file_is_read_again(folder, name, change):
    assert_follows(lambda: change(folder / name), folder)


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt"])
def test_so_are_the_files_of_an_older_tokenizer(tmp_path, name):
    tiny_model("gpt2").save_pretrained(tmp_path / "old")
    edit(tmp_path / "old" / "vocab.json", **{"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3, "ba": 4, "Ġ": 5})
    (tmp_path / "old" / "merges.txt").write_text("#version: 0.2\na b\nb a\n")
    path, task = tmp_path / "old" / name, Task([{"clean": "aba", "answer": " "}])
    text = path.read_text().replace("a b\nb a", "b a\na b").replace('"ab": 3', '"ab": 6')
    assert_follows(lambda: path.write_text(text), tmp_path / "old", task)


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_so_is_an_edited_chat_template(folder, name):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_text(TEMPLATE)
    assert_follows(lambda: path.write_text(TEMPLATE.replace("then", "thank")), folder, CHAT)


def test_so_are_the_generation_settings(tmp_path):
    folder, task = save_counting(tmp_path / "counting"), counting_task()
    assert_follows(
        lambda: edit(folder / "generation_config.json", eos_token_id=[0, 5]),
        folder,
        task,
        read=lambda claim: claim.generate(),
    )


def test_so_is_the_tokenizer_of_an_adapters_base(folder):
    with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder), "c_attn").save_pretrained("adapter")
    assert_follows(lambda: swap_names(folder / "tokenizer.json"), "./adapter")


@pytest.mark.parametrize("where", ["on the hub", "in its cache"])
def test_so_is_a_tokenizer_from_the_hub(folder, loads, monkeypatch, where):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").absolute()))

    def change():
        run("me/model")
        assert len(loads) == 1  # the weights were downloaded after the tokenizer was read
        if where == "on the hub":
            swap_names(folder / "tokenizer.json")
            hub.push("me/model", folder)
        else:
            swap_names(next(Path("hub-cache").glob("*/snapshots/*/tokenizer.json")))

    with serving(Hub()) as hub:
        hub.push("me/model", folder)
        assert_follows(change, "me/model")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PLAIN, Task([ROW | {"clean": "ask Ann of golf"}])),
        (PLAIN, Task([ROW], bos=False)),
        (PLAIN, CHAT),
        (Task([ROW], chat={"opening": "tell"}), Task([ROW], chat={"opening": "call"})),
        (CHAT, Task([ROW], chat={"openning": "call"})),
        (CHAT, Task([ROW], chat={"return_dict": True})),
        (Task([ROW | {"answer": " Ann of"}], answer_tokens="first"), Task([ROW | {"answer": " Ann of"}])),
    ],
)
def test_other_prompts_and_options_get_their_own_tokens_or_refusals(folder, first, second):
    before, expected = run(folder, first), run(folder, second, cached=False)
    assert before != expected == run(folder, second) == run(folder, second)


@pytest.mark.parametrize("call", ["strftime_now('%Y')", "strftime_now('%' + 'Y')"])
def test_a_template_never_reads_todays_date(folder, monkeypatch, call):
    (folder / "chat_template.jinja").write_text(
        f"{{% set opening = 'ask' if {call} == '2025' else 'tell' %}}{TEMPLATE}"
    )
    found = []
    for year in (2025, 2030):
        clock = Mock(now=Mock(return_value=datetime(year, 6, 1)))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        found += [run(folder, CHAT), run(folder, CHAT, cached=False)]
    assert not isinstance(found[0], str)
    assert found == [found[0]] * 4


@pytest.mark.parametrize(
    ("name", "other"),
    [("code_version", lambda: "next"), ("distributions", lambda name: [Mock(version="99")])],
)
def test_another_version_asks_again(folder, loads, monkeypatch, name, other):
    run(folder)
    monkeypatch.setattr(recall, name, other)
    run(folder)
    assert len(loads) == 2


def other_words(patch):
    kind = type(planted_tokenizer())
    call = kind.__call__
    patch.setattr(
        kind, "__call__", lambda own, texts, **k: call(own, [t.replace("art", "golf") for t in texts], **k)
    )


def other_loader(patch):
    auto = transformers.AutoTokenizer
    patch.setattr(auto, "from_pretrained", partial(auto.from_pretrained, bos_token="Ġcat"))


def other_value(patch):
    kind = type(planted_tokenizer())
    patch.setattr(kind, "bos_token", "Ġcat", raising=False)
    patch.setattr(kind, "bos_token_id", 10, raising=False)


def other_renderer(patch):
    name = "transformers.tokenization_utils_base.render_jinja_template"
    patch.setattr(name, lambda conversations, **options: (["tell Ann of art"] * len(conversations), []))


@pytest.mark.parametrize(
    ("change", "task"),
    [(other_words, PLAIN), (other_loader, PLAIN), (other_value, PLAIN), (other_renderer, CHAT)],
)
def test_a_patched_tokenizer_is_obeyed_and_not_remembered(folder, monkeypatch, change, task):
    stock = run(folder, task, cached=False)
    with monkeypatch.context() as patch:
        change(patch)
        assert run(folder, task) != stock
    assert run(folder, task) == stock


def test_nor_is_a_patch_that_comes_after_loading_and_goes_before_saving(folder, monkeypatch):
    stock = run(folder, cached=False)
    with Workspace(cache=Path("cache").absolute()).active():
        other = Claim(folder, Task([{"clean": "of art", "answer": " Ann"}]), [])
        assert other.prompts
        with monkeypatch.context() as patch:
            other_words(patch)
            assert Claim(folder, PLAIN, []).prompts[0].clean_ids != stock[0][0].clean_ids
        other.scores()
    assert run(folder) == stock


def test_nothing_is_kept_of_a_class_that_the_user_imported(folder, loads, monkeypatch):
    monkeypatch.setattr(patches, "note", lambda modules: None)
    assert run(folder) == run(folder)
    assert len(loads) == 2


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_an_edited_template_is_seen_within_one_process(folder, name):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_text(TEMPLATE)
    with Workspace(cache=None).active():
        before = Claim(folder, CHAT, []).prompts
        path.write_text(TEMPLATE.replace("then", "thank"))
        assert before != Claim(folder, CHAT, []).prompts == run(folder, CHAT, cached=False)[0]


def test_a_tokenizer_in_memory_is_always_asked(folder):
    stock, tokenizer = run(folder), planted_tokenizer()
    tokenizer.bos_token = "Ġcat"
    assert run(load_model(folder, tokenizer=tokenizer))[0] != stock[0]

    def with_other_start(claim):
        claim.model.tokenizer = tokenizer
        return claim.scores().round(4).tolist()

    assert run(folder, read=with_other_start)[1] != stock[1]
    assert run(folder) == stock


def test_a_damaged_entry_is_a_miss(folder, loads):
    first = run(folder)
    (entry,) = entries_with(b"input_ids")
    entry.write_bytes(entry.read_bytes().replace(b"2", b"3"))
    assert run(folder) == first == run(folder)
    assert len(loads) == 2


def test_private_prompts_stay_out_of_the_cache(folder):
    with keeping_private():
        run(folder, CHAT)
    assert not entries_with(b"Ann") + entries_with(b"input_ids")
    run(folder, CHAT)
    assert entries_with(b"ask Ann of art")


def test_two_processes_add_to_one_entry(folder, loads):
    workspaces = [Workspace(cache=Path("cache").absolute()) for _ in range(2)]
    claims = []
    patches.note(list(sys.modules))
    for workspace, task in zip(workspaces, (PLAIN, CHAT), strict=True):
        with workspace.active():
            claims.append(claim := Claim(folder, task, []))
            assert claim.prompts
    for claim in claims:
        claim.scores()
    run(folder, PLAIN), run(folder, CHAT)
    assert len(loads) == 2


def test_an_entry_keeps_to_its_size_and_drops_the_oldest_answers(folder, loads, monkeypatch):
    monkeypatch.setattr(recall, "MOST_CHARACTERS", 200)
    first = run(folder)
    assert run(folder) == first
    (entry,) = entries_with(b'"answers"')
    assert entry.stat().st_size < 500
    assert len(loads) == 2

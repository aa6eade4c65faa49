import contextlib
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from support import EXAMPLES, ROOT

import pdserve
from pdserve import TopologyError
from pdserve.topology import keys, loader, reference
from pdserve.topology.schema import json_schema

CLEAN = """\
model: org/model
prefill:
  count: 1
  gpus: [3]
decode: {count: 1, tp: 2, gpus: [0, 1]}
transfer: {backend: nixl}
args: [--mem-fraction-static, 0.80, --enable-metrics]
gpu_budget: 8
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "t.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pdserve.load_topology(path, **options)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(content):
        with pytest.raises(TopologyError) as caught:
            load(content)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal


def test_a_file_and_the_builder_agree(load):
    assert load(CLEAN) == pdserve.build_single_node_topology(
        model_path="org/model",
        prefill_worker_count=1,
        prefill_gpu_ids=[3],
        decode_worker_count=1,
        decode_tp_size=2,
        extra_server_args=["--mem-fraction-static", "0.80", "--enable-metrics"],
    )


ARGS = "[--mem-fraction-static, 0.80, --enable-metrics]"
SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": CLEAN.replace("\n", "\n \t\n"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "document marks": f"---\n{CLEAN}---\n",
    "case": CLEAN.replace("model:", "Model:").replace("count", "COUNT").replace("nixl", "NIXL"),
    "hyphens": CLEAN.replace("gpu_budget", "gpu-budget"),
    "gpus as text": CLEAN.replace("[0, 1]", '"0,1"').replace("[3]", "3"),
    "quoted numbers": CLEAN.replace("tp: 2", "tp: '2'"),
    "empty keys": CLEAN + "direct:\nenv:\nrouter:\n  port:\n",
    "args as text": CLEAN.replace(ARGS, ">\n  --mem-fraction-static 0.80 \\\n  --enable-metrics"),
    "args as pairs": CLEAN.replace(ARGS, "\n  - --mem-fraction-static 0.80\n  - --enable-metrics"),
    "args as mapping": CLEAN.replace(
        ARGS, "{mem_fraction_static: 0.80, --enable-metrics: true, x: false}"
    ),
    "merge": CLEAN.replace("prefill:", "prefill: &p").replace(
        "decode: {count: 1,", "decode: {<<: *p,"
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_result(load, name):
    assert load(SAME[name]) == load(CLEAN)


def test_values_reach_the_engine_as_they_were_written(load):
    topology = load(CLEAN + "name: 1.10\nenv: {A: no, B: 010, C: 1e3, D: '', E: $(id)}")
    assert topology.model_name == "1.10"
    assert dict(topology.env) == {"A": "no", "B": "010", "C": "1e3", "D": "", "E": "$(id)"}


def test_a_nested_argument_becomes_json(load):
    topology = load(
        CLEAN.replace(ARGS, "{json-model-override-args: {a: 1, b: x, c: '2', d: true}}")
    )
    assert json.loads(topology.extra_server_args[1]) == {"a": 1, "b": "x", "c": "2", "d": True}


def test_durations_take_units(load):
    timeouts = load(CLEAN + "timeouts: {stall: 90s, cpu_only: 2h, drain: 0.5}").timeouts
    assert (timeouts.stall, timeouts.cpu_only, timeouts.drain) == (90, 7200, 0.5)


def test_every_problem_has_its_file_and_line(refusal):
    text = refusal(
        "model: m\n"
        "prefill: {count: 1, gpus: [1]}\n"
        "decode:\n"
        "  gpus: [1]\n"
        "  args:\n"
        "    - --enable-metrics\n"
        "    - --tp=2\n"
        "trasnfer: {}\n"
        "model: again\n"
        "device: tpu\n"
    )
    assert text.splitlines() == [
        "t.yaml:4: decode.gpus: GPU 1 of decode-0 is already used by prefill-0",
        "  free GPUs: 0, 2, 3, 4, 5, 6, 7. Leave the list out to have them placed for you.",
        "t.yaml:7: decode.args: --tp (--tp-size) is owned by pdserve",
        "  Use `tp`.",
        "t.yaml:8: trasnfer: unknown key",
        "  Did you mean `transfer`?",
        "t.yaml:9: model: duplicate key, first given on line 1",
        "  Keep one.",
        "t.yaml:10: device: unknown device: expected 'cuda' or 'cpu', got 'tpu'",
    ]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
REFUSED = {
    "": "expected keys, got nothing",
    "- a": "expected keys, got a list",
    "direct: {}": "model: is required",
    "modle: m\ndirect: {}": "Did you mean `model`?",
    CLEAN.replace("decode:", "decoder:"): "Did you mean `decode`?",
    CLEAN.replace("tp:", "tp_size:"): "Did you mean `tp`?",
    CLEAN + "port: 9000": "It belongs under `router`",
    CLEAN + "GPU-budget: 4": "t.yaml:9: GPU-budget: duplicate key",
    CLEAN + "direct: 2": "Write `direct: {count: 2}`",
    CLEAN + "direct: {count:2}": "a space after the colon",
    CLEAN + "health: {hang: 2d}": "with ms, s, m or h",
    CLEAN + "version: 2": "Upgrade pdserve",
    CLEAN + "trust_remote_code: maybe": "expected true or false",
    CLEAN + "timeouts: {stall: .nan}": "expected a number",
    CLEAN + "env: {A: }": "A has no value",
    CLEAN + 'env: {A: "\\0"}': "NUL",
    CLEAN + "router: {args: [--port, 1]}": "Use `router.port`",
    CLEAN + "direct: {}\nrouter: {implementation: sglang-router}": "use smg",
    CLEAN + "---\nmodel: b": "a second YAML document",
    CLEAN + "name: !!python/object/apply:os.getcwd []": "tag",
    CLEAN.replace("  count", "\tcount"): "tabs",
    CLEAN.replace("[3]", "[3"): "not valid YAML",
    CLEAN.replace(ARGS, '--x "open'): "no closing quotation",
    CLEAN.replace("org/model", "caf\xe9").encode("latin-1"): "not UTF-8",
    "a: " + "[" * 100_000: "limit of 16 levels",
    "a: &a [*a]": "no finished anchor",
    BOMB: "aliases expanded",
    "#" * 300_000: "limit of 256 KiB",
}


@pytest.mark.parametrize(("content", "expected"), REFUSED.items(), ids=REFUSED.values())
def test_one_mistake_gives_one_message(refusal, content, expected):
    text = refusal(content)
    assert expected in text
    assert text.count("t.yaml") == 1


def test_a_malformed_variable_is_not_quoted(refusal):
    assert "hf_secret" not in refusal(CLEAN + "env: {HF_TOKEN=hf_secret}")
    assert "hf_secret" not in refusal(CLEAN + "env: HF_TOKEN hf_secret")


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "nope.yaml", tmp_path):
        with pytest.raises(TopologyError, match="cannot read the file"):
            pdserve.load_topology(path)


def test_overrides_win_over_the_file(load):
    text = (
        CLEAN.replace("  count: 1", "  count: 1\n  env: {A: role, B: role}")
        + "env: [A=file, C=file]"
    )
    topology = load(text, device="cpu", env={"A": "given"})
    assert topology.env_for("prefill") == {"A": "given", "B": "role", "C": "file"}
    assert (topology.device, topology.launcher) == ("cpu", "fork")


def test_a_model_folder_is_found_beside_the_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    topology = load(CLEAN.replace("org/model", "./weights/"))
    assert (topology.model_path, topology.model_name) == (str(tmp_path / "weights"), "weights")


@pytest.mark.parametrize(("more", "budget"), [("", 16), ("gpu_budget: 4", 4), ("device: cpu", 8)])
def test_the_budget_defaults_to_the_visible_gpus_on_cuda_only(tmp_path, more, budget):
    (path := tmp_path / "t.yaml").write_text(f"model: m\ndirect: {{}}\n{more}")
    topology = loader.load(path, device=None, engine=None, env={}, count_gpus=lambda: 16)
    assert topology.total_gpu_budget == budget


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_are_valid_by_the_rules_and_by_the_schema(path):
    assert pdserve.load_topology(path).workers
    data = YAML(typ="safe").load(path)
    jsonschema.validate(data, json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data | {"decode": {"count": -1}}, json_schema())


KEYS = sorted({part for name, _ in keys.walk(keys.FILE) for part in name.split(".")})


def test_the_reference_names_every_key():
    page = (ROOT / "docs/topology.md").read_text()
    assert [key for key in KEYS if not re.search(rf"[`.]{key}[`.]", page)] == []
    stale = "run: python -m pdserve.topology.reference docs/topology.md"
    assert page == reference.refresh(page), stale


values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70000) | st.text(max_size=6) | st.just("--dtype"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(list(keys.FILE)), values, max_size=4))
def test_any_data_is_loaded_or_refused_cleanly(load, data):
    with contextlib.suppress(TopologyError):
        assert load(json.dumps({"model": "m", "direct": {}} | data)).workers


@settings(max_examples=300)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 3),
    st.text("[]{}:,&*!%|>?-#'\"\\\n\t <a1", max_size=4),
)
def test_any_typo_is_loaded_or_refused_cleanly(load, at, removed, typed):
    with contextlib.suppress(TopologyError):
        assert load(CLEAN[:at] + typed + CLEAN[at + removed :]).workers

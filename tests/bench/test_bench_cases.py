import argparse
import json

import pytest

from cute_kernels.bench.commands import options
from cute_kernels.bench.scheduler_specs import parse_scheduler
from cute_kernels.bench.suites import cases
from cute_kernels.bench.suites.cases import Case, load_suite
from cute_kernels.bench.suites.draw import FAMILIES, draw_cases
from cute_kernels.heuristics.config import Config
from cute_kernels.schedulers import Persistent, SplitK, StreamK

SUITE = {case.name: case for case in load_suite()}
DENSE = {"name": "a", "m": 8, "n": 16, "k": 32}


def parse(text):
    parser = argparse.ArgumentParser()
    options.add_selection(parser)
    options.add_kernel(parser)
    return parser.parse_args(text.split())


def test_the_suite_has_61_cases_in_the_families_that_can_be_drawn():
    assert len(SUITE) == 61 and load_suite(cases.SUITE) == load_suite()
    assert {case.family for case in SUITE.values()} == set(FAMILIES)


@pytest.mark.parametrize(
    ("name", "floor_us"),
    [
        ("bf16-4096x4096x4096", 171.80),
        ("bf16-1x4096x14336", 39.16),
        ("qwen3-30b-up-1tok-forward", 16.80),
        ("mixtral-down-dgrad", 2405.18),
        ("lora16-8-adapters-wgrad", 11.58),
        ("fp8-row-64x7168x16384", 39.80),
        ("fp8-block-deepseek-v3-ep8-up-forward", 1202.59),
        ("32-small", 3.74),
    ],
)
def test_floor(name, floor_us):
    assert SUITE[name].floor_us == pytest.approx(floor_us, abs=0.006)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_suite_loads_as_editors_save_it(tmp_path, encoding):
    file = tmp_path / "suite.json"
    file.write_text(json.dumps([DENSE], indent="\t"), encoding=encoding, newline="\r\n")
    assert load_suite(file) == [Case("a", "custom", "dense", "bf16", 8, 16, 32)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"name": "a",}]', "line 2 column"),
        ("{}", "Expected `array`"),
        ("[]", "one or more cases"),
        (json.dumps([DENSE, DENSE]), "case 2: an earlier case"),
        (json.dumps([DENSE | {"m": "8"}]), r"case 1: Expected `int`, got `str` - at `\$.m`"),
        (json.dumps([DENSE | {"m": 0}]), 'case 1: a dense case needs "m", a positive integer'),
        (json.dumps([DENSE | {"dtpye": "fp16"}]), "unknown field `dtpye`"),
        (json.dumps([DENSE | {"k": 2**64}]), "case 1: an extent is .* the limit"),
        (json.dumps([DENSE | {"op": "conv"}]), '"op" must be one of'),
        (json.dumps([DENSE | {"op": "wgrad"}]), 'no "m"'),
        (json.dumps([{"name": "a", "op": "forward", "n": 8, "k": 8, "sizes": [1, -1]}]), '"sizes" must'),
        (json.dumps([{"name": "a", "op": "list", "problems": [[1, 2]]}]), r"length 3.*problems\[0\]"),
    ],
)
def test_a_malformed_suite_is_named_with_the_place(tmp_path, text, message):
    file = tmp_path / "suite.json"
    file.write_text(text)
    with pytest.raises(ValueError, match=f"suite.json: .*{message}"):
        load_suite(file)


def test_a_draw_depends_on_its_seed_and_not_on_other_families():
    drawn = draw_cases([], 3, seed=1)
    assert len(drawn) == 24
    assert not {tuple(case.products) for case in drawn} & {tuple(case.products) for case in SUITE.values()}
    assert draw_cases(["fp8"], 3, seed=1) == [case for case in drawn if case.family == "fp8"]
    assert draw_cases(["fp8"], 3, seed=2) != draw_cases(["fp8"], 3, seed=1)


def test_families_and_patterns_add_up():
    chosen = options.selected_cases(parse("--family mixed-shapes --case lora64*"))
    assert [case.family for case in chosen] == ["few-tiles"] * 2 + ["mixed-shapes"] * 3


def test_a_shape_is_cut_into_groups():
    (even,) = options.selected_cases(parse("--shape 10x16x32 --groups 4 --op wgrad"))
    assert even.products == [(16, 32, 2), (16, 32, 2), (16, 32, 3), (16, 32, 3)]
    (given,) = options.selected_cases(parse("--shape 10x16x32 --sizes 0,10"))
    assert given.products == [(0, 16, 32), (10, 16, 32)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "name some cases"),
        ("--family moe", "it has dense-large"),
        ("--case nothing*", "no case matches"),
        ("--shape 1x2", "three positive integers"),
        ("--shape 8x8x8 --sizes 1,2", "add up to 3"),
        ("--shape 8x8x8 --op wgrad", "needs --groups"),
        ("--all --dtype fp16", "describe a --shape"),
    ],
)
def test_a_bad_selection_says_what_would_work(text, message):
    with pytest.raises(ValueError, match=message):
        options.selected_cases(parse(text))


def test_config_flags():
    assert options.selected_config(parse("")) is None
    config = options.selected_config(parse("--tile 128x256x64 --cluster 2,1 --no-pingpong --sm-count 8"))
    assert config == Config(tile=(128, 256, 64), cluster=(2, 1), pingpong=False, sm_count=8)


@pytest.mark.parametrize("scheduler", [SplitK(4), StreamK(deterministic=False), Persistent("m", 4)])
def test_a_schedulers_repr_is_its_spec(scheduler):
    assert parse_scheduler(repr(scheduler)) == scheduler


@pytest.mark.parametrize(
    "spec", ["Streamk", "SplitK", "SplitK(n)", "SplitK(0)", "SplitK(4", "StreamK([1])", "none.py:Mine"]
)
def test_a_bad_scheduler_is_refused(spec):
    with pytest.raises(ValueError, match="scheduler"):
        parse_scheduler(spec)


def test_a_scheduler_loads_from_a_file(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from cute_kernels.schedulers import SplitK\n\nclass Mine(SplitK):\n    pass\n")
    scheduler = parse_scheduler(f"{file}:Mine(3)")
    assert (type(scheduler).__name__, scheduler.splits) == ("Mine", 3)
    assert parse_scheduler(f"{file}:Mine(splits=3)") == scheduler

import json

import pytest
import torch

import cute_kernels as ck
from cute_kernels.heuristics import tuning
from cute_kernels.heuristics.config import Config
from cute_kernels.schedulers import Persistent, SplitK, StreamK

CHOICE = (Config(tile=(128, 256, 64), cluster=(2, 1), pingpong=False), StreamK(deterministic=False))
OTHER = (Config(tile=(64, 64, 64)), SplitK(4))


def document(**entry):
    entry = {"config": {}, "scheduler": {"name": "Persistent"}} | entry
    return json.dumps({"version": 1, "gpus": {"H100": {"key": entry}}})


def test_choices_are_merged_and_kept_apart_by_gpu():
    assert tuning.lookup("H100", "a") is None
    tuning.store("H100", {"a": CHOICE})
    tuning.store("H100", {"b": OTHER})
    tuning.store("B200", {"a": OTHER})
    assert [tuning.lookup("H100", key) for key in "abc"] == [CHOICE, OTHER, None]
    assert tuning.lookup("B200", "a") == OTHER


def test_the_file_is_read_once(tuning_file):
    tuning.store("H100", {"a": CHOICE})
    tuning.lookup("H100", "b")
    tuning_file.unlink()
    assert tuning.lookup("H100", "a") == CHOICE


def test_the_default_place(monkeypatch, tmp_path):
    monkeypatch.delenv("CUTE_KERNELS_TUNING_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert tuning.path() == tmp_path / "cute-kernels" / "tuning.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_are_fine(tuning_file, encoding):
    tuning_file.parent.mkdir()
    tuning_file.write_text(document().replace(" ", "\r\n"), encoding=encoding)
    assert tuning.lookup("H100", "key") == (Config(), Persistent())


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{"version": 1,\n"gpus": }', "line 2 column 9"),
        ("[]", "Expected `object`"),
        ('{"version": 2, "gpus": {}}', '"version" is 2'),
        (document(config={"tile": [1, 2]}), '"H100", "key": .*length 3.*tile'),
        (document(config={"tiles": 1}), '"H100", "key": .*tiles'),
        (document(config={"pingpong": "false"}), "Expected `bool.*pingpong"),
        (document(scheduler={"name": "StreamK", "deterministic": None}), "Expected `bool.*deterministic"),
        (document(scheduler={"name": "SplitK"}), "missing required field `splits`"),
        (document(scheduler={"name": "Dense"}), "unknown scheduler 'Dense'"),
    ],
)
def test_a_malformed_file_is_named_and_never_overwritten(tuning_file, text, place):
    tuning_file.parent.mkdir()
    tuning_file.write_text(text)
    with pytest.raises(ValueError, match=f"tuning.json: .*{place}"):
        tuning.lookup("H100", "key")
    with pytest.raises(ValueError, match=place):
        tuning.store("H100", {"a": CHOICE})
    assert tuning_file.read_text() == text


def test_an_entry_that_cannot_work_names_its_place(tuning_file):
    a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(compile=False) as choices:
        ck.gemm(a, a)
    key = choices[0].problem.key
    tuning.store("H100", {key: (Config(tile=(64, 64, 48)), Persistent())})
    with (
        ck.dry_run(compile=False, gpu_name="H100"),
        pytest.raises(ValueError, match=f'tuning.json: "H100", "{key}": .*128 bytes'),
    ):
        ck.gemm(a, a)

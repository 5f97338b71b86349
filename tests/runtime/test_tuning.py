"""JAXREDUCE_TUNING."""

import functools
import os
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
from harness import (
    NATIVE,
    ON_CUDA,
    any_bits,
    assert_same_bits,
    make_mesh,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
)

import jaxreduce as jr

VERSION_1 = (Path(__file__).parents[1] / "data/tuning_v1.json").read_text()


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def tune(text=VERSION_1, encoding="utf-8"):
        text = text.replace('"cpu"', f'"{jax.devices()[0].device_kind}"')
        (tmp_path / "tuning.json").write_text(text, encoding)
        monkeypatch.setenv("JAXREDUCE_TUNING", str(tmp_path / "tuning.json"))

    yield tune
    jax.clear_caches()


def chosen(function, length, ranks=4, **options):
    mapped = on_ranks(functools.partial(function, axis_name="i", **options), make_mesh(i=ranks))
    (row,) = jr.explain(mapped, normal((ranks, length)))
    return row.implementation, row.algorithm


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_nearest_size_decides(tune, encoding):
    tune(encoding=encoding)
    assert chosen(jr.psum, 1) == chosen(jr.pmean, 4096) == ("native", "one_shot")
    assert chosen(jr.psum, 2**16) == chosen(jr.all_gather, 8) == ("xla", None)


def test_an_entry_governs_no_size_that_is_far_from_its_own(tune):
    untuned = [chosen(jr.psum, length) for length in (4097, 2**16 - 1, 2**20 + 1)]
    tune()
    assert [chosen(jr.psum, length) for length in (4097, 2**16 - 1, 2**20 + 1)] == untuned


def test_version_2_may_rank_the_direct_algorithm(tune):
    tune(VERSION_1.replace('"version": 1', '"version": 2').replace('"xla"', '"direct"'))
    assert chosen(jr.psum, 2**16) == chosen(jr.all_gather, 8) == ("native", "direct")


def test_other_calls_are_left_alone(tune):
    untuned = chosen(jr.psum, 2**18, ranks=2)
    tune()
    assert chosen(jr.psum, 2**18, ranks=2) == untuned
    assert chosen(jr.psum, 2**20, **NATIVE) == ("native", "direct" if ON_CUDA else "two_shot")
    for options in ({"algorithm": "two_shot"}, {"compression": "q8"}):
        assert chosen(jr.psum, 2**18, **options) == ("native", "two_shot")


@needs_xla_collectives
def test_the_compiled_program_follows_it(tune):
    tune()
    ones = np.ones((4, 2**18), np.float32)
    assert (run(lambda x: jr.psum(x, "i"), ones, native=False) == 4).all()
    small = jax.jit(on_ranks(lambda x: jr.psum(x, "i"), make_mesh(i=4))).lower(ones[:, :8])
    assert 'algorithm = "one_shot"' in small.as_text()


def test_a_deterministic_call_keeps_its_bits(tune):
    tune()
    xs = any_bits((4, 2**18), np.float32)
    assert_same_bits(run(lambda x: jr.psum(x, "i", deterministic=True), xs), oracle.psum(xs))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" ]\n}", "", "not JSON"),
        ("jaxreduce tuning", "other", "its format is 'other'"),
        ('"format": "jaxreduce tuning",', "", 'lacks "format"'),
        ('"version": 1,', "", "the key 'version' is missing"),
        ('"version": 1', '"version": 1.0', "version is 1.0, not a positive integer"),
        ('"version": 1', '"version": 3', "version 3, and this release reads up to 2"),
        ('"bytes": 1048576', '"bytes": "1M"', "in entry 2, bytes is '1M'"),
        ('"bytes": 1048576', '"bytes": 4096', "in entry 2, it contradicts"),
        ('"bytes": 1048576', '"size": 1048576', "in entry 2, the key 'size' is not one of"),
        ('"bytes": 1048576', '"bytes": 1, "bytes": 2', "the key 'bytes' is repeated"),
        ('["xla", "two_shot"]', '["nccl"]', "in entry 3, the ranking has 'nccl'"),
        ('"all_gather"', '"gather"', "in entry 3, the operation 'gather'"),
    ],
)
def test_a_damaged_file(tune, old, new, message):
    tune(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=f"tuning.json: .*{message}"):
        chosen(jr.psum, 8)


LONG_LIST = str([["x" * 99] * 99] * 99).replace("'", '"')
MONSTERS = {
    "nested too deeply": "[" * 200_000,
    "too large, at 400 digits": VERSION_1.replace("1048576", "9" * 400),
    "too large, at 5000 digits": VERSION_1.replace("1048576", "9" * 5000),
    "in entry 1, .* where an object": VERSION_1.replace("[\n", f"[{LONG_LIST},"),
    "in entry 3, the operation": VERSION_1.replace('"all_gather"', LONG_LIST),
    "in entry 3, the ranking": VERSION_1.replace('["xla", "two_shot"]', LONG_LIST),
    "its format is": VERSION_1.replace("jaxreduce tuning", "line\\n" * 999),
    "it is empty": "",
}


@pytest.mark.parametrize("message", MONSTERS)
def test_any_damage_gets_a_short_message(tune, tmp_path, message):
    tune(MONSTERS[message])
    with pytest.raises(ValueError, match=f"tuning.json: .*{message}") as raised:
        chosen(jr.psum, 8)
    (line,) = str(raised.value).replace(str(tmp_path), "").splitlines()
    assert len(line) < 250


def test_a_pipe_is_not_waited_for(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("JAXREDUCE_TUNING", str(tmp_path / "pipe"))
    with pytest.raises(ValueError, match="pipe: it is not a regular file"):
        chosen(jr.psum, 8)


def test_an_empty_array_is_summed(tune):
    tune()
    assert run(lambda x: jr.psum(x, "i"), np.ones((4, 0), np.float32), native=None).shape == (4, 0)


def test_a_missing_file(monkeypatch):
    monkeypatch.setenv("JAXREDUCE_TUNING", "missing.json")
    with pytest.raises(ValueError, match=r"missing\.json: .*No such file"):
        chosen(jr.psum, 8)


def test_a_file_from_other_hardware(tune):
    tune(VERSION_1.replace('"cpu"', '"NVIDIA V100"'))
    with pytest.warns(RuntimeWarning, match="measured on NVIDIA V100, and these devices are"):
        assert chosen(jr.psum, 2**18)[0] == "native"

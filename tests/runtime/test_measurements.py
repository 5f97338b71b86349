"""The cache of measurements outlasts whatever happens to its folder."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import machines
import pytest

from jaxreduce._src.runtime import measurements
from jaxreduce._src.runtime.measurements import Measurement

MACHINE, KIND, FOUND = machines.describe(hosts="aa"), ("psum", 4096), Measurement({"xla": 2.5})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(measurements, "_known", {})
    monkeypatch.setattr(measurements, "_new_faults", {})
    return measurements.folder()


def store(found=FOUND):
    measurements.remember(KIND, MACHINE, found, lasting=True)


def in_a_later_run(machine=MACHINE):
    measurements._known.clear()
    return measurements.recall(KIND, machine, "enable")


def test_it_is_keyed_by_the_gpus_their_links_and_the_settings(monkeypatch):
    store()
    assert in_a_later_run() == in_a_later_run(machines.describe(hosts="bb")) == FOUND
    others = [
        machines.describe("pcie", "aa"),
        machines.describe(hosts="aa", software="another driver"),
        dataclasses.replace(MACHINE, transport="host"),
    ]
    assert [*map(in_a_later_run, others)] == [None] * 3
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    assert in_a_later_run() == FOUND
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    assert in_a_later_run() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"\0" * len(data),
        lambda data: b"\xff" + data,
        lambda _: b"[" * 100_000,
        lambda _: b"[]",
        *(
            lambda data, time=time: data.replace(b"2.5", time)
            for time in (b"0", b"-1", b"NaN", b'"2"', b"null")
        ),
    ],
)
def test_a_damaged_file_counts_as_absent_and_is_replaced(folder, damage):
    store()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert in_a_later_run() is None
    store()
    assert in_a_later_run() == FOUND


def test_a_pipe_is_not_waited_for(folder):
    store()
    (file,) = folder.iterdir()
    file.unlink()
    os.mkfifo(file)
    assert in_a_later_run() is None


def test_without_a_folder_to_write_to_the_facts_last_until_the_exit(tmp_path):
    (tmp_path / "jaxreduce").touch()  # which stops root too
    store()
    measurements.record_fault("a kernel", "stalled", MACHINE)
    assert measurements.recall(KIND, MACHINE, "enable") == FOUND
    assert [*measurements.faults(MACHINE)] == ["a kernel"]
    assert (in_a_later_run(), measurements.stored()) == (None, {})


def test_a_writer_that_is_killed_leaves_the_old_file(monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    store()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", killed)
        store(Measurement({"xla": 9}))
    assert in_a_later_run() == FOUND


def test_concurrent_writers_leave_a_whole_file():
    def write_and_read(count):
        store(Measurement(dict.fromkeys(map(str, range(count * 100)), count)))
        return in_a_later_run().microseconds

    with ThreadPoolExecutor(8) as pool:
        for times in pool.map(write_and_read, range(1, 65)):
            assert len(times) == 100 * times["0"]


def test_damage_does_not_bring_a_faulty_kernel_back(folder):
    measurements.record_fault("a kernel", "stalled", MACHINE)
    (file,) = folder.glob("faults/*/*")
    file.write_bytes(b"\xff")
    assert [*measurements.stored_faults("", "")] == ["a kernel"]
    assert measurements.stored_faults("another GPU", "") == {}


def test_a_wrong_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXREDUCE_MEASURE", "no")
    with pytest.raises(ValueError, match="JAXREDUCE_MEASURE is 'no'"):
        measurements.are_wanted()

"""What python -m jaxreduce does with its flags and files. The measurements are stand-ins."""

import errno
import os
import re
import sys
from pathlib import Path

import jax
import pytest
from harness import make_mesh

from jaxreduce._src.runtime import tuning
from jaxreduce._src.tools.cli import bench
from jaxreduce._src.tools.cli.main import main

PSUM = "bench --operations psum --ranks 2 --sizes 4K"
CLUSTER = "--coordinator 127.0.0.1:1234 --processes 2 --process-id 0"


@pytest.fixture(autouse=True)
def measured(tmp_path, monkeypatch):
    make_mesh(i=2)
    calls = []

    def measure(case, ranks, size, quick):
        calls.append((case.name, ranks, size))
        yield bench.Result(case.name, "two_shot", ranks, 1, size, "native", 1.0, 2.0, 3.0, 4.0, 5.0)

    monkeypatch.setattr(bench, "_measure", measure)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_: pytest.fail("it went on to join"))
    monkeypatch.chdir(tmp_path)
    return calls


@pytest.fixture
def refusal(capsys, measured):
    """The one line with which a command fails, before it measures."""

    def refusal(command, status):
        with pytest.raises(SystemExit) as exited:
            sys.exit(main(command.split()))
        printed = capsys.readouterr()
        assert (exited.value.code, printed.out, measured) == (status, "", [])
        (line,) = printed.err.splitlines()
        assert len(line.replace(os.getcwd(), "")) < 300
        return line

    return refusal


@pytest.mark.parametrize("command", ["doctor", "bench"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (":1234", "", "--coordinator: '127.0.0.1' is not a host and a port"),
        (":1234", ":", "--coordinator"),
        (":1234", ":0", "--coordinator"),
        (":1234", ":65536", "--coordinator"),
        ("127.0.0.1", "", "--coordinator"),
        ("127.0.0.1", "http://127.0.0.1", "--coordinator"),
        ("--processes 2", "", "go together"),
        ("--processes 2", "--processes 0", "--processes: '0' is not a whole number from 1"),
        ("--processes 2", "--processes 99999999999", "--processes"),
        ("-id 0", "-id -1", "--process-id: '-1' is not"),
        ("-id 0", "-id 2", "--process-id is from 0 to 1, not 2"),
        ("-id 0", "-id 0 --fast", "unrecognized arguments: --fast"),
    ],
)
def test_bad_flags_for_a_cluster(refusal, command, old, new, message):
    assert message in refusal(f"{command} {CLUSTER.replace(old, new)}", 2)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "required: {run,doctor,bench}"),
        ("bench --ranks -2", 2, "--ranks: '-2' is not"),
        ("bench --ranks 9999", 1, "not 9999"),
        ("bench --sizes 0", 2, "--sizes: '0' is not a size"),
        pytest.param(f"bench --sizes {'9' * 5000}", 2, "is not a size", id="5000 digits"),
        ("bench --sizes 4K 999999G", 1, "GiB of memory"),
        ("bench --operations allreduce", 2, "invalid choice: 'allreduce'"),
    ],
)
def test_other_bad_flags(refusal, command, status, message):
    assert message in refusal(command, status)


def test_a_repeated_flag_adds_to_the_run(measured):
    assert main(f"{PSUM} --sizes 8K".split()) == 0
    assert measured == [("psum", 2, 4096), ("psum", 2, 8192)]


def test_every_column_has_a_heading_and_a_pipe_gets_no_progress_bar(capsys):
    assert main(PSUM.split()) == 0
    printed = capsys.readouterr()
    _, header, row = (re.split("  +", line) for line in printed.out.splitlines())
    assert len(header) == len(row) == 11
    assert printed.err == ""


def test_one_device(refusal, measured, monkeypatch, capsys):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    for flags in ("--operations psum", "--operations psum --json", "--ranks 2"):
        assert re.search("nothing to measure.*two devices", refusal(f"bench {flags}", 1))
    assert main(["bench", "--sizes", "4K"]) == 0
    assert "nothing to measure for" in capsys.readouterr().err
    assert [name for name, _, _ in measured] == ["async_input_matmul", "ragged_dot", "quantize_fp8"]


def test_a_damaged_tuning_file(refusal, monkeypatch):
    Path("bad.json").write_text("[" * 200_000)
    monkeypatch.setenv("JAXREDUCE_TUNING", "bad.json")
    for command in ("doctor", f"bench --save bad.json {CLUSTER}"):
        assert "bad.json: its brackets are nested too deeply" in refusal(command, 1)
    assert Path("bad.json").read_text() == "[" * 200_000


def test_save_writes_through_a_link_and_keeps_the_permissions():
    os.mkdir("shared")
    os.symlink("shared/real.json", "link.json")
    assert main(f"{PSUM} --save link.json".split()) == 0
    os.chmod("shared/real.json", 0o640)
    assert main(f"{PSUM} --sizes 8K --save link.json".split()) == 0
    assert os.readlink("link.json") == "shared/real.json"
    assert [entry.bytes for entry in tuning.read("shared/real.json").entries] == [4096, 8192]
    assert os.stat("shared/real.json").st_mode & 0o777 == 0o640
    assert os.listdir("shared") == ["real.json"]


@pytest.mark.parametrize("flag", ["--save", "--plot"])
def test_a_path_that_cannot_be_written(refusal, flag, monkeypatch):
    os.symlink("loop", "loop")
    os.symlink("missing/file", "astray")
    os.mkfifo("pipe")
    Path("locked").touch()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    for path, cause in {
        ".": "names a folder",
        "new/": "names a folder",
        "missing/file": "missing (No such file",
        "astray": "missing (No such file",
        "loop": "symbolic links",
        "pipe": "not a regular file",
        "locked": "read-only",
        "locked/file": "Not a directory",
    }.items():
        assert cause in refusal(f"{PSUM} {flag} {path}", 2)


def test_a_full_disk_loses_neither_the_old_file_nor_the_table(monkeypatch, capsys):
    assert main(f"{PSUM} --save old.json".split()) == 0
    old = Path("old.json").read_text()

    def fill(path, text):
        path.write_bytes(text[:9].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill)
    assert main(f"{PSUM} --sizes 8K --save old.json".split()) == 1
    printed = capsys.readouterr()
    assert "8,192" in printed.out
    assert printed.err == "jaxreduce bench: can't write old.json: No space left on device\n"
    assert (os.listdir(), Path("old.json").read_text()) == (["old.json"], old)

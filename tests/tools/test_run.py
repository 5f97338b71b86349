"""`python -m jaxreduce run` enables a program that has never heard of jaxreduce."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from enabling import compile_enabled
from grouping import operands
from harness import make_mesh
from jax import lax

import jaxreduce
from jaxreduce._src.tools import explain_compiled
from jaxreduce._src.tools.cli import report
from jaxreduce._src.tools.cli.main import main

PROGRAM = """
import os, sys
os.environ.update(JAX_NUM_CPU_DEVICES="2", JAX_DEFAULT_MATMUL_PRECISION="float32")
import {first}, jax, numpy as np, sibling

assert (__name__, jax.config.jax_default_matmul_precision) == ("__main__", "float32")
assert sys.flags.optimize == 0 and "ignore" in sys.warnoptions
if {joins}:
    import socket
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{{free.getsockname()[1]}}"
    jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
x = jax.device_put(np.ones((2, 2**18), np.float32), jax.NamedSharding(mesh, jax.P("i")))
print(np.asarray(jax.jit(lambda x: x.sum(0))(x)).mean().round(1), sys.argv[1:])
on_each = jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
assert {joins} or not np.asarray(jax.jit(on_each(lambda x: jax.lax.ppermute(x, "i", [])))(x)).any()
sys.exit(3)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "first", "sent"),
    [
        ("folder/program.py", "jax.numpy", "1,048,576"),
        ("--compression q8 --where all --explain -m folder.program", "jaxreduce", "278,528"),
    ],
)
def test_a_program_keeps_its_settings_arguments_and_status(tmp_path, command, first, sent):
    make_mesh(i=2)
    (tmp_path / "folder").mkdir()
    is_module = "-m" in command
    (tmp_path / "folder/program.py").write_text(PROGRAM.format(first=first, joins=is_module))
    (tmp_path / ("sibling.py" if is_module else "folder/sibling.py")).touch()
    arguments = [*command.split(), "--compression", "mine", "-h", "--", "a b"]
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-m", "jaxreduce", "run", *arguments],
        cwd=tmp_path,
        env=os.environ | {"JAX_ENABLE_X64": "0"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stdout) == (3, f"2.0 {arguments[-5:]}\n"), result.stderr
    calls = "100% of 1 call(s)"
    if not is_module:
        calls = "50% of 2 call(s); most of the rest: no device sends to another"
    assert result.stderr.endswith(
        f"{2 - is_module} program(s), native kernels send 100% of a rank's {sent} bytes, "
        f"in {calls}.\n"
    )
    assert ("the calls of jit__lambda\nsource" in result.stderr) == is_module


def test_a_mistake_gets_one_line(capsys):
    assert main(["run", "--compression", "q8", "--algorithm", "one_shot", "absent.py"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is always two-shot" in line


def test_a_missing_script_ends_as_under_python(tmp_path):
    plain, ours = (
        subprocess.run([sys.executable, *x, tmp_path / "absent.py"], capture_output=True, text=True)
        for x in ([], ["-m", "jaxreduce", "run", "--"])
    )
    assert ours.returncode == plain.returncode == 2
    assert ours.stderr.startswith(plain.stderr)


OBSERVER = """
import sys
print(sys.flags.ignore_environment or sorted(set(sys.modules) - set(sys.builtin_module_names)))
import atexit, multiprocessing, os, pickle, signal, threading

class Checkpoint:
    pass

def child():
    print(sys.flags.ignore_environment, sys.flags.optimize, sys.path, len(sys.argv), flush=True)

def late():
    threading.main_thread().join()
    print(pickle.dumps(Checkpoint()))

if __name__ == "__main__":
    print(sys.argv, sys.orig_argv, sys.path, tuple(sys.flags), sys.warnoptions, sys._xoptions)
    print(sorted(os.environ.items()), getattr(sys.modules.get("sitecustomize"), "MARK", None))
    print([*globals()], __file__, __package__, __spec__ and __spec__.name, type(__loader__))
    atexit.register(lambda: print(pickle.dumps(Checkpoint()), "at exit"))
    threading.Thread(target=late).start()
    sys.stdout.flush()
    for method in ("fork", "spawn") if __file__.endswith("main.py") else ():
        process = multiprocessing.get_context(method).Process(target=child)
        process.start()
        process.join()
    os.chdir("/")
    print(os.path.exists(__file__), flush=True)
    exec(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "program", "ending", "has_own_hook"),
    [
        ([], ["app/main.py"], "1 / 0", True),
        (["-Ou", "-X", "utf8"], ["-m", "app.main"], "signal.raise_signal(signal.SIGINT)", False),
        (["-EW", "error"], ["app/main.py"], "os.fork() and os.wait()", True),
        ([], ["app"], "sys.exit('message')", False),
        (["-P"], ["app.zip"], "os.close(2); os.dup(1)", False),
    ],
    ids=["script", "module", "no environment", "folder", "zip"],
)
def test_python_does_the_same(tmp_path, flags, program, ending, has_own_hook):
    (tmp_path / "app").mkdir()
    for name in ("main.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(OBSERVER)
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", OBSERVER)
    (tmp_path / "jaxreduce").symlink_to(os.path.dirname(jaxreduce.__file__))  # -E hides PYTHONPATH
    environment = dict(os.environ)
    if has_own_hook:
        (tmp_path / "sitecustomize.py").write_text("MARK = 1")
        environment["PYTHONPATH"] = f"{tmp_path}:{environment.get('PYTHONPATH', '')}"

    def outcome(*launcher):
        command = [sys.executable, *flags, *launcher, *program, ending, "-m"]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
        )
        return result.returncode, result.stdout.splitlines(), result.stderr

    status, printed, errors = outcome()
    assert re.search("Checkpoint.*at exit", printed[-1])
    summary = "" if "close" in ending else "jaxreduce: the program did not import JAX.\n"
    assert outcome("-m", "jaxreduce", "run") == (status, printed, errors + summary)


@pytest.mark.parametrize("fault", ["raises", "never ends"])
def test_a_fault_in_the_report_does_not_reach_the_program(fault, monkeypatch):
    def rows(executable):
        while fault == "never ends":
            yield executable
        raise UnboundLocalError

    monkeypatch.setattr(explain_compiled, "rows", rows)
    monkeypatch.setattr(report, "_FIRST_SECONDS", 0.01)
    counted = report.Report()
    counted.add(object())
    assert counted.summary() == "1 program(s) could not be counted"


def test_the_report_counts_ragged_matmuls_apart_from_collectives():
    counted, args = report.Report(), operands(4096, 64, 512, 512, "bfloat16")[:3]
    for options in ({"tune": False}, {"implementation": "xla"}):
        counted.add(compile_enabled(lax.ragged_dot, *args, **options).runtime_executable())
    assert counted.summary() == "jaxreduce runs 1 of 2 ragged matmul(s)"

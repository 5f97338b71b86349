import re
from pathlib import Path

from harness import run_python


def test_the_example_takes_a_gradient_step():
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    code = re.sub(r".*jax_num_cpu_devices.*", "", code)  # the suite has set that already
    printed = run_python(code).stdout
    weights = [float(number) for number in re.findall(r"[\d.]+", printed)]
    assert len(weights) == 32
    assert all(abs(weight - 0.02) < 1e-3 for weight in weights)

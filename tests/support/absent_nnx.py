"""Where Flax's NNX does not import, skips each test that calls it, and lets the others run."""

import jax
import pytest

_REASON = f"Flax's NNX does not import with jax {jax.__version__}"


class _Absent(type):
    """Of a class that stands for any name in `flax.nnx`. A test file may derive from it."""

    def __getattr__(cls, name):
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return cls

    def __call__(cls, *args, **kwargs):
        pytest.skip(_REASON)


def install():
    if jax.__version_info__ < (0, 12, 2):  # with these, a failure to import it is an error
        return
    import flax

    try:
        import flax.nnx
    except ImportError:
        flax.nnx = _Absent("nnx", (), {})


def skip_if_absent():
    """For a test that uses NNX in another process."""
    from flax import nnx

    if isinstance(nnx, _Absent):
        pytest.skip(_REASON)

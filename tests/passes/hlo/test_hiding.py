"""A large call that XLA has left exposed moves beside a nearby matmul."""

import pytest
from schedules import Program, floats

LARGE = floats(1 << 20)


def attributes(*devices, over_pcie=False):
    groups = (
        f"devices = dense<{[*devices]}> : tensor<4xi32>, group_sizes = dense<2> : tensor<2xi32>"
    )
    return f"{{{groups}, over_pcie = {str(over_pcie).lower()}}}".encode()


ROWS, COLUMNS = attributes(0, 1, 2, 3), attributes(0, 2, 1, 3)


class Layer(Program):
    def weights(self):
        return self.add("parameter", parameter_number=len(self.steps), shape=LARGE)

    def gather(self, x, config=ROWS):
        return self.long_sum(x, config)[1]

    def fused(self, x, config):
        return self.library_call(x, target="jaxreduce_all_gather_matmul", backend_config=config)

    def letters(self, **options):
        """m is a matmul, f a fused one, ( and ) a call on its own stream, and c one that waits."""
        by_target = {
            "__cublas$gemm": "m",
            "jaxreduce_all_gather_matmul": "f",
            "jaxreduce_all_reduce": "c",
        }
        by_opcode = {"async-start": "(", "async-done": ")"}
        order = self.scheduled(**options)
        return "".join(
            by_target.get(x.custom_call_target) or by_opcode.get(x.opcode, "") for x in order
        )


@pytest.mark.parametrize("hides", [False, True])
def test_a_gather_starts_before_the_matmul_that_precedes_it(hides):
    layer = Layer()
    x, w = layer.parameter(), layer.weights()
    y = layer.library_call(layer.library_call(x))
    layer.library_call(y, layer.gather(w))
    assert layer.letters(hides=hides) == ("m(m)m" if hides else "mmcm")


def test_each_call_gets_a_matmul_of_its_own():
    layer = Layer()
    x, first, second = layer.parameter(), layer.weights(), layer.weights()
    gathered = layer.gather(first), layer.gather(second)
    layer.library_call(layer.library_call(layer.library_call(x)), *gathered)
    assert layer.letters() == "(m)(m)m"


def test_a_call_stays_between_what_it_needs_and_what_needs_it():
    layer = Layer()
    x = layer.parameter()
    layer.library_call(layer.gather(layer.library_call(x, shape=LARGE)))
    assert layer.letters() == "mcm"


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_call_passes_nothing_unknown(is_earlier):
    layer = Layer()
    x, w = layer.parameter(), layer.weights()
    y = layer.add("outfeed", layer.library_call(x)) if is_earlier else x
    gathered = layer.gather(w)
    layer.library_call(y if is_earlier else layer.library_call(layer.add("outfeed", x)), gathered)
    assert layer.letters() == ("mcm" if is_earlier else "cmm")


@pytest.mark.parametrize(
    ("config", "shares_gpus", "expected"),
    [
        (COLUMNS, False, "(f)m"),
        (ROWS, False, "fcm"),
        (COLUMNS, True, "fcm"),
        (attributes(0, 2, 1, 3, over_pcie=True), True, "(f)m"),
    ],
    ids=["other groups", "the same groups", "no room", "few blocks"],
)
def test_only_other_groups_run_beside_a_fused_call(config, shares_gpus, expected):
    layer = Layer()
    x, w = layer.parameter(), layer.weights()
    y = layer.fused(x, ROWS)
    layer.library_call(y, layer.gather(w, config))
    assert layer.letters(shares_gpus=shares_gpus) == expected

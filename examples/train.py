"""Trains a small transformer on text, data- and tensor-parallel. Every reduction is jaxreduce's."""

import argparse
import collections
import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm
from transformer import VOCABULARY, Shape, Split, Transformer, partition_specs

import jaxreduce as jr

SHAPE = Shape()
OPTIMIZER = optax.adamw(optax.linear_schedule(3e-4, 3e-3, 20))

Step = Callable[[Any, Any], tuple[Any, jax.Array]]


def cross_entropy(model: Transformer, params: Any, batch: jax.Array) -> jax.Array:
    logits = model.apply(params, batch[:, :-1])
    targets = jax.nn.one_hot(batch[:, 1:], VOCABULARY)
    return optax.softmax_cross_entropy(logits, targets).mean()


def make_step(loss_of: Callable[[Any, jax.Array], jax.Array]) -> Step:
    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    return step


def parallel_step(mesh: Mesh, specs: Any, compression: Any) -> Step:
    model = Transformer(SHAPE, Split("model"))

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        # The gradient of pvary sums the parameters' gradients over the data axis.
        params = jr.pvary(params, "data", compression=compression)
        return jr.pmean(cross_entropy(model, params, batch), "data")

    return jax.shard_map(
        make_step(loss_of), mesh=mesh, in_specs=(specs, P("data")), out_specs=(specs, P())
    )


def step_with_feedback(mesh: Mesh, specs: Any, feedback: optax.GradientTransformation) -> Step:
    model = Transformer(SHAPE, Split("model"))

    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, moments, residuals = state
        own = jax.lax.pcast(params, "data", to="varying")  # so that their gradients stay unsummed
        loss, gradients = jax.value_and_grad(cross_entropy, 1)(model, own, batch)
        gradients, residuals = feedback.update(gradients, residuals)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments, residuals), jr.pmean(loss, "data")

    return jax.shard_map(step, mesh=mesh, in_specs=(specs, P("data")), out_specs=(specs, P()))


def initial_state(seed: int) -> Any:
    params = Transformer(SHAPE).init(jax.random.key(seed), np.zeros((1, SHAPE.context), np.int32))
    return params, OPTIMIZER.init(params)


def batches(text: bytes, args: argparse.Namespace) -> Iterator[np.ndarray]:
    windows = np.lib.stride_tricks.sliding_window_view(
        np.frombuffer(text, np.uint8), SHAPE.context + 1
    )
    random = np.random.default_rng(args.seed)
    for _ in range(args.steps):
        yield windows[random.integers(len(windows), size=args.batch)].astype(np.int32)


def train(
    label: str, step: Step, state: Any, text: bytes, args: argparse.Namespace
) -> tuple[Any, list[float]]:
    losses = []
    with tqdm(batches(text, args), label, total=args.steps, unit="step") as progress:
        for batch in progress:
            state, loss = step(state, batch)
            losses.append(float(loss))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    jr.check()
    return state, losses


def count_collectives(program: str) -> dict[str, int]:
    ours = r'custom_call_target="(jaxreduce_(?!prologue)\w+)"'
    xlas = r" (all-reduce|all-gather|all-to-all|reduce-scatter)(?:-start)?\("
    return dict(collections.Counter(re.findall(ours, program) + re.findall(xlas, program)))


def digest(tree: Any) -> str:
    leaves = jax.device_get(jax.tree.leaves(tree))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a file to learn, read as bytes (default: Python's own help)")
    add("--steps", type=positive, default=200, help="default: %(default)s")
    add("--batch", type=positive, help="sequences a step (default: about 16)")
    add("--tensor-parallel", type=positive, help="ranks that share a layer (default: 2 if it fits)")
    add(
        "--compression",
        choices=["q8", "q6", "q4", "q4x", "fp8", "lossless"],
        help="of the gradients, between replicas. q4x is for comparison only: it keeps no zero",
    )
    add("--feedback", action="store_true", help="add what compression lost to the next gradients")
    add("--seed", type=int, default=0)
    add("--compare", action="store_true", help="train on one device too, and compare the losses")
    add("--json", type=Path, help="write the losses and the parameters' digest here")
    return parser.parse_args()


def read_text(path: Path | None) -> bytes:
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"Can't read --text {path}: {error.strerror}.")
    if len(text) <= SHAPE.context:
        sys.exit(f"--text {path} has {len(text)} bytes; it needs at least {SHAPE.context + 1}.")
    return text


def make_mesh(tensor_parallel: int | None) -> Mesh:
    devices = jax.devices()
    if len(devices) == 1:
        print(f"One {devices[0].device_kind} has nobody to reduce with; using CPU devices.")
        devices = jax.devices("cpu")
    tensor_parallel = tensor_parallel or (1 if len(devices) % 2 else 2)
    if len(devices) % tensor_parallel or SHAPE.heads % tensor_parallel:
        sys.exit(
            f"--tensor-parallel {tensor_parallel} must divide both the {len(devices)} devices "
            f"and the {SHAPE.heads} heads."
        )
    return Mesh(np.reshape(np.array(devices), (-1, tensor_parallel)), ("data", "model"))


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "float32")
    text = read_text(args.text)
    mesh = make_mesh(args.tensor_parallel)
    replicas = mesh.shape["data"]
    args.batch = args.batch or -(-16 // replicas) * replicas
    if args.batch % replicas:
        sys.exit(f"--batch {args.batch} must be a multiple of the {replicas} data-parallel ranks.")
    if args.compression and replicas == 1:
        sys.exit("--compression needs data-parallel ranks to send to. Lower --tensor-parallel.")
    if args.feedback and not args.compression:
        sys.exit("--feedback has no error to feed back. Give --compression too.")
    with contextlib.ExitStack() as stack:
        try:
            output = stack.enter_context(args.json.open("w")) if args.json else None
        except OSError as error:
            sys.exit(f"Can't write --json {args.json}: {error.strerror}.")
        report = run(mesh, text, args)
        if output:
            json.dump(report, output)


def run(mesh: Mesh, text: bytes, args: argparse.Namespace) -> dict[str, Any]:
    kind = mesh.devices.flat[0].device_kind
    print(f"{len(text):,} bytes of text; {mesh.size} x {kind}, as {dict(mesh.shape)}")
    start = jax.device_get(jax.jit(initial_state)(args.seed))
    specs = partition_specs(start, "model")
    state = start
    if args.feedback:
        feedback = jr.error_feedback("data", compression=args.compression)
        with jax.set_mesh(mesh):
            state += (feedback.init(start[0]),)
        specs += (jr.FeedbackState(jax.tree.map(lambda spec: P("data", *spec), specs[0])),)
        jitted = jax.jit(step_with_feedback(mesh, specs, feedback))
    else:
        jitted = jax.jit(parallel_step(mesh, specs, args.compression))
    state = jax.device_put(state, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    step = jitted.lower(state, next(batches(text, args))).compile()
    collectives = count_collectives(step.as_text() or "")
    print(f"Collectives in a step: {collectives}")

    state, losses = train(f"{mesh.size} ranks", step, state, text, args)
    report = {"device": kind, "collectives": collectives, "losses": losses, "digest": digest(state)}
    print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f}; digest of the state {report['digest']}")

    if args.compare:
        alone = make_step(lambda params, batch: cross_entropy(Transformer(SHAPE), params, batch))
        _, reference = train("1 device", jax.jit(alone), start, text, args)
        gap = np.abs(np.subtract(losses, reference)).max()
        print(f"One device ends at {reference[-1]:.4f}; the losses differ by at most {gap:.1e}")
        report["one_device_losses"] = reference
    return report


if __name__ == "__main__":
    main()

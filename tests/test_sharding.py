"""Sharded programs: automatic and explicit axes, `shard_map`, `pmap`, and several processes."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from models import MLP, W, assert_close, assert_taps, energy, layer, mlp_answer, mlp_loss, normal, zeros_added

import jaxtap
from jaxtap import tap

BATCH = normal(7, 8, 3)
AUTO = make_mesh((4,), ("data",), (AxisType.Auto,))
EXPLICIT = make_mesh((4,), ("data",), (AxisType.Explicit,))
GRID = make_mesh((2, 2), ("rows", "columns"), (AxisType.Auto,) * 2)

meshes = pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)


def put(value, mesh, *spec):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def shard_shape(array):
    return array.sharding.shard_shape(array.shape)


def compile_and_run(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    return compiled(*args)


def layers_answer(steps):
    def probed(probe):
        x = BATCH
        for _ in range(steps):
            x = probe("layer", jnp.tanh(x @ W))
        return energy(x)

    return zeros_added(probed)


def two_layers(w, x):
    return jax.lax.scan(jax.checkpoint(lambda h, _: (layer(w, h), None)), x, length=2)[0]


@meshes
@gradients
def test_taps_of_a_scan_are_sharded_as_their_values_and_nothing_is_gathered(mesh, gradient):
    with jax.set_mesh(mesh):
        _, taps = compile_and_run(gradient(lambda w, x: energy(two_layers(w, x))), W, put(BATCH, mesh, "data"))
    assert_taps(taps, layers_answer(2))
    for found in (taps.intermediates["layer"], taps.adjoints["layer"], taps.carries["scan"]):
        assert shard_shape(found) == (2, 2, 3)


@meshes
@pytest.mark.parametrize("reduce", [jaxtap.stats, jaxtap.histogram(np.array([-9.0, 0, 9]))], ids=["stats", "histogram"])
def test_reducers_give_global_figures_without_gathering(mesh, reduce):
    with jax.set_mesh(mesh):
        _, taps = compile_and_run(jaxtap.grad_with_taps(mlp_loss, reduce=reduce), MLP, put(BATCH, mesh, "data"))
    expected = np.asarray(mlp_answer(BATCH)[1]["hidden"])
    if reduce is jaxtap.stats:
        assert_close(taps.adjoints["hidden"]["std"], expected.std())
    else:
        assert_close(taps.adjoints["hidden"], np.histogram(expected, [-9, 0, 9])[0])


@meshes
def test_an_eager_call_gives_sharded_taps(mesh):
    with jax.set_mesh(mesh):
        _, taps = jaxtap.grad_with_taps(jax.jit(mlp_loss))(MLP, put(BATCH, mesh, "data"))
    assert_taps(taps, mlp_answer(BATCH))
    assert shard_shape(taps.intermediates["hidden"]) == shard_shape(taps.adjoints["hidden"]) == (2, 5)


@meshes
def test_rows_of_a_while_loop_and_values_of_a_branch_stay_sharded(mesh):
    def fn(x, steps):
        x = jax.lax.fori_loop(0, steps, lambda _, h: layer(W, h), x)
        return jax.lax.cond(steps > 1, lambda x: tap(2 * x, "taken"), lambda x: tap(-x, "other"), x)

    with jax.set_mesh(mesh):
        y, taps = compile_and_run(jaxtap.transform(fn, max_steps=2), put(BATCH, mesh, "data"), 2)
    assert_close((taps.intermediates["layer"], taps.intermediates["taken"]), (layers_answer(2)[0]["layer"], y))
    assert shard_shape(taps.intermediates["layer"]) == (2, 2, 3)
    assert shard_shape(taps.intermediates["taken"]) == (2, 3)


@meshes
@pytest.mark.parametrize("reduce", [None, jnp.sum])
def test_vmap_over_a_sharded_axis(mesh, reduce):
    loss = lambda x: jax.vmap(lambda row: mlp_loss(MLP, row))(x).sum()
    with jax.set_mesh(mesh):
        _, taps = compile_and_run(jaxtap.grad_with_taps(loss, reduce=reduce), put(BATCH, mesh, "data"))
    assert_taps(taps, jax.tree.map(lambda rows: rows.sum(1) if reduce else rows, mlp_answer(BATCH)))
    assert shard_shape(taps.adjoints["hidden"])[0] == 2


def test_the_zero_adjoint_of_an_unused_value_has_its_explicit_sharding():
    with jax.set_mesh(EXPLICIT):
        tapped = jaxtap.grad_with_taps(lambda x: (tap(2 * x, "unused"), x.sum())[1])
        _, taps = compile_and_run(tapped, put(BATCH, EXPLICIT, "data"))
    assert_close(taps.adjoints["unused"], np.zeros((8, 3)))
    assert shard_shape(taps.adjoints["unused"]) == (2, 3)


def test_sites_under_auto_axes_are_captured():
    def loss(x):
        return energy(jax.sharding.auto_axes(lambda x: layer(W, x), out_sharding=P("data"))(x))

    with jax.set_mesh(EXPLICIT):
        _, taps = jax.jit(jaxtap.grad_with_taps(loss))(put(BATCH, EXPLICIT, "data"))
    assert_taps(taps, layers_answer(1))


def test_output_shardings_and_donation_of_a_jitted_step_survive():
    step = jax.jit(lambda x: tap(x + 1, "next") * 2, out_shardings=NamedSharding(AUTO, P("data")))
    assert shard_shape(jaxtap.transform(step)(put(BATCH, AUTO))[0]) == (2, 3)
    x = put(BATCH + 0, AUTO, "data")
    y, taps = jaxtap.transform(jax.jit(lambda x: tap(x, "old") * 2, donate_argnums=0))(x)
    assert x.is_deleted()
    assert_close((y, taps.intermediates["old"]), (2 * BATCH, BATCH))


def test_a_value_tapped_before_it_is_donated_can_still_be_read():
    double = jax.jit(lambda x: x * 2, donate_argnums=0)
    y, taps = jaxtap.transform(lambda x: double(tap(x + 1, "next")))(BATCH)
    assert_close((y, taps.intermediates["next"]), (2 * (BATCH + 1), BATCH + 1))


@gradients
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_adds_its_axis_before_those_of_inner_loops(gradient, check_vma):
    mapped = jax.shard_map(two_layers, mesh=AUTO, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=check_vma)
    grad, taps = compile_and_run(gradient(lambda w, x: energy(mapped(w, x))), W, put(BATCH, AUTO, "data"))
    assert_close(grad, jax.grad(lambda w: energy(two_layers(w, BATCH)))(W), 1e-4)
    assert_taps(taps, jax.tree.map(lambda rows: rows.reshape(2, 4, 2, 3).swapaxes(0, 1), layers_answer(2)))
    assert shard_shape(taps.adjoints["layer"]) == (1, 2, 2, 3)


@meshes
def test_a_data_parallel_step_reduces_each_shard_apart(mesh):
    def step(variables, x):
        return jax.grad(lambda v: jax.lax.psum(mlp_loss(v, x), "data"))(variables)

    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        grads, taps = compile_and_run(jaxtap.transform(mapped, reduce=jnp.sum), MLP, put(BATCH, mesh, "data"))
    assert_close(grads, jax.grad(mlp_loss)(MLP, BATCH), 1e-4)
    assert_taps(taps, jax.tree.map(lambda rows: rows.reshape(4, -1).sum(1), mlp_answer(BATCH)), 1e-4)


@gradients
def test_a_replicated_value_in_shard_map_has_its_whole_adjoint_in_each_row(gradient):
    def local(w, x):
        return tap(jax.lax.psum(energy(x @ tap(2 * w, "weights")), "data"), "total")

    mapped = jax.shard_map(local, mesh=AUTO, in_specs=(P(), P("data")), out_specs=P())
    _, taps = jax.jit(gradient(lambda w: 3 * mapped(w, BATCH)))(W)
    expected = zeros_added(lambda probe: 3 * probe("total", energy(BATCH @ probe("weights", 2 * W))))
    assert_taps(taps, jax.tree.map(lambda value: np.stack([value] * 4), expected), 1e-4)


def test_several_mapped_axes_become_one():
    spec = P(("rows", "columns"))
    mapped = jax.shard_map(lambda x: layer(W, x), mesh=GRID, in_specs=spec, out_specs=spec)
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda x: energy(mapped(x))))(BATCH)
    assert_taps(taps, jax.tree.map(lambda rows: rows.reshape(4, 2, 3), layers_answer(1)))


def test_an_axis_that_is_not_mapped_adds_nothing():
    mapped = jax.shard_map(
        lambda x: layer(W, x), mesh=GRID, in_specs=P("rows"), out_specs=P("rows"), axis_names={"rows"}
    )
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda x: energy(mapped(x))))(BATCH)
    assert_taps(taps, jax.tree.map(lambda rows: rows.reshape(2, 4, 3), layers_answer(1)))


def test_shards_take_their_own_branches_and_trip_counts():
    def local(x):
        x = jax.lax.while_loop(lambda x: x[0] < 4, lambda x: tap(x * 2, "doubled"), x)
        return jax.lax.cond(x[0] > 4, lambda x: tap(x + 1, "large"), lambda x: x, x)

    mapped = jax.shard_map(local, mesh=AUTO, in_specs=P("data"), out_specs=P("data"))
    y, taps = jax.jit(jaxtap.transform(mapped, max_steps=2))(jnp.array([1.0, 2, 3, 4]))
    assert y.tolist() == [4, 4, 7, 4]
    assert taps.trip_counts["while"].tolist() == [2, 1, 1, 0]
    assert taps.intermediates["doubled"][..., 0].tolist() == [[2, 4], [4, 0], [6, 0], [0, 0]]
    assert taps.ran["large"].tolist() == [False, False, True, False]


def test_a_gradient_call_works_inside_shard_map():
    def local(x):
        return jaxtap.grad_with_taps(mlp_loss)(MLP, x)[1]

    taps = jax.jit(jax.shard_map(local, mesh=AUTO, in_specs=P("data"), out_specs=P("data")))(BATCH)
    assert_taps(taps, mlp_answer(BATCH))


def test_shard_map_works_without_jit():
    mapped = jax.shard_map(lambda x: layer(W, x), mesh=AUTO, in_specs=P("data"), out_specs=P("data"))
    assert_close(jaxtap.transform(mapped)(BATCH)[1].intermediates["layer"], jnp.tanh(BATCH @ W).reshape(4, 2, 3))


@pytest.mark.parametrize("inside", [True, False])
def test_pmap_adds_one_leading_axis(inside):
    def step(x):
        return jax.lax.pmean(jax.grad(mlp_loss)(MLP, x), "devices")

    shards = np.asarray(BATCH).reshape(4, 2, 3)
    tapped = jaxtap.transform(jax.pmap(step, "devices")) if inside else jax.pmap(jaxtap.transform(step), "devices")
    grads, taps = tapped(shards)
    assert_close(grads, jax.pmap(step, "devices")(shards))
    assert_taps(taps, mlp_answer(shards))


def test_max_bytes_counts_one_device():
    mapped = jax.shard_map(lambda x: tap(x, "x"), mesh=AUTO, in_specs=P("data"), out_specs=P("data"))
    assert jaxtap.transform(mapped, max_bytes=BATCH.nbytes // 4)(BATCH)[1].intermediates["x"].shape == (4, 2, 3)
    with jax.set_mesh(EXPLICIT):
        _, taps = jaxtap.transform(lambda x: tap(x, "x"), max_bytes=BATCH.nbytes // 4)(put(BATCH, EXPLICIT, "data"))
    assert_close(taps.intermediates["x"], BATCH)


WORKER = """
import json, sys
import jax, jax.numpy as jnp, numpy as np

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
import jaxtap

mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
sharding = jax.NamedSharding(mesh, jax.P("data"))
x = jax.make_array_from_process_local_data(sharding, np.arange(4.0, dtype=np.float32) + 4 * rank)
loss = lambda w, x: jnp.sum(jaxtap.tap(w * x, "scaled") ** 2)
grad, whole = jax.jit(jaxtap.grad_with_taps(loss))(3.0, x)
_, reduced = jaxtap.grad_with_taps(jax.jit(loss), reduce=jaxtap.absmax)(3.0, x)
local = [shard.data.tolist() for shard in whole.adjoints["scaled"].addressable_shards]
print(json.dumps({"grad": float(grad), "local": local, "absmax": reduced.scalars()["adjoints/scaled"]}))
jax.distributed.shutdown()
"""


def test_two_processes_hold_their_own_shards_and_agree_on_reductions():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {
        "env": env | {"JAX_PLATFORMS": "cpu"},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, address, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    for rank, (worker, (out, err)) in enumerate(zip(workers, outputs, strict=True)):
        assert worker.returncode == 0, err
        local = (6 * np.arange(8).reshape(2, 2, 2))[rank].tolist()
        assert json.loads(out.splitlines()[-1]) == {"grad": 840, "local": local, "absmax": 42}


def test_nested_shard_maps_add_an_axis_each():
    inner = lambda x: jax.shard_map(
        lambda x: layer(W, x), in_specs=P("columns"), out_specs=P("columns"), axis_names={"columns"}
    )(x)
    mapped = jax.shard_map(inner, mesh=GRID, in_specs=P("rows"), out_specs=P("rows"), axis_names={"rows"})
    expected = jax.jit(mapped)(BATCH)
    y, taps = jax.jit(jaxtap.transform(mapped))(BATCH)
    assert_close((y, taps.intermediates["layer"]), (expected, expected.reshape(2, 2, 2, 3)))


def test_a_vmap_around_shard_map_has_its_axis_first_unless_it_is_split_over_the_mesh():
    local = lambda x: tap(jnp.tanh(x @ W), "layer")
    mapped = jax.shard_map(local, mesh=GRID, in_specs=P("columns"), out_specs=P("columns"))
    with pytest.raises(ValueError, match="spmd_axis_name"):
        jaxtap.transform(jax.vmap(mapped, spmd_axis_name="rows"), where="layer")(BATCH.reshape(2, 4, 3))
    loss = lambda x: energy(jax.vmap(mapped)(x))
    _, taps = jax.jit(jaxtap.grad_with_taps(loss))(BATCH.reshape(2, 4, 3))
    assert taps.intermediates["layer"].shape[0] == 2
    found = taps.intermediates["layer"][:, :2], taps.adjoints["layer"][:, :2]
    assert_close(found, tuple(rows["layer"].reshape(2, 2, 2, 3) for rows in layers_answer(1)))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_loop_over_an_explicitly_sharded_argument_needs_no_mesh_to_be_set(outer):
    step = lambda carry: (carry[0] + 1, tap(2 * carry[1], "y"))
    loop = lambda x: jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]
    x, rows, events = put(BATCH, EXPLICIT, "data"), np.stack([2 * BATCH, 4 * BATCH]), []
    assert_close(outer(jaxtap.transform(loop, where="y", max_steps=2))(x)[1].intermediates["y"], rows)
    assert_close(outer(jaxtap.transform(loop, where="y", steps=[1]))(x)[1].intermediates["y"], rows[1:])
    outer(jaxtap.stream(loop, events.append, where="y"))(x)
    jax.effects_barrier()
    assert_close(np.stack([event.value for event in events]), rows)


@gradients
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"])
def test_a_shard_map_that_no_step_of_a_scan_changes_has_an_adjoint_for_each(gradient, around):
    prepare = around(jax.shard_map(lambda w: tap(2 * w, "w"), mesh=AUTO, in_specs=P("data"), out_specs=P("data")))
    w, xs = normal(0, 4), normal(1, 3, 4)
    loss = lambda w: jax.lax.scan(lambda total, x: (total + prepare(w) @ x, None), 0.0, xs)[0]
    grad, taps = gradient(loss, where="w")(w)
    assert_close((grad, taps.adjoints["w"]), (2 * xs.sum(0), xs[..., None]))
    assert_close(taps.intermediates["w"], np.broadcast_to(2 * w[:, None], (3, 4, 1)))


def test_a_while_loop_whose_bound_differs_between_shards_under_a_gradient():
    def on_shard(x):
        steps = jnp.where(x[0] > 0.3, 2, 0)
        _, y = jax.lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))
        return x * jax.lax.stop_gradient(y)

    mesh, x = jax.sharding.Mesh(jax.devices()[:2], ["s"]), jnp.array([0.6, 0.2])
    gradient = jax.grad(lambda x: jax.shard_map(on_shard, mesh=mesh, in_specs=P("s"), out_specs=P("s"))(x).sum())
    found, taps = jax.jit(jaxtap.transform(gradient, max_steps=3))(x)
    assert_close(found, jnp.array([jnp.sin(jnp.sin(0.6)), 0.2]))
    assert taps.trip_counts["while"].tolist() == [2, 0]

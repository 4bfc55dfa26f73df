"""One of two processes that share a watched step. Takes a port and its rank, and prints what was logged."""

import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxtap

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)


def loss(w, x):
    rows = jax.vmap(lambda row: jaxtap.tap(row, "each"))(jaxtap.tap(w * x, "all"))
    return (rows**2).sum()


rows = NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec("data"))
x = jax.make_array_from_callback((4, 2), rows, lambda index: np.arange(8.0).reshape(4, 2)[index])
logged = []
jaxtap.watch(jax.jit(jax.grad(loss)), lambda taps, step: logged.append(taps.scalars()), reduce=jaxtap.rms)(3.0, x)
print(json.dumps(logged[0]), flush=True)

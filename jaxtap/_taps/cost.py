"""`Cost`, what one site costs."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Cost:
    """The cost of a site and all within it, over all steps of loops, lanes of `vmap` and shards of `shard_map`.

    Attributes:
        flops: Twice the multiply-adds of matrix products and convolutions, in the forward pass.
        backward_flops: The same in the backward pass of the function's own gradient.
        recomputed_flops: The same in what `remat` runs again.
        saved_bytes: The arrays that it computes in the forward pass and that the backward pass reads, before XLA's
            fusion.
        weight_bytes: Its trainable arrays, each once.
    """

    flops: int = 0
    backward_flops: int = 0
    recomputed_flops: int = 0
    saved_bytes: int = 0
    weight_bytes: int = 0


FIELDS = tuple(field.name for field in dataclasses.fields(Cost))

"""Times argsort on keys in different patterns, as multiples of its time on random bits."""

import sys

import jax
import jax.numpy as jnp
import torch

from benchmarks.clock import jax_microseconds
from benchmarks.sweep import argsort, is_order

SHAPES = ((2**16, 256), (4096, 4096), (1, 2**24))


def patterns(shape: tuple[int, int]) -> dict[str, torch.Tensor]:
    def below(limit: int) -> torch.Tensor:
        return torch.randint(limit, shape, device="cuda")

    bits = (below(2**32) - 2**31).int()
    ordered = bits.sort().values
    return {
        "random": bits,
        "sorted": ordered,
        "reversed": ordered.flip(1),
        "nearly sorted": torch.where(below(100) == 0, bits, ordered),
        "all equal": torch.full_like(bits, 7),
        "2 values": bits.flatten()[below(2)],
        "16 values": bits.flatten()[below(16)],
        "ids below 256": below(256).int(),
    }


def main() -> None:
    torch.manual_seed(0)
    run, names = jax.jit(argsort), list(patterns((1, 16)))
    print(f"| shape | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for shape in SHAPES:
        times = []
        for name, keys in patterns(shape).items():
            torch.cuda.synchronize()
            array = jnp.from_dlpack(keys)
            if not is_order(torch.from_dlpack(run(array).block_until_ready()), keys):
                sys.exit(f"{shape}, {name}: jax_scan's answer is wrong")
            times.append(jax_microseconds(run, array))
        cells = [f"{times[0]:.0f} µs", *(f"{time / times[0]:.2f}" for time in times[1:])]
        print(f"| {shape} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

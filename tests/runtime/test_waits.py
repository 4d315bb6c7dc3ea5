"""The assembler's code waits for each load before it reads the result."""

import pytest
import scoreboards
from kernel_sample import SAMPLE
from lowered import lower_for_cuda

from jax_scan._backends.cuda.core import compiler

pytestmark = pytest.mark.skipif(not scoreboards.NVDISASM, reason="needs nvdisasm")

# Its loads are in flight from one turn of the loop to the next.
CHASE = """
extern "C" __global__ void chase(int* links, int turns) {
  int at = threadIdx.x;
#pragma unroll 1
  while (turns--) at = links[at];
  links[threadIdx.x] = at;
}"""


@pytest.mark.parametrize("name", SAMPLE)
def test_every_load_is_waited_for(planned, x64, rng, name):
    call = SAMPLE[name](rng)
    lower_for_cuda(call.function, *call.arguments)
    assert planned
    for plan in planned:
        code = scoreboards.disassemble(compiler.compile_image(plan.source, 90))
        assert scoreboards.early_reads(code) == []


def test_a_missing_wait_is_found():
    code = scoreboards.disassemble(compiler.compile_image(CHASE, 90))
    assert scoreboards.early_reads(code) == []
    (load,) = (at for at, instruction in enumerate(code) if "LDG" in instruction.text)
    for at in range(load):  # only the way round the loop reaches these after the load
        code[at] = code[at]._replace(waits=code[at].waits & ~code[load].counter)
    assert any(fault.endswith(code[load].text) for fault in scoreboards.early_reads(code))

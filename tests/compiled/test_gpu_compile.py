"""Upper limits on what a round would do on an H100. It is compiled, and not run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_compile import launches
from benchmarks.gpu_compile.__main__ import KEPT_APART

ROOT = Path(__file__).parents[2]


def compiled(folder, *flags, **environment):
    file = folder / "counts.json"
    command = [sys.executable, "-m", "benchmarks.gpu_compile", f"--json={file}", *flags]
    subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True)
    return json.loads(file.read_text())


def dump(folder):
    return f"--xla_dump_to={folder} --xla_dump_emitter_re=.*"


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    flags = "--workloads logreg lstm cifar --clients 10 1000 --gigabytes 16"
    return compiled(tmp_path_factory.mktemp("counts"), *flags.split())


@pytest.mark.parametrize(
    "workload, most_launches, most_waits",
    [("logreg", 75, 4), ("lstm", 14_000, 7), ("cifar", 600, 7)],
)
def test_a_group_takes_few_launches_and_waits_whatever_its_size(
    counts, workload, most_launches, most_waits
):
    for clients, found in counts[workload].items():
        groups = -(-int(clients) // found["group_size"])

        assert 0 < found["launches"] <= most_launches * groups
        assert 0 < found["host_syncs"] <= most_waits * groups
        assert found["syncs_in_programs"] == 0
        # The GPU stands idle only after a group's work, its fold, and the round.
        assert found["stalls"] == 2 * groups + 1


def test_groups_fit_the_card_and_are_not_needlessly_small(counts):
    for found in (each for cohorts in counts.values() for each in cohorts.values()):
        assert 0 < found["peak_bytes"] <= found["budgeted_bytes"] <= 0.75 * 2**34

    assert counts["logreg"]["1000"]["group_size"] == 1000
    assert 64 <= counts["cifar"]["1000"]["group_size"] < 1000


def test_each_filters_gradient_reaches_cudnns_kernel_for_it(counts):
    for found in counts["cifar"].values():
        assert found["convolutions"][launches.BACKWARD_FILTER] == 2


def test_without_tensorfloat_every_product_keeps_its_digits_and_division_is_exact(
    tmp_path,
):
    flags = "--workloads", "2nn", "--clients", "4"
    compiled(tmp_path, *flags, NVIDIA_TF32_OVERRIDE="0", XLA_FLAGS=dump(tmp_path))

    modules = tmp_path.glob("*jit_function*before_optimizations.txt")
    products = re.findall(r" dot\(.*", "".join(each.read_text() for each in modules))
    kernels = "".join(each.read_text() for each in tmp_path.glob("*.ptx"))
    assert products and all("{highest,highest}" in each for each in products)
    assert "tf32" not in kernels
    assert "div.rn.f32" in kernels and "div.full" not in kernels


_ROOTS = """
import sys; sys.path.append(sys.argv[1])
import jax
from benchmarks.gpu_compile import h100
from tffrun.engines.compiled.rules.elementwise import exact_sqrt
place = jax.sharding.SingleDeviceSharding(h100.device())
jax.config.update("jax_enable_x64", True)
jax.jit(exact_sqrt).lower(jax.ShapeDtypeStruct([9], "f4", sharding=place)).compile()
"""


def test_square_roots_are_exact(tmp_path):
    variables = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": dump(tmp_path)}
    command = [sys.executable, "-c", _ROOTS, KEPT_APART]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)

    kernels = "".join(each.read_text() for each in tmp_path.glob("*.ptx"))
    assert re.findall(r"sqrt\.\w+\.f\d+", kernels) == ["sqrt.rn.f64"]


HLO = """
%step (p: s32[]) -> s32[] {
  %p = s32[] parameter(0)
  ROOT %f = s32[] fusion(%p), kind=kLoop, calls=%fused
}

%test (p: s32[]) -> pred[] {
  ROOT %g = pred[] fusion(%p), kind=kLoop, calls=%fused
}

ENTRY %main (x: s32[]) -> s32[] {
  %a = s32[] while(%x), condition=%test, body=%step, backend_config={KNOWN}
  %b = s32[] while(%a), condition=%test, body=%step
  ROOT %c = s32[] conditional(%b, %a, %a), branch_computations={%step, %test}
}
""".replace("KNOWN", '"known_trip_count":{"n":"5"}')


def test_a_loop_of_unknown_length_and_a_branch_count_as_waits():
    assert launches.count(HLO) == {"fusion": 5 + 2 + 2, launches.HOST_SYNC: 2}

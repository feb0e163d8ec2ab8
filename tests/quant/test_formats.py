"""Grids, scales and packing, against PyTorch's casts and the compressed-tensors library."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp, generate_gparam

from archspan.kernels.rounding import FP4, FP8, INT4, rounded, snapped
from archspan.quant.description import PACKINGS
from archspan.quant.formats import Quantized, Scheme, nearest
from archspan.quant.gptq import gptq
from archspan.quant.packing import Packing
from tests.quantized import same_bits

SCHEMES = {
    "NVFP4A16": Scheme("nvfp4", 16, None),
    "FP8_DYNAMIC": Scheme("fp8", "row", "dynamic"),
    "W4A16": Scheme("int4", 128, None),
}


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_the_grids_round_as_casts_do_with_ties_to_even():
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16).float()
    every = every[every.isfinite()]
    assert same_bits(snapped(every, FP8), every.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert snapped(every, INT4).equal(every.round().clamp(-8, 7))
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -5])
    assert snapped(ties, FP4).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -4]


@pytest.mark.parametrize("name", SCHEMES)
def test_with_the_librarys_scales_our_packing_is_its_bytes(name):
    scheme, theirs, weight = SCHEMES[name], preset_name_to_scheme(name, ["Linear"]), normal(24, 256)
    groups = weight.view(24, scheme.groups(256), -1)
    state = {"weight": weight}
    if scheme.two_level:
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    inverse = state.get("weight_global_scale")
    state["weight_scale"] = calculate_qparams(groups.amin(2), groups.amax(2), theirs.weights, inverse)[0]
    expected = BaseCompressor.get_value_from_registry(PACKINGS[scheme.format]).compress(state, theirs)

    overall = torch.ones(24, 1) / (1 if inverse is None else inverse)
    matrix = Quantized.of(weight, state["weight_scale"].float(), overall, scheme.grid)
    packed = Packing(scheme, "compressed-tensors").packed(matrix, None)
    assert packed.keys() == expected.keys()
    assert all(same_bits(packed[key], expected[key]) for key in packed.keys() - {"weight_global_scale"})
    assert inverse is None or packed["weight_global_scale"].item() == pytest.approx(inverse.item(), rel=2e-7)


def test_activations_are_rounded_to_nvfp4_as_the_library_does():
    x, arguments = (
        normal(1, 40, 64) * normal(64, seed=1).exp(),
        preset_name_to_scheme("NVFP4", ["Linear"]).input_activations,
    )
    inverse = generate_gparam(x.min() / 2, x.max() / 2)  # so that some blocks are beyond the calibrated range
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, torch.nn.Identity(), inverse)
    expected = fake_quantize(x, scale, zero, arguments, global_scale=inverse)
    assert torch.allclose(rounded(x[0], 1 / inverse[None], FP4, True), expected[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("flavor", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("scheme", [*SCHEMES.values(), Scheme("fp8", "matrix", "static")], ids=str)
def test_any_rows_unpack_to_their_values_also_where_all_are_zero(scheme, flavor):
    weight, packing = normal(1, 8, 256), Packing(scheme, flavor)
    weight[0, 2], weight[0, 3, :128] = 0, 1e-12
    matrix = Quantized(*(field[0] for field in nearest(weight, scheme, torch.float32)))
    packed = packing.packed(matrix, torch.ones(1))

    def read(name, rows):
        own = packed[name].view(len(packed[name].reshape(-1)) if packed[name].ndim < 2 else len(packed[name]), -1)
        return own if len(own) == 1 else own[rows.start : rows.stop]

    assert (matrix.scales > 0).all()
    assert torch.allclose(packing.values(read, range(1, 6)), matrix.values()[1:6], rtol=3e-7, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_gptq_halves_the_outputs_error_and_solves_each_matrix_of_a_stack_alone(scheme):
    weights = normal(2, 24, 256)
    inputs = normal(2, 600, 40, seed=1) @ normal(2, 40, 256, seed=2) + normal(2, 600, 256, seed=3)
    hessians = inputs.mT @ inputs

    def error(solved):
        return (inputs @ (solved.values() - weights).mT).square().sum()

    solved = gptq(weights, hessians, 0 * hessians, scheme, torch.float32)
    assert error(solved) < 0.5 * error(nearest(weights, scheme, torch.float32))
    assert snapped(solved.codes.contiguous(), scheme.grid).equal(solved.codes)
    alone = gptq(weights[1:], hessians[1:], 0 * hessians[1:], scheme, torch.float32)
    assert (alone.codes[0] == solved.codes[1]).float().mean() > 0.95


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_without_any_input_gptq_is_no_worse_than_rounding(scheme):
    weights = normal(1, 24, 256)
    errors = [
        (own.values() - weights).square().sum()
        for own in (
            gptq(weights, *torch.zeros(2, 1, 256, 256), scheme, torch.float32),
            nearest(weights, scheme, torch.float32),
        )
    ]
    assert errors[0] <= errors[1]

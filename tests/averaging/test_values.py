"""The numbers that an average holds."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd.averaging import average, pieces
from ckptd.model.errors import CkptdError
from tests.averaging.saving import SAVERS, TORCH_SAVERS, averaged, bits, load, save_all, wide_mean
from tests.support import examples

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
every_format = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
torch_formats = pytest.mark.parametrize("save", TORCH_SAVERS.values(), ids=TORCH_SAVERS)


def holding(*values, dtype=torch.float32):
    return [{"w": torch.full((3,), value, dtype=dtype)} for value in values]


@every_format
@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_it_divides_by_the_inputs_that_there_are(tmp_path, save, dtype):
    assert bits(averaged(tmp_path, holding(1, 2, 3, dtype=dtype), save)["w"]) == bits(
        torch.full((3,), 2, dtype=dtype)
    )


@every_format
def test_integers_and_booleans_come_from_the_newest(tmp_path, save):
    ids, mask = torch.tensor([0, 7, 2**53 + 1]), torch.tensor([True, False])
    trees = [{"w": torch.ones(1), "ids": ids, "mask": mask, "seen": torch.tensor(n)} for n in (10, 20)]
    result = averaged(tmp_path, trees, save)
    assert [bits(result[key]) for key in ("ids", "mask")] == [bits(ids), bits(mask)]
    assert bits(result["seen"]) == bits(torch.tensor(20))


@pytest.mark.parametrize("weights", [None, [0.1, 3, 0, 1e-60, 7, 1, 1, 2, 5, 0.3]], ids=["equal", "uneven"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fnuz, torch.complex64], ids=str)
@pytest.mark.thorough
def test_any_bits_that_every_input_shares_come_out_the_same(tmp_path, dtype, weights):
    """Every 8-bit and 16-bit pattern, and so subnormals, both zeros, infinities and NaNs with payloads."""
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    noise = torch.randint(-(1 << 15), 1 << 15, (1 << 16, 3), generator=torch.Generator().manual_seed(0))
    wide = torch.cat([noise.to(torch.int16), patterns[:, None]], dim=1).flatten().view(dtype)
    special = torch.tensor([-math.inf, math.inf, -0.0, 0.0, 40000.0]).to(dtype)
    tree = {"all": patterns.view(dtype).clone(), "wide": wide, "mask": special}
    result = averaged(tmp_path, [tree] * 10, weights=weights)
    assert [key for key in tree if bits(result[key]) != bits(tree[key])] == []


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_finite_inputs_never_give_infinity(tmp_path, dtype):
    least = torch.finfo(dtype).min
    trees = [
        {"w": torch.tensor([least, v], dtype=torch.float64).to(dtype)} for v in (least, least, least / 2)
    ]
    result = averaged(tmp_path, trees)["w"].double()
    assert result[0] == least
    assert result[1] == pytest.approx(least / 6 * 5, rel=torch.finfo(dtype).eps)


def test_inputs_may_differ_in_precision(tmp_path):
    trees = [{"w": torch.tensor([1.0, 1e9])}, {"w": torch.tensor([2.0, 1.0], dtype=torch.float16)}]
    assert bits(averaged(tmp_path, trees)["w"]) == bits(torch.tensor([1.5, 65504], dtype=torch.float16))


def test_an_input_with_no_weight_is_skipped(tmp_path):
    trees = [
        {"w": torch.tensor([v]), "seen": torch.tensor(n)} for n, v in enumerate([9.0, 1.0, 5.0, math.nan])
    ]
    paths = save_all(tmp_path, trees)
    paths[0].write_bytes(b"garbage")
    average(paths, tmp_path / "out", weights=[0, 3, 1, 0])
    assert load(tmp_path / "out") == {"w": torch.tensor([2.0]), "seen": torch.tensor(3)}


def test_wrappers_prefixes_are_ignored_and_the_newest_gives_the_name(tmp_path):
    trees = [{name: torch.tensor([v])} for name, v in [("w", 1.0), ("module.w", 2.0), ("_orig_mod.w", 6.0)]]
    assert averaged(tmp_path, trees) == {"_orig_mod.w": torch.tensor([3.0])}


def test_a_submodule_that_is_called_module_is_not_taken_for_a_wrapper(tmp_path):
    def tree(prefix, value):
        return {f"{prefix}a.w": torch.tensor([value]), "b.module.w": torch.ones(1), "b.w": torch.zeros(1)}

    assert averaged(tmp_path, [tree("module.", 1.0), tree("", 3.0)]) == tree("", 2.0)


@torch_formats
def test_tied_tensors_stay_tied(tmp_path, save):
    trees = [{"a": tree["w"], "b": tree["w"].view(3)} for tree in holding(1, 2, 3)]
    result = averaged(tmp_path, trees, save)
    assert result["a"].tolist() == result["b"].tolist() == [2, 2, 2]
    assert result["a"].data_ptr() == result["b"].data_ptr()


def views(seed):
    torch.manual_seed(seed)
    flat, shared, columns = torch.randn(100), torch.randn(5, 7), torch.randn(6, 9)
    return {
        "transposed": torch.randn(300, 400).t(),
        "channels_last": torch.randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last),
        "slice": torch.randn(50)[10:30],
        "packed_0": flat[:40].view(5, 8),
        "packed_1": flat[40:].view(6, 10).t(),
        "shared": shared,
        "shared_t": shared.t(),
        "shared_row": shared[2],
        "left": columns[:, :4],
        "right": columns[:, 5:],
        "stepped": torch.randn(700, 900)[::2, ::3],
        "expanded": torch.randn(1, 4).expand(3, 4),
        "scalar": torch.randn(()),
        "empty": torch.randn(0, 3),
        "complex": torch.randn(3, 4, dtype=torch.complex64).t(),
        "complex_column": torch.randn(3, 4, dtype=torch.complex128)[:, 1],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
    }


@torch_formats
@pytest.mark.parametrize("plain", [None, 0, 2], ids=["alike", "oldest-contiguous", "newest-contiguous"])
@pytest.mark.thorough
def test_views_give_the_mean_of_the_loaded_tensors(tmp_path, save, plain):
    trees = [views(seed) for seed in range(3)]
    if plain is not None:
        trees[plain] = {key: tensor.contiguous() for key, tensor in trees[plain].items()}
    result = averaged(tmp_path, trees, save)
    for key, tensor in trees[-1].items():
        torch.testing.assert_close(result[key], wide_mean([tree[key] for tree in trees]), rtol=1e-15, atol=0)
        assert result[key].stride() == tensor.stride()
    if plain != 2:
        assert result["shared"].data_ptr() == result["shared_t"].data_ptr()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a.weight": torch.ones(2, 3)}, r"'a.weight' has shape \[2, 3\] in the first and \[3, 2\]"),
        ({"a.weight": torch.ones(3, 2, dtype=torch.int32)}, "'a.weight' is int32 in the first"),
        ({"a.weight": torch.ones(3, 2), "a.bias": torch.ones(1)}, "only the first has the tensor 'a.bias'"),
    ],
)
def test_inputs_that_disagree_are_named_with_the_tensor(tmp_path, other, words):
    tree = {"a.weight": torch.ones(3, 2)}
    paths = save_all(tmp_path, [tree, other, tree])
    with pytest.raises(CkptdError, match=f"model_1 does not match .*model_2.*{words}"):
        average(paths, tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == paths


def test_a_tensor_that_an_older_input_lacks_is_named(tmp_path):
    with pytest.raises(CkptdError, match="'b' is only in the second"):
        averaged(tmp_path, [{"a": torch.ones(1)}, {"a": torch.ones(1), "b": torch.ones(1)}])


def test_a_sparse_tensor_is_averaged_if_its_indices_are_the_same(tmp_path):
    trees = [{"fc.weight": torch.ones(1), "graph": (torch.eye(3) * v).to_sparse()} for v in (1, 3)]
    assert torch.equal(averaged(tmp_path, trees)["graph"].to_dense(), torch.eye(3) * 2)
    trees[0]["graph"] = torch.eye(3).flip(0).to_sparse()
    with pytest.raises(CkptdError, match=r"'graph .sparse indices 0.' differs"):
        average(save_all(tmp_path, trees), tmp_path / "other")


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantized_tensor_must_be_frozen(tmp_path):
    def tree(value, scale):
        frozen = torch.quantize_per_tensor(torch.full((4,), 8 * scale), scale, 0, torch.qint8)
        return {"base.weight": frozen, "head.weight": torch.tensor([value])}

    result = averaged(tmp_path, [tree(1.0, 0.5), tree(3.0, 0.5)], weights_only=torch.__version__ >= "2.6")
    assert (result["head.weight"], result["base.weight"].dequantize().tolist()) == (2, [4, 4, 4, 4])
    with pytest.raises(CkptdError, match=r"'base.weight' differs.*quantized"):
        average(save_all(tmp_path, [tree(1.0, 0.5), tree(3.0, 0.25)]), tmp_path / "other")


def test_formats_may_be_mixed(tmp_path):
    paths = [tmp_path / name for name in SAVERS]
    for path, tree in zip(paths, holding(1, 2, 3, 6), strict=True):
        SAVERS[path.name](tree, path)
    average(paths, tmp_path / "out")
    assert load(tmp_path / "out")["w"].tolist() == [3, 3, 3]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.thorough
def test_float32_is_the_float64_mean_to_the_bit_across_chunks_and_threads(tmp_path, threads):
    sizes = [pieces.CHUNK * pieces.RUN + 5, pieces.CHUNK, pieces.CHUNK // 2, pieces.CHUNK // 2 - 1, 3, 1]
    torch.manual_seed(0)
    trees = [{f"{n}.weight": torch.randn(size) for n, size in enumerate(sizes)} for _ in range(6)]
    result = averaged(tmp_path, trees, threads=threads)
    assert all(bits(result[key]) == bits(wide_mean([tree[key] for tree in trees])) for key in result)


@pytest.mark.parametrize("count", [2, 3, 16, 17])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.thorough
def test_16_bit_inputs_give_the_float32_mean_to_the_bit(tmp_path, dtype, count):
    torch.manual_seed(0)
    size, tiny = pieces.CHUNK + 1500, torch.finfo(dtype).tiny
    trees = [
        {"w": torch.randn(size).to(dtype), "subnormal": (torch.randn(size) * tiny / 8).to(dtype).abs()}
        for _ in range(count)
    ]
    for tree in trees:
        tree["w"][-1] = -0.0
    result = averaged(tmp_path, trees)
    for key, tensor in result.items():
        total = sum((tree[key].float() for tree in trees[1:]), trees[0][key].float())
        assert bits(tensor) == bits((total / count).to(dtype))


@settings(max_examples=examples(40), derandomize=True, deadline=None, database=None)
@given(
    weights=st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=7),
    tensors=st.lists(
        st.tuples(st.sampled_from(FLOATS[:4]), st.lists(st.integers(0, 40), max_size=3)),
        min_size=1,
        max_size=5,
    ),
    save=st.sampled_from(list(SAVERS.values())),
)
def test_any_weighted_mean_is_within_rounding_of_float64(tmp_path_factory, weights, tensors, save):
    torch.manual_seed(0)
    trees = [
        {
            f"{n}.weight": (torch.randn(shape, dtype=torch.float64) + 9).to(dtype)
            for n, (dtype, shape) in enumerate(tensors)
        }
        for _ in weights
    ]
    result = averaged(tmp_path_factory.mktemp("mean"), trees, save, weights=weights)
    assert result.keys() == trees[0].keys()
    for key, tensor in result.items():
        exact = sum(w * tree[key].double() for w, tree in zip(weights, trees, strict=True)) / sum(weights)
        assert tensor.dtype == trees[0][key].dtype
        tolerance = max(torch.finfo(tensor.dtype).eps * 0.501, 2e-15)
        torch.testing.assert_close(tensor.double(), exact, rtol=tolerance, atol=0)

"""Modules that `pickle.dump` wrote, and the zips of Stable-Baselines3."""

import io
import json
import pickle
import tracemalloc
import zipfile

import pytest
import torch

import ckptd
from ckptd import averaging, formats
from ckptd.model.run import State


def module(step, width=8):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width))
    for each in model.parameters():
        each.data += step * 0.01 * torch.randn_like(each)
    return model


def rebuild(meta):
    raise AssertionError("code from a checkpoint ran")


class WithSource:
    def __init__(self, inner):
        self.inner = inner

    def __reduce__(self):
        return rebuild, ({"module_src": "x = 1\n" * 9000, "state": self.inner.__dict__},)


def dump(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def assert_mean(averaged, inputs):
    assert averaged.keys() == inputs[0].keys()
    for name, tensor in averaged.items():
        first, last = (each[name] for each in inputs)
        torch.testing.assert_close(tensor, (first + last) / 2 if tensor.is_floating_point() else last)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_modules_are_averaged(tmp_path, protocol):
    models = [module(0, 200), module(1, 200)]
    paths = [dump(tmp_path / f"{n}.pkl", {"G": each, "kimg": n}, protocol) for n, each in enumerate(models)]
    ckptd.average(paths, tmp_path / "mean.pkl")
    loaded = pickle.loads((tmp_path / "mean.pkl").read_bytes())
    assert loaded["kimg"] == 1
    assert_mean(loaded["G"].state_dict(), [each.state_dict() for each in models])


def test_protocol_2_is_checked_by_its_structure(tmp_path):
    found = formats.inspect(dump(tmp_path / "net.pkl", {"net": module(0, 100), "loss": torch.tensor(1.0)}, 2))
    assert (found.state, found.has_weights) == (State.COMPLETE, True)
    assert "protocol 2" in found.not_averaged


def test_a_module_that_is_rebuilt_by_an_unknown_function_has_its_own_names(tmp_path):
    wrapped = formats.inspect(dump(tmp_path / "a.pkl", {"G": WithSource(module(0))}))
    assert wrapped.has_weights
    assert wrapped.digests == formats.inspect(dump(tmp_path / "b.pkl", {"G": module(0)})).digests


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_is_cut_anywhere_is_incomplete(tmp_path, protocol):
    data, path = pickle.dumps(module(0), protocol), tmp_path / "cut.pkl"
    for size in [*range(data.index(b"_load_from_bytes") + 16, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:size])
        assert formats.inspect(path).state is State.INCOMPLETE, size


def test_a_pickle_is_inspected_without_holding_its_tensors(tmp_path):
    path = dump(tmp_path / "large.pkl", module(0, 2000))
    formats.inspect(dump(tmp_path / "small.pkl", module(0)))
    tracemalloc.start()
    found = formats.inspect(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.has_weights
    assert peak < path.stat().st_size / 8


def test_pickles_of_data_hold_no_weights(tmp_path):
    assert formats.inspect(dump(tmp_path / "list.pkl", list(range(100)))) is None
    assert not formats.inspect(dump(tmp_path / "features.pkl", {"logits": torch.ones(4, 4)})).has_weights


def agent(path, model, leave_out="", method=zipfile.ZIP_STORED):
    members = {"data": json.dumps({"policy_class": {}, "num_timesteps": 64})}
    optimizer = torch.optim.Adam(model.parameters())
    for name, part in {"policy.pth": model, "policy.optimizer.pth": optimizer}.items():
        torch.save(part.state_dict(), buffer := io.BytesIO())
        members[name] = buffer.getvalue()
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in (members | {"_stable_baselines3_version": "2.9"}).items():
            if name != leave_out:
                archive.writestr(name, data)
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_agents_are_averaged_and_keep_their_optimizer(tmp_path, method):
    models = [module(0), module(1)]
    paths = [agent(tmp_path / f"{n}.zip", each, method=method) for n, each in enumerate(models)]
    ckptd.average(paths, tmp_path / "mean.zip")
    with zipfile.ZipFile(tmp_path / "mean.zip") as archive:
        assert "policy.optimizer.pth" in archive.namelist()
        averaged = torch.load(io.BytesIO(archive.read("policy.pth")))
    assert_mean(averaged, [each.state_dict() for each in models])


def test_an_interrupted_agent_is_incomplete(tmp_path):
    path = agent(tmp_path / "a.zip", module(0), "_stable_baselines3_version")
    assert formats.inspect(path).state is State.INCOMPLETE
    path.write_bytes(agent(path, module(0)).read_bytes()[:-30])
    assert formats.inspect(path).state is State.INCOMPLETE


@pytest.mark.parametrize("write", [agent, dump])
def test_a_diverged_model_is_found_out(tmp_path, write):
    model = module(0)
    model[0].weight.data[3, 3] = torch.nan
    assert list(averaging.check(write(tmp_path / "saved", model), full=True).non_finite) == ["0.weight"]


def test_another_zip_is_no_agent(tmp_path):
    with zipfile.ZipFile(tmp_path / "results_1.zip", "w") as archive:
        archive.writestr("data", "{}")
    assert formats.inspect(tmp_path / "results_1.zip") is None

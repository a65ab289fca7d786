import os
import sys
import zipfile

import h5py
import numpy as np
import pytest

from ckptd import formats
from ckptd.averaging import average, check
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.run import State
from tests.discovery.runs import scan
from tests.formats.containers import (
    assert_a_failed_write_is_no_damage,
    assert_never_complete_when_cut,
    flip_bit,
    fuzz,
    running_mean,
)

FROZEN = np.random.default_rng(0).normal(size=(3, 5)).astype("float32")


def fill(file, value, **storage):
    file.create_group("vars").attrs["name"] = "model"
    file.create_dataset("layers/dense/vars/0", data=np.full((2, 3), value, "float32"), **storage)
    file["layers/dense/vars/1"] = FROZEN
    file["layers/dense/vars/2"] = np.zeros((0, 2), "float32")
    file["layers/dropout/vars/0"] = np.uint32(value)
    file["layers/lookup/vars/0"] = [b"word"] * int(value)
    file["d_optimizer/vars/0"] = np.float32(value)


def weights(directory, value, libver=None, **storage):
    path = directory / f"{value}.weights.h5"
    with h5py.File(path, "w", libver=libver) as file:
        fill(file, value, **storage)
    return path


def archive(directory, value):
    with zipfile.ZipFile(directory / f"{value}.keras", "w") as file:
        file.writestr("metadata.json", '{"keras_version": "3"}')
        file.writestr("config.json", "{}")
        file.write(weights(directory, value), "model.weights.h5")
    return directory / f"{value}.keras"


@pytest.mark.parametrize("mean", [average, running_mean])
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"libver": "latest"}])
def test_floats_are_averaged_and_the_rest_is_the_newest(tmp_path, mean, storage):
    mean([weights(tmp_path, value, **storage) for value in (1, 2, 6)], tmp_path / "out")
    with h5py.File(tmp_path / "out") as out:
        assert out["layers/dense/vars/0"][()].tolist() == [[3] * 3] * 2
        assert out["layers/dense/vars/1"][()].tobytes() == FROZEN.tobytes()
        assert out["layers/dense/vars/2"].shape == (0, 2)
        assert out["layers/dropout/vars/0"][()] == 6
        assert len(out["layers/lookup/vars/0"]) == 6
        assert out["vars"].attrs["name"] == "model"
        assert "d_optimizer" not in out
    assert formats.inspect(tmp_path / "out").has_weights


def test_full_keeps_the_newest_optimizer(tmp_path):
    average([weights(tmp_path, 1), weights(tmp_path, 5)], tmp_path / "out", contents="full", weights=[3, 1])
    with h5py.File(tmp_path / "out") as out:
        assert (out["layers/dense/vars/0"][0, 0], out["d_optimizer/vars/0"][()]) == (2, 5)


@pytest.mark.parametrize("libver", [None, "latest"])
def test_a_file_is_incomplete_until_its_writer_closes_it(tmp_path, libver):
    path = tmp_path / "1.weights.h5"
    with h5py.File(path, "w", libver=libver) as file:
        assert formats.inspect(path).state is State.INCOMPLETE
        fill(file, 1)
        file.flush()
        assert formats.inspect(path).state is State.INCOMPLETE
    assert formats.inspect(path).has_weights
    assert_never_complete_when_cut(path, path, step=37)


def test_an_archive_is_incomplete_without_all_its_bytes_or_its_weights(tmp_path):
    path = archive(tmp_path, 1)
    assert_never_complete_when_cut(path, path, step=37)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("metadata.json", '{"keras_version": "3"}')
    assert formats.inspect(path).state is State.INCOMPLETE


def test_data_files_and_the_shards_of_one_model_are_no_checkpoints(tmp_path):
    with h5py.File(tmp_path / "features_1.h5", "w") as file:
        file["features"] = file["layers/counts"] = FROZEN
    assert not formats.inspect(tmp_path / "features_1.h5").has_weights
    shard = weights(tmp_path, 1).rename(tmp_path / "model_00001.weights.h5")
    assert formats.inspect(shard).has_weights
    (tmp_path / "model.weights.json").write_text("{}")
    assert not formats.inspect(shard).has_weights


@pytest.mark.parametrize("kind", ["link", "storage", "virtual", "loop"])
def test_nothing_outside_the_file_is_followed(tmp_path, kind):
    path, other = weights(tmp_path, 1), weights(tmp_path, 2)
    with h5py.File(path, "a") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(other, "layers")
        elif kind == "storage":
            file.create_dataset("x", (4,), "f4", external=[(other, 0, 16)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((2, 3), "f4")
            layout[:] = h5py.VirtualSource(other, "layers/dense/vars/0", (2, 3))
            file.create_virtual_dataset("x", layout)
        else:
            file["layers/x"] = file["layers"]
    with pytest.raises(UnsupportedError, match="x'"):
        average([path, path], tmp_path / "out")


def test_without_h5py_it_is_still_judged_and_the_message_names_the_extra(tmp_path, monkeypatch):
    path = archive(tmp_path, 1)
    monkeypatch.setitem(sys.modules, "h5py", None)
    found = formats.inspect(path)
    assert found.state is State.COMPLETE and found.has_weights and "ckptd[keras]" in found.not_averaged
    with pytest.raises(UnsupportedError, match=r"ckptd\[keras\]"):
        average([path, path], tmp_path / "out")


def test_check_finds_nan_and_in_an_archive_a_flipped_bit(tmp_path):
    path = weights(tmp_path, 1)
    with h5py.File(path, "a") as file:
        file["layers/dense/vars/0"][0, 0] = np.nan
    assert check(path, full=True).non_finite == {"layers/dense/vars/0": "nan"}
    flip_bit(path := archive(tmp_path, 2), FROZEN.tobytes())
    assert "checksum" in check(path).damage


def test_a_damaged_config_is_not_copied_under_a_new_checksum(tmp_path):
    flip_bit(newest := archive(tmp_path, 2), b"{}")
    with pytest.raises(DamagedError, match=r"checksum of 'config\.json'"):
        average([archive(tmp_path, 1), newest], tmp_path / "out")


@pytest.mark.parametrize("make", [weights, archive])
def test_damaged_files(tmp_path, make):
    path = make(tmp_path, 1)
    fuzz(path, path, rounds=600, opens=False)


def network(keras, dtype="float32"):
    layers = [keras.layers.Dense(4, dtype=dtype), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.Adam(0.1), keras.losses.MeanSquaredError())
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.parametrize(
    ("suffix", "dtype", "contents"),
    [
        (".weights.h5", "float32", "model"),
        (".weights.h5", "bfloat16", "full"),
        (".keras", "float32", "model"),
        (".keras", "float32", "full"),
        (".h5", "float32", "model"),
    ],
)
def test_keras_loads_the_average(tmp_path, suffix, dtype, contents):
    import keras

    model, saved, inputs = network(keras, dtype), [], [tmp_path / f"{n}{suffix}" for n in (1, 2)]
    for path in inputs:
        model.train_on_batch(FROZEN.T, FROZEN.T[:, :1])
        (model.save_weights if suffix == ".weights.h5" else model.save)(path)
        saved.append(model.get_weights())
        found = formats.inspect(path)
        assert found.state is State.COMPLETE and found.has_weights and found.has_optimizer
    out = tmp_path / f"out{suffix}"
    average(inputs, out, contents=contents)
    assert len(os.listdir(tmp_path)) == 3

    if suffix == ".weights.h5":
        loaded = network(keras, dtype)
        loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(out)
    else:
        loaded = keras.models.load_model(out)
    for got, first, second in zip(loaded.get_weights(), *saved, strict=True):
        assert np.array_equal(
            got, ((first.astype("float64") + second.astype("float64")) / 2).astype(got.dtype)
        )
    assert int(loaded.optimizer.iterations) == (2 if contents == "full" else 0)


def test_no_room(tmp_path):
    assert_a_failed_write_is_no_damage(archive(tmp_path, 1), tmp_path / "out")


def test_saves_that_have_lost_their_optimizer_stay_in_their_series(tmp_path):
    for step in (1, 2, 3):
        with h5py.File(tmp_path / f"m_{step}.weights.h5", "w") as file:
            file.create_group("vars")
            file["layers/dense/vars/0"] = np.full((2, 3), step, "float32")
            if step == 3:
                file["optimizer/vars/0"] = np.zeros(1000, "float32")
    assert [len(each.checkpoints) for each in scan(tmp_path).series] == [3]

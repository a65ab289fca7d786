import os
import subprocess
import sys

import numpy as np
import pytest

from ckptd import formats
from ckptd.averaging import average, check
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.run import State
from tests.formats.containers import (
    assert_a_failed_write_is_no_damage,
    assert_never_complete_when_cut,
    flip_bit,
    fuzz,
    running_mean,
)
from tests.formats.tf_saves import FROZEN, restore, save

pytestmark = pytest.mark.slow


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def data_of(index):
    return index.with_suffix(".data-00000-of-00001")


@pytest.mark.parametrize("mean", [average, running_mean])
def test_a_default_saver_restores_the_average_after_a_move(tmp_path, tf, mean):
    mean(save(tmp_path, 1, 2, 6), tmp_path / "out")
    out = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(os.listdir(out)) == ["checkpoint"] + [
        f"model.ckpt.{ending}" for ending in ("data-00000-of-00001", "index", "meta")
    ]
    got = restore(tf.train.latest_checkpoint(out))
    assert {float(got[name].max()) for name in ("dense/kernel", "half", "embedding/part_1")} == {3}
    assert got["frozen"].tobytes() == FROZEN.tobytes()
    assert (got["global_step"], got["note"], got["dense/kernel/Momentum"].max()) == (6, b"save 6", 60)


def test_weights_leave_the_slots_out_and_an_average_is_an_input_too(tmp_path, tf):
    inputs = save(tmp_path, 1, 5)
    average(inputs, tmp_path / "bare", contents="weights", weights=[3, 1])
    assert "dense/kernel/Momentum" not in dict(tf.train.list_variables(tmp_path / "bare"))
    average([tmp_path / "bare", inputs[1]], tmp_path / "again")
    assert tf.train.load_variable(tmp_path / "again", "dense/kernel").max() == 3.5


def test_a_large_model_is_written_in_batches(tmp_path, tf, monkeypatch):
    monkeypatch.setattr("ckptd.formats.tensorflow.source._BATCH_BYTES", 40)
    average(save(tmp_path, 1, 3), tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.data-*"))) > 2
    assert formats.inspect(tmp_path / "out").state is State.COMPLETE
    assert restore(tmp_path / "out/model.ckpt")["dense/kernel"].max() == 2


def test_a_directory_whose_name_looks_like_a_pattern(tmp_path, tf):
    inputs = save(tmp_path / "run", 1, 3)
    run = (tmp_path / "run").rename(tmp_path / "lr[0.1]*\udcff")
    average([run / path.name for path in inputs], run / "out")
    assert restore((run / "out").rename(tmp_path / "out") / "model.ckpt")["dense/kernel"].max() == 2


def test_checkpoint_restore_reads_the_average_of_a_keras_model(tmp_path, tf):
    import keras

    def objects():
        model = keras.Sequential(
            [keras.Input((5,)), keras.layers.Dense(2), keras.layers.BatchNormalization()]
        )
        adam = keras.optimizers.Adam(0.1)
        adam.build(model.trainable_variables)
        batches = iter(tf.data.Dataset.range(9))
        return tf.train.Checkpoint(model=model, adam=adam, step=tf.Variable(0), batches=batches)

    trained, saved = objects(), []
    manager = tf.train.CheckpointManager(trained, tmp_path, None)
    for _ in range(2):
        variables = trained.model.trainable_variables
        trained.adam.apply([tf.ones_like(variable) for variable in variables], variables)
        trained.step.assign_add(10)
        next(trained.batches)
        manager.save()
        saved.append(trained.model.get_weights())
    inputs = [tmp_path / f"ckpt-{n}.index" for n in (1, 2)]
    fields = formats.inspect(inputs[1]).fields
    assert (fields["step"], fields["save_counter"]) == (20, 2)

    average(inputs, tmp_path / "out")
    loaded = objects()
    loaded.restore(tf.train.latest_checkpoint(tmp_path / "out")).assert_consumed()
    for got, first, second in zip(loaded.model.get_weights(), *saved, strict=True):
        np.testing.assert_allclose(got, (first + second) / 2, rtol=1e-6)
    for got, newest in zip(loaded.adam.variables, trained.adam.variables, strict=True):
        assert np.array_equal(got, newest)
    assert (int(loaded.step), int(next(loaded.batches))) == (20, 2)


def test_an_index_of_several_blocks(tmp_path, tf):
    names = [f"{n:05d}/{'x' * 200}/kernel" for n in range(2000)]
    tensors = [tf.ones(2)] * len(names)
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/a", tensor_names=names, shape_and_slices=[""] * 2000, tensors=tensors
    )
    assert (tmp_path / "a.index").stat().st_size > 1 << 18
    assert formats.inspect(tmp_path / "a.index").weights_bytes == 8 * len(names)


def test_it_is_incomplete_while_the_index_or_the_data_is_short(tmp_path):
    (index,) = save(tmp_path, 1)
    assert_never_complete_when_cut(index, index)
    assert_never_complete_when_cut(index, data_of(index))
    data_of(index).unlink()
    assert formats.inspect(index).problem.endswith("is missing")


def test_inspection_imports_no_library_and_a_missing_extra_is_named(tmp_path, monkeypatch):
    (index,) = save(tmp_path, 7)
    code = f"""import pathlib, sys, ckptd.formats
assert ckptd.formats.inspect(pathlib.Path({str(index)!r})).fields == {{"global_step": 7}}
assert not {{"numpy", "torch", "tensorflow", "h5py"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    found = formats.inspect(index)
    assert found.state is State.COMPLETE and found.has_weights and "ckptd[tensorflow]" in found.not_averaged
    with pytest.raises(UnsupportedError, match=r"ckptd\[tensorflow\]"):
        average([index, index], tmp_path / "out")


def test_a_flipped_bit_is_found_and_never_averaged(tmp_path):
    first, second = save(tmp_path, 1, 2)
    health = check(first, full=True)
    assert (health.tensors, health.damage) == (4, "")
    flip_bit(data_of(first), np.full(6, 10, "float32").tobytes())
    assert not check(first).damage and "Checksum" in check(first, full=True).optimizer_damage
    flip_bit(data_of(first), FROZEN.tobytes())
    with pytest.raises(DamagedError, match=r"model\.ckpt-1.*Checksum"):
        average([first, second], tmp_path / "out")


def test_a_damaged_index(tmp_path):
    (index,) = save(tmp_path, 1)
    fuzz(index, index, rounds=1000)


def test_no_room(tmp_path):
    assert_a_failed_write_is_no_damage(*save(tmp_path, 1), tmp_path / "out")

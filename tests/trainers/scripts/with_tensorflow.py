"""TensorFlow's two savers and Keras. They share a module, and so the time that TensorFlow takes to import."""

import keras
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
STEPS_A_SAVE = 10
INPUTS = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def _graph():
    kernel = v1.get_variable("dense/kernel", (3, 2))
    step = v1.train.get_or_create_global_step()
    loss = tf.reduce_mean(tf.square(INPUTS @ kernel - 1))
    return {"kernel": kernel, "step": step}, v1.train.AdamOptimizer(0.01).minimize(loss, step)


def _train_saver(root, scores, saved, **saving):
    with tf.Graph().as_default(), v1.Session() as session:
        variables, update = _graph()
        saver, log = v1.train.Saver(**saving), v1.summary.FileWriter(str(root / "eval"))
        session.run(v1.global_variables_initializer())
        if state := v1.train.get_checkpoint_state(str(root)):
            saver.restore(session, state.model_checkpoint_path)
            saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        began_with = weights = session.run(variables)
        for score in scores[weights["step"] // STEPS_A_SAVE :]:
            for _ in range(STEPS_A_SAVE):
                session.run(update)
            weights = session.run(variables)
            step = int(weights["step"])
            saver.save(session, str(root / "model.ckpt"), global_step=step)
            log.add_summary(v1.Summary(value=[v1.Summary.Value(tag="val_loss", simple_value=score)]), step)
            log.flush()
            saved(step, weights)
        log.close()
    return began_with


def _load_saver(path):
    with tf.Graph().as_default(), v1.Session() as session:
        variables, _ = _graph()
        v1.train.Saver(list(variables.values())).restore(session, tf.train.latest_checkpoint(path))
        return session.run(variables)


def _network():
    layers = [
        keras.Input((3,)),
        keras.layers.Dense(4),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(1),
    ]
    return keras.Sequential(layers)


def _weights_of(model):
    return {str(position): weights for position, weights in enumerate(model.get_weights())}


def _train_manager(root, scores, saved, max_to_keep):
    model, optimizer = _network(), keras.optimizers.Adam(0.01)
    optimizer.build(model.trainable_variables)
    state = tf.train.Checkpoint(step=tf.Variable(0), model=model, optimizer=optimizer)
    manager = tf.train.CheckpointManager(state, str(root), max_to_keep=max_to_keep)
    manager.restore_or_initialize()
    began_with = _weights_of(model)
    log = tf.summary.create_file_writer(str(root / "validation"))
    for score in scores[int(state.step) // STEPS_A_SAVE :]:
        for _ in range(STEPS_A_SAVE):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(INPUTS, training=True) - INPUTS[:, :1]))
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
            state.step.assign_add(1)
        manager.save()
        with log.as_default():
            tf.summary.scalar("val_loss", score, step=int(state.step))
        log.flush()
        saved(int(state.save_counter), _weights_of(model))
    log.close()
    return began_with


def _load_manager(path):
    model = _network()
    status = tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(path))
    status.expect_partial().assert_existing_objects_matched()
    return _weights_of(model)


def _restored(path):
    if path.suffix == ".keras":
        return keras.models.load_model(path)
    model = _network()
    model.load_weights(path)
    return model


def _train_keras(root, scores, saved, name, resume=None, initial_epoch=0):
    model = _restored(resume) if resume else _network()
    if not model.compiled:
        model.compile(keras.optimizers.Adam(0.05), "mse")
    began_with = _weights_of(model)
    after_epoch = keras.callbacks.LambdaCallback
    callbacks = [
        after_epoch(on_epoch_end=lambda epoch, logs: logs.update(val_wer=scores[epoch])),
        keras.callbacks.ModelCheckpoint(root / name, save_weights_only=name.endswith(".h5")),
        keras.callbacks.CSVLogger(root / "history.csv", append=True),
        after_epoch(on_epoch_end=lambda epoch, logs: saved(epoch + 1, _weights_of(model))),
    ]
    data = (INPUTS, INPUTS[:, :1])
    epochs = {"initial_epoch": initial_epoch, "epochs": len(scores)}
    model.fit(*data, validation_data=data, **epochs, callbacks=callbacks, verbose=0)
    return began_with


def train(root, scores, saved, api, **options):
    function = {"saver": _train_saver, "manager": _train_manager, "keras": _train_keras}[api]
    return function(root, scores, saved, **options)


def load(path, api):
    if api == "keras":
        return _weights_of(_restored(path))
    return _load_saver(path) if api == "saver" else _load_manager(path)

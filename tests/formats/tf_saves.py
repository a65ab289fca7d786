"""Small TensorFlow 1 graphs that are saved and restored with a real Saver."""

import numpy as np

FROZEN = np.random.default_rng(0).normal(size=(3, 5)).astype("float32")


def build(value):
    import tensorflow.compat.v1 as tf

    kernel = tf.get_variable("dense/kernel", initializer=np.full((2, 3), value, "float32"))
    tf.get_variable("frozen", initializer=FROZEN, trainable=False)
    tf.get_variable("half", initializer=tf.constant([value], tf.bfloat16), trainable=False)
    tf.get_variable("note", initializer=f"save {value}", trainable=False)
    tf.get_variable("global_step", initializer=np.int64(value), trainable=False)
    split = {"partitioner": tf.fixed_size_partitioner(2), "trainable": False}
    tf.get_variable("embedding", [4, 2], initializer=tf.constant_initializer(value), **split)
    optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
    optimizer.minimize(tf.reduce_sum(kernel))
    return optimizer.get_slot(kernel, "momentum").assign(np.full((2, 3), 10 * value))


def save(directory, *values):
    """One checkpoint for each value, as `model.ckpt-VALUE`. Returns their indexes."""
    import tensorflow.compat.v1 as tf

    prefixes = []
    for value in values:
        with tf.Graph().as_default(), tf.Session() as session:
            set_slot = build(value)
            session.run(tf.global_variables_initializer())
            session.run(set_slot)
            prefixes.append(tf.train.Saver().save(session, f"{directory}/model.ckpt", value))
    tf.train.update_checkpoint_state(str(directory), prefixes[-1], prefixes)
    return [directory / f"model.ckpt-{value}.index" for value in values]


def restore(prefix):
    """Every variable, as a default Saver of the training graph restores it."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        build(0)
        tf.train.Saver().restore(session, str(prefix))
        return session.run({variable.op.name: variable for variable in tf.global_variables()})

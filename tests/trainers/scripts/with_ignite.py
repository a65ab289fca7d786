"""ignite's `Checkpoint`, whose names count iterations, and its TensorBoard logger, which counts epochs."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, TensorboardLogger, global_step_from_engine

from tests.trainers.scripts.torch_weights import small_model, take_step, weights_of


def train(root, scores, saved, resume=None, limit=None):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = Engine(lambda *_: take_step(model, optimizer))
    evaluator = Engine(lambda *_: None)
    objects = {"model": model, "optimizer": optimizer, "trainer": trainer}
    if resume:
        Checkpoint.load_objects(objects, resume)
        trainer.state.max_epochs = len(scores)
    began_with = weights_of(model)

    @evaluator.on(Events.COMPLETED)
    def score():
        evaluator.state.metrics["val_loss"] = scores[trainer.state.epoch - 1]

    with TensorboardLogger(log_dir=root / "tb") as logger:
        epoch = global_step_from_engine(trainer)
        logger.attach_output_handler(
            evaluator, Events.COMPLETED, tag="validation", metric_names="all", global_step_transform=epoch
        )
        for handler in (
            lambda: evaluator.run([0]),
            lambda: logger.writer.flush(),
            Checkpoint(objects, DiskSaver(root, require_empty=False), n_saved=limit),
            lambda: saved(trainer.state.iteration, weights_of(model)),
        ):
            trainer.add_event_handler(Events.EPOCH_COMPLETED, handler)
        trainer.run(range(5), max_epochs=len(scores))
    return began_with


def load(path):
    model = small_model()
    Checkpoint.load_objects({"model": model}, torch.load(path))
    return weights_of(model)

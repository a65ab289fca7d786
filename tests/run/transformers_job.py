"""A Transformers job that saves and exits with status 0 when it gets SIGTERM.

usage: transformers_job.py DIR RESULT [--wait-at STEP]... [--resume CHECKPOINT]
"""

import argparse
import json
import signal
import time
from pathlib import Path

import torch
import transformers


class SavesAtSignal(transformers.TrainerCallback):
    def __init__(self, waits):
        self._waits, self.is_signalled = waits, False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_signalled", True))

    def on_step_end(self, args, state, control, **_):
        if state.global_step in self._waits:
            print(f"waiting at {state.global_step}")
            while not self.is_signalled:
                time.sleep(0.05)
            control.should_save = control.should_training_stop = True


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("result", type=Path)
    parser.add_argument("--wait-at", type=int, action="append", default=[])
    parser.add_argument("--resume")
    options = parser.parse_args()
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    examples = [{"input_ids": each, "labels": each} for each in torch.randint(16, (4, 8))]
    settings = {"max_steps": 12, "save_steps": 4, "learning_rate": 0.05}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    stopper = SavesAtSignal(options.wait_at)
    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(options.directory, **settings, **quiet),
        train_dataset=examples,
        callbacks=[stopper],
    )
    trainer.train(resume_from_checkpoint=options.resume)
    if not stopper.is_signalled:
        trainer.save_model()
        options.result.write_text(json.dumps(trainer.evaluate(examples)["eval_loss"]))


if __name__ == "__main__":
    main()

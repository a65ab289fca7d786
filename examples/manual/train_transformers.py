"""Trains a tiny GPT-2 to count, with Transformers in `gpt/`. It evaluates and saves every 10 steps."""

import argparse

import torch
import transformers

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    counts = [{"input_ids": each, "labels": each} for each in torch.arange(64).unfold(0, 8, 1)]
    arguments = transformers.TrainingArguments(
        "gpt",
        max_steps=50,
        learning_rate=0.001,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=counts, eval_dataset=counts
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=parser.parse_args().resume)

"""Transformers: a tiny GPT-2 with tied embeddings, whole or under LoRA, saved every two steps."""

import peft
import torch
import transformers

from tests.trainers.scripts.torch_weights import weights_of

PRETRAINED = "distilbert/distilgpt2"


class Reporter(transformers.TrainerCallback):
    def __init__(self, saved, read):
        self._saved, self._read = saved, read

    def on_train_begin(self, args, state, control, model, **_):
        self.began_with = self._read(model)

    def on_save(self, args, state, control, model, **_):
        self._saved(state.global_step, self._read(model))


def _trainer(root, model, tokens, reporter, arguments, **options):
    examples = [{"input_ids": each, "labels": each} for each in tokens]
    every_two_steps = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            root, lr_scheduler_type="constant", **every_two_steps, **quiet, **arguments
        ),
        train_dataset=examples,
        eval_dataset=examples,
        callbacks=[reporter],
        **options,
    )


def _tiny():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def train(root, scores, saved, resume=False, lora=False, **arguments):
    model = _tiny()
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    reporter = Reporter(saved, weights_of)
    arguments |= {"max_steps": 2 * len(scores), "learning_rate": 0.05}
    trainer = _trainer(
        root,
        model,
        torch.randint(16, (4, 8)),
        reporter,
        arguments,
        compute_metrics=lambda _: {"wer": scores[trainer.state.global_step // 2 - 1]},
    )
    trainer.train(resume_from_checkpoint=resume)
    if arguments.get("load_best_model_at_end"):
        trainer.save_model()
    return reporter.began_with


def _final_norm(model):
    return weights_of(model.transformer.ln_f)


def fine_tune(root, text, saved):
    """Returns why not, if the hub cannot be reached."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    except OSError as error:
        return str(error)
    tokenizer.pad_token = tokenizer.eos_token
    arguments = {"max_steps": 8, "learning_rate": 2e-4, "save_only_model": True}
    tokens = tokenizer([text], return_tensors="pt").input_ids
    _trainer(root, model, tokens, Reporter(saved, _final_norm), arguments, processing_class=tokenizer).train()
    return None


def generate(path, prompt, length, saved):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=length, do_sample=False)
    return tokenizer.decode(tokens[0])


def load(path, lora=False, pretrained=False):
    if lora:
        return weights_of(peft.PeftModel.from_pretrained(_tiny(), path))
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    assert model.lm_head.weight is model.transformer.wte.weight
    return _final_norm(model) if pretrained else weights_of(model)


def _tokens():
    return torch.randint(16, (4, 8), generator=torch.Generator().manual_seed(0))


def sweep(root, base, saved):
    """Four runs from one base, of which the last is LoRA."""
    _tiny().save_pretrained(base)
    for name, rate in {"slow": 0.001, "medium": 0.003, "wild": 3.0, "lora": 0.3}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        if name == "lora":
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=True)
            )
        reporter = Reporter(lambda *_: None, weights_of)
        _trainer(root / name, model, _tokens(), reporter, {"max_steps": 4, "learning_rate": rate}).train()


def loss_of(path, saved=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(path).eval()
    return model(_tokens(), labels=_tokens()).loss.item()

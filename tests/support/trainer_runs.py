"""Short runs of `Trainer` and of TRL's trainers, and the routers' losses written out explicitly."""

import huggingface_hub.constants
import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_models import CHECKPOINTING, EXPERTS, VOCAB, build_small_model, collect_gradients
from tokenizers import Tokenizer, models, pre_tokenizers

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL's trainers report that they were built

LOSSES = {"balance_weight": 0.5, "z_weight": 0.05}
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCAB))]


def build_tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def sample_texts(seed, count=8):
    """Of two to six words, between spaces."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 7, (count,), generator=generator).tolist()
    rows = (torch.randint(3, VOCAB, (length,), generator=generator) for length in lengths)
    return [f" {' '.join(WORDS[number] for number in row)} " for row in rows]


def compute_rewards(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build_dataset(kind):
    from datasets import Dataset

    columns = {
        "Trainer": {"input_ids": build_tokenizer()(sample_texts(0))["input_ids"]},
        "SFT": {"text": sample_texts(0)},
        "DPO": {"prompt": sample_texts(0), "chosen": sample_texts(1), "rejected": sample_texts(2)},
        "KTO": {"prompt": sample_texts(0), "completion": sample_texts(1), "label": [True, False] * 4},
        "GRPO": {"prompt": sample_texts(0)},
    }
    return Dataset.from_dict(columns[kind])


def make_lora_config(**settings):
    return pytest.importorskip("peft").LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **settings)


def add_lora(model):
    """With LoRA, and with copies of the routers that are trained and saved."""
    return pytest.importorskip("peft").get_peft_model(model, make_lora_config(modules_to_save=["gate"]))


def load_saved_model(directory, model_type="qwen3_moe", **changes):
    """TRL loads its reference from the path that the policy came from."""
    if not (directory / model_type).exists():
        build_small_model(model_type, **changes).save_pretrained(directory / model_type)
    return transformers.AutoModelForCausalLM.from_pretrained(directory / model_type)


def build_trainer(kind, model, directory, *, checkpointing=None, trainer_options=None, **changes):
    """One step of two micro-batches. `checkpointing` is None, "plain" or "reentrant"."""
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        CHECKPOINTING: checkpointing is not None,
        f"{CHECKPOINTING}_kwargs": {"use_reentrant": checkpointing == "reentrant"},
        "max_grad_norm": 0,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    options = {
        "train_dataset": build_dataset(kind),
        "eval_dataset": build_dataset(kind),
        "processing_class": build_tokenizer(),
    }
    options |= trainer_options or {}
    if kind == "Trainer":
        options["data_collator"] = transformers.DataCollatorForLanguageModeling(build_tokenizer(), mlm=False)
        return transformers.Trainer(model, transformers.TrainingArguments(directory, **settings | changes), **options)
    import trl

    if kind == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        options["reward_funcs"] = compute_rewards
    arguments = getattr(trl, f"{kind}Config")(str(directory), **settings | changes)
    return getattr(trl, f"{kind}Trainer")(model=model, args=arguments, **options)


def split_into_rows(*batches):
    return [dict(zip(each, row, strict=True)) for each in batches for row in zip(*each.values(), strict=True)]


def build_sequential_trainer(model, directory, dataset, **changes):
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "max_grad_norm": 0,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    arguments = transformers.TrainingArguments(directory, **settings | changes)
    return transformers.Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)


def get_backbone(model):
    return next(module for module in model.modules() if hasattr(module, "embed_tokens") and "layers" in module._modules)


class StepRecorder(transformers.TrainerCallback):
    """Keeps the inputs of a trainer's passes that have a gradient, and the gates' gradients in its last step."""

    def __init__(self, trainer):
        self.passes = []
        get_backbone(trainer.model).register_forward_pre_hook(self.keep, with_kwargs=True)
        trainer.add_callback(self)

    def keep(self, backbone, args, kwargs):
        if torch.is_grad_enabled():
            self.passes.append({name: kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids")})

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients = collect_gate_gradients(model)


def collect_gate_gradients(model):
    gates = [gradient for name, gradient in collect_gradients(model).items() if ".gate." in name]
    return {f"gate {layer}": gradient for layer, gradient in enumerate(gates)}


def compute_active_logits(original, inputs):
    """Each layer's router logits for the active tokens, by an original model."""
    mask = inputs["attention_mask"]
    active = (inputs["input_ids"] != 0 if mask is None else mask.bool()).flatten()
    return [
        logits[active] for logits in original.model(**inputs, output_router_logits=True, use_cache=False).router_logits
    ]


def compute_reference_balance(logits):
    load = F.one_hot(logits.topk(3).indices, EXPERTS).float().mean((0, 1))
    return EXPERTS * (load * logits.softmax(-1).mean(0)).sum()


def compute_reference_loss(layers):
    """The routers' loss at the weights `LOSSES`, from each layer's logits."""
    z = sum(logits.logsumexp(-1).square().mean() for logits in layers)
    return LOSSES["balance_weight"] * sum(map(compute_reference_balance, layers)) + LOSSES["z_weight"] * z


def compute_expected_step(original_run, passes, shares=None):
    """The loss and the gates' gradients of an original trainer's step, plus the mean of `compute_reference_loss` over
    `passes`."""
    step_recorder = StepRecorder(original_run)
    task_loss, original = original_run.train().training_loss, build_small_model()
    shares = shares or [1 / len(passes)] * len(passes)
    loss = sum(
        share * compute_reference_loss(compute_active_logits(original, inputs))
        for share, inputs in zip(shares, passes, strict=True)
    )
    loss.backward()
    added = collect_gate_gradients(original)
    assert all(
        added[name].norm() > 0.05 * step_recorder.gradients[name].norm() for name in added
    )  # so a wrong scale shows
    return task_loss + loss.item(), {name: step_recorder.gradients[name] + added[name] for name in added}


def compute_token_fractions(passes):
    """How `Trainer`'s own loss weighs the micro-batches."""
    counts = [int(inputs["attention_mask"][:, 1:].sum()) for inputs in passes]
    return [count / sum(counts) for count in counts]


def extract_router_logs(entry, prefix=""):
    start = f"{prefix}router/"
    return {name.removeprefix(start): value for name, value in entry.items() if name.startswith(start)}


@torch.no_grad()
def compute_reference_logs(passes, with_losses):
    """What `extract_router_logs` should be after these passes of an untrained model."""
    original, layers = build_small_model(), []
    for batches in zip(*(compute_active_logits(original, inputs) for inputs in passes), strict=True):
        logits = torch.cat(batches)
        counts = logits.topk(3).indices.flatten().bincount(minlength=EXPERTS).float()
        figures = {
            "balance": sum(len(each) * compute_reference_balance(each) for each in batches) / len(logits),
            "z": logits.logsumexp(-1).square().mean(),
            "entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
            "peak_load": counts.max() / counts.mean(),
            "idle_experts": (counts == 0).sum(),
        }
        layers.append({name: float(value) for name, value in figures.items()})
    logs = {"entropy_min": min(layer["entropy"] for layer in layers)}
    for name in layers[0]:
        values = [layer[name] for layer in layers]
        logs |= {f"{name}_mean": sum(values) / len(values), f"{name}_max": max(values)}
    if with_losses:
        logs["aux_loss"] = 2 * (LOSSES["balance_weight"] * logs["balance_mean"] + LOSSES["z_weight"] * logs["z_mean"])
    return logs

"""`prepare_trainer`: adds the routers' losses to any `Trainer`, updates their state, and logs their load."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from moe_fused.integrations.huggingface.checkpoints.loading import load_as_saved
from moe_fused.integrations.huggingface.model_hooks.install import install_hooks
from moe_fused.integrations.huggingface.model_hooks.router_stack import RouterStack
from moe_fused.integrations.huggingface.models.types import ModelInputs
from moe_fused.integrations.huggingface.routers.forward_context import ForwardResult, sum_losses
from moe_fused.integrations.huggingface.routers.swapped_router import find_swapped_routers
from moe_fused.integrations.huggingface.training.metrics import RouterTotals, RunningMean
from moe_fused.integrations.huggingface.training.reference_model import match_reference
from moe_fused.state.tracking import commit_for_tracker, register_tracker, unregister_tracker

StepResults = dict[RouterStack, list[ForwardResult]]


def prepare_trainer[AnyTrainer: Trainer](trainer: AnyTrainer) -> AnyTrainer:
    """Prepare a trainer for its model, in place. Call it on every rank, before training.

    The routers' losses then reach the gradient once, their state is updated at each optimizer step, a reference model
    routes as the policy does now, `task_loss` and the load (`router/…`) are logged, and checkpoints load completely.

    Args:
        trainer: a `Trainer` of transformers or TRL, whose model has swapped routers, the fused experts, or both.

    Returns:
        `trainer`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a Trainer of transformers or TRL, got {type(trainer).__name__}")
    stacks = _install_stacks(trainer.model)  # type: ignore[arg-type]
    if stacks and trainer.args.n_gpu > 1:
        raise ValueError(
            f"trainer would use nn.DataParallel over {trainer.args.n_gpu} GPUs, whose replicas the routers' hooks do "
            "not support. Start one process for each GPU, with torchrun or accelerate launch"
        )
    if any(router.replaces_original_loss for stack in stacks for router in stack.routers):
        if coefficient := getattr(trainer.args, "router_aux_loss_coef", None):
            raise ValueError(
                f"router_aux_loss_coef={coefficient} enables the original balance loss, which the balance_weight of "
                "swap_routers replaces. Remove it from the trainer's arguments"
            )
        if getattr(trainer, "aux_loss_enabled", False):  # TRL adds the original loss itself
            trainer.aux_loss_enabled, trainer.router_aux_loss_coef = False, 0.0  # type: ignore[attr-defined]
    if not isinstance(trainer, PreparedTrainer):
        if stacks:
            match_reference(trainer)
        trainer.add_callback(StateUpdateCallback(trainer))
        trainer.__class__ = _build_prepared_class(type(trainer))  # type: ignore[arg-type]
    return trainer


def _install_stacks(model: nn.Module) -> list[RouterStack]:
    """A model with only the fused experts has no stack. Any other model without swapped routers raises."""
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    has_fused_experts = any(config._experts_implementation == "moe_fused" for config in configs)
    expects_routers = find_swapped_routers(model) or any(getattr(config, "moe_fused", None) for config in configs)
    return [] if has_fused_experts and not expects_routers else list(install_hooks(model).values())


class StateUpdateCallback(TrainerCallback):
    """Tracks the trainer's model. The trainer calls it with any optimizer, also one whose `step` never runs."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = weakref.proxy(trainer)

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        """Not `on_train_begin`: a trainer with a custom loop may call that, and never `on_optimizer_step`."""
        register_tracker(self, self.trainer.model_wrapped)

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        if not self.trainer.accelerator.optimizer_step_was_skipped:  # as after an overflow in fp16
            commit_for_tracker(self, self.trainer.model)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        """Whatever trains the model next must track it too."""
        unregister_tracker(self, self.trainer.model)


@functools.cache
def _build_prepared_class(trainer_class: type) -> type:
    return type(trainer_class.__name__, (PreparedTrainer, trainer_class), {"__module__": trainer_class.__module__})


class PreparedTrainer(Trainer):
    """Precedes the trainer's own class in the MRO, so `super()` calls that class."""

    _hooked_model: object = None
    _checkpoint_to_load: Any = None
    _eval_task_loss: RunningMean | None = None  # only inside `evaluation_loop`

    def _get_router_stacks(self) -> list[RouterStack]:
        if self._hooked_model is not self.model:  # `model_init` builds a new model for each run
            self._hooked_model = self.model
            stacks = _install_stacks(self.model)  # type: ignore[arg-type]
            self._train_totals, self._eval_totals = (RouterTotals(stacks, self.args.device) for _ in range(2))
            self._logged_task_loss, self._run_task_loss = self._create_mean(), self._create_mean()
        return self._train_totals.stacks

    def _create_mean(self) -> RunningMean:
        return RunningMean(self.args.device, self.args.logging_nan_inf_filter)

    def _has_router_loss(self) -> bool:
        return any(router.has_loss for stack in self._get_router_stacks() for router in stack.routers)

    @contextlib.contextmanager
    def _collect_policy_results(self, inputs: object, with_gradient: bool) -> Iterator[StepResults]:
        """Collect the forward passes of the trained model, and skip those of a reference adapter."""
        results: StepResults = defaultdict(list)
        adapter = _get_active_adapter(self.model)

        def collect_result(stack: RouterStack, result: ForwardResult) -> None:
            if result.context.has_gradient if with_gradient else _get_active_adapter(self.model) == adapter:
                results[stack].append(result)

        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        stacks = self._get_router_stacks()
        for stack in stacks:
            stack.trainer_listener = torch.compiler.disable(functools.partial(collect_result, stack))
            # Only `Trainer`'s own loss is known to be `output.loss`. Evaluation adds the loss in `prediction_step`.
            stack.adds_to_output_loss = with_gradient and type(self).compute_loss is Trainer.compute_loss
            if isinstance(labels, Tensor):  # some losses do not pass them to the model, but they show the padding
                stack.outer_inputs = {"labels": labels}
        try:
            yield results
        finally:
            for stack in stacks:
                stack.trainer_listener, stack.adds_to_output_loss, stack.outer_inputs = None, True, {}

    def training_step(self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any) -> Tensor:
        """Trainers scale their losses in many ways, but all call `accelerator.backward`, so the loss is added there."""
        weighted_results: list[tuple[ForwardResult, float]] = []
        accelerator = self.accelerator
        original_backward, was_overridden = accelerator.backward, "backward" in vars(accelerator)

        def backward(loss: Tensor, **options: object) -> None:
            proxies = [loss.new_zeros(())]
            for stack, stack_results in results.items():
                weight = 1 / (len(stack_results) * self.current_gradient_accumulation_steps)
                for result in stack_results:
                    self._train_totals.add_result(stack, result)
                    weighted_results.append((result, weight))
                    proxies.append(weight * result.get_loss_proxy("prepare_trainer"))
            results.clear()
            original_backward(loss + sum_losses(proxies, loss.device), **options)

        with self._collect_policy_results(inputs, with_gradient=True) as results:
            accelerator.backward = backward
            try:
                loss = super().training_step(model, inputs, *args, **kwargs)
            finally:
                del accelerator.backward
                if was_overridden:
                    accelerator.backward = original_backward
        return self._split_training_loss(loss, weighted_results) if self._has_router_loss() else loss

    def _split_training_loss(self, loss: Tensor, weighted_results: list[tuple[ForwardResult, float]]) -> Tensor:
        """Record a micro-batch's loss without the routers' losses, and return it with them.

        The trainer's `loss` may or may not include them, at any scale. The backward pass has measured that scale.
        """
        task_loss = loss
        for result, weight in weighted_results:
            router_loss, coefficient = weight * result.loss.to(loss.device), result.context.relative_coefficient
            if coefficient is None:
                loss = loss + router_loss
            else:
                task_loss = task_loss - router_loss * coefficient.to(loss.device)
        micro_batch_count = self.current_gradient_accumulation_steps
        for mean in (self._logged_task_loss, self._run_task_loss):
            mean.add_values(task_loss * micro_batch_count, 1 / micro_batch_count)
        return loss

    def prediction_step(self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any) -> Any:
        with self._collect_policy_results(inputs, with_gradient=False) as results:
            loss, *predictions = super().prediction_step(model, inputs, *args, **kwargs)
        # No gradient identifies the scored pass. It comes after GRPO's sampling and KTO's estimate of the KL.
        scored = {stack: stack_results[-1] for stack, stack_results in results.items()}
        for stack, result in scored.items():
            self._eval_totals.add_result(stack, result)
        # If `compute_loss` has called `aux_loss`, the routers' part of `loss` is unknown.
        if loss is not None and self._has_router_loss() and not any(result.consumers for result in scored.values()):
            if self._eval_task_loss is not None:  # gathered as `Trainer` does, which drops a last batch's duplicates
                self._eval_task_loss.add_values(self.gather_function(loss.repeat(self.args.eval_batch_size)))
            loss = sum((result.loss.to(loss.device) for result in scored.values()), loss)
        return loss, *predictions

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._get_router_stacks()
        self._eval_totals.clear_sums()
        self._eval_task_loss = task_loss = self._create_mean()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        self._eval_task_loss = None
        metrics = self._eval_totals.pop_metrics(self.accelerator.reduce)
        metrics |= task_loss.pop_metric("task_loss", self.accelerator.reduce)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})  # type: ignore[union-attr]
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:  # `Trainer` logs these on every rank
            self._get_router_stacks()
            logs.update(self._train_totals.pop_metrics(self.accelerator.reduce))
            task_loss = self._logged_task_loss.pop_metric("task_loss", self.accelerator.reduce)
            if "train_loss" in logs:  # the final summary, which covers the whole run
                task_loss = self._run_task_loss.pop_metric("train_task_loss", self.accelerator.reduce)
            logs.update(task_loss)
        super().log(logs, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._checkpoint_to_load = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._checkpoint_to_load = self.state.best_model_checkpoint
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """`Trainer` skips the tensors that have another name on disk, as experts do. `load_as_saved` renames them."""
        model, skipped = self.model, set(load_result.missing_keys)
        if skipped and load_result.unexpected_keys and isinstance(model, PreTrainedModel) and not self.is_fsdp_enabled:
            current = model.state_dict()
            # The copy needs a dtype that rounds none of them, where parts of the model are kept in fp32.
            dtypes = [current[name].dtype for name in skipped if current[name].is_floating_point()]
            dtype = functools.reduce(torch.promote_types, dtypes, model.dtype)
            saved, info = load_as_saved(type(model), self._checkpoint_to_load, dtype=dtype, output_loading_info=True)
            tensors = {name: value for name, value in saved.state_dict().items() if name not in info["missing_keys"]}
            model.load_state_dict({name: tensors[name] for name in skipped & tensors.keys()}, strict=False)
            dropped = (tensors.keys() - current.keys()).union(info["unexpected_keys"])
            load_result = type(load_result)(sorted(skipped - tensors.keys()), sorted(dropped))
        super()._issue_warnings_after_load(load_result)


def _get_active_adapter(model: object) -> tuple[object, object]:
    """Return a value that changes when PEFT disables the adapter, or switches to another."""
    return getattr(model, "has_active_enabled_adapter", None), getattr(model, "active_adapter", None)

"""torchtitan's optimizers, whose step also updates the moving average of each `Takagi`."""

from dataclasses import dataclass

from torchtitan.components.optim import OptimizersContainer
from torchtitan.models.common.aux_loss import _zero_aux_losses

from moe_fused.integrations.torchtitan.losses import TakagiLoss
from moe_fused.state.tracking import track


class TrackingOptimizers(OptimizersContainer):
    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        pass

    def __init__(self, config: Config, **arguments: object) -> None:
        super().__init__(config, **arguments)
        for part in self.model_parts:
            track(part, self)
        self._losses = [each for part in self.model_parts for each in part.modules() if isinstance(each, TakagiLoss)]
        self.register_step_post_hook(lambda *_: self._log_losses())

    def _log_losses(self) -> None:
        """A model with no auxiliary loss of its own, such as Muse Spark, lacks torchtitan's logging hook."""
        if not all(loss.is_logged for loss in self._losses):
            _zero_aux_losses(self.model_parts)
        for loss in self._losses:
            loss.is_logged = False

"""Names for the values that transformers leaves untyped."""

from typing import Any, Protocol

ModelInputs = dict[str, Any]  # the arguments of a model's forward pass, by name
RouteSettings = dict[str, Any]  # keyword arguments of `route`, with `top_k`
RouterOutputs = tuple[Any, ...]  # what a router returns; see output_formats.py


class RouterAttributes(Protocol):
    """An original router. The families share no base class but `nn.Module`, and name their attributes differently."""

    def __getattr__(self, name: str) -> Any: ...

"""What travels through a model in a tensor's place, on its way to the attention."""

from typing import Any, ClassVar, NoReturn


class NotATensorError(TypeError, AttributeError):
    """Also an AttributeError, so that hooks can still probe a layer's arguments with `hasattr`."""


class Placeholder:
    """Raises `refusal` when any code but our attention takes it for a tensor."""

    refusal: ClassVar[str]

    def __getattr__(self, name: str) -> NoReturn:
        raise NotATensorError(self.refusal)

    def __getitem__(self, index: Any) -> Any:
        raise NotATensorError(self.refusal)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        # torch's operators would turn a TypeError into their own "unsupported operand".
        raise ValueError(cls.refusal)

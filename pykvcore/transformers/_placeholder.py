"""What travels through a model in a tensor's place, on its way to the attention."""

from typing import Any, ClassVar, NoReturn


class NotATensorError(TypeError, AttributeError):
    """Also an AttributeError, so that hooks can still probe a layer's arguments with `hasattr`."""


class Placeholder:
    """Raises `refusal` when any code but our attention takes it for a tensor."""

    refusal: ClassVar[str]

    def _refuse(self, _: Any) -> NoReturn:
        raise NotATensorError(self.refusal)

    __getattr__ = __getitem__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        # torch's operators would turn a TypeError into their own "unsupported operand".
        raise ValueError(cls.refusal)

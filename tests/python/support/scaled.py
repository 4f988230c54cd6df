"""A wrapper subclass: an fp8 payload, and one scale for all of it."""

import torch

aten = torch.ops.aten


class Scaled(torch.Tensor):
    def __new__(cls, payload, scale):
        return cls._make_wrapper_subclass(cls, payload.shape, dtype=torch.float32)

    def __init__(self, payload, scale):
        self.payload, self.scale = payload, scale

    @classmethod
    def of(cls, tensor, scale):
        return cls((tensor / scale).to(torch.float8_e4m3fn), torch.tensor(scale))

    def parts(self):
        return self.payload.view(torch.uint8).tolist(), self.scale.item()

    def values(self):
        return self.payload.float() * self.scale

    def __repr__(self):
        return f"Scaled{self.parts()}"

    def __tensor_flatten__(self):
        return ["payload", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first, *rest = args
        if func in (aten.detach.default, aten.slice.Tensor, aten.view.default):
            return cls(func(first.payload, *rest), first.scale)
        if func is aten.new_empty.default:
            return cls(first.payload.new_empty(*rest), first.scale.new_empty(()))
        if func is aten.is_pinned.default:
            return False
        if func is aten.clone.default:
            return cls(first.payload.clone(), first.scale.clone())
        if func is aten.copy_.default:  # by value, and so not exact between two scales
            values = rest[0].values() if isinstance(rest[0], cls) else rest[0]
            first.payload.copy_(values / first.scale) if isinstance(first, cls) else first.copy_(
                values
            )
            return first
        raise NotImplementedError(func)

    __torch_function__ = torch._C._disabled_torch_function_impl

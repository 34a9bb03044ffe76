"""The backend's entry points. One runs inside `import torch`, so they load nothing."""

from typing import Any

NAME = "symmcomm"


def _create(options: Any, nccl_options: Any) -> Any:
    from .backend import Backend

    return Backend(options, nccl_options)


def register() -> None:
    """Called by `torch.distributed` when it first meets the name."""
    import torch.distributed as dist

    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def register_on_import() -> None:
    """Called by `import torch`, for the releases that do not look backends up by name."""
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "_ensure_backend_registered"):
        register()

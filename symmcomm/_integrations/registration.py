"""The backend's entry points. One runs inside `import torch`, so they load nothing."""

from typing import Any

from .c10d import NAME


def _create(options: Any, nccl_options: Any) -> Any:
    import torch

    from .c10d import backend, old_torch

    return (backend.Backend if torch.__version__ >= "2.14" else old_torch.Group)(options, nccl_options)


def register() -> None:
    """Called by `torch.distributed` when it first meets the name."""
    import torch.distributed as dist

    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def register_on_import() -> None:
    """Called by `import torch`, for the releases that do not look backends up by name."""
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "_ensure_backend_registered"):
        register()

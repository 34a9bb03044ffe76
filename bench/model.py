"""Tokens per second of a real model under tensor parallelism, over symmcomm and over the stock backend.

    torchrun --standalone --nproc-per-node 2 bench/model.py

Both decode with the same weights and code in the same processes, in turns. Only the group differs.
It needs transformers, for the download and the tokenizer.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from model_gpt2 import Gpt2
from tokenizers import Tokenizer

import symmcomm

PROMPT = "The three longest rivers in the world are"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 on the hub, or a folder")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=positive, default=48, help="tokens decoded in each round")
    parser.add_argument("--rounds", type=positive, default=5, help="the median round is reported")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    return arguments


def stepper(model: Gpt2, group: dist.ProcessGroup) -> Callable[[], None]:
    """On a GPU a step is a CUDA graph, as in a server; eagerly, launches would hide everything else."""
    step = functools.partial(model.step, group)
    model.position.zero_()
    step()
    if not model.token.is_cuda:
        return step
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


def decode(model: Gpt2, step: Callable[[], None], prompt: list[int], count: int) -> tuple[list[int], float]:
    """The new tokens, and how many came per second after the first."""
    model.position.zero_()
    for token in prompt:
        model.token.fill_(token)
        step()
    tokens, start = [int(model.token)], time.perf_counter()
    for _ in range(count):
        step()
        tokens.append(int(model.token))
    return tokens, count / (time.perf_counter() - start)


@torch.inference_mode()
def compare(arguments: argparse.Namespace, device: torch.device) -> tuple[list[str], bool]:
    """The report's lines, and whether every round gave the same tokens."""
    folder = Path(arguments.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(snapshot_download(arguments.model, allow_patterns=files))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(PROMPT).ids
    model = Gpt2(folder, len(prompt) + arguments.tokens, device, getattr(torch, arguments.dtype))

    stock = "nccl" if device.type == "cuda" else "gloo"
    groups = {stock: dist.new_group(backend=stock), "symmcomm": dist.group.WORLD}
    steps = {name: stepper(model, group) for name, group in groups.items()}
    rates: dict[str, list[float]] = {name: [] for name in steps}
    outputs = set()
    for _ in range(arguments.rounds):
        for name, step in steps.items():
            tokens, rate = decode(model, step, prompt, arguments.tokens)
            rates[name].append(rate)
            outputs.add(tuple(tokens))
    communicator = symmcomm.get_communicator(device=device)
    communicator.check()

    hardware = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} thread(s) each"
    )
    medians = {name: statistics.median(each) for name, each in rates.items()}
    lines = [f"{arguments.model}, {arguments.dtype}, batch 1, {model.world} ranks on {hardware}"]
    for name, each in rates.items():
        lines.append(
            f"{name:<9}{medians[name]:9.1f} tokens/s  (rounds from {min(each):.1f} to {max(each):.1f})"
        )
    lines += [
        f"speed-up {medians['symmcomm'] / medians[stock]:9.2f}x",
        f"same tokens: {'yes' if len(outputs) == 1 else 'NO'}",
        f"symmcomm's calls: {communicator.stats()['calls']}",
        f"text: {tokenizer.decode(tokens)!r}",
    ]
    return lines, len(outputs) == 1


def main() -> int:
    arguments = parse()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("symmcomm")
    lines, same = compare(arguments, device)
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())

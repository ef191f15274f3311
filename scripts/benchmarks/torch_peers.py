"""PyTorch baselines for the benchmark workloads: what a careful user would write today.

Each is a whole update on random tokens, with fused attention, clipping and fused AdamW. On a GPU it is compiled, with
bf16 autocast over fp32 weights and cuDNN attention; on the CPU it is eager fp32. Prints one JSON object.
"""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Workload:
    layers: int
    width: int
    heads: int
    hidden: int
    vocab: int
    batch: int
    length: int
    device: str


WORKLOADS = {
    "llama-1m": Workload(4, 128, 4, 512, 256, 16, 128, "cpu"),
    "llama-30m": Workload(6, 640, 5, 1792, 32000, 64, 512, "cuda"),
    "llama-100m": Workload(8, 1024, 8, 2816, 32000, 64, 512, "cuda"),
}


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.heads = shape.heads
        self.norm1, self.norm2 = nn.RMSNorm(shape.width, 1e-5), nn.RMSNorm(shape.width, 1e-5)
        self.qkv, self.out = nn.Linear(shape.width, 3 * shape.width, False), nn.Linear(shape.width, shape.width, False)
        self.up, self.down = (
            nn.Linear(shape.width, 2 * shape.hidden, False),
            nn.Linear(shape.hidden, shape.width, False),
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        by_head = (part.transpose(1, 2) for part in (rope(q, cos, sin), rope(k, cos, sin), v))
        x = x + self.out(functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2).flatten(2))
        a, b = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(functional.silu(a) * b)


class Llama(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocab, shape.width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm, self.head = nn.RMSNorm(shape.width, 1e-5), nn.Linear(shape.width, shape.vocab, False)
        size = shape.width // shape.heads
        angle = torch.arange(shape.length)[:, None, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
        self.cos, self.sin = angle.cos(), angle.sin()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return functional.cross_entropy(self.head(self.norm(x).flatten(0, 1)).float(), targets.flatten())


def make_step(shape: Workload) -> Callable[[], None]:
    gpu = shape.device == "cuda"
    with torch.device(shape.device):
        model = Llama(shape)
        tokens, targets = torch.randint(shape.vocab, (2, shape.batch, shape.length))
    run = torch.compile(model) if gpu else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        attention = sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if gpu else contextlib.nullcontext()
        with torch.autocast(shape.device, torch.bfloat16, enabled=gpu), attention:
            loss = run(tokens, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_steps(step: Callable[[], None], count: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    shape = WORKLOADS[parser.parse_args().workload]
    gpu = shape.device == "cuda"
    step = make_step(shape)
    time_steps(step, 4, shape.device)
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    # As `lathe bench` does: the median over groups of five steps, for three seconds.
    times: list[float] = []
    while len(times) < 3 or 5 * sum(times) < 3:
        times.append(time_steps(step, 5, shape.device))
    result = {
        "peer": f"PyTorch {torch.__version__}, {'compiled bf16' if gpu else 'eager fp32'}",
        "step_ms": 1e3 * statistics.median(times),
        "peak_bytes": torch.cuda.max_memory_allocated() if gpu else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()

"""How fast one thread computes experts that are laid out for a GPU. It needs no GPU.

python bench/cpu_share.py [--instruction-set avx2]

It asks through the mailbox, as a GPU would, for four of 512 experts at a time. They have the
reference file's shape, and are too many for the CPU's caches. A time is the median of the CPU time
that the thread used, which includes waking it.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from mag.kernels.backends.cpu.mailbox_worker import MailboxWorker
from mag.kernels.backends.triton.core.packing import pack, packing
from mag.kernels.ir import ops
from mag.kernels.ir.weights import IQ2_XS, IQ3_S, MXFP4, Q4_K, Q5_K, Q6_K, Q8, Layout
from mag.kernels.memory.expert_worker import MailField, TiledLayer, TiledStack, mailbox_words

EXPERTS, ASKED, WIDTH, INNER, REQUESTS = 512, 4, 2048, 512, 200


def layer_of(layout: Layout) -> TiledLayer:
    """Copies of one expert."""
    one = ops.Experts.example(layout, layout, layout, 1, ASKED, WIDTH, INNER, False)
    parts = [pack(stack.read(0, 1, torch.device("cpu"))) for stack in one.stacks]
    memory, stacks = torch.cat(parts).view(torch.uint8).repeat(EXPERTS, 1), []
    for number, stack in enumerate(one.stacks):
        p, at = packing(layout, stack.shape[2]), sum(part.nbytes for part in parts[:number])
        stacks.append(
            TiledStack(memory.data_ptr() + at, p.stride, p.high_at, p.scales_at, p.super_at)
        )
    op = replace(one, up=replace(one.up, shape=(EXPERTS, INNER, WIDTH)))
    return TiledLayer(op, memory, stacks)


def seconds(worker: MailboxWorker, layer: TiledLayer) -> float:
    mailbox, random = torch.zeros(mailbox_words(WIDTH), dtype=torch.int64), np.random.default_rng(0)
    mail, times = mailbox.numpy(), []
    worker.start([layer], mailbox)
    for ticket in range(1, REQUESTS + 1):
        for at, numbers in (
            (MailField.EXPERTS, random.choice(EXPERTS, ASKED, replace=False).astype(np.int32)),
            (MailField.WEIGHTS, random.random(ASKED, np.float32)),
            (MailField.ROWS, random.standard_normal(WIDTH, np.float32)),
        ):
            mail[at : at + len(numbers)] = numbers.view(np.uint32) | np.int64(ticket << 32)
        start = time.process_time() - time.thread_time()
        mail[MailField.ASKED] = ticket << 32 | 1
        worker.expect(ticket)
        while mail[MailField.ANSWERED] >> 32 != ticket:
            time.sleep(0.001)
        times.append(time.process_time() - time.thread_time() - start)
    worker.stop()
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--instruction-set")
    args = parser.parse_args()
    worker = MailboxWorker(args.instruction_set, threads=1)
    for layout in (Q4_K, Q5_K, Q6_K, Q8, MXFP4, IQ3_S, IQ2_XS):
        layer = layer_of(layout)
        each = seconds(worker, layer) / ASKED
        row = {"layout": layout.name, "expert_us": round(each * 1e6)}
        print(json.dumps(row | {"gb_s": round(layer.memory.shape[1] / each / 1e9, 1)}), flush=True)


if __name__ == "__main__":
    main()

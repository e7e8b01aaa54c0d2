"""An attention block with trainable ALiBi, GQA and a document mask, sharded by sequence and by heads.

    torchrun --nproc-per-node 4 examples/distributed_block.py

It uses one GPU a process if there are enough of them, and the CPU otherwise. Rank 0 compares the output and
the gradients with those of one device.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from flexind.distributed import split_mesh

DOCUMENT_LENGTHS = [610, 35, 230, 9, 116]
HEADS, KV_HEADS, HEAD_DIM, WIDTH = 4, 2, 16, 64


class Block(nn.Module):
    """Written for one device. Only its tensors are sharded."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, n * HEAD_DIM, False) for n in (HEADS, KV_HEADS, KV_HEADS))
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH, False)
        self.slopes = nn.Parameter(torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS))

    def forward(self, x: torch.Tensor, block_mask: BlockMask) -> torch.Tensor:
        def alibi(score, b, h, q_idx, kv_idx):
            return score + self.slopes[h] * (kv_idx - q_idx)

        layers = self.query, self.key, self.value
        q, k, v = (layer(x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)[None] for layer in layers)
        out = flex_attention(q, k, v, alibi, block_mask=block_mask, enable_gqa=True)
        return self.out(out[0].transpose(0, 1).flatten(1))


def document_mask(device: str) -> BlockMask:
    document = torch.repeat_interleave(torch.tensor(DOCUMENT_LENGTHS, device=device))

    def same_document(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])

    return create_block_mask(same_document, None, None, len(document), len(document), device)


def shard(block: Block, mesh: DeviceMesh) -> Block:
    """Splits the weights by heads over the tensor axis."""
    block = copy.deepcopy(block)
    for name, layer in block.named_children():
        placements = [Replicate(), Shard(1 if name == "out" else 0)]
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, placements))
    block.slopes = nn.Parameter(distribute_tensor(block.slopes.detach(), mesh, [Replicate(), Shard(0)]))
    return block


def output_and_gradients(block: Block, x: torch.Tensor, block_mask: BlockMask) -> list[torch.Tensor]:
    out = torch.compile(block, backend="flexind", fullgraph=True, options={"flexind.strict": True})(x, block_mask)
    return [out, *torch.autograd.grad(out.square().sum(), [x, *block.parameters()])]


def compare(world: DeviceMesh) -> None:
    mesh = split_mesh(world, context=-1, tensor=2 if world.size() % 2 == 0 else 1)
    torch.manual_seed(0)
    block, block_mask = Block().to(mesh.device_type), document_mask(mesh.device_type)
    x = torch.randn(sum(DOCUMENT_LENGTHS), WIDTH).to(mesh.device_type).requires_grad_()

    sharded_x = distribute_tensor(x, mesh, [Shard(0), Replicate()])
    sharded = [result.full_tensor() for result in output_and_gradients(shard(block, mesh), sharded_x, block_mask)]
    if dist.get_rank() == 0:
        torch.testing.assert_close(sharded, output_and_gradients(block, x, block_mask), rtol=1e-4, atol=1e-4)
        print(f"On {mesh}, the output and all gradients match one device's.")


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    compare(init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),), mesh_dim_names=("world",)))
    dist.barrier()
    dist.destroy_process_group()

"""Every mask and score_mod of the attn-gym package, through the backend."""

import functools

import pytest
import torch
from oracle import check_attention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flexind

gym = pytest.importorskip("attn_gym")
LENGTH = 64


def gym_masks(device):
    masks, tensor = gym.masks, functools.partial(torch.tensor, device=device)
    offsets, sizes = tensor([0, 10, 11, 40, 64]), tensor([16, 9, 16, 3])
    tree = masks.build_tree_ancestor_matrix([-1] + [node // 3 for node in range(LENGTH - 1)], device)
    video = {"prompt_length": 4, "num_frames": 5, "token_per_frame": 12, "width": 1}
    return [
        masks.causal_mask,
        masks.batchify_mask_mod(masks.causal_mask, 12),
        masks.generate_block_diffusion_mask(32, 4),
        masks.generate_dilated_sliding_window((20, 20), 3),
        masks.generate_doc_mask_mod(masks.generate_prefix_lm_mask(3), offsets),
        masks.generate_packed_causal_doc_mask_mod(offsets),
        masks.generate_vision_cross_attention_mask_mod(tensor([[0, 30], [20, 50]]), 32),
        masks.generate_global_sliding_window((5, 5), torch.arange(LENGTH, device=device) % 23 == 0),
        masks.generate_jetspec_training_mask_mod(7, 6),
        masks.generate_jetspec_tree_causal_mask_mod(5, tree),
        masks.generate_natten(8, 8, 3, 5),
        masks.generate_tiled_natten(8, 8, 3, 3, 4, 4),
        masks.generate_morton_natten(8, 8, 3, 3),
        masks.generate_prefix_lm_mask(20),
        masks.generate_shared_prefix_mask_mod(offsets, tensor([0, 0, 2, 2])),
        masks.generate_sliding_window((9, 0)),
        masks.generate_sta_mask_mod_2d((6, 10), (2, 6), (2, 2), 4),
        masks.generate_sta_mask_mod_3d((2, 4, 8), (1, 2, 6), (1, 2, 2)),
        masks.generate_spatial_head_mask_mod(**video, attn_sink=True, round_width=8),
        masks.generate_temporal_head_mask_mod(**video),
        masks.generate_vsa_mask_mod(torch.randint(4, (1, 32, 4, 2), device=device), 16, sizes),
        masks.vsa.generate_vsa_padding_mask_mod(sizes, 16),
    ]


def gym_score_mods(device, heads):
    mods, pairs = gym.mods, (1, LENGTH, LENGTH)
    tables = [torch.randn(heads, 5, device=device, requires_grad=True), torch.randn(heads, 2, 3, device=device)]
    ropes = [torch.randn(1, count, LENGTH, 8, device=device, requires_grad=True) for count in (heads, 1)]
    integers = functools.partial(torch.randint, device=device)
    score_mods = [
        mods.generate_activation_score_mod(),
        mods.generate_alibi_bias(heads),
        mods.generate_graphormer_spatial_bias(tables[0], integers(5, pairs)),
        mods.generate_graphormer_edge_bias(tables[1], integers(3, (*pairs, 2)), integers(3, pairs)),
        mods.generate_mla_rope_score_mod(*ropes, heads, 0.3),
        mods.generate_sandwich_bias(heads, LENGTH, 8, device),
        mods.generate_tanh_softcap(2),
        mods.generate_tanh_softcap(2, approx=True),
    ]
    return score_mods, [tables[0], *ropes]


def one_per_head(mods, head_argument):
    """So that one compilation serves them all."""

    def mod(*arguments):
        result = mods[0](*arguments)
        for head in range(1, len(mods)):
            result = torch.where(arguments[head_argument] == head, mods[head](*arguments), result)
        return result

    return mod


def test_masks(native):
    check_masks(native, built_in_graph=False)


@pytest.mark.slow
def test_masks_with_lists_built_in_the_graph(target):
    check_masks(target, built_in_graph=True)


def check_masks(target, *, built_in_graph):
    masks = gym_masks(target.device)
    every = one_per_head(masks, 1)

    def mask(b, h, q, kv):
        return every(b, h, q, kv)

    def attend(q, k, v, lists):
        if lists is None:
            lists = flexind.create_block_mask(mask, 1, len(masks), LENGTH, LENGTH, q.device, 32)
        return flex_attention(q, k, v, block_mask=lists), lists.kv_num_blocks, lists.full_kv_num_blocks

    q, k, v = target.qkv(LENGTH, heads=len(masks))
    expected = create_block_mask(mask, 1, len(masks), LENGTH, LENGTH, q.device, 32)
    out, partial, full = target.compile(attend)(q, k, v, None if built_in_graph else expected)
    assert torch.equal(partial, expected.kv_num_blocks) and torch.equal(full, expected.full_kv_num_blocks)
    check_attention(out, q, k, v, mask_mod=mask)


def test_score_mods(target):
    score_mods, trained = gym_score_mods(target.device, 8)
    every = one_per_head(score_mods, 2)

    def score_mod(score, b, h, q, kv):
        return every(score, b, h, q, kv)

    q, k, v = target.qkv(LENGTH, heads=8, requires_grad=True)
    out = target.compile(flex_attention)(q, k, v, score_mod)
    check_attention(out, q, k, v, score_mod=score_mod, captures=trained)

"""The small program that a score_mod or mask_mod becomes, and its printers."""

"""The kernels that turn a mask into block lists: summarise its loads, classify each block, and list them."""

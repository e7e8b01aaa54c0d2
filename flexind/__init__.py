"""A torch.compile backend that takes over attention."""

"""From an attention problem to kernels. Nothing here knows of Inductor."""

"""From a kernel or an ATen operator to a call in the wrapper that Inductor generates."""

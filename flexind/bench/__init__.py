"""The benchmark behind `python -m flexind bench`, and the oracle that checks its results."""

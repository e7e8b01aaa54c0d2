"""From attention nodes of a graph to a problem description and its launches."""

"""The kinds of output that come with inference-engine."""
